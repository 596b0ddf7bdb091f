"""Bias and exact (erf) GELU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast import _kernels
from wcacl_fast.ops import native
from wcacl_fast.ops.compiled import Compiled
from wcacl_fast.ops.first_order import first_order_only


def bias_gelu_reference(x: Tensor, bias: Tensor) -> Tensor:
    """x [T, F], bias [F] -> GELU(x + bias) [T, F]."""
    return F.gelu(x.float() + bias.float()).to(x.dtype)


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """x [T, F], bias [F] -> GELU(x + bias) [T, F]."""
    if native.has_cpu_kernel(x):
        return (_BiasGelu.apply if torch.is_grad_enabled() else _bias_gelu)(x.contiguous(), bias)
    return _GPU(x, bias)


@native.register(fake=lambda x, bias: torch.empty_like(x))
def _bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    inputs = native.addresses(x, x.shape, x=x) + native.addresses(x, (width,), bias=bias)
    native.run_on_cpu(_kernels.gelu, x.dtype, rows, width, *inputs, out.data_ptr())
    return out


@native.register(fake=lambda grad, x, bias: (torch.empty_like(x), torch.empty_like(bias)))
def _bias_gelu_backward(grad: Tensor, x: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    grads = torch.empty_like(x), torch.empty_like(bias)
    inputs = native.addresses(x, x.shape, grad=grad, x=x) + native.addresses(x, (width,), bias=bias)
    native.run_on_cpu(_kernels.gelu_backward, x.dtype, rows, width, *inputs, *map(Tensor.data_ptr, grads))
    return grads


class _BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, bias)
        return _bias_gelu(x, bias)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return _bias_gelu_backward(grad.contiguous(), *ctx.saved_tensors)


_GPU = Compiled("bias and GELU", bias_gelu_reference)
