"""Choosing where a score starts to mean yes, without fitting the accidents of a few rows."""

from collections.abc import Callable

import numpy as np

from wcacl_fast.kinds.logistic import sigmoid

LEAST_OF_EACH = 10  # rows that should be yes, and rows that should be no

_BLUR = 0.25  # of a logit: a row this near a threshold counts partly for either side
_CANDIDATES = np.linspace(-6, 6, 97)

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
    yes = sigmoid((logits[None] - _CANDIDATES[:, None]) / _BLUR)
    true_yes, false_yes = yes[:, gold].sum(1), yes[:, ~gold].sum(1)
    return best_of(
        _CANDIDATES, merit(true_yes, false_yes, (~gold).sum() - false_yes, gold.sum() - true_yes), len(gold)
    )


def best_of(candidates: np.ndarray, merits: np.ndarray, rows: int) -> float:
    gain = merits.max() - merits[np.abs(candidates).argmin()]
    return float(candidates[merits.argmax()]) if gain > 0.25 / rows**0.5 else 0.0
