"""A linear layer without its bias."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcacl_fast.ops import mode
from wcacl_fast.ops.first_order import first_order_only
from wcacl_fast.ops.in_place import Ledger, ledger_for
from wcacl_fast.ops.product import library_for, product, product_in_few_shapes, weight_gradient
from wcacl_fast.ops.sampled import Sample

Linear = Callable[..., Tensor]  # `linear`, in any precision


class Products(NamedTuple):
    """The three of a linear layer, in one precision and outside autograd."""

    output: Callable[[Tensor, Tensor], Tensor]  # of x and the weight
    input_gradient: Callable[[Tensor, Tensor], Tensor]  # of the output's gradient and the weight
    # Of that gradient, x and the weight. With a ledger it may add to `weight.grad`, and then gives None.
    weight_gradient: Callable[[Tensor, Tensor, Tensor, Ledger | None], Tensor | None]


def linear_reference(x: Tensor, weight: Tensor) -> Tensor:
    """x [T, K], weight [N, K] -> [T, N]."""
    return x @ weight.T


def linear(x: Tensor, weight: Tensor, sample: Sample | None = None) -> Tensor:
    """x [T, K], weight [N, K] -> [T, N]. With a `sample`, the backward pass takes only its rows."""
    if not sample and (mode.kernels() == mode.REFERENCE or torch.compiler.is_dynamo_compiling()):
        return linear_reference(x, weight)
    if not torch.is_grad_enabled():
        return product_in_few_shapes(x, weight)
    return LinearBy.apply(_FLOATS, x, weight, sample)


def _weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, ledger: Ledger | None) -> Tensor | None:
    if not ledger or library_for(x) == "onednn":  # which cannot add in place
        return weight_gradient(grad, x, weight)
    out, add = ledger.claim(weight)
    out.addmm_(grad.T, x, beta=int(add))
    return None


_FLOATS = Products(product, lambda grad, weight: product(grad, weight.T), _weight_gradient)


class LinearBy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: Products, x: Tensor, weight: Tensor, sample: Sample | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.products, ctx.sample, ctx.ledger = products, sample, ledger_for(weight)
        ctx.leaf = weight if ctx.ledger else None  # under recomputation, the saved tensor is a stand-in
        return products.output(x, weight)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None, None]:
        (x, weight), sample, grad_x, grad_weight = ctx.saved_tensors, ctx.sample, None, None
        grad = sample.kept(grad) if sample else grad
        if ctx.needs_input_grad[1]:
            grad_x = ctx.products.input_gradient(grad, weight)
            grad_x = sample.spread(grad_x) if sample else grad_x
        if ctx.needs_input_grad[2]:
            factors = sample.tokens(grad, x) if sample else (grad, x)
            grad_weight = ctx.products.weight_gradient(
                *factors, ctx.leaf if ctx.ledger else weight, ctx.ledger
            )
        return None, grad_x, grad_weight, None
