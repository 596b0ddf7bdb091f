"""Multi-head self-attention over packed sequences.

Sequence s is rows offsets[s]:offsets[s + 1] (int32). None is empty, none is longer than `max_length`, and
together they cover all T rows. On a GPU, dropout draws from torch's generator, not from the key.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast import _kernels
from wcacl_fast.ops import native
from wcacl_fast.ops.dispatch import FastPath, Random, assert_same_effects
from wcacl_fast.ops.dropout import NO_DROPOUT, Dropout, dropout_factors, mask_argument
from wcacl_fast.ops.first_order import first_order_only


def _padded_rows(offsets: Tensor, max_length: int) -> tuple[Tensor, Tensor]:
    """The packed row at each place of a padded batch, and whether the place is real: [S, L] each."""
    rows = offsets[:-1, None] + torch.arange(max_length, device=offsets.device)
    ends = offsets[1:, None]
    return rows.minimum(ends - 1), rows < ends


def _unpad(padded: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    """[S, L, H] -> [T, H]."""
    rows = torch.arange(tokens, device=offsets.device, dtype=offsets.dtype)
    sequence = torch.searchsorted(offsets, rows, right=True) - 1
    return padded[sequence, rows - offsets[sequence]]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, rows: Tensor, real: Tensor, heads: int, dropout: Dropout | None
) -> Tensor:
    """q [S, Q, H] from packed rows [S, Q]; k, v [S, L, H]; real [S, L] -> [S, Q, H]."""
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    weights = scores.masked_fill(~real[:, None, None], -torch.inf).softmax(-1)
    if dropout is not None:
        mask_rows = rows[:, None] * heads + torch.arange(heads, device=q.device)[:, None]
        weights = weights * dropout_factors(dropout, mask_rows, weights.shape[-1])
    return (weights @ v).transpose(1, 2).flatten(2)


def attention_reference(
    qkv: Tensor, bias: Tensor, offsets: Tensor, heads: int, max_length: int, dropout: Dropout | None
) -> Tensor:
    """qkv [T, 3H], whose columns are q|k|v; bias [3H]; offsets [S + 1] -> [T, H]."""
    rows, real = _padded_rows(offsets, max_length)
    q, k, v = (qkv.float() + bias.float())[rows].chunk(3, -1)
    return _unpad(_attend(q, k, v, rows, real, heads, dropout), offsets, len(qkv)).to(qkv.dtype)


def first_token_attention_reference(
    q: Tensor, kv: Tensor, bias: Tensor, offsets: Tensor, heads: int, max_length: int, dropout: Dropout | None
) -> Tensor:
    """q [S, H], kv [T, 2H], bias [3H], offsets [S + 1] -> [S, H]: rows offsets[:-1] of `attention`."""
    rows, real = _padded_rows(offsets, max_length)
    width = q.shape[1]
    queries = (q.float() + bias[:width].float())[:, None]
    k, v = (kv.float() + bias[width:].float())[rows].chunk(2, -1)
    return _attend(queries, k, v, rows[:, :1], real, heads, dropout)[:, 0].to(q.dtype)


def attention(
    qkv: Tensor, bias: Tensor, offsets: Tensor, heads: int, max_length: int, dropout: Dropout | None
) -> Tensor:
    """qkv [T, 3H], whose columns are q|k|v; bias [3H]; offsets [S + 1] -> [T, H]."""
    if native.has_cpu_kernel(qkv):
        return _Attention.apply(qkv.contiguous(), None, bias, offsets, heads, dropout or NO_DROPOUT)
    return _GPU.pick(qkv)(qkv, bias, offsets, heads, max_length, dropout)


def first_token_attention(
    q: Tensor, kv: Tensor, bias: Tensor, offsets: Tensor, heads: int, max_length: int, dropout: Dropout | None
) -> Tensor:
    """q [S, H], kv [T, 2H], bias [3H], offsets [S + 1] -> [S, H]: rows offsets[:-1] of `attention`."""
    if native.has_cpu_kernel(q):
        return _Attention.apply(kv.contiguous(), q.contiguous(), bias, offsets, heads, dropout or NO_DROPOUT)
    return _GPU_FIRST_TOKEN.pick(q)(q, kv, bias, offsets, heads, max_length, dropout)


# One CPU op serves both: `tokens` is qkv and `first` is None, or `tokens` is kv and `first` is q.


def _inputs(tokens: Tensor, first: Tensor | None, bias: Tensor, offsets: Tensor, heads: int) -> tuple:
    """A CPU kernel's `Packing`, and the addresses of its q, kv and bias."""
    rows, sequences, head_size = tokens.shape[0], offsets.shape[0] - 1, bias.shape[0] // (3 * heads)
    width = heads * head_size
    if sequences < 0:
        raise ValueError("offsets must not be empty")
    if first is None:
        q = kv = native.address(tokens, "qkv", (rows, 3 * width), tokens.dtype, tokens.device)
    else:
        q = native.address(first, "q", (sequences, width), tokens.dtype, tokens.device)
        kv = native.address(tokens, "kv", (rows, 2 * width), tokens.dtype, tokens.device)
    starts = native.address(offsets, "offsets", (sequences + 1,), torch.int32, tokens.device)
    packing = starts, sequences, rows, heads, head_size, first is not None
    return packing, q, kv, *native.addresses(tokens, (3 * width,), bias=bias)


