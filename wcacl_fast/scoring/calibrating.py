"""Calibrating a model's tasks."""

import logging
from collections.abc import Sequence
from typing import Any

from wcacl_fast.inference.model import Model
from wcacl_fast.kinds.classes import is_gist
from wcacl_fast.scoring.calibration import calibrate
from wcacl_fast.scoring.evaluation import Outputs, rows_that_fit, sampled
from wcacl_fast.tasks import Task

log = logging.getLogger(__name__)

_MOST_LOGITS = 2**24  # for more, a sample of the rows has to do


def has_probabilities(task: Task) -> bool:
    return task.kind.name != "regression"


def calibrations(
    model: Model,
    tasks: Sequence[Task],
    rows: int | None,
    precision: float | None = None,
    known: Sequence[Outputs] = (),
) -> dict[str, dict[str, Any]]:
    """As a run stores them, by task. `known` outputs are not computed again."""
    fitted, at_hand = {}, {own.task.name: own for own in known if not any(map(is_gist, own.logits.values()))}
    for task in filter(has_probabilities, tasks):
        if own := at_hand.get(task.name):
            parts = [(own.logits[name], examples) for name, examples in own.splits.items()]
        else:
            most = min(rows_that_fit(task, examples, _MOST_LOGITS) for examples in task.dev.values())
            parts = [
                (model.logits(each, task), each)
                for each in sampled(task.dev, min(rows or most, most)).values()
            ]
        fitted[task.name] = calibrate(task, parts, precision).as_json()
    return fitted
