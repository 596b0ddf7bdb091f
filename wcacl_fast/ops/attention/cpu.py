"""Our CPU kernel. It saves only its inputs for the backward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcacl_fast import _kernels
from wcacl_fast.ops import native
from wcacl_fast.ops.attention.positions import (
    Disentangled,
    DistanceBias,
    Positions,
    Rotary,
    check_reach,
    scale_factor,
)
from wcacl_fast.ops.dropout import NO_DROPOUT, Dropout, mask_argument
from wcacl_fast.ops.first_order import first_order_only


class _Inputs(NamedTuple):
    """Either `tokens` is qkv and `first` is None, or `tokens` is kv and `first` is q."""

    offsets: Tensor
    tokens: Tensor
    first: Tensor | None
    bias: Tensor | None
    distance_bias: Tensor | None = None
    relative_keys: Tensor | None = None
    relative_queries: Tensor | None = None
    relative_index: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.tokens.shape[0], self.tokens.shape[1] // 3) if self.first is None else self.first.shape


_LEARNT = slice(1, 7)  # the inputs that get a gradient


def attend(
    tokens: Tensor,
    first: Tensor | None,
    bias: Tensor | None,
    offsets: Tensor,
    heads: int,
    dropout: Dropout | None,
    window: int | None,
    positions: Positions | None,
) -> Tensor:
    inputs = _Inputs(offsets, tokens.contiguous(), _dense(first), bias)
    match positions:
        case Rotary(cos, sin):
            inputs = inputs._replace(cos=cos, sin=sin)
        case DistanceBias(table):
            inputs = inputs._replace(distance_bias=table.float().contiguous())
        case Disentangled(keys, queries, index, _):
            inputs = inputs._replace(
                relative_keys=_dense(keys), relative_queries=_dense(queries), relative_index=index
            )
    options = heads, window, scale_factor(positions), *(dropout or NO_DROPOUT)
    return _Attention.apply(options, *inputs) if torch.is_grad_enabled() else _attention(inputs, *options)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _packing(x: _Inputs, heads: int) -> tuple:
    """The kernel's `Packing`, and the addresses of its q, kv and bias."""
    rows, sequences, head_size = x.tokens.shape[0], x.offsets.shape[0] - 1, x.output_shape[1] // heads
    width, dtype, device = heads * head_size, x.tokens.dtype, x.tokens.device
    if sequences < 0:
        raise ValueError("offsets must not be empty")
    if x.first is None:
        q = kv = native.address(x.tokens, "qkv", (rows, 3 * width), dtype, device)
    else:
        q = native.address(x.first, "q", (sequences, width), dtype, device)
        kv = native.address(x.tokens, "kv", (rows, 2 * width), dtype, device)
    starts = native.address(x.offsets, "offsets", (sequences + 1,), torch.int32, device)
    packing = starts, sequences, rows, heads, head_size, x.first is not None
    return packing, q, kv, native.address(x.bias, "bias", (3 * width,), dtype, device)


def _positions(x: _Inputs, heads: int, window: int | None, factor: int) -> tuple[int, ...]:
    """The kernel's `Positions`."""
    tokens, width, device = x.tokens.shape[0], x.output_shape[1], x.tokens.device
    by_distance = x.relative_index if x.distance_bias is None else x.distance_bias
    distances = 0 if by_distance is None else by_distance.shape[-1]
    if by_distance is not None:
        check_reach(distances, max(x.offsets.diff().tolist(), default=0))
    rows = max(
        (len(table) for table in (x.relative_keys, x.relative_queries) if table is not None), default=0
    )
    index = x.relative_index
    is_used = x.relative_keys is not None or x.relative_queries is not None
    if is_used and (index is None or index.min() < 0 or index.max() >= rows):
        raise ValueError(f"index must name rows of the relative keys and queries, from 0 to {rows - 1}")
    angles = tokens, width // heads // 2
    return (
        tokens if window is None else window,
        factor,
        native.address(x.cos, "cos", angles, torch.float32, device),
        native.address(x.sin, "sin", angles, torch.float32, device),
        distances,
        native.address(x.distance_bias, "table", (heads, distances), torch.float32, device),
        native.address(index if is_used else None, "index", (distances,), torch.int32, device),
        rows,
        *native.addresses(x.tokens, (rows, width), keys=x.relative_keys, queries=x.relative_queries),
    )


def _output(inputs: Sequence, *_: object) -> Tensor:
    x = _Inputs(*inputs)
    return x.tokens.new_empty(x.output_shape)


@native.register(fake=_output)
def _attention(
    inputs: Sequence[Tensor | None],
    heads: int,
    window: int | None,
    factor: int,
    p: float,
    key: Tensor | None,
    site: int,
) -> Tensor:
    x, out = _Inputs._make(inputs), _output(inputs)
    packing, *addresses = _packing(x, heads)
    arguments = mask_argument(p, key, site), *addresses, out.data_ptr(), _positions(x, heads, window, factor)
    native.run_on_cpu(_kernels.attention, out.dtype, packing, *arguments)
    return out


def _gradients(grad: Tensor, inputs: Sequence, *_: object) -> list[Tensor]:
    """An empty one stands for that of an input that is None."""
    return [grad.new_empty(0) if x is None else torch.empty_like(x) for x in inputs[_LEARNT]]


@native.register(fake=_gradients)
def _attention_backward(
    grad: Tensor,
    inputs: Sequence[Tensor | None],
    heads: int,
    window: int | None,
    factor: int,
    p: float,
    key: Tensor | None,
    site: int,
) -> list[Tensor]:
    x, grads = _Inputs._make(inputs), _gradients(grad, inputs)
    packing, *addresses = _packing(x, heads)
    upstream = native.addresses(x.tokens, x.output_shape, grad=grad)
    tokens, first, bias, *tables = map(Tensor.data_ptr, grads)  # null where they are empty
    outputs = tokens if x.first is None else first, tokens, bias
    arguments = *upstream, *addresses, *outputs, _positions(x, heads, window, factor), *tables
    native.run_on_cpu(
        _kernels.attention_backward, grad.dtype, packing, mask_argument(p, key, site), *arguments
    )
    return grads


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: tuple, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.options = options
        return _attention(inputs, *options)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple:
        inputs = ctx.saved_tensors
        grads: list[Tensor | None] = [None] * len(inputs)
        grads[_LEARNT] = _attention_backward(grad.contiguous(), inputs, *ctx.options)
        return None, *(None if x is None else each for x, each in zip(inputs, grads, strict=True))
