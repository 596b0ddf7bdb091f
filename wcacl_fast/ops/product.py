"""Matrix products, each by the code that is fastest at it on this CPU."""

import functools
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast import _kernels
from wcacl_fast.ops import native

Library = Literal["torch", "onednn", "ours"]

_LEAST_SIZE = 512  # of each dimension. Below it, copying the factors costs our kernel more than it gains
MOST_THREADS = 8  # it was written for laptops, and shares one copy of a factor among all threads


@functools.cache
def _fastest_in_fp32() -> Library:
    """PyTorch gives fp32 to MKL, which leaves AMD's AVX-512 unused, and with AVX2 suffers on shared cores.

    No timing decides this: the libraries round differently, and a resumed run has to choose as before.
    """
    if not (torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]):
        return "torch"
    vectors = torch.backends.cpu.get_cpu_capability()
    if vectors == "AVX512" and torch.backends.mkldnn.is_available():
        return "onednn"
    return "ours" if vectors == "AVX2" and native.instruction_set() == "avx2" else "torch"


def library_for(x: Tensor) -> Library:
    return _fastest_in_fp32() if x.is_cpu and x.dtype == torch.float32 else "torch"


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x [T, K], weight [N, K] -> [T, N], outside autograd."""
    if library_for(x) == "onednn":
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return _times(x, weight.T)


def product_in_few_shapes(x: Tensor, weight: Tensor) -> Tensor:
    """`product`. oneDNN keeps most of a megabyte for every shape, so for it the rows are filled up."""
    if not (x.is_cpu and (x.dtype == torch.bfloat16 or library_for(x) == "onednn")):
        return product(x, weight)
    rows = x.shape[0]
    spare = -rows % min(max(1 << rows.bit_length() >> 3, 8), 128)
    return product(F.pad(x, (0, 0, 0, spare)), weight)[:rows] if spare else product(x, weight)


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """grad [T, N], x [T, K] -> [N, K]."""
    if library_for(x) == "onednn":
        return torch.mkldnn_linear_backward_weights(grad.to_mkldnn(), x.to_mkldnn(), weight, False)[0]
    return _times(grad.T, x)


def weight_gradient_into(out: Tensor, grad: Tensor, x: Tensor, add: bool) -> None:
    """`weight_gradient`, written to `out` or added to it. oneDNN cannot do that."""
    if _suits_ours(grad.T, x):
        _product(grad.T, x, out, add)
    else:
        out.addmm_(grad.T, x, beta=int(add))


def _times(a: Tensor, b: Tensor) -> Tensor:
    if not _suits_ours(a, b):
        return a @ b
    _product(a, b, out := a.new_empty(len(a), b.shape[1]), False)
    return out


def _suits_ours(a: Tensor, b: Tensor) -> bool:
    return (
        library_for(a) == "ours"
        and native.has_cpu_kernel(a)
        and min(*a.shape, *b.shape) >= _LEAST_SIZE
        and torch.get_num_threads() <= MOST_THREADS
    )


@native.register(fake=lambda *_: None, mutates=("out",))
def _product(a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    run_product(_kernels.product, a, b, out, add)


def run_product(kernel: Callable[..., None], a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
    """a [M, K] and b [K, N], in any layout; out [M, N]."""
    fit = a.ndim == b.ndim == 2 and a.shape[1] == len(b) and a.numel() and b.numel()
    if not (fit and a.dtype == b.dtype == torch.float32):
        raise ValueError(
            f"a and b must be fp32 [M, K] and [K, N], not {native.describe(a)} and {native.describe(b)}"
        )
    target = native.address(out, "out", (len(a), b.shape[1]), a.dtype, a.device)
    factors = ((x.data_ptr(), *x.stride()) for x in (a, b))
    native.run_on_cpu(kernel, a.dtype, *a.shape, b.shape[1], *factors, target, add)
