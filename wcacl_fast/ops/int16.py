"""A linear layer whose matrix products are computed in 16-bit integers, for CPUs that have no bf16.

The depth of a product is cut into parts. Within a part, each line of either factor is scaled to the same
Euclidean length and rounded, so that no sum can overflow. That leaves about 11 bits, where bf16 has 8.
"""

import torch
from torch import Tensor

from wcacl_fast import _kernels
from wcacl_fast.ops import native
from wcacl_fast.ops.in_place import Ledger
from wcacl_fast.ops.linear import LinearBy, Products, linear
from wcacl_fast.ops.sampled import Sample

_MOST_DEPTH, _LENGTH, _LEAST_SQUARE = 768, 32760, 1e-30  # as in csrc/ops/cpu/int16_panels.h


def product_reference(a: Tensor, b: Tensor) -> Tensor:
    """a [M, K], b [K, N] -> fp32 [M, N]."""
    parts = -(-len(b) // _MOST_DEPTH)
    depth = -(-len(b) // (16 * parts)) * 16
    left, right = (torch.cat([_rounded(part) for part in x.split(depth, 1)], 1) for x in (a, b.T))
    return left @ right.T


def _rounded(lines: Tensor) -> Tensor:
    scales = (lines.float().square().sum(1, keepdim=True) + _LEAST_SQUARE).sqrt() / _LENGTH
    return (lines / scales).round() * scales


def product_into(out: Tensor, a: Tensor, b: Tensor, add: bool = False) -> Tensor:
    """Writes a [M, K] times b [K, N] to `out`, or adds it."""
    if out.dtype != torch.float32:
        result = product_into(torch.empty_like(out, dtype=torch.float32), a.float(), b.float())
    elif native.has_cpu_kernel(out):
        a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
        _run_kernel(a, b, out, add)
        return out
    else:
        result = product_reference(a, b)
    return out.add_(result) if add else out.copy_(result)


def _run_kernel(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    fit = a.ndim == b.ndim == 2 and a.shape[1] == len(b) and a.numel() and b.numel()
    if not (fit and a.dtype == b.dtype == torch.float32):
        raise ValueError(
            f"a and b must be fp32 [M, K] and [K, N], not {native.describe(a)} and {native.describe(b)}"
        )
    target = native.address(out, "out", (len(a), b.shape[1]), a.dtype, a.device)
    factors = ((x.data_ptr(), *x.stride()) for x in (a, b))
    native.run_on_cpu(_kernels.int16_product, a.dtype, *a.shape, b.shape[1], *factors, target, add)


def int16_linear(x: Tensor, weight: Tensor, sample: Sample | None = None) -> Tensor:
    """x [T, K], weight [N, K] -> [T, N]. No row's result depends on another row."""
    if not x.is_cpu:  # a GPU has no such products, and may yet be given a run that began on a CPU
        return linear(x, weight, sample)
    return LinearBy.apply(_PRODUCTS, x, weight, sample)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return product_into(a.new_empty(len(a), b.shape[1]), a, b)


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, ledger: Ledger | None) -> Tensor | None:
    if not ledger:
        return _product(grad.T, x)
    out, add = ledger.claim(weight)
    product_into(out, grad.T, x, add)
    return None


_PRODUCTS = Products(lambda x, weight: _product(x, weight.T), _product, _weight_gradient)
