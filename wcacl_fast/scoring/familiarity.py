"""How far rows lie from a task's training classes, and how far a row that is like them may lie."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples, fixed_order
from wcacl_fast.inference.model import Model
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.settings import labels_one_text
from wcacl_fast.model.centres import Centres
from wcacl_fast.tasks.out_of_fold import carried_distances
from wcacl_fast.tasks.task import Task

FAMILIAR_SHARE = 0.95  # of new rows that are like the training rows

_ROWS, _LEAST_OF_A_CLASS = 2000, 20  # that are encoded to find the centres
_LEAST_MEASURED = 20  # rows, to have any beyond the share
_ROUNDING = 1e-3
_FOLDS = 5

Features = Callable[[Examples], np.ndarray]


class Familiarity(NamedTuple):
    centres: Centres
    distances: Mapping[str, np.ndarray]  # of rows that are new to the model, by split. NaN if not known
    most_distance: float

    def chances(self, split: str) -> np.ndarray:
        """Gives each row 1 if it is familiar and 0 if not, or the usual share if that is not known."""
        distances = self.distances[split]
        return np.where(np.isnan(distances), FAMILIAR_SHARE, distances <= self.most_distance)


def has_distances(task: TaskSpec) -> bool:
    """Pairs are left out: their classes are relations, and say nothing of what the texts are about."""
    return task.kind.lists_classes and labels_one_text(task.config)


def familiarity(model: Model, task: Task, splits: Mapping[str, Examples]) -> Familiarity | None:
    """The rows of the splits are new to the model, or carry the distances of folds to which they were."""
    if not (has_distances(task) and model.has_features):
        return None

    def features(rows: Examples) -> np.ndarray:
        return model.features(rows, task)

    if len(task.train):
        if not (centres := centres_of(task, task.train, features)):
            return None
        distances = {
            name: centres.distances_of(features(rows))
            if (known := carried_distances(rows)) is None
            else known
            for name, rows in splits.items()
        }
    else:  # its training rows are gone, so these stand in for them
        [(name, rows)] = splits.items()  # only MNLI has several, and it has pairs
        centres, of_rows = _cross_validated(task, rows, features(rows))
        distances = {name: of_rows}
    measured = np.concatenate(list(distances.values()))
    if not centres or len(measured := measured[~np.isnan(measured)]) < _LEAST_MEASURED:
        return None
    return Familiarity(centres, distances, float(np.quantile(measured, FAMILIAR_SHARE)) + _ROUNDING)


def centres_of(task: TaskSpec, train: Examples, features: Features) -> Centres | None:
    """Encodes a sample of the rows, in which rare classes are whole."""
    rows, classes = _memberships(task, train)
    order = np.lexsort((fixed_order(len(rows)), classes))
    ranks = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    chosen = order[ranks < max(_ROWS // task.head.width, _LEAST_OF_A_CLASS)]
    sample, places = np.unique(rows[chosen], return_inverse=True)
    return Centres.fit(features(train.take_rows(sample))[places], classes[chosen])


def _cross_validated(
    task: TaskSpec, examples: Examples, features: np.ndarray
) -> tuple[Centres | None, np.ndarray]:
    """Gives the centres of all these rows, and each row's distance from those of the other folds."""
    (rows, classes), folds = _memberships(task, examples), fixed_order(len(examples)) % _FOLDS
    distances = np.full(len(examples), np.nan)
    for fold in range(_FOLDS):
        others = folds[rows] != fold
        if centres := Centres.fit(features[rows[others]], classes[others]):
            distances[folds == fold] = centres.distances_of(features[folds == fold])
    return Centres.fit(features[rows], classes), distances


def _memberships(task: TaskSpec, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Gives the row and the class of each label. Rows that have none are a class too."""
    rows, classes = task.reader.labelled(examples)
    bare = np.setdiff1d(np.arange(examples.n_rows), rows)
    return np.r_[rows, bare], np.r_[classes, np.full(len(bare), task.head.width)]
