"""The best span of each window, as `ops.best_spans` finds it, but in NumPy and on unpadded logits."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from wcacl_fast.data.examples import Examples

_NEVER = np.float32(-np.inf)
_WINDOWS = 128  # are searched at once, which keeps them in the CPU's cache


class Spans(NamedTuple):
    """[N] each: every window's best span, and the score of its first token, which stands for "no answer"."""

    first: np.ndarray  # -1 if no span has a score
    last: np.ndarray
    score: np.ndarray
    null: np.ndarray


@np.errstate(invalid="ignore", over="ignore")  # a score of NaN never wins
def best_spans(logits: np.ndarray, examples: Examples, longest: int) -> Spans:
    """Searches each window's passage, given [total tokens, 2] logits. Ties go to the earliest span."""
    openings = examples.extras["context_start"]
    lengths, places = examples.extras["context_end"] - openings, examples.offsets[:-1] + openings
    parts = [slice(start, start + _WINDOWS) for start in range(0, len(examples), _WINDOWS)]
    found = (_search(logits, places[part], lengths[part], longest) for part in parts)
    first, last, score = map(np.concatenate, zip(*found, strict=True))
    first, last = (np.where(score > _NEVER, openings + token, -1) for token in (first, last))
    return Spans(first, last, score, logits[examples.offsets[:-1]].sum(axis=1))


def _search(logits: np.ndarray, places: np.ndarray, lengths: np.ndarray, longest: int) -> tuple:
    """Rounding keeps order, so a start's best score is exactly its logit plus the highest end in reach."""
    length = max(int(lengths.max()), 1)
    reach, rows = min(longest, length), np.arange(len(places))
    flat = np.zeros((2, places[-1] - places[0] + length + reach), dtype=np.float32)
    tokens = logits[places[0] :][: flat.shape[1]]
    flat[:, : len(tokens)] = tokens.T
    starts, ends = both = sliding_window_view(flat, length + reach, axis=1)[:, places - places[0]]
    np.copyto(both, _NEVER, where=np.arange(length + reach) >= lengths[:, None])

    highest, covered = ends, 1
    while covered < reach:
        step = min(covered, reach - covered)
        highest, covered = np.fmax(highest[:, :-step], highest[:, step:]), covered + step
    first = np.fmax(starts[:, :length] + highest[:, :length], _NEVER).argmax(axis=1)
    in_reach = ends[rows[:, None], first[:, None] + np.arange(reach)]
    scores = np.fmax(starts[rows, first, None] + in_reach, _NEVER)
    return first, first + scores.argmax(axis=1), scores.max(axis=1)
