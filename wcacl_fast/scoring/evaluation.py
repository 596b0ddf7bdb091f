"""Scores of a model on tasks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.inference.model import Model
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.classes import ClassKind, is_gist
from wcacl_fast.scoring.measuring import Outputs, fair_gist
from wcacl_fast.tasks.out_of_fold import carried_logits
from wcacl_fast.tasks.task import TOO_FEW, Task

Scores = dict[str, Any]  # `tasks`, `average` and `worst`, as in results.json

MOST_LOGITS = 2**21  # that are held at once. Beyond that, only their gist is kept
_LEAST_ROWS = 128


def outputs_of(model: Model, task: Task, rows: int | None = None) -> Outputs:
    """On its dev splits, or on a fixed sample of `rows` of them."""
    splits = sampled(task.dev, rows)
    logits = {name: _condensed(model, task, examples) for name, examples in splits.items()}
    return Outputs(task, logits, splits)


def logits_of(model: Model, task: Task, examples: Examples) -> np.ndarray:
    """Rows that carry out-of-fold logits have trained the model, so it is not asked about them."""
    carried = carried_logits(examples)
    return model.logits(examples, task) if carried is None else carried


def as_served(model: Model, outputs: Outputs, calibration: Calibration) -> Outputs:
    """Puts outputs under a calibration. A gist cannot be, so the model is asked again for any thresholds."""
    if not any(map(is_gist, outputs.logits.values())):
        return outputs.under(calibration)
    task = replace(outputs.task, calibration=calibration, dev=dict(outputs.splits))
    return outputs_of(model, task) if calibration.has_thresholds else outputs


def evaluate(model: Model, tasks: Sequence[Task], rows: int | None = None) -> Scores:
    return summarise({task.name: outputs_of(model, task, rows).measure() for task in tasks})


def rows_that_fit(task: Task, examples: Examples, logits: int) -> int:
    per_row = (len(examples.tokens) if task.kind.per_token else len(examples)) / examples.n_rows
    return int(logits / per_row / len(task.head.labels))


def _condensed(model: Model, task: Task, examples: Examples) -> np.ndarray:
    rows = max(rows_that_fit(task, examples, MOST_LOGITS), _LEAST_ROWS)
    if examples.n_rows <= rows or not isinstance(task.kind, ClassKind):
        return logits_of(model, task, examples)
    parts = examples.parts(rows)
    return np.concatenate([fair_gist(task, logits_of(model, task, part), part) for part in parts])


def sampled(splits: Mapping[str, Examples], rows: int | None) -> dict[str, Examples]:
    """`rows` is shared between the splits."""
    each = rows and max(rows // len(splits), 1)
    return {name: examples.sample_rows(each) for name, examples in splits.items()}


def measured(outputs: Sequence[Outputs], measure: Callable[[Outputs], Any] = Outputs.measure) -> Scores:
    return summarise({each.task.name: measure(each) for each in outputs})


def reported(outputs: Sequence[Outputs], measure: Callable[[Outputs], Any] = Outputs.measure) -> Scores:
    """A task that could keep no row from training gets None, and not the score of its stand-in rows."""

    def measure_if_possible(each: Outputs) -> Any:
        if each.task.has_score or "dev" not in each.splits:
            return measure(each)
        return {
            "score": None,
            "metrics": {},
            "examples": 0,
            "warnings": [f"task {each.task.name!r}: {TOO_FEW}"],
        }

    return measured(outputs, measure_if_possible)


def summarise(tasks: Mapping[str, Mapping[str, Any]]) -> Scores:
    scores = [task["score"] for task in tasks.values() if task["score"] is not None]
    summary = {
        "tasks": dict(tasks),
        "average": fmean(scores) if scores else None,
        "worst": min(scores, default=None),
    }
    scored_on = {task.get("scored_on") for task in tasks.values()}
    return summary | ({"scored_on": scored_on.pop()} if len(scored_on) == 1 and all(scored_on) else {})
