"""Choosing where a score starts to mean yes, without fitting the accidents of a few rows."""

from collections.abc import Callable

import numpy as np

from wcacl_fast.kinds.logistic import log_sigmoid, sigmoid

LEAST_OF_EACH = 10  # rows that should be yes, and rows that should be no

_BLUR = 0.25  # of a logit: a row this near a threshold counts partly for either side
_STEP = 0.125
_CANDIDATES = np.arange(-6, 6 + _STEP, _STEP)
_BINS = np.arange(-8, 8 + _STEP, _STEP)  # logits are counted at the nearest of these
_SLOPES = (0, 0.25, 0.5, 0.75)  # of a label's threshold, against the logarithm of its mean probability
_LEAST_GAIN = 0.005  # of F1, for several labels to have thresholds at all
_PULL = 3.0  # to leave the line by a logit or more, a label has to gain this much F1 times its rows

Counts = np.ndarray  # [candidates]
Merit = Callable[[Counts, Counts, Counts, Counts], np.ndarray]  # of true and false yes, true and false no


def f1(true_yes: Counts, false_yes: Counts, _: Counts, false_no: Counts) -> np.ndarray:
    return 2 * true_yes / (2 * true_yes + false_yes + false_no)


def _matthews(a: Counts, b: Counts, c: Counts, d: Counts) -> np.ndarray:
    return (a * c - b * d) / np.sqrt((a + b) * (a + d) * (c + b) * (c + d) + 1e-9)


MERITS: dict[str, Merit] = {
    "f1": f1,
    "macro_f1": lambda a, b, c, d: (f1(a, b, c, d) + f1(c, d, a, b)) / 2,
    "accuracy": lambda a, b, c, d: (a + c) / (a + b + c + d),
    "matthews": _matthews,
}


def has_enough(gold: np.ndarray) -> bool:
    return min(gold.sum(), (~gold).sum()) >= LEAST_OF_EACH


def best_threshold(logits: np.ndarray, gold: np.ndarray, merit: Merit) -> float:
    """A logit. It stays 0 unless another gains more than the rows' noise could."""
    true_yes, false_yes = (_above(logits[:, None], rows[:, None])[:, 0] for rows in (gold, ~gold))
    return best_of(
        _CANDIDATES, merit(true_yes, false_yes, (~gold).sum() - false_yes, gold.sum() - true_yes), len(gold)
    )


def label_thresholds(logits: np.ndarray, gold: np.ndarray, micro_share: float) -> np.ndarray:
    """Gives a logit for each label, from [rows, labels] each, for the best mix of micro and macro F1.

    A rare label has too few rows for a threshold of its own. So all lie on one line, which falls towards the
    labels that the model expects least, and a label leaves it only as far as its rows pay for.
    """
    found, positives, labels = _above(logits, gold), gold.sum(axis=0), np.arange(gold.shape[1])
    sizes = found + _above(logits, ~gold) + positives  # [candidates, labels], the denominators of F1
    scores = 2 * found / np.maximum(sizes, 1e-9)

    def merit(chosen: np.ndarray) -> np.ndarray:
        micro = 2 * found[chosen, labels].sum(axis=-1) / sizes[chosen, labels].sum(axis=-1)
        macro = scores[chosen, labels][..., positives > 0].mean(axis=-1)
        return micro_share * micro + (1 - micro_share) * macro

    expected = np.logaddexp.reduce(log_sigmoid(np.nan_to_num(logits)), axis=0).astype(np.float64)
    tilts = np.outer(_SLOPES, expected - expected.mean())
    lines = _nearest(_CANDIDATES, tilts[:, None] + _CANDIDATES[:, None]).reshape(-1, len(labels))
    line = lines[merit(lines).argmax()]
    distances = np.abs(_CANDIDATES[:, None] - _CANDIDATES[line])
    apart = (scores * positives - _PULL * np.minimum(distances, 1)).argmax(axis=0)
    chosen = np.where(np.minimum(positives, len(gold) - positives) >= LEAST_OF_EACH, apart, line)
    gain = merit(chosen) - merit(_nearest(_CANDIDATES, np.zeros(len(labels))))
    return _CANDIDATES[chosen] * (gain > _LEAST_GAIN)


def _above(logits: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Gives [candidates, labels]: how many of the `counted` logits, [rows, labels], exceed each candidate."""
    width = logits.shape[1]
    cells = _nearest(_BINS, logits[counted]) * width + np.nonzero(counted)[1]
    histogram = np.bincount(cells, minlength=len(_BINS) * width).reshape(-1, width)
    return sigmoid((_BINS - _CANDIDATES[:, None]) / _BLUR) @ histogram


def _nearest(grid: np.ndarray, logits: np.ndarray) -> np.ndarray:
    return np.searchsorted(grid[:-1] + _STEP / 2, logits)


def best_of(candidates: np.ndarray, merits: np.ndarray, rows: int) -> float:
    gain = merits.max() - merits[np.abs(candidates).argmin()]
    return float(candidates[merits.argmax()]) if gain > 0.25 / rows**0.5 else 0.0
