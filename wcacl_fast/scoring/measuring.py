"""From a task's logits to its metrics and its score."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from wcacl_fast.config.tasks import ERRORS
from wcacl_fast.data.examples import Examples
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.base import Tallies, Verdicts
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.classes import class_scores
from wcacl_fast.tasks.task import Task, name_of


class Outputs(NamedTuple):
    """What a model says of a task's rows, by split."""

    task: Task
    logits: Mapping[str, np.ndarray]  # or their gist, where they would be too many
    splits: Mapping[str, Examples]

    def measure(self) -> dict[str, Any]:
        return measure(*self)

    def verdicts(self) -> Verdicts:
        """Judges the rows of all splits, one after another."""
        splits = (self.task.kind.verdicts(self.logits[name], rows) for name, rows in self.splits.items())
        answers, right, confidences = zip(*splits, strict=True)
        return Verdicts(list(chain(*answers)), np.concatenate(right), np.concatenate(confidences))

    def only(self, kept: Mapping[str, np.ndarray]) -> "Outputs":
        """`kept` has a bool for each row of each split."""
        logits, splits = {}, {}
        for name, examples in self.splits.items():
            repeats = examples.lengths if self.task.kind.per_token else 1
            logits[name] = self.logits[name][np.repeat(kept[name][examples.rows], repeats)]
            splits[name] = examples.take_rows(np.flatnonzero(kept[name]))
        return Outputs(self.task, logits, splits)

    def under(self, calibration: Calibration) -> "Outputs":
        return self._replace(task=replace(self.task, calibration=calibration))


def measure(task: Task, logits: Mapping[str, np.ndarray], examples: Mapping[str, Examples]) -> dict[str, Any]:
    """With several splits, each metric is their mean, and is also given split by split."""
    kind = task.kind
    logits = {split: kind.gist(logits[split]) for split in examples}
    names = list(dict.fromkeys([*kind.usual_metrics, *kind.scored]))
    splits = {split: kind.metrics(logits[split], examples[split], names) for split in examples}
    if task.custom_metric:
        names.append(name_of(task.custom_metric))
        for split, values in splits.items():
            answers = kind.verdicts(logits[split], examples[split]).answers
            value = task.custom_metric(kind.truths(examples[split]), answers)
            if not isinstance(value, SupportsFloat):
                raise InputError(f"task {task.name!r}: its metric returned {value!r:.60}. Return one number.")
            values[names[-1]] = float(value)
    metrics = {name: fmean(values[name] for values in splits.values()) for name in names}
    if len(splits) > 1:
        metrics |= {f"{name}_{split}": values[name] for split, values in splits.items() for name in names}
    tallies: Tallies = defaultdict(lambda: np.zeros(3, dtype=np.int64))
    for split in examples:
        for label, tally in kind.tallies(logits[split], examples[split]).items():
            tallies[label] += tally
    classes = {label: class_scores(tally) for label, tally in tallies.items()}
    scores = (-metrics[name] if name in ERRORS else metrics[name] for name in kind.scored)  # higher is better
    return {
        "score": metrics[names[-1]] if task.custom_metric else fmean(scores),
        "metrics": metrics,
        "examples": sum(part.n_rows for part in examples.values()),
        **({"classes": classes} if classes else {}),
    }


def is_scored_in_percent(task: Task) -> bool:
    return not (task.custom_metric or ERRORS.intersection(task.kind.scored))
