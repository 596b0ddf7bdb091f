"""Writes docs/configuration.md from the classes in wcacl_fast/config."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wcacl_fast import config
from wcacl_fast.config.section import Section

PAGE = Path(__file__).with_name("configuration.md")

INTRODUCTION = """# Configuration

Look here for what a key of an experiment means, and what it is if you leave it out. An experiment is a TOML
file, and its paths are relative to it:

```toml
[[task]]
name = "team"
train = "tickets.csv"
label = "team"
```

[The recipe](recipe.md#what-the-recipe-decides) chooses many of the keys that you leave out. The defaults
below hold for the others, and for all keys under `recipe = "paper"`.
An unknown key is an error. The [glossary](glossary.md) defines batch, step and the other terms.
`make_configuration.py` writes this page from the code.
"""
TABLES: dict[str, tuple[type[Section], str]] = {
    "Top level": (config.Experiment, "Before the first table."),
    "`[model]`": (config.ModelConfig, "The encoder that all tasks share."),
    "`[train]`": (config.TrainConfig, "See [Commands and runs](commands.md#train)."),
    "`[sampler]`": (config.SamplerConfig, "See [Strategies](sampler.md#strategies)."),
    "`[glue]`": (config.GlueConfig, "If present, it adds [GLUE's tasks](data.md#glue)."),
    "`[[task]]`": (config.TaskConfig, "One per task. See [Data](data.md) and [Kinds of task](kinds.md)."),
    "`[predict]`": (
        config.PredictConfig,
        "For [`predict`](answers.md#predicting) and `evaluate`. Give it with `--set`.",
    ),
    "`[meta]`": (config.MetaConfig, "If present, `train` runs [the meta-loop](experts.md#the-meta-loop)."),
    "`[experts]`": (config.ExpertsConfig, "For [`wcacl experts`](experts.md#experts)."),
    "`[transfer]`": (config.TransferConfig, "For [`wcacl transfer`](commands.md#transfer)."),
}
TYPES = {"string": "text", "boolean": "true, false", "array": "list", "object": "table"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def page() -> str:
    return INTRODUCTION + "".join(
        f"\n## {title}\n\n{note}\n\n| Key | Values | Default | Meaning |\n|---|---|---|---|\n"
        + "".join(rows(section))
        for title, (section, note) in TABLES.items()
    )


def rows(section: type[Section]) -> Iterator[str]:
    schemas = section.model_json_schema()["properties"]
    for key, field in section.model_fields.items():
        if field.description:  # tables have none, and a section each
            default = "required" if field.is_required() else written(field.default)
            meaning = " ".join(field.description.split())
            yield f"| `{key}` | {values(schemas[key])} | {default} | {meaning} |\n"


def values(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return ", or ".join(values(choice) for choice in schema["anyOf"] if choice["type"] != "null")
    if "enum" in schema or "const" in schema:
        return ", ".join(map(written, schema.get("enum") or [schema["const"]]))
    bounds = [f"{sign} {schema[key]:,}" for key, sign in BOUNDS.items() if key in schema]
    return f"{TYPES.get(schema['type'], schema['type'])} {', '.join(bounds)}".strip()


def written(value: object) -> str:
    return "" if value is None else f"`{json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
