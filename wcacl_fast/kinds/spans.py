"""The best span of each window, by the kernel of `ops.best_spans`, but on NumPy's arrays."""

from typing import NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples

_FP32, _THREADS_AS_THEY_ARE = 0, 0


class Spans(NamedTuple):
    """[N] each: every window's best span, and the score of its first token, which stands for "no answer"."""

    first: np.ndarray  # -1 if no span has a score
    last: np.ndarray
    score: np.ndarray
    null: np.ndarray


def best_spans(logits: np.ndarray, examples: Examples, longest: int) -> Spans:
    """Searches each window's passage, given [total tokens, 2] logits. Ties go to the earliest span."""
    from wcacl_fast import _kernels  # only now, so that it finds the OpenMP runtime of any PyTorch in use

    (start, end), mask = _padded(logits, examples), _in_passage(examples)
    found = [np.empty(len(mask), dtype) for dtype in (np.int64, np.int64, np.float32)]
    inputs, outputs = ([array.ctypes.data for array in side] for side in ((start, end, mask), found))
    one_model, search = (1, *mask.shape, 0, False), (*inputs, min(longest, mask.shape[1]), *outputs)
    _kernels.blend_spans(_FP32, _THREADS_AS_THEY_ARE, one_model, search)
    return Spans._make([*found, start[:, 0] + end[:, 0]])


def _padded(logits: np.ndarray, examples: Examples) -> np.ndarray:
    """Start and end logits [2, N, longest window]."""
    real = np.arange(examples.lengths.max()) < examples.lengths[:, None]
    start, end = both = np.zeros((2, *real.shape), dtype=np.float32)
    start[real], end[real] = logits[:, 0], logits[:, 1]
    return both


def _in_passage(examples: Examples) -> np.ndarray:
    """[N, longest window] bool: where a span may begin or end."""
    positions = np.arange(examples.lengths.max())
    start, end = examples.extras["context_start"][:, None], examples.extras["context_end"][:, None]
    return (start <= positions) & (positions < end)
