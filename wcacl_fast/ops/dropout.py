"""Dropout whose mask is a function of (key, site, row, column), so that it is never stored."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcacl_fast import _kernels
from wcacl_fast.ops import native
from wcacl_fast.ops.compiled import Compiled
from wcacl_fast.ops.first_order import first_order_only

_WORD = 0xFFFFFFFF
_CPU = torch.device("cpu")


class Dropout(NamedTuple):
    p: float
    key: Tensor  # int64, 0-dim, on the activations' device. It must not change before the backward pass.
    site: int  # tells apart the places that share a key


NO_DROPOUT = (0.0, None, 0)  # an op takes a Dropout's three fields, or these


def mask_argument(p: float, key: Tensor | None, site: int) -> tuple[float, int, int]:
    """A CPU kernel's `Mask`."""
    return p, 0 if key is None else native.address(key, "the dropout key", (), torch.int64, _CPU), site


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit words, held in int64. The same as `mix` in csrc/ops/dropout.h."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


def dropout_factors(dropout: Dropout, rows: Tensor, columns: Tensor) -> Tensor:
    """int64 numbers of rows [...] and columns [..., C] -> fp32 [..., C]: 0 if dropped, else 1 / (1 - p)."""
    low = _mix((dropout.key & _WORD) ^ 0x9E3779B9)
    high = _mix(low ^ ((dropout.key >> 32) & _WORD))
    stream = _mix((high + dropout.site) & _WORD)
    row_words = _mix(_mix((rows + stream) & _WORD) ^ low)
    bits = _mix((row_words[..., None] + _mix(columns)) & _WORD)
    return (bits >= int(dropout.p * 2**32)).float() / (1 - dropout.p)


def dropout_reference(x: Tensor, dropout: Dropout | None) -> Tensor:
    """x [T, H] -> [T, H]."""
    if dropout is None:
        return x
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (x * dropout_factors(dropout, rows, columns)).to(x.dtype)


def dropout(x: Tensor, dropout: Dropout | None) -> Tensor:
    """x [T, H] -> [T, H]."""
    if dropout is None:
        return x
    if native.has_cpu_kernel(x):
        return _Dropout.apply(x.contiguous(), dropout)
    return _GPU(x, dropout)


@native.register(fake=lambda x, *_: torch.empty_like(x))
def _dropout(x: Tensor, p: float, key: Tensor, site: int) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    matrices = native.addresses(x, x.shape, x=x, out=out)
    native.run_on_cpu(_kernels.dropout, x.dtype, rows, width, mask_argument(p, key, site), *matrices)
    return out


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dropout: Dropout) -> Tensor:
        ctx.dropout = dropout
        return _dropout(x, *dropout)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return _dropout(grad.contiguous(), *ctx.dropout), None


_GPU = Compiled("dropout", dropout_reference)
