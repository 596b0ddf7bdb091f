"""The steps of `reference` on a GPU: its int8 tensor cores, between compiled kernels."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast.ops.compiled import Compiled
from wcacl_fast.ops.dispatch import FastPath, Random
from wcacl_fast.ops.int8 import reference
from wcacl_fast.ops.int8.reference import Quantised

_MULTIPLE = 32  # cuBLAS wants more than 16 rows, and multiples of 8; it is fastest at multiples of 16


def peaks(x: Tensor) -> Tensor:
    return _PEAKS(x.detach())


def rows(x: Tensor, *both_peaks: Tensor) -> Quantised:
    if both_peaks:
        x = reference.rotated(_SMOOTHED(x.detach(), *both_peaks))  # in bf16, on tensor cores too
    return _ROWS(x.detach())


def turned(x: Tensor, other_peaks: Tensor) -> Tensor:
    return reference.turned(x.detach(), other_peaks)


def columns(x: Tensor, peaks: Tensor) -> Quantised:
    return _COLUMNS(x.detach(), peaks)


def multiply(a: Quantised, b: Quantised, out: Tensor, add: bool = False) -> Tensor:
    sums = _PRODUCT.pick(out)(a[0], b[0])
    # The scales go in as matrices, so that a new number of rows is no new kernel.
    _RESCALED(sums, a[1][:, None], b[1], out.detach(), add)
    return out


def _rescale_into(sums: Tensor, row_scales: Tensor, column_scales: Tensor, out: Tensor, add: bool) -> None:
    result = reference.rescaled(sums, row_scales[:, 0], column_scales)
    out.copy_(out + result if add else result)


def _tensor_core_product(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(_padded(a), _padded(b).T)[: len(a), : len(b)].contiguous()


def _padded(x: Tensor) -> Tensor:
    below, beside = (-size % _MULTIPLE for size in x.shape)
    return F.pad(x, (0, beside, 0, below)) if below or beside else x


def _examples(random: Random) -> Iterator[tuple]:
    """Large values, on which a product with 16-bit partial sums would saturate."""
    for lines, depth, others in (1, 5, 3), (40, 128, 96), (77, 333, 50):
        yield tuple((100 * random(size, depth)).clamp(-127, 127).to(torch.int8) for size in (lines, others))


_PEAKS = Compiled("int8 peaks", reference.peaks)
_SMOOTHED = Compiled("int8 smoothing", reference.smoothed)
_ROWS = Compiled("int8 rows", reference.rounded_rows)
_COLUMNS = Compiled("int8 columns", reference.columns)
_RESCALED = Compiled("int8 rescaling", _rescale_into)
_PRODUCT = FastPath(
    "int8 product",
    _tensor_core_product,
    reference.integer_product,
    _examples,
    per_dtype=False,
    on_demand=True,
)
