"""From a task's logits to its metrics and its score."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import Identities
from wcacl_fast.data.lineage import keys_from_text
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.base import Tallies, Verdicts
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.classes import class_scores, is_gist
from wcacl_fast.tasks.out_of_fold import CROSS_VALIDATION, folds_of
from wcacl_fast.tasks.task import TRAINING, Task, name_of
from wcacl_fast.terms import ERRORS


class Outputs(NamedTuple):
    """What a model says of a task's rows, by split."""

    task: Task
    logits: Mapping[str, np.ndarray]  # or their gist, where they would be too many
    splits: Mapping[str, Examples]

    def measure(self) -> dict[str, Any]:
        """Scores the answers that `predict` gives, but cross-validates where these rows chose them."""
        calibration = self.task.calibration
        chose = sum(
            int(rows.sum()) for split in self.splits.values() for _, rows in _folds(calibration, split)
        )
        return measure(*self.cross_validated()) | ({"chose_thresholds": chose} if chose else {})

    def cross_validated(self) -> "Outputs":
        """Decides each row that helped to choose the thresholds by thresholds that were chosen without it."""
        if not self.task.calibration.folds:
            return self
        logits = {name: fair_gist(self.task, self.logits[name], rows) for name, rows in self.splits.items()}
        return self._replace(logits=logits).under(replace(self.task.calibration, folds=[]))

    def verdicts(self) -> Verdicts:
        """Judges the answers that `predict` gives to the rows of all splits, one after another."""
        splits = (self.task.kind.verdicts(self.logits[name], rows) for name, rows in self.splits.items())
        answers, right, confidences = zip(*splits, strict=True)
        mapped = self.task.calibration.mapped(np.concatenate(confidences))
        return Verdicts(list(chain(*answers)), np.concatenate(right), mapped)

    def only(self, kept: Mapping[str, np.ndarray]) -> "Outputs":
        """`kept` has a bool for each row of each split. A split that keeps none is left out."""
        logits, splits = {}, {}
        for name, examples in ((name, rows) for name, rows in self.splits.items() if kept[name].any()):
            logits[name] = self.logits[name][_for_each_output(self.task, examples, kept[name])]
            splits[name] = examples.take_rows(np.flatnonzero(kept[name]))
        return Outputs(self.task, logits, splits)

    def under(self, calibration: Calibration) -> "Outputs":
        return self._replace(task=replace(self.task, calibration=calibration))


def fair_gist(task: Task, logits: np.ndarray, examples: Examples) -> np.ndarray:
    """Gives the gist in which no row is decided by a threshold that it helped to choose."""
    if is_gist(logits):
        return logits
    gist = task.kind.gist_of_rows(logits, examples).copy()
    for other, rows in _folds(task.calibration, examples):
        places = _for_each_output(task, examples, rows)
        gist[places] = task.kind.decided_by(other, logits[places], examples.take_rows(np.flatnonzero(rows)))
    return gist


def _folds(calibration: Calibration, examples: Examples) -> Iterator[tuple[Calibration, np.ndarray]]:
    """Yields the calibration of each fold that has any of these rows, and a bool for each row."""
    for fold in calibration.folds:
        keys = keys_from_text(fold["rows"])
        if keys is not None and (rows := np.isin(Identities.of(examples).inputs, keys)).any():
            yield replace(calibration, **Calibration.from_json(fold).decisions), rows


def _for_each_output(task: Task, examples: Examples, by_row: np.ndarray) -> np.ndarray:
    return np.repeat(by_row[examples.rows], examples.lengths if task.kind.per_token else 1)


def measure(task: Task, logits: Mapping[str, np.ndarray], examples: Mapping[str, Examples]) -> dict[str, Any]:
    """With several splits, each metric is their mean, and is also given split by split."""
    kind = task.kind
    logits = {split: kind.gist_of_rows(logits[split], examples[split]) for split in examples}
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
    is_out_of_fold = any(folds_of(part) is not None for part in examples.values())
    return {
        "score": metrics[names[-1]] if task.custom_metric else fmean(scores),
        "metrics": metrics,
        "examples": sum(part.n_rows for part in examples.values()),
        **({"classes": classes} if classes else {}),
        **({"scored_on": CROSS_VALIDATION} if is_out_of_fold else {}),
        **({"scored_on": TRAINING} if task.seen & examples.keys() else {}),
    }


def is_scored_in_percent(task: Task) -> bool:
    return not (task.custom_metric or ERRORS.intersection(task.kind.scored))
