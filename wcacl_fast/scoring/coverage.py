"""Which unlabelled rows to label: those that stand for uncertain ones, or that may have a rare label."""

from collections.abc import Callable, Iterator

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.kinds import Kind
from wcacl_fast.kinds.logistic import sigmoid

_LEAST_UNCERTAINTY = 1e-6
_PRIOR_EXAMPLES = 0.5  # of each label
_ROWS_AT_ONCE = 16


def uncertainties(kind: Kind, logits: np.ndarray, examples: Examples) -> np.ndarray:
    """Gives the probability that each answer is wrong. A number has none, so there all rows get 1."""
    if kind.head_kind == "regression":
        return np.ones(examples.n_rows)
    return np.maximum(1 - kind.confidences(logits, examples), _LEAST_UNCERTAINTY)


def importances(uncertainty: np.ndarray) -> np.ndarray:
    """With many words, most answers are likely wrong somewhere. The logarithm says how often."""
    return np.square(np.log1p(-np.minimum(uncertainty, 1 - _LEAST_UNCERTAINTY)))


def by_coverage(vectors: np.ndarray, weights: np.ndarray, labelled: np.ndarray) -> Iterator[int]:
    """Yields the rows of `vectors`, each time the one that adds most to what is covered.

    A row is covered as far as it is like one that is `labelled` or picked, and counts by its weight. This is
    greedy facility location.
    """
    centre, weights = vectors.mean(axis=0), weights.astype(np.float32)
    vectors, labelled = (_directions(each - centre) for each in (vectors, labelled))

    def likeness(some: np.ndarray) -> np.ndarray:
        return np.square(np.maximum(some @ vectors.T, 0))

    covered = np.zeros(len(vectors), dtype=np.float32)
    for first in range(0, len(labelled), _ROWS_AT_ONCE):
        covered = np.maximum(covered, likeness(labelled[first : first + _ROWS_AT_ONCE]).max(axis=0))

    def gains(rows: np.ndarray) -> np.ndarray:
        return np.maximum(likeness(vectors[rows]) - covered, 0) @ weights

    for row in _greedily(len(vectors), gains):
        yield row
        covered = np.maximum(covered, likeness(vectors[row]))


def by_rare_labels(logits: np.ndarray, labelled: np.ndarray) -> Iterator[int]:
    """Yields the rows of `logits`, each time the one that should multiply the labels' examples most.

    Where a row has several labels, those that lack examples hold a model back more than its close calls do.
    If no `labelled` rows are at hand, the new ones tell which labels are rare.
    """
    chances = sigmoid(logits)
    examples = _PRIOR_EXAMPLES + (sigmoid(labelled) if len(labelled) else chances).sum(axis=0)

    def gains(rows: np.ndarray) -> np.ndarray:
        return np.log1p(chances[rows] / examples).sum(axis=1)

    for row in _greedily(len(chances), gains):
        yield row
        examples += chances[row]


def _greedily(count: int, gains_of: Callable[[np.ndarray], np.ndarray]) -> Iterator[int]:
    """A row's gain only ever falls, so an old one bounds it, and only the highest are measured again."""
    left, gains = np.arange(count), np.full(count, np.inf)
    while len(left):
        highest = np.argpartition(-gains, min(_ROWS_AT_ONCE, len(left)) - 1)[:_ROWS_AT_ONCE]
        gains[highest] = gains_of(left[highest])
        best = highest[gains[highest].argmax()]
        if not gains[best] < gains.max():
            yield int(left[best])
            left, gains = np.delete(left, best), np.delete(gains, best)


def _directions(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
