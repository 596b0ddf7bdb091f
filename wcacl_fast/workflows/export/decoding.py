"""What whoever calls an export needs to know, to get from its logits to the run's answers."""

from typing import Any

from wcacl_fast.data.scripts import BY_CHARACTER
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.qa import SpanQA
from wcacl_fast.kinds.tagging import Tagging


def decoding_of(task: TaskSpec) -> dict[str, Any]:
    """The temperature is not among it: that is part of the last layer."""
    kind, calibration = task.kind, task.calibration
    keys: dict[str, Any] = {"thresholds": dict(calibration.thresholds)}
    if isinstance(kind, SpanQA):
        keys = {
            "longest_answer": kind.longest_answer,
            "may_abstain": bool(task.head.abstains),
            "no_answer_threshold": calibration.no_answer_threshold,
        }
    elif isinstance(kind, Tagging):
        meanings = {tag: list(meaning) for tag, meaning in kind.scheme.tags.items()}
        keys = {"tag_meanings": meanings, "characters": BY_CHARACTER.pattern}
    least = calibration.least_confidence
    return keys if least is None else keys | {"least_confidence": least}