def _output_shape(tokens: Tensor, first: Tensor | None) -> tuple[int, ...]:
    return (tokens.shape[0], tokens.shape[1] // 3) if first is None else first.shape


@native.register(fake=lambda tokens, first, *_: tokens.new_empty(_output_shape(tokens, first)))
def _attention(
    tokens: Tensor,
    first: Tensor | None,
    bias: Tensor,
    offsets: Tensor,
    heads: int,
    p: float,
    key: Tensor | None,
    site: int,
) -> Tensor:
    packing, *inputs = _inputs(tokens, first, bias, offsets, heads)
    out = tokens.new_empty(_output_shape(tokens, first))
    arguments = packing, mask_argument(p, key, site), *inputs, out.data_ptr()
    native.run_on_cpu(_kernels.attention, tokens.dtype, *arguments)
    return out


def _gradients(
    grad: Tensor, tokens: Tensor, first: Tensor | None, bias: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        torch.empty_like(tokens),
        grad.new_empty(0 if first is None else first.shape),
        torch.empty_like(bias),
    )


@native.register(fake=_gradients)
def _attention_backward(
    grad: Tensor,
    tokens: Tensor,
    first: Tensor | None,
    bias: Tensor,
    offsets: Tensor,
    heads: int,
    p: float,
    key: Tensor | None,
    site: int,
) -> tuple[Tensor, Tensor, Tensor]:
    packing, *inputs = _inputs(tokens, first, bias, offsets, heads)
    upstream = native.addresses(tokens, _output_shape(tokens, first), grad=grad)
    grad_tokens, grad_first, grad_bias = _gradients(grad, tokens, first, bias)
    outputs = map(Tensor.data_ptr, (grad_tokens if first is None else grad_first, grad_tokens, grad_bias))
    arguments = packing, mask_argument(p, key, site), *upstream, *inputs, *outputs
    native.run_on_cpu(_kernels.attention_backward, tokens.dtype, *arguments)
    return grad_tokens, grad_first, grad_bias


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tokens: Tensor,
        first: Tensor | None,
        bias: Tensor,
        offsets: Tensor,
        heads: int,
        dropout: tuple,
    ) -> Tensor:
        ctx.save_for_backward(tokens, first, bias, offsets)
        ctx.options = heads, *dropout
        return _attention(tokens, first, bias, offsets, *ctx.options)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple:
        grad_tokens, grad_first, grad_bias = _attention_backward(
            grad.contiguous(), *ctx.saved_tensors, *ctx.options
        )
        return grad_tokens, grad_first if ctx.needs_input_grad[1] else None, grad_bias, None, None, None


def pads(device: torch.device, dtype: torch.dtype, head_size: int, relative: bool = False) -> bool:
    """Whether attention pads every sequence to `max_length` there.

    `relative` says that the scores have terms for relative positions, as in MPNet and DeBERTa.
    """
    like = torch.empty(0, 1, head_size, device=device, dtype=dtype)
    if native.has_cpu_kernel(like):
        return False
    paths = _GPU, _GPU_FIRST_TOKEN
    return relative or not _fits_flash(like) or any(path.pick(like) is path.reference for path in paths)


def _fits_flash(q: Tensor) -> bool:
    """q [rows, heads, head size]."""
    half = q.is_cuda and q.dtype in (torch.bfloat16, torch.float16)
    return (
        half
        and q.shape[2] % 8 == 0
        and q.shape[2] <= 128
        and torch.cuda.get_device_capability(q.device)[0] >= 8
    )


