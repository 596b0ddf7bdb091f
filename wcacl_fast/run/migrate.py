"""The versions of all that a run stores, and the way from each earlier version to today's.

No other code knows a version's number. Any part of the package may import this file, which imports none.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from wcacl_fast.errors import InputError
from wcacl_fast.files import write_text

T = TypeVar("T")
Json = dict[str, Any]

# What this release writes. A JSON file is listed under its name.
FORMATS = {
    "run.json": 6,
    "tasks.json": 1,  # a run without it describes its tasks from its experiment, its record and its model
    "results.json": 1,
    "calibration.json": 2,
    "diagnosis.json": 2,  # the mistakes of 1 have their texts too
    "heads.json": 4,
    "checkpoint": 2,
    "gate": 1,
    "rows": 1,
    "out_of_fold": 1,
}

_RENAMED_IN_CHECKPOINT_2 = {
    "heads.pooler_weight": "heads.pooler.weight",
    "heads.pooler_bias": "heads.pooler.bias",
    "heads.weight": "heads.types.linear.weight",
    "heads.bias": "heads.types.linear.bias",
}


def write(path: Path, content: Mapping[str, Any]) -> Json:
    """Returns what the file now holds."""
    stamped = {"format": FORMATS[path.name], **content}
    write_text(path, json.dumps(stamped, indent=2, ensure_ascii=False) + "\n")
    return stamped


def read(path: Path, newest: int | None = None) -> Json:
    """Reads a file as it stands. Those whose content has changed have functions of their own."""
    try:
        content = json.loads(path.read_bytes())
        found = content["format"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({error}). Restore it from a copy.") from error
    _require_known(path, found, newest or FORMATS[path.name])
    return content


def header(kind: str) -> dict[str, str]:
    """Gives the metadata that marks a safetensors file as today's."""
    return {"format": str(FORMATS[kind])}


def require_readable(path: Path, kind: str, metadata: Mapping[str, str]) -> None:
    _require_known(path, int(metadata["format"]), FORMATS[kind])


def _require_known(path: Path, found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise InputError(
            f"{path} has format {found}, and this release reads up to {newest}. Upgrade wcacl-fast."
        )


def read_record(path: Path) -> Json:
    """Reads run.json, which holds the plan that a run began with."""
    record: Json = {"reasons": {}, "held_out": {}, "replayed": {}, "inherited": []} | read(path)
    record["inputs"].setdefault("weights", None)  # their checksum
    if record["format"] < 6:
        record["conventions"] = record.get("conventions", {}) | conventions_of(record["format"])
        for task in record["inherited"]:
            task["config"]["tidy"] = False
    if record["format"] < 5:
        train = record["experiment"]["train"]
        train.setdefault("recipe", "paper")
        if "minutes" in train and "steps" not in train:  # its checkpoints have them too
            train.pop("plans", None)
    return record


def conventions_of(version: int) -> Json:
    """Lists how a run of that version loaded its encoder and divided its rows, where today's differ."""
    conventions: Json = {}
    if version < 2:  # its checkpoints hold the other families as they ran padded, under a tanh pooler
        conventions |= {"unpadded": ["bert", "distilbert", "roberta", "xlm-roberta"], "splits_alone": True}
    if version < 3:
        conventions |= {"grows_table": False, "reads_special_tokens": True, "numbers_classes": True}
    if version < 4:
        conventions |= {"keeps_earlier_dev": False}
    if version < 6:
        conventions |= {"guards_scores": False}
        conventions |= {"tidies": False, "keeps_trained_parts": False}
        conventions |= {"chooses_positive": False}
    return conventions


def read_calibrations(path: Path) -> Json:
    """Reads calibration.json by task. Format 1 noted the precision that was asked only among the figures."""
    tasks = read(path)["tasks"]
    for entry in tasks.values():
        entry.setdefault("precision", entry.get("figures", {}).get("sure", {}).get("wanted"))
    return tasks


def read_heads(path: Path, packed_family: str | None) -> Json:
    """Reads heads.json. `packed_family` is the `model_type` of its encoder, if that runs without padding."""
    content = read(path)
    content.setdefault("pooler", {"activation": "relu" if packed_family == "distilbert" else "tanh"})
    content["heads"] = {
        name: {"type": "linear", "adapter": None} | entry for name, entry in content["heads"].items()
    }
    return content


def checkpoint_tensors(metadata: Mapping[str, str], by_parameter: Mapping[str, T]) -> dict[str, T]:
    renamed = _RENAMED_IN_CHECKPOINT_2 if metadata["format"] == "1" else {}
    return {renamed.get(name, name): tensor for name, tensor in by_parameter.items()}


def finished_parts(run: Path) -> Json:
    """Reads the trials of a transfer that was begun before there was one store of parts."""
    return read(path, 1)["trials"] if (path := run / "trials.json").exists() else {}


def fixed_steps(comparison: Path) -> dict[str, int]:
    """Reads each row's steps, for a timed comparison that was begun before its runs kept their own time."""
    return read(path, 1)["steps"] if (path := comparison / "steps.json").exists() else {}
