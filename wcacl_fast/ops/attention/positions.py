"""The ways in which positions enter attention, each with its arithmetic in plain PyTorch.

A distance is a key's position minus a query's. A table by distance has an odd number D of entries, at least
2 * max_length - 1, and entry D // 2 + d is for distance d.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Rotary(NamedTuple):
    """ModernBERT's: in each head of q and k, columns i and i + head size / 2 are turned as one point."""

    cos: Tensor  # fp32 [T, head size / 2], without a gradient
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, head_size: int, theta: float) -> Self:
        """`positions` [T] counts from 0 in each sequence. One result serves all layers with that `theta`."""
        exponents = torch.arange(0, head_size, 2, device=positions.device, dtype=torch.float32) / head_size
        angles = positions.float()[:, None] * (1 / theta**exponents)
        return cls(angles.cos(), angles.sin())

    def check(self, tokens: int, head_size: int) -> None:
        if any(x.shape != (tokens, head_size / 2) or x.requires_grad for x in self):
            raise ValueError(
                f"cos and sin must be [{tokens}, {head_size / 2:g}] and need no gradient: "
                "give Rotary.at the position of every token, and an even head size"
            )

    def turn(self, x: Tensor) -> Tensor:
        """x [T, any number of heads * head size] -> the same shape, in fp32."""
        low, high = x.unflatten(1, (-1, 2, self.cos.shape[1])).unbind(2)
        cos, sin = self.cos[:, None], self.sin[:, None]
        return torch.stack([low * cos - high * sin, high * cos + low * sin], 2).flatten(1)


class DistanceBias(NamedTuple):
    """MPNet's: each head adds a learnt number for the distance to its scaled scores."""

    table: Tensor  # [heads, D], by distance. In fp32, its gradient is summed over the layers without loss.

    @property
    def distances(self) -> int:
        return self.table.shape[1]

    def terms(self, q: Tensor, k: Tensor, distances: Tensor) -> Tensor:
        """q, k [N, heads, Q or K, head size]; distances [N or 1, Q, K] -> [N or 1, heads, Q, K]."""
        return self.table.float()[:, distances + self.distances // 2].transpose(0, 1).to(q.dtype)


class Disentangled(NamedTuple):
    """DeBERTa's. With r the row of `index` for the distance, each head's score is

        (q . k + q . keys[r] + k . queries[r]) / sqrt(scale_factor * head size).

    `keys` and `queries` are the projected relative embeddings, biases included. They need only the rows that
    `index` names.
    """

    keys: Tensor | None  # [R, H] in the dtype of q: content to position
    queries: Tensor | None  # the same: position to content
    index: Tensor  # type: ignore[assignment]  # int32 [D], by distance, from 0 to R - 1
    scale_factor: int

    @property
    def distances(self) -> int:
        return len(self.index)

    def terms(self, q: Tensor, k: Tensor, distances: Tensor) -> Tensor:
        """Like `DistanceBias.terms`."""
        rows = self.index[distances + self.distances // 2].long()[:, None]
        total = q.new_zeros(())
        if self.keys is not None:
            total = total + _picked_products(q, self.keys, rows)
        if self.queries is not None:
            total = total + _picked_products(k, self.queries, rows.mT).mT
        return total * score_scale(q.shape[-1], self)


Relative = DistanceBias | Disentangled
Positions = Rotary | Relative


def scale_factor(positions: Positions | None) -> int:
    return positions.scale_factor if isinstance(positions, Disentangled) else 1


def score_scale(head_size: int, positions: Positions | None) -> float:
    return (scale_factor(positions) * head_size) ** -0.5


def check_reach(distances: int, length: int) -> None:
    if distances % 2 == 0 or distances < 2 * length - 1:
        raise ValueError(
            f"for {length} tokens, a table by distance must have an odd number of entries, "
            f"at least {2 * length - 1}, not {distances}"
        )


def _picked_products(x: Tensor, table: Tensor, rows: Tensor) -> Tensor:
    """x [N, heads, A, head size], table [R, H], rows [N or 1, 1, A, B] -> [N, heads, A, B]."""
    products = torch.einsum("nhad,rhd->nhar", x, table.to(x.dtype).unflatten(1, (x.shape[1], -1)))
    return products.gather(3, rows.expand(*x.shape[:3], -1))
