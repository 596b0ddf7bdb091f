"""Matrix products, each by the code that is fastest at it on this CPU."""

import functools
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Library = Literal["torch", "onednn"]


@functools.cache
def _fastest_in_fp32() -> Library:
    """PyTorch gives fp32 to MKL, which leaves AMD's AVX-512 unused.

    No timing decides this: the libraries round differently, and a resumed run has to choose as before.
    """
    mkl_on_amd = torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "onednn" if mkl_on_amd and is_wide and torch.backends.mkldnn.is_available() else "torch"


def library_for(x: Tensor) -> Library:
    return _fastest_in_fp32() if x.is_cpu and x.dtype == torch.float32 else "torch"


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x [T, K], weight [N, K] -> [T, N], outside autograd."""
    if library_for(x) == "onednn":
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return x @ weight.T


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
    return grad.T @ x
