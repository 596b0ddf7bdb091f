"""Attention by PyTorch's own kernels: flash attention on packed rows where it fits, and otherwise tiles."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast.ops.attention import checks, tiles
from wcacl_fast.ops.attention.cudnn import without_cudnn
from wcacl_fast.ops.attention.positions import Positions, Relative, Rotary, score_scale
from wcacl_fast.ops.attention.reference import (
    attention_reference,
    first_token_attention_reference,
    first_token_qkv,
    with_bias,
)
from wcacl_fast.ops.attention.tiles import Tiles
from wcacl_fast.ops.compiled import Compiled
from wcacl_fast.ops.dispatch import FastPath
from wcacl_fast.ops.dropout import Dropout


def pads(like: Tensor, local: bool) -> bool:
    """For attention without relative positions. `like` is [rows, heads, head size]."""
    kinds = (checks.PLAIN, checks.LOCAL) if local else (checks.PLAIN,)
    paths = [table[kind] for table in (EVERY_TOKEN, FIRST_TOKEN) for kind in kinds]
    return not _fits_flash(like) or any(path.pick(like) is path.reference for path in paths)


def turn_reference(qkv: Tensor, bias: Tensor | None, rotary: Rotary) -> Tensor:
    """qkv [T, 3H] -> [T, 3H], with its bias, and q and k turned."""
    q, k, v = with_bias(qkv.float(), bias).chunk(3, 1)
    return torch.cat([x.to(qkv.dtype) for x in (rotary.turn(q), rotary.turn(k), v)], 1)


def kind_of(window: int | None, positions: Positions | None) -> str:
    if isinstance(positions, Relative):
        return checks.RELATIVE
    return checks.PLAIN if window is None else checks.LOCAL


def _fits_flash(q: Tensor) -> bool:
    """q [rows, heads, head size]."""
    half = q.is_cuda and q.dtype in (torch.bfloat16, torch.float16)
    return half and q.shape[2] <= 128 and torch.cuda.get_device_capability(q.device)[0] >= 8


def _filled(x: Tensor) -> Tensor:
    """The fused kernels take only heads whose size is a multiple of 8. Zeros add nothing to any score."""
    missing = -x.shape[-1] % 8
    return F.pad(x, (0, missing)) if missing else x


def _cut(out: Tensor, size: int) -> Tensor:
    return out if out.shape[-1] == size else out[..., :size]


def _flash(q: Tensor, k: Tensor, v: Tensor, *packing: object, p: float, window: int | None = None) -> Tensor:
    """`packing` is the offsets of the queries and of the keys, then the bounds on their lengths.

    This op is private, but PyTorch's public variable-length attention has no dropout.
    """
    size, filled = q.shape[-1], (_filled(q), _filled(k), _filled(v))
    options = {"scale": score_scale(size, None), "window_size_left": window, "window_size_right": window}
    out = torch.ops.aten._flash_attention_forward(*filled, *packing, p, False, False, **options)[0]
    return _cut(out, size).flatten(1)


def _tiled(q: Tensor, k: Tensor, v: Tensor, layout: Tiles, p: float, positions: Positions | None) -> Tensor:
    """q, k, v [rows, heads, head size] -> [the rows of q, H]."""
    q, k, v = layout.split(q, k, v)
    mask = layout.visible[:, None]
    if isinstance(positions, Relative):
        mask = torch.where(mask, positions.terms(q, k, layout.distances()), -torch.inf).contiguous()
    size, filled = q.shape[-1], (_filled(q), _filled(k), _filled(v))
    with without_cudnn():
        out = F.scaled_dot_product_attention(*filled, mask, p, scale=score_scale(size, positions))
    return layout.join(_cut(out, size))


def _library_attention(
    qkv: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    heads: int,
    max_length: int,
    dropout: Dropout | None,
    window: int | None = None,
    positions: Relative | None = None,
) -> Tensor:
    p = dropout.p if dropout else 0.0
    q, k, v = with_bias(qkv, bias).unflatten(1, (3, heads, -1)).unbind(1)
    if _fits_flash(q) and positions is None:
        return _flash(q, k, v, offsets, offsets, max_length, max_length, p=p, window=window)
    return _tiled(q, k, v, tiles.every_token(offsets, len(qkv), max_length, window), p, positions)


def _library_first_token_attention(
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
    p = dropout.p if dropout else 0.0
    q, k, v = (x.unflatten(1, (heads, -1)) for x in first_token_qkv(q, kv, bias, offsets, positions))
    # Flash attention would centre a lone query's window on the last key.
    if _fits_flash(q) and kind_of(window, positions) == checks.PLAIN:
        q_offsets = torch.arange(len(offsets), device=q.device, dtype=torch.int32)
        return _flash(q, k, v, q_offsets, offsets, 1, max_length, p=p)
    return _tiled(q, k, v, tiles.first_tokens(offsets, max_length, window), p, positions)


def _paths(fast: Callable, reference: Callable, first_only: bool) -> dict[str, FastPath]:
    """One for each kind, so that a failed check slows only the encoders that need that kind."""
    paths = {}
    for kind in checks.KINDS:
        check = checks.Check(kind, first_only)
        paths[kind] = FastPath(check.name, fast, reference, check.examples, further_check=check.dropout)
    return paths


EVERY_TOKEN = _paths(_library_attention, attention_reference, first_only=False)
FIRST_TOKEN = _paths(_library_first_token_attention, first_token_attention_reference, first_only=True)
TURN = Compiled("rotary positions", turn_reference)
