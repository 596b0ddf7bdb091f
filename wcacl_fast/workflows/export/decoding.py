"""What whoever calls an export needs to know, to get from a row to the run's answer."""

from itertools import compress
from typing import Any

from wcacl_fast.data.scripts import BY_CHARACTER
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.qa import SpanQA
from wcacl_fast.kinds.readers.rows import BETWEEN_COLUMNS
from wcacl_fast.kinds.settings import labels_pairs
from wcacl_fast.kinds.tagging import Tagging


def reading_of(task: TaskSpec) -> dict[str, Any]:
    """Names the columns that make up an input, and says how several are combined."""
    if isinstance(task.kind, SpanQA):
        return {"text": ["question", "context"], "texts": "pair"}
    keys: dict[str, Any] = {"text": list(task.reader.text_columns)}
    if task.config.joins_texts:
        return keys | {"texts": "joined", "joined_by": BETWEEN_COLUMNS}
    return keys | {"texts": "pair"} if labels_pairs(task.config) else keys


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
        if paths := kind.paths:
            keys |= {
                "scheme": task.config.scheme,
                "must_continue": list(compress(kind.names.values(), paths.must_continue)),
                "must_be_continued": list(compress(kind.names.values(), paths.must_be_continued)),
            }
    if calibration.confidence_map:
        keys["confidence_map"] = calibration.confidence_map
    least = calibration.least_confidence  # given before the map, so that no decision needs that
    return keys if least is None else keys | {"least_confidence": calibration.unmapped(least)}
