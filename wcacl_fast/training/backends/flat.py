"""Parameters laid end to end in one buffer, so that one kernel or one collective serves them all."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from wcacl_fast.model.parameters import Treatment
from wcacl_fast.ops.optimizer import Segments

_ALIGNMENT = 64  # elements: every parameter starts on a cache line, and as tensor cores like it


class Piece(NamedTuple):
    """`size` elements of the parameter `name`, from `offset` on, lie in a buffer from `start` on."""

    name: str
    offset: int
    start: int
    size: int

    def within(self, buffer: Tensor) -> Tensor:
        return buffer.detach().view(-1)[self.start : self.start + self.size]


class Layout:
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.shapes = {name: parameter.shape for name, parameter in parameters.items()}
        self._rooms = [-(-shape.numel() // _ALIGNMENT) * _ALIGNMENT for shape in self.shapes.values()]
        self.size = sum(self._rooms)

    def flattened(self, parameters: Mapping[str, Tensor], device: torch.device) -> Tensor:
        """In fp32, with zeros between the parameters."""
        flat = torch.zeros(self.size, device=device)
        for name, view in self.views(flat).items():
            view.copy_(parameters[name].detach())
        return flat

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Autograd joins their gradients in one operation, and in one more for each that is padded."""
        return {
            name: (room if len(room) == shape.numel() else room[: shape.numel()]).view(shape)
            for (name, shape), room in zip(self.shapes.items(), flat.split(self._rooms), strict=True)
        }

    def pieces(self, offset: int, size: int, start: int = 0) -> Iterator[Piece]:
        """What a buffer holds that has `size` elements of this layout, from `offset` on, at `start`."""
        for (name, shape), first in zip(self.shapes.items(), accumulate([0, *self._rooms]), strict=False):
            begin, end = max(first, offset), min(first + shape.numel(), offset + size)
            if begin < end:
                yield Piece(name, begin - first, start + begin - offset, end - begin)


def segments_of(
    pieces: Iterable[Piece], treatments: Mapping[str, Treatment], device: torch.device
) -> Segments:
    """The padding after a piece goes with it: its weights and gradients are zeros, and stay so."""
    return Segments({piece.start: treatments[piece.name] for piece in pieces}, device)
