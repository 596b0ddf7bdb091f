"""LayerNorm for encoders that norm before each sub-layer, and add its result to a residual stream.

The stream is fp32 whatever the weights are, as under autocast: it grows from layer to layer, and in 16 bits
the later layers' additions would be rounded away. The backward pass keeps no copy of it on a CPU.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast import _kernels
from wcacl_fast.ops import native
from wcacl_fast.ops.compiled import Compiled
from wcacl_fast.ops.dropout import NO_DROPOUT, Dropout, dropout_reference, mask_argument
from wcacl_fast.ops.first_order import first_order_only


def layer_norm_reference(stream: Tensor, weight: Tensor, shift: Tensor | None, eps: float) -> Tensor:
    fp32_shift = None if shift is None else shift.float()
    return F.layer_norm(stream.float(), stream.shape[1:], weight.float(), fp32_shift, eps).to(weight.dtype)


def add_layer_norm_reference(
    x: Tensor,
    bias: Tensor | None,
    stream: Tensor,
    weight: Tensor,
    shift: Tensor | None,
    eps: float,
    dropout: Dropout | None,
) -> tuple[Tensor, Tensor]:
    total = dropout_reference(x.float() if bias is None else x.float() + bias, dropout) + stream
    return total, layer_norm_reference(total, weight, shift, eps)


def layer_norm(stream: Tensor, weight: Tensor, shift: Tensor | None, eps: float) -> Tensor:
    """stream [T, H] in any dtype; weight, shift [H] -> LayerNorm(stream) [T, H] in the dtype of `weight`."""
    if native.has_cpu_kernel(weight):
        tensors = None, None, stream.float().contiguous(), weight, shift
        return _StreamLayerNorm.apply(*tensors, eps, NO_DROPOUT, torch.is_grad_enabled())[1]
    return _GPU_ALONE(stream, weight, shift, eps)


def add_layer_norm(
    x: Tensor,
    bias: Tensor | None,
    stream: Tensor,
    weight: Tensor,
    shift: Tensor | None,
    eps: float,
    dropout: Dropout | None,
) -> tuple[Tensor, Tensor]:
    """x, stream [T, H]; bias, weight, shift [H] -> the new stream, and its LayerNorm: [T, H] each.

    The new stream is dropout(x + bias) + stream, in fp32. The old one may have any dtype. All else has that
    of `weight`.
    """
    if native.has_cpu_kernel(weight):
        tensors = x.contiguous(), bias, stream.float().contiguous(), weight, shift
        return _StreamLayerNorm.apply(*tensors, eps, dropout or NO_DROPOUT, torch.is_grad_enabled())
    return _GPU(x, bias, stream.float(), weight, shift, eps, dropout)


def _forward_outputs(
    stream: Tensor, weight: Tensor, x: Tensor | None, for_backward: bool, *_: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the rows before weight and shift, 1 / their deviation, and the new stream.

    One that is not needed is empty, which the kernel sees as a null pointer.
    """
    rows, width = stream.shape
    saved, summed = rows if for_backward else 0, 0 if x is None else rows
    out, normed = weight.new_empty(rows, width), weight.new_empty(saved, width)
    return out, normed, stream.new_empty(saved), stream.new_empty(summed, width)


@native.register(fake=_forward_outputs)
def _stream_layer_norm(
    stream: Tensor,
    weight: Tensor,
    x: Tensor | None,
    for_backward: bool,
    bias: Tensor | None,
    shift: Tensor | None,
    eps: float,
    p: float,
    key: Tensor | None,
    site: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, width = stream.shape
    outputs = _forward_outputs(stream, weight, x, for_backward)
    inputs = (
        *native.addresses(weight, stream.shape, x=x),
        native.address(stream, "stream", stream.shape, torch.float32, weight.device),
        *native.addresses(weight, (width,), bias=bias, weight=weight, shift=shift),
    )
    arguments = mask_argument(p, key, site), eps, *inputs, *map(Tensor.data_ptr, outputs)
    native.run_on_cpu(_kernels.stream_layer_norm, weight.dtype, rows, width, *arguments)
    return outputs


def _backward_outputs(grad: Tensor, has_branch: bool, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, of the stream, and of bias, weight and shift together."""
    rows, width = grad.shape
    grad_x = grad.new_empty(rows if has_branch else 0, width)
    return grad_x, torch.empty_like(grad, dtype=torch.float32), grad.new_empty(3, width)


@native.register(fake=_backward_outputs)
def _stream_layer_norm_backward(
    grad: Tensor,
    has_branch: bool,
    grad_total: Tensor | None,
    normed: Tensor,
    inverse_std: Tensor,
    weight: Tensor,
    p: float,
    key: Tensor | None,
    site: int,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = grad.shape
    grads = _backward_outputs(grad, has_branch)
    inputs = (
        *native.addresses(weight, grad.shape, grad=grad, normed=normed),
        native.address(inverse_std, "inverse_std", (rows,), torch.float32, grad.device),
        *native.addresses(weight, (width,), weight=weight),
    )
    passing = native.address(grad_total, "grad_total", grad.shape, torch.float32, grad.device)
    arguments = mask_argument(p, key, site), *inputs, *map(Tensor.data_ptr, grads), passing
    native.run_on_cpu(_kernels.stream_layer_norm_backward, grad.dtype, rows, width, *arguments)
    return grads


class _StreamLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor | None,
        bias: Tensor | None,
        stream: Tensor,
        weight: Tensor,
        shift: Tensor | None,
        eps: float,
        dropout: tuple,
        for_backward: bool,
    ) -> tuple[Tensor, Tensor]:
        out, *saved, total = _stream_layer_norm(stream, weight, x, for_backward, bias, shift, eps, *dropout)
        ctx.save_for_backward(*saved, weight)
        ctx.has_branch, ctx.dropout = x is not None, dropout
        return total, out

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_total: Tensor, grad: Tensor) -> tuple:
        passing = grad_total.contiguous() if ctx.has_branch else None
        grad_x, grad_stream, (grad_bias, grad_weight, grad_shift) = _stream_layer_norm_backward(
            grad.contiguous(), ctx.has_branch, passing, *ctx.saved_tensors, *ctx.dropout
        )
        grads = grad_x, grad_bias, grad_stream, grad_weight, grad_shift, None, None, None
        return tuple(x if needed else None for x, needed in zip(grads, ctx.needs_input_grad, strict=True))


_GPU = Compiled("sum and LayerNorm", add_layer_norm_reference)
_GPU_ALONE = Compiled("plain LayerNorm", layer_norm_reference)
