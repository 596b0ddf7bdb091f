"""A linear layer without its bias, each of its three products on the library that is fastest at it."""

import functools
from typing import Any

import torch
from torch import Tensor

from wcacl_fast.ops import mode
from wcacl_fast.ops.first_order import first_order_only
from wcacl_fast.ops.in_place import ledger_for


def linear_reference(x: Tensor, weight: Tensor) -> Tensor:
    """x [T, K], weight [N, K] -> [T, N]."""
    return x @ weight.T


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [T, K], weight [N, K] -> [T, N]."""
    if mode.kernels() == mode.REFERENCE:
        return linear_reference(x, weight)
    return _Linear.apply(x, weight) if torch.is_grad_enabled() else product(x, weight)


@functools.cache
def _mkl_is_slow() -> bool:
    """PyTorch gives fp32 to MKL, which leaves AMD's AVX-512 unused. oneDNN is then twice as fast.

    No timing decides this: the two round differently, and a resumed run has to choose as before.
    """
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
    )


def _prefers_onednn(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and _mkl_is_slow()


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`linear`, outside autograd."""
    if _prefers_onednn(x):
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return linear_reference(x, weight)


def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """grad [T, N], x [T, K] -> [N, K]."""
    if _prefers_onednn(x):
        return torch.mkldnn_linear_backward_weights(grad.to_mkldnn(), x.to_mkldnn(), weight, False)[0]
    return grad.T @ x


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.ledger = None if _prefers_onednn(x) else ledger_for(weight)
        ctx.leaf = weight if ctx.ledger else None  # under recomputation, the saved tensor is a stand-in
        return product(x, weight)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = product(grad, weight.T) if ctx.needs_input_grad[0] else None
        if ctx.ledger:
            ctx.leaf.grad.addmm_(grad.T, x, beta=0 if ctx.ledger.claim(ctx.leaf) else 1)
            return grad_x, None
        return grad_x, weight_gradient(grad, x, weight) if ctx.needs_input_grad[1] else None
