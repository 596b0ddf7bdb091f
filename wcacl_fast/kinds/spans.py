"""The best span of each window, as `ops.best_spans` finds it, but in NumPy alone."""

from typing import NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples


class Spans(NamedTuple):
    """[N] each: every window's best span, and the score of its first token, which stands for "no answer"."""

    first: np.ndarray  # -1 if no span has a score
    last: np.ndarray
    score: np.ndarray
    null: np.ndarray


def best_spans(logits: np.ndarray, examples: Examples, longest: int) -> Spans:
    """Searches each window's passage, given [total tokens, 2] logits. Ties go to the earliest span."""
    (start, end), windows = _in_passages(logits, examples, longest), np.arange(len(examples))
    longest = end.shape[1] - start.shape[1] + 1
    with np.errstate(invalid="ignore"):  # fmax turns the NaN of inf - inf into a score that never wins
        first = np.fmax(start + _running_best(end, longest), -np.inf).argmax(axis=1)
        ends = end[windows[:, None], first[:, None] + np.arange(longest)]
        scores = np.fmax(start[windows, first, None] + ends, -np.inf)
    score, last = scores.max(axis=1), first + scores.argmax(axis=1)
    found, null = score > -np.inf, logits[examples.offsets[:-1]].sum(axis=1)
    return Spans(np.where(found, first, -1), np.where(found, last, -1), score, null)


def _in_passages(logits: np.ndarray, examples: Examples, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """Gives [N, longest window] starts, and ends with room for a last span. Outside a passage is -inf."""
    positions = np.arange(length := examples.lengths.max())
    opening, closing = examples.extras["context_start"][:, None], examples.extras["context_end"][:, None]
    inside = (opening <= positions) & (positions < closing)
    of_passages = logits[inside[positions < examples.lengths[:, None]]]
    start, end = np.full((2, len(examples), length + min(longest, length) - 1), -np.inf, dtype=np.float32)
    start[:, :length][inside], end[:, :length][inside] = of_passages.T
    return start[:, :length], end


def _running_best(values: np.ndarray, width: int) -> np.ndarray:
    """Gives the highest of every `width` neighbouring columns, by doubling the width that is covered."""
    covered = 1
    while covered < width:
        step = min(covered, width - covered)
        values, covered = np.fmax(values[:, :-step], values[:, step:]), covered + step
    return values
