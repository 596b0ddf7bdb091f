"""A `label_map` that is given to a finished run renames its labels, also in what the run stored of them."""

from collections.abc import Mapping
from typing import Any

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.examples import Head


def with_positive_renamed(stored: TaskConfig, given: TaskConfig, head: Head) -> TaskConfig:
    """A `positive` that is given too is in the new names already."""
    if not stored.positive or given.positive != stored.positive:
        return given
    return given.replace(positive=_new_names(stored, given, head).get(stored.positive, stored.positive))


def with_thresholds_renamed(
    entry: Mapping[str, Any], then: TaskConfig, now: TaskConfig, head: Head
) -> dict[str, Any]:
    """`entry` is a task's calibration, as JSON."""
    if then.label_map == now.label_map or not entry:
        return dict(entry)
    names = _new_names(then, now, head)

    def renamed(part: Mapping[str, Any]) -> dict[str, Any]:
        thresholds = part.get("thresholds", {}).items()
        return {**part, "thresholds": {names[label]: value for label, value in thresholds if label in names}}

    return renamed(entry) | {"folds": list(map(renamed, entry.get("folds", ())))}


def _new_names(then: TaskConfig, now: TaskConfig, head: Head) -> dict[str, str]:
    """Labels that share an output go by the first of them."""
    old, new = (each.label_map or {label: label for label in head.labels} for each in (then, now))
    by_output = {output: label for label, output in reversed(new.items())}
    return {label: by_output[output] for label, output in old.items() if output in by_output}
