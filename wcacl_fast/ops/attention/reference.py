"""Attention in plain PyTorch, in fp32."""

import torch
from torch import Tensor

from wcacl_fast.ops.attention import tiles
from wcacl_fast.ops.attention.positions import Positions, Relative, Rotary, score_scale
from wcacl_fast.ops.attention.tiles import Tiles
from wcacl_fast.ops.dropout import Dropout, dropout_factors


def attention_reference(
    qkv: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    heads: int,
    max_length: int,
    dropout: Dropout | None,
    window: int | None = None,
    positions: Positions | None = None,
) -> Tensor:
    q, k, v = with_bias(qkv.float(), bias).chunk(3, 1)
    if isinstance(positions, Rotary):
        q, k = positions.turn(q), positions.turn(k)
    layout = tiles.every_token(offsets, len(qkv), max_length, window)
    return _attend(q, k, v, layout, layout.queries, heads, dropout, positions).to(qkv.dtype)


def first_token_attention_reference(
    q: Tensor,
    kv: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    heads: int,
    max_length: int,
    dropout: Dropout | None,
    window: int | None = None,
    positions: Positions | None = None,
) -> Tensor:
    qkv = first_token_qkv(q.float(), kv.float(), bias, offsets, positions)
    layout = tiles.first_tokens(offsets, max_length, window)
    return _attend(*qkv, layout, layout.keys[:, :1], heads, dropout, positions).to(q.dtype)


def with_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def first_token_qkv(
    q: Tensor, kv: Tensor, bias: Tensor | None, offsets: Tensor, positions: Positions | None
) -> tuple[Tensor, Tensor, Tensor]:
    """q [S, H], k and v [T, H], with their biases, and turned if the positions are rotary."""
    if bias is not None:
        q, kv = q + bias[: q.shape[1]], kv + bias[q.shape[1] :]
    k, v = kv.chunk(2, 1)
    if isinstance(positions, Rotary):
        at_first = Rotary(positions.cos[offsets[:-1]], positions.sin[offsets[:-1]])
        q, k = at_first.turn(q).to(v.dtype), positions.turn(k).to(v.dtype)
    return q, k, v


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Tiles,
    tokens: Tensor,
    heads: int,
    dropout: Dropout | None,
    positions: Positions | None,
) -> Tensor:
    """q, k, v [rows, H]; `tokens` [N, Q] is the packed row of each query -> [the rows of q, H]."""
    q, k, v = layout.split(*(x.unflatten(1, (heads, -1)) for x in (q, k, v)))
    scores = q @ k.mT * score_scale(q.shape[-1], positions)
    if isinstance(positions, Relative):
        scores = scores + positions.terms(q, k, layout.distances())
    weights = scores.masked_fill(~layout.visible[:, None], -torch.inf).softmax(-1)
    if dropout is not None:
        mask_rows = tokens[:, None] * heads + torch.arange(heads, device=q.device)[:, None]
        weights = weights * dropout_factors(dropout, mask_rows, layout.key_positions[:, None, None].long())
    return layout.join(weights @ v)
