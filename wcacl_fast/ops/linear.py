"""A linear layer without its bias."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wcacl_fast.ops import mode
from wcacl_fast.ops.first_order import first_order_only
from wcacl_fast.ops.in_place import ledger_for
from wcacl_fast.ops.product import library_for, product, product_in_few_shapes, weight_gradient

Linear = Callable[[Tensor, Tensor], Tensor]  # `linear`, in any precision


def linear_reference(x: Tensor, weight: Tensor) -> Tensor:
    """x [T, K], weight [N, K] -> [T, N]."""
    return x @ weight.T


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [T, K], weight [N, K] -> [T, N]."""
    if mode.kernels() == mode.REFERENCE or torch.compiler.is_dynamo_compiling():
        return linear_reference(x, weight)
    return _Linear.apply(x, weight) if torch.is_grad_enabled() else product_in_few_shapes(x, weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.ledger = None if library_for(x) == "onednn" else ledger_for(weight)  # oneDNN cannot add in place
        ctx.leaf = weight if ctx.ledger else None  # under recomputation, the saved tensor is a stand-in
        return product(x, weight)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = product(grad, weight.T) if ctx.needs_input_grad[0] else None
        if ctx.ledger:
            ctx.leaf.grad.addmm_(grad.T, x, beta=int(not ctx.ledger.claim(ctx.leaf)))
            return grad_x, None
        return grad_x, weight_gradient(grad, x, weight) if ctx.needs_input_grad[1] else None
