"""Scores of a network on tasks."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.appraisal import appraised

Scores = dict[str, Any]  # `tasks`, `average` and `worst`, as in results.json
Logits = Callable[[Examples, Head], np.ndarray]


def evaluate(
    logits: Logits, tasks: Sequence[Task], rows: int | None = None, appraise: bool = False
) -> Scores:
    """On each task's dev splits, or on a fixed sample of `rows` of each. `appraise` adds baselines."""
    scores, measure = {}, appraised if appraise else Task.measure
    for task in tasks:
        splits = sampled(task.dev, rows)
        scores[task.name] = measure(task, {name: logits(splits[name], task.head) for name in splits}, splits)
    return summarise(scores)


def sampled(splits: Mapping[str, Examples], rows: int | None) -> dict[str, Examples]:
    """`rows` is shared between the splits."""
    each = rows and max(rows // len(splits), 1)
    return {name: examples.sample_rows(each) for name, examples in splits.items()}


def summarise(tasks: Mapping[str, Mapping[str, Any]]) -> Scores:
    scores = [task["score"] for task in tasks.values()]
    return {"tasks": dict(tasks), "average": fmean(scores), "worst": min(scores)}
