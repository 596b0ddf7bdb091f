"""What an export says beside its graph, in any release's format, as a tokeniser and tasks."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from wcacl_fast.data.examples import Head
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS, TaskSpec
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.terms import SAN, TaskTerms

if TYPE_CHECKING:
    from wcacl_fast.config import TaskConfig

NEWEST_FORMAT = 3

# A task's keys that say how new rows are read. An export stores these, and none that names a file.
READING_KEYS = (
    *("preset", "text", "texts", "words", "label", "group", "separator"),
    *("encoding", "sheet", "tidy", "max_length", "windows", "overlap"),
)
_PAIR = ["first", "second"]  # the columns of a pair whose own are not known


class _StoredConfig(TaskTerms):
    """Stands for a `TaskConfig`, which was checked when its run was trained."""

    def __init__(self, **keys: Any) -> None:
        vars(self).update(keys)

    def __getattr__(self, key: str) -> None:
        """Any other key is unset. It is noted, since this method is slow to reach."""
        if key.startswith("_"):
            raise AttributeError(key)
        vars(self)[key] = None


class Metadata:
    def __init__(self, entries: Mapping[str, str], path: Path) -> None:
        if not entries.keys() >= {"format", "tasks", "tokenizer"}:
            raise InputError(
                f"{path} names no tasks and has no tokeniser. Give a file that `wcacl export --format onnx` "
                "wrote."
            )
        if int(entries["format"]) > NEWEST_FORMAT:
            raise InputError(
                f"{path} is in format {entries['format']}, and this release reads up to {NEWEST_FORMAT}. "
                "Upgrade wcacl-fast."
            )
        self._entries, self._tasks = entries, json.loads(entries["tasks"])

    def sequencer(self, typed: bool) -> Sequencer:
        entries = self._entries
        keeps_end, splits = entries.get("truncation_side") == "left", entries.get("encode_special_tokens")
        return Sequencer(entries["tokenizer"], typed, keeps_end, splits == "true")

    def tasks(self) -> dict[str, TaskSpec]:
        return {name: _spec(name, task) for name, task in self._tasks.items()}

    def possible_pairs(self) -> dict[str, TaskSpec]:
        """Releases before 0.6.0 named no columns. Gives their tasks as they would read two."""
        return {
            name: _spec(name, task | {"settings": {"text": _PAIR}})
            for name, task in self._tasks.items()
            if not ("settings" in task or task.get("second_text_first") or KINDS[task["kind"]].per_token)
        }


def _spec(name: str, task: Mapping[str, Any]) -> TaskSpec:
    """The graph has applied the task's units, temperature and `label_map`, so its head here has none."""
    keys = {key: task.get(key) for key in ("kind", "max_length", "prefix", "positive", "scheme")}
    keys |= {"text": ["text"], "label": "label", "encoding": "utf-8"}
    if task.get("second_text_first"):
        keys |= {"text": _PAIR, "head_type": SAN}
    config = cast("TaskConfig", _StoredConfig(name=name, **keys | task.get("settings", {})))
    head = Head(
        name,
        KINDS[task["kind"]].head_kind,
        tuple(task["labels"]),
        abstains=task.get("may_abstain"),
        longest_answer=task.get("longest_answer", Head.longest_answer),
    )
    calibration = Calibration.from_json(task)
    if (least := calibration.least_confidence) is not None and least <= 1:  # it is stored before the map
        calibration = replace(calibration, least_confidence=float(calibration.mapped(np.array(least))))
    return TaskSpec(config, head, calibration)
