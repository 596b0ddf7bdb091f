"""How doubtful each row's label is, by the answer of a model that has not seen it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import Identities
from wcacl_fast.kinds import Kind
from wcacl_fast.kinds.logistic import log_sigmoid
from wcacl_fast.kinds.readers.tagging import first_tokens

_DEVIATION = 1.4826  # of normal errors, over their median size
_FAR_OFF = 2  # deviations
_MOST_CONFLICTS = 5  # that are named for a row


class Answered(NamedTuple):
    """Some rows of a training file, and their out-of-fold logits."""

    rows: np.ndarray  # their numbers in it
    examples: Examples
    logits: np.ndarray


class Findings(NamedTuple):
    """Each has an entry for every row of the file."""

    doubts: np.ndarray
    is_disputed: np.ndarray  # whether the answer is not the label, or for a number far from it
    answers: list[Any]
    confidences: np.ndarray

    @classmethod
    def of(cls, kind: Kind, parts: Iterable[Answered]) -> "Findings":
        """No part's logits are kept, since there may be millions of rows."""
        each = [
            (part.rows, _doubts(kind, part.logits, part.examples), *kind.verdicts(part.logits, part.examples))
            for part in parts
        ]
        rows, doubts, answers, right, confidences = zip(*each, strict=True)
        order, listed = np.argsort(np.concatenate(rows)), [answer for part in answers for answer in part]
        doubt, is_right, confidence = (np.concatenate(part)[order] for part in (doubts, right, confidences))
        if kind.head_kind == "regression":
            deviations = doubt / max(_DEVIATION * float(np.median(doubt)), 1e-6)
            doubt, is_right = deviations**2 / 2, deviations <= _FAR_OFF
        return cls(doubt, ~is_right, [listed[row] for row in order], confidence)


def _doubts(kind: Kind, logits: np.ndarray, examples: Examples) -> np.ndarray:
    """A row is as doubtful as its worst label or word. Of a number, this is the size of the error."""
    if kind.head_kind == "regression":
        return np.abs(logits[:, 0] - examples.targets[:, 0])
    rows, labels = kind.reader.labelled(examples)
    masked = kind.masked(logits[first_tokens(examples)] if kind.per_token else logits)
    if kind.head_kind == "multilabel":
        against = masked.copy()  # the odds against each decision of whoever labelled the row
        against[rows, labels] *= -1
        return _doubt(log_sigmoid(-against), log_sigmoid(against)).max(axis=1)
    chances, each = log_softmax(masked, axis=1), np.arange(len(labels))
    of_label = chances[each, labels]
    chances[each, labels] = -np.inf
    worst = np.full(examples.n_rows, -np.inf)
    np.maximum.at(worst, rows, _doubt(of_label, chances.max(axis=1)))
    return np.nan_to_num(worst, neginf=0)  # a sentence may have no words


def _doubt(of_label: np.ndarray, of_rival: np.ndarray) -> np.ndarray:
    """Takes logarithms of probabilities.

    A label that is wrong at random shows best by how unlikely it is, and one that is mistaken for a similar
    class by how far it is behind its best rival. This is the mean of the two.
    """
    return of_rival / 2 - of_label


def conflicts(kind: Kind, examples: Examples) -> dict[int, list[int]]:
    """Finds the rows whose text has other labels too. Each gets the first row of some of those labels."""
    identities = Identities.of(examples)
    halves = np.stack([identities.first, identities.second], axis=1)
    _, texts, counts = np.unique(halves, axis=0, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts[texts.ravel()] > 1)
    truths = kind.truths(examples.take_rows(repeated)) if len(repeated) else []
    rows = list(
        zip(repeated.tolist(), texts.ravel()[repeated].tolist(), map(_comparable, truths), strict=True)
    )
    firsts: dict[int, dict[Any, int]] = defaultdict(dict)  # by text and label
    for row, text, label in rows:
        if len(firsts[text]) <= _MOST_CONFLICTS:
            firsts[text].setdefault(label, row)
    return {
        row: [first for other, first in firsts[text].items() if other != label][:_MOST_CONFLICTS]
        for row, text, label in rows
        if len(firsts[text]) > 1
    }


def _comparable(truth: Any) -> Any:
    """Equal texts may differ in case and spacing, and so may their entities."""
    if isinstance(truth, dict):
        return truth["label"], "".join(truth["text"].casefold().split())
    return tuple(sorted(map(_comparable, truth))) if isinstance(truth, list) else truth
