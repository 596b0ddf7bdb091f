"""Packed rows laid out as N tiles of Q queries and K keys, for attention that needs rectangles."""

from typing import NamedTuple

import torch
from torch import Tensor

_SHORTEST_BAND = 16


class Tiles(NamedTuple):
    queries: Tensor  # [N, Q]: rows of q
    keys: Tensor  # [N, K]: rows of k and v
    query_positions: Tensor  # [N or 1, Q]
    key_positions: Tensor  # [N or 1, K]
    visible: Tensor  # [N, Q or 1, K]. Even a query that is padding sees a key, or its NaN would spread.
    places: Tensor  # where each row of q lies among the N * Q

    def split(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[rows, heads, head size] -> [N, heads, Q or K, head size]."""
        return q[self.queries].transpose(1, 2), k[self.keys].transpose(1, 2), v[self.keys].transpose(1, 2)

    def join(self, out: Tensor) -> Tensor:
        """[N, heads, Q, head size] -> [the rows of q, H]."""
        return out.transpose(1, 2).flatten(2).flatten(0, 1)[self.places]

    def distances(self) -> Tensor:
        """[N or 1, Q, K]."""
        return self.key_positions[:, None] - self.query_positions[:, :, None]


def every_token(offsets: Tensor, tokens: int, max_length: int, window: int | None) -> Tiles:
    rows = torch.arange(tokens, device=offsets.device, dtype=offsets.dtype)
    sequences = torch.searchsorted(offsets, rows, right=True) - 1
    positions = rows - offsets[sequences]
    if window is not None and takes_bands(max_length, window):
        return _bands(sequences, positions, window)
    padded, real, steps = _padded_rows(offsets, max_length)
    visible = real[:, None]
    if window is not None:
        visible = visible & ((padded[:, None] - padded[:, :, None]).abs() <= window)
    return Tiles(padded, padded, steps, steps, visible, sequences * max_length + positions)


def takes_bands(max_length: int, window: int | None) -> bool:
    """Whether those are smaller than a tile for each sequence."""
    return window is not None and max_length > _band(window) + 2 * window


def first_tokens(offsets: Tensor, max_length: int, window: int | None) -> Tiles:
    keys, real, steps = _padded_rows(offsets, max_length if window is None else min(max_length, window + 1))
    sequences = torch.arange(len(keys), device=offsets.device)
    return Tiles(sequences[:, None], keys, steps[:, :1], steps, real[:, None], sequences)


def _padded_rows(offsets: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """A tile for each sequence: its rows [S, L], which of them are real [S, L], and the positions [1, L]."""
    steps = torch.arange(length, device=offsets.device)[None]
    rows, ends = offsets[:-1, None] + steps, offsets[1:, None]
    return rows.minimum(ends - 1), rows < ends, steps


def _band(window: int) -> int:
    return max(window, _SHORTEST_BAND)


def _bands(sequences: Tensor, positions: Tensor, window: int) -> Tiles:
    """A tile for each band of neighbouring rows, whichever sequences they belong to."""
    tokens, band, device = len(positions), _band(window), positions.device
    starts = torch.arange(0, tokens, band, device=device)[:, None]
    queries = (starts + torch.arange(band, device=device)).clamp(max=tokens - 1)
    wanted = starts + torch.arange(-window, band + window, device=device)
    keys = wanted.clamp(0, tokens - 1)
    near = (keys[:, None] - queries[:, :, None]).abs() <= window
    visible = near & (keys == wanted)[:, None] & (sequences[keys][:, None] == sequences[queries][:, :, None])
    return Tiles(
        queries, keys, positions[queries], positions[keys], visible, torch.arange(tokens, device=device)
    )
