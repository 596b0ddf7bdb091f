"""A backward pass on a sample of the sequences and of their tokens, whose mean is the exact gradient.

Sequences are drawn by the size of their gradient above the encoder, and only those go back through it. Each
weight's gradient then sums over some of their tokens. Whatever is drawn is divided by its chance. This
follows VCAS (Wang et al. 2024), with fixed shares.
"""

import math
import random
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

_OF_SEQUENCES, _OF_THEIR_TOKENS = 0.5, 0.5
_LEAST_TOKENS = 16
_ROWS_MULTIPLE = 32  # oneDNN compiles and keeps a kernel for every shape
_LEAST_SIZE = 1e-3  # of the mean: a size that was rounded to 0 needs a chance too, whose inverse fits fp16


class Sample:
    """Of one pass over packed sequences. Its draws follow from the key, and from their order in that pass."""

    _kept: Tensor  # the tokens of the sequences that were drawn, and a few others to round their number up

    def __init__(self, offsets: Tensor, owners: Tensor, key: Tensor) -> None:
        self._lengths, self._owners, self._random = offsets.diff(), owners.long(), random.Random(int(key))

    def above(self, states: Tensor) -> Tensor:
        """[T, H], or first tokens [S, H] -> the same. The sequences are drawn when their gradient arrives."""
        return _Thinned.apply(states, self)

    def thinned(self, grad: Tensor) -> Tensor:
        """Gives zeros to the sequences that are dropped, and kernels pass over those."""
        lengths, count = self._lengths, len(self._lengths)
        owners = self._owners if len(grad) > count else torch.arange(count, device=grad.device)
        sizes = grad.new_zeros(count, dtype=torch.float64)
        sizes.index_add_(0, owners, vector_norm(grad, dim=1).double())
        wanted = max(math.ceil(_OF_SEQUENCES * int(sizes.count_nonzero())), 1)  # fillers have no gradient
        drawn, factors = self._draw(sizes / lengths.sqrt(), wanted)  # a long one costs more
        by_sequence = torch.zeros_like(sizes).index_add_(0, drawn, factors)
        is_dropped = by_sequence[self._owners] == 0
        rows = math.ceil(int((~is_dropped).sum()) / _ROWS_MULTIPLE) * _ROWS_MULTIPLE
        self._kept = is_dropped.byte().argsort(stable=True)[:rows]
        return grad * by_sequence.to(grad.dtype)[owners, None]

    def kept(self, rows: Tensor) -> Tensor:
        """[T, N] -> [kept tokens, N]."""
        return rows.index_select(0, self._kept)

    def spread(self, rows: Tensor) -> Tensor:
        """[kept tokens, N] -> [T, N]."""
        return rows.new_zeros(len(self._owners), rows.shape[1]).index_copy_(0, self._kept, rows)

    def tokens(self, kept_grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Draws rows of both factors of a weight's gradient. `x` has all T."""
        sizes = vector_norm(kept_grad, dim=1).double() * self.kept(vector_norm(x, dim=1))
        drawn, factors = self._draw(sizes, max(math.ceil(_OF_THEIR_TOKENS * len(sizes)), _LEAST_TOKENS))
        grad = kept_grad.index_select(0, drawn).mul_(factors.to(x.dtype)[:, None])
        return grad, x.index_select(0, self._kept[drawn])

    def _draw(self, sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Gives so many places, and 1 over the chance of each. Chances follow the sizes, but stop at 1."""
        count = min(count, len(sizes))
        sizes = sizes + _LEAST_SIZE * sizes.mean() + torch.finfo(torch.float32).tiny
        # If the k largest are certain, the others share the draws that are left. The right k gives them most.
        others = sizes.sort().values.cumsum(0)[-count:]
        steps = torch.arange(count, dtype=sizes.dtype, device=sizes.device)
        chances = (sizes * ((steps + 1) / others).max()).clamp(max=1)
        drawn = torch.searchsorted(chances.cumsum(0), steps + self._random.random()).clamp(max=len(sizes) - 1)
        return drawn, 1 / chances[drawn]


class _Thinned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, sample: Sample) -> Tensor:
        ctx.sample = sample
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.sample.thinned(grad), None
