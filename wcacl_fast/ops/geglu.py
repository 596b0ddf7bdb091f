"""ModernBERT's gated activation, with the exact (erf) GELU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast import _kernels
from wcacl_fast.ops import native
from wcacl_fast.ops.compiled import Compiled
from wcacl_fast.ops.first_order import first_order_only


def geglu_reference(x: Tensor) -> Tensor:
    """x [T, 2F], whose columns are input|gate -> GELU(input) * gate [T, F]."""
    inputs, gate = x.float().chunk(2, 1)
    return (F.gelu(inputs) * gate).to(x.dtype)


def geglu(x: Tensor) -> Tensor:
    """x [T, 2F], whose columns are input|gate -> GELU(input) * gate [T, F]."""
    if native.has_cpu_kernel(x):
        return _GeGlu.apply(x.contiguous())
    return _GPU(x)


def _output(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // 2)


@native.register(fake=_output)
def _geglu(x: Tensor) -> Tensor:
    out = _output(x)
    rows, width = out.shape
    inputs = native.addresses(x, (rows, 2 * width), x=x)
    native.run_on_cpu(_kernels.geglu, x.dtype, rows, width, *inputs, out.data_ptr())
    return out


@native.register(fake=lambda grad, x: torch.empty_like(x))
def _geglu_backward(grad: Tensor, x: Tensor) -> Tensor:
    rows, width = grad.shape
    grad_x = torch.empty_like(x)
    inputs = native.addresses(x, grad.shape, grad=grad) + native.addresses(x, (rows, 2 * width), x=x)
    native.run_on_cpu(_kernels.geglu_backward, x.dtype, rows, width, *inputs, grad_x.data_ptr())
    return grad_x


class _GeGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _geglu(x)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _geglu_backward(grad.contiguous(), *ctx.saved_tensors)


_GPU = Compiled("GeGLU", geglu_reference)
