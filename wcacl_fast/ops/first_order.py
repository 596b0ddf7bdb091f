"""Autograd cannot see into a kernel, and would take the second derivative through one to be zero."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For the `backward` of an autograd.Function, under `@staticmethod`.

    PyTorch's `once_differentiable` is silent unless the incoming gradient itself requires one.
    """

    @functools.wraps(backward)
    def guarded(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():  # in a backward pass, only under create_graph=True
            raise RuntimeError(
                "The kernels of wcacl-fast have no second derivative, so create_graph=True cannot pass "
                "through them. Set WCACL_KERNELS=reference to use plain PyTorch."
            )
        return backward(ctx, *grads)

    return guarded
