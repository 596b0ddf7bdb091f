"""What an encoder's frozen layers make of each sequence, so that later passes can start above them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from wcacl_fast.batching.packing import Batch


class KeptStates:
    """On the host. A layer's output is a tensor [T, H], or a tuple of such."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._by_sequence: dict[bytes, Any] = {}

    def add(self, batch: Batch, states: Any) -> None:
        for key, place in _sequences(batch):
            self._by_sequence[key] = tree_map(lambda x, place=place: x[place], states)

    def of(self, batch: Batch) -> Any | None:
        """Gives None if it lacks a sequence. Fillers, whose tokens are all 0, get zeros."""
        found, like = [], next(iter(self._by_sequence.values()))
        for key, place in _sequences(batch):
            if (states := self._by_sequence.get(key)) is None:
                if any(key):
                    return None
                states = tree_map(lambda x, place=place: _zeros(x, place), like)
            found.append(states)
        return tree_map(lambda *parts: torch.cat(parts), *found)


def _sequences(batch: Batch) -> Iterator[tuple[bytes, slice]]:
    tokens, segments = batch.tokens.numpy(), batch.segments.numpy()
    for start, stop in pairwise(batch.offsets.tolist()):
        yield tokens[start:stop].tobytes() + segments[start:stop].tobytes(), slice(start, stop)


def _zeros(like: Tensor, place: slice) -> Tensor:
    return like.new_zeros(place.stop - place.start, like.shape[1])
