"""An export's README.md: what it is, how good it is, and how to call it. No training text, and no path."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from wcacl_fast.kinds import TaskSpec
from wcacl_fast.run.folder import source_of
from wcacl_fast.text import printable
from wcacl_fast.workflows.finished_run import FinishedRun

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_PIPELINES = {"qa": "question-answering", "tagging": "token-classification"}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LABELS_SHOWN = 50
_MOST_ANCESTORS = 20


def write_card(run: FinishedRun, task: TaskSpec, folder: Path) -> None:
    base, kind = _base_model(run), task.kind.name
    data = ModelCardData(
        base_model=base,
        library_name="transformers",
        pipeline_tag=_PIPELINES.get(kind, "text-classification"),
        tags=["wcacl-fast"],
    )
    _TEMPLATES.filters["code"] = _code
    labels = list(task.kind.readout().names.values())
    text = _TEMPLATES.get_template("card.md").render(
        base=base,
        task=task,
        kind=kind,
        others=[name for name in run.records if name != task.name],
        labels=labels[:_LABELS_SHOWN],
        more_labels=max(len(labels) - _LABELS_SHOWN, 0),
        scores=_scores(run, task),
        chosen_on_dev="chosen_on" in run.results,
        snippet=_TEMPLATES.get_template("snippet.jinja").render(
            task=task, kind=kind, prefix=ascii(task.config.prefix or "")
        ),
    )
    ModelCard(f"---\n{data.to_yaml()}\n---\n\n{text}\n").save(folder / "README.md")


def _base_model(run: FinishedRun) -> str | None:
    """Its name on the hub, through any earlier runs. None for a folder."""
    encoder = run.experiment.model.encoder
    for _ in range(_MOST_ANCESTORS):
        if not (source := source_of(encoder)).experiment_file.is_file():
            break
        encoder = source.experiment().model.encoder
    return encoder if _HUB_NAME.fullmatch(encoder) and run.experiment.model.pretrained else None


def _scores(run: FinishedRun, task: TaskSpec) -> dict[str, Any]:
    """By the rows that they are of."""
    results = run.results
    found = {
        "dev": results["tasks"].get(task.name),
        "test": results.get("test", {}).get("tasks", {}).get(task.name),
    }
    return {rows: scores for rows, scores in found.items() if scores and scores["score"] is not None}


def _code(text: str) -> str:
    """A user's text as Markdown's code, in which nothing is markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    shown = printable(" ".join(text.split()))
    return f"{fence} {shown} {fence}" if "`" in text else f"`{shown}`"
