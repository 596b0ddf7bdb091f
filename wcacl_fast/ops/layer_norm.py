"""The end of every transformer sub-layer: bias, dropout, residual and LayerNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast import _kernels
from wcacl_fast.ops import native
from wcacl_fast.ops.compiled import Compiled
from wcacl_fast.ops.dropout import NO_DROPOUT, Dropout, dropout_reference, mask_argument
from wcacl_fast.ops.first_order import first_order_only


def residual_layer_norm_reference(
    x: Tensor,
    bias: Tensor,
    residual: Tensor,
    weight: Tensor,
    shift: Tensor,
    eps: float,
    dropout: Dropout | None,
) -> Tensor:
    """x, residual [T, H]; bias, weight, shift [H] -> LayerNorm(dropout(x + bias) + residual) [T, H]."""
    total = dropout_reference(x.float() + bias.float(), dropout) + residual.float()
    return F.layer_norm(total, total.shape[1:], weight.float(), shift.float(), eps).to(x.dtype)


def residual_layer_norm(
    x: Tensor,
    bias: Tensor,
    residual: Tensor,
    weight: Tensor,
    shift: Tensor,
    eps: float,
    dropout: Dropout | None,
) -> Tensor:
    """x, residual [T, H]; bias, weight, shift [H] -> LayerNorm(dropout(x + bias) + residual) [T, H]."""
    if native.has_cpu_kernel(x):
        tensors = x.contiguous(), bias, residual.contiguous(), weight, shift
        if not torch.is_grad_enabled():
            return _residual_layer_norm(tensors[0], False, *tensors[1:], eps, *(dropout or NO_DROPOUT))[0]
        return _ResidualLayerNorm.apply(*tensors, eps, dropout or NO_DROPOUT)
    return _GPU(x, bias, residual, weight, shift, eps, dropout)


def _forward_outputs(x: Tensor, for_backward: bool, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    """The result; and, for the backward pass, the rows before weight and shift, and 1 / their deviation."""
    rows = x.shape[0] if for_backward else 0
    return torch.empty_like(x), x.new_empty(rows, x.shape[1]), x.new_empty(rows, dtype=torch.float32)


@native.register(fake=_forward_outputs)
def _residual_layer_norm(
    x: Tensor,
    for_backward: bool,
    bias: Tensor,
    residual: Tensor,
    weight: Tensor,
    shift: Tensor,
    eps: float,
    p: float,
    key: Tensor | None,
    site: int,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = x.shape
    out, normed, inverse_std = _forward_outputs(x, for_backward)
    matrices = native.addresses(x, x.shape, x=x, residual=residual)
    vectors = native.addresses(x, (width,), bias=bias, weight=weight, shift=shift)
    saved = (normed.data_ptr(), inverse_std.data_ptr()) if for_backward else (0, 0)
    arguments = mask_argument(p, key, site), eps, *matrices, *vectors, out.data_ptr(), *saved, 0
    native.run_on_cpu(_kernels.layer_norm, x.dtype, rows, width, *arguments)
    return out, normed, inverse_std


def _backward_outputs(grad: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, of the residual, and of bias, weight and shift together."""
    return torch.empty_like(grad), torch.empty_like(grad), grad.new_empty(3, grad.shape[1])


@native.register(fake=_backward_outputs)
def _residual_layer_norm_backward(
    grad: Tensor, normed: Tensor, inverse_std: Tensor, weight: Tensor, p: float, key: Tensor | None, site: int
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = grad.shape
    grads = _backward_outputs(grad)
    inputs = (
        *native.addresses(grad, grad.shape, grad=grad, normed=normed),
        native.address(inverse_std, "inverse_std", (rows,), torch.float32, grad.device),
        *native.addresses(grad, (width,), weight=weight),
    )
    arguments = mask_argument(p, key, site), *inputs, *map(Tensor.data_ptr, grads), 0
    native.run_on_cpu(_kernels.layer_norm_backward, grad.dtype, rows, width, *arguments)
    return grads


class _ResidualLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor,
        residual: Tensor,
        weight: Tensor,
        shift: Tensor,
        eps: float,
        dropout: tuple,
    ) -> Tensor:
        out, *saved = _residual_layer_norm(x, True, bias, residual, weight, shift, eps, *dropout)
        ctx.save_for_backward(*saved, weight)
        ctx.dropout = dropout
        return out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple:
        arguments = grad.contiguous(), *ctx.saved_tensors, *ctx.dropout
        grad_x, grad_residual, of_vectors = _residual_layer_norm_backward(*arguments)
        grad_bias, grad_weight, grad_shift = of_vectors
        return grad_x, grad_bias, grad_residual, grad_weight, grad_shift, None, None


_GPU = Compiled("LayerNorm", residual_layer_norm_reference)
