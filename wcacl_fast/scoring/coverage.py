"""Which unlabelled rows to label: those that stand for the most uncertain ones that no label is near.

This is greedy facility location, weighted by the model's uncertainty.
"""

from collections.abc import Iterator

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.kinds import Kind

_LEAST_UNCERTAINTY = 1e-6
_ROWS_AT_ONCE = 16


def uncertainties(kind: Kind, logits: np.ndarray, examples: Examples) -> np.ndarray:
    """Gives the probability that each answer is wrong. A number has none, so there all rows get 1."""
    if kind.head_kind == "regression":
        return np.ones(examples.n_rows)
    return np.maximum(1 - kind.confidences(logits, examples), _LEAST_UNCERTAINTY)


def importances(uncertainty: np.ndarray) -> np.ndarray:
    """With many labels or words, most answers are likely wrong somewhere. The logarithm says how often."""
    return np.square(np.log1p(-np.minimum(uncertainty, 1 - _LEAST_UNCERTAINTY)))


def by_coverage(vectors: np.ndarray, weights: np.ndarray, labelled: np.ndarray) -> Iterator[int]:
    """Yields the rows of `vectors`, each time the one that adds most to what is covered.

    A row is covered as far as it is like one that is `labelled` or picked, and counts by its weight.
    """
    centre, weights = vectors.mean(axis=0), weights.astype(np.float32)
    vectors, labelled = (_directions(each - centre) for each in (vectors, labelled))

    def likeness(some: np.ndarray) -> np.ndarray:
        return np.square(np.maximum(some @ vectors.T, 0))

    covered = np.zeros(len(vectors), dtype=np.float32)
    for first in range(0, len(labelled), _ROWS_AT_ONCE):
        covered = np.maximum(covered, likeness(labelled[first : first + _ROWS_AT_ONCE]).max(axis=0))
    # A row's gain only ever falls, so an old one bounds it, and only the highest are measured again.
    left, gains = np.arange(len(vectors)), np.full(len(vectors), np.inf)
    while len(left):
        highest = np.argpartition(-gains, min(_ROWS_AT_ONCE, len(left)) - 1)[:_ROWS_AT_ONCE]
        theirs = likeness(vectors[left[highest]])
        gains[highest] = np.maximum(theirs - covered, 0) @ weights
        best = gains[highest].argmax()
        if not gains[highest[best]] < gains.max():
            yield int(left[highest[best]])
            covered = np.maximum(covered, theirs[best])
            left, gains = np.delete(left, highest[best]), np.delete(gains, highest[best])


def _directions(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))
