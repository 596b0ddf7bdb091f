"""Multi-head self-attention over packed sequences.

Sequence s is rows offsets[s]:offsets[s + 1] (int32). None is empty, none is longer than `max_length`, and
together they cover all T rows. On a GPU, dropout draws from torch's generator, not from the key.
"""

import torch
from torch import Tensor

from wcacl_fast.ops import native
from wcacl_fast.ops.attention import cpu, gpu
from wcacl_fast.ops.attention.positions import Disentangled, DistanceBias, Positions, Rotary, check_reach
from wcacl_fast.ops.attention.reference import attention_reference, first_token_attention_reference
from wcacl_fast.ops.dropout import Dropout

__all__ = [
    "Disentangled",
    "DistanceBias",
    "Positions",
    "Rotary",
    "attention",
    "attention_reference",
    "first_token_attention",
    "first_token_attention_reference",
    "pads",
]


def attention(
    qkv: Tensor,
    bias: Tensor | None,
    offsets: Tensor,
    heads: int,
    max_length: int,
    dropout: Dropout | None,
    window: int | None = None,
    positions: Positions | None = None,
) -> Tensor:
    """qkv [T, 3H], whose columns are q|k|v; bias [3H]; offsets [S + 1] -> [T, H].

    With a `window`, a token sees only those at most that far away on either side, and time and memory grow in
    proportion to length.
    """
    _check(qkv.shape[0], qkv.shape[1] // (3 * heads), max_length, window, positions)
    if native.has_cpu_kernel(qkv):
        return cpu.attend(qkv, None, bias, offsets, heads, dropout, window, positions)
    if isinstance(positions, Rotary):
        qkv, bias, positions = gpu.TURN(qkv, bias, positions), None, None
    attend = gpu.EVERY_TOKEN[gpu.kind_of(window, positions)].pick(qkv)
    return attend(qkv, bias, offsets, heads, max_length, dropout, window, positions)


def first_token_attention(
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
    """q [S, H], kv [T, 2H] -> [S, H]: rows offsets[:-1] of `attention`, whose other arguments it takes."""
    _check(kv.shape[0], q.shape[1] // heads, max_length, window, positions)
    if native.has_cpu_kernel(q):
        return cpu.attend(kv, q, bias, offsets, heads, dropout, window, positions)
    attend = gpu.FIRST_TOKEN[gpu.kind_of(window, positions)].pick(q)
    return attend(q, kv, bias, offsets, heads, max_length, dropout, window, positions)


def pads(
    device: torch.device, dtype: torch.dtype, head_size: int, relative: bool = False, local: bool = False
) -> bool:
    """Whether attention pads every sequence to `max_length` there.

    `relative` stands for a `DistanceBias` or `Disentangled`, and `local` says that some layers have a window.
    """
    like = torch.empty(0, 1, head_size, device=device, dtype=dtype)
    return not native.has_cpu_kernel(like) and (relative or gpu.pads(like, local))


def _check(
    tokens: int, head_size: int, max_length: int, window: int | None, positions: Positions | None
) -> None:
    if window is not None and window < 0:
        raise ValueError(f"window must be at least 0, or None, not {window}")
    if isinstance(positions, Rotary):
        positions.check(tokens, head_size)
    elif positions is not None:
        check_reach(positions.distances, max_length)