def _flash(q: Tensor, k: Tensor, v: Tensor, *packing: object, p: float) -> Tensor:
    """`packing` is the offsets of the queries and of the keys, then the bounds on their lengths.

    This op is private, but PyTorch's public variable-length attention has no dropout.
    """
    return torch.ops.aten._flash_attention_forward(q, k, v, *packing, p, False, False)[0].flatten(1)


def _padded_sdpa(q: Tensor, k: Tensor, v: Tensor, real: Tensor, p: float) -> Tensor:
    """q [S, Q, heads, head size]; k, v [S, L, heads, head size]; real [S, L] -> [S, Q, H]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, real[:, None, None], p).transpose(1, 2).flatten(2)


def _library_attention(
    qkv: Tensor, bias: Tensor, offsets: Tensor, heads: int, max_length: int, dropout: Dropout | None
) -> Tensor:
    p = dropout.p if dropout else 0.0
    q, k, v = (qkv + bias).unflatten(1, (3, heads, -1)).unbind(1)
    if _fits_flash(q):
        return _flash(q, k, v, offsets, offsets, max_length, max_length, p=p)
    rows, real = _padded_rows(offsets, max_length)
    return _unpad(_padded_sdpa(q[rows], k[rows], v[rows], real, p), offsets, len(qkv))


def _library_first_token_attention(
    q: Tensor, kv: Tensor, bias: Tensor, offsets: Tensor, heads: int, max_length: int, dropout: Dropout | None
) -> Tensor:
    p, width = dropout.p if dropout else 0.0, q.shape[1]
    q = (q + bias[:width]).unflatten(1, (heads, -1))
    k, v = (kv + bias[width:]).unflatten(1, (2, heads, -1)).unbind(1)
    if _fits_flash(q):
        q_offsets = torch.arange(len(offsets), device=q.device, dtype=torch.int32)
        return _flash(q, k, v, q_offsets, offsets, 1, max_length, p=p)
    rows, real = _padded_rows(offsets, max_length)
    return _padded_sdpa(q[:, None], k[rows], v[rows], real, p)[:, 0]


def _examples(random: Random) -> Iterator[tuple]:
    qkv, bias = random(160, 3 * 128), random(3 * 128) / 4
    offsets = torch.tensor([0, 22, 23, 160], device=qkv.device, dtype=torch.int32)
    yield qkv.requires_grad_(), bias.requires_grad_(), offsets, 2, 144, None


def _first_token_examples(random: Random) -> Iterator[tuple]:
    for _, *others in _examples(random):
        yield random(3, 128).requires_grad_(), random(160, 2 * 128).requires_grad_(), *others


def _check_dropout(fast: Callable, reference: Callable, random: Random) -> None:
    """The library draws its own mask. With the identity for v, the output is the weights, and shows it."""
    size, p = 64, 0.25  # so many sequences, of so many tokens, in one head of that size
    qk = random(size * size, 2 * size).requires_grad_()
    identities = torch.eye(size, device=qk.device, dtype=qk.dtype).repeat(size, 1)
    offsets = torch.arange(size + 1, device=qk.device, dtype=torch.int32) * size
    masks = []

    def weights(function: Callable, qk: Tensor, dropout: Dropout | None) -> Tensor:
        return function(torch.cat([qk, identities], 1), qk.new_zeros(3 * size), offsets, 1, size, dropout)

    def dropped(qk: Tensor) -> Tensor:
        out = weights(fast, qk, Dropout(p, torch.tensor(0, device=qk.device), 0))
        masks.append(out != 0)
        return out

    assert_same_effects(dropped, lambda qk: weights(reference, qk, None) * masks[0] / (1 - p), (qk,))
    torch.testing.assert_close(masks[0].float().mean().item(), 1 - p, rtol=0, atol=0.05)


def _check_first_token_dropout(fast: Callable, reference: Callable, random: Random) -> None:
    def on_qkv(function: Callable) -> Callable:
        def attend(qkv: Tensor, bias: Tensor, offsets: Tensor, *others: object) -> Tensor:
            q, kv = qkv.tensor_split([qkv.shape[1] // 3], dim=1)
            return function(q[offsets[:-1]], kv, bias, offsets, *others)

        return attend

    _check_dropout(on_qkv(fast), on_qkv(reference), random)


_GPU = FastPath("attention", _library_attention, attention_reference, _examples, further_check=_check_dropout)
_GPU_FIRST_TOKEN = FastPath(
    "first-token attention",
    _library_first_token_attention,
    first_token_attention_reference,
    _first_token_examples,
    further_check=_check_first_token_dropout,
)
