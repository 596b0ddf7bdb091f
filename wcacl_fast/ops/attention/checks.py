"""What attention's GPU paths must get right before they are trusted."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from wcacl_fast.ops.attention.positions import Disentangled, DistanceBias
from wcacl_fast.ops.dispatch import Random, assert_same_effects
from wcacl_fast.ops.dropout import Dropout

PLAIN, LOCAL, RELATIVE = KINDS = "attention", "local attention", "relative attention"


class Check(NamedTuple):
    kind: str
    first_only: bool

    @property
    def name(self) -> str:
        return f"first-token {self.kind}" if self.first_only else self.kind

    def examples(self, random: Random) -> Iterator[tuple]:
        yield from self._examples(random, width=2 * 64)
        if self.kind == PLAIN:
            yield from self._examples(random, width=2 * 17)  # heads that have to be filled up

    def _examples(self, random: Random, width: int) -> Iterator[tuple]:
        shapes = [(3, width), (160, 2 * width)] if self.first_only else [(160, 3 * width)]
        rows, bias = [random(*shape).requires_grad_() for shape in shapes], random(3 * width) / 4
        offsets = torch.tensor([0, 22, 23, 160], device=bias.device, dtype=torch.int32)
        for options in self._options(random, heads=2, max_length=144):
            yield *rows, bias.requires_grad_(), offsets, 2, 144, None, *options

    def dropout(self, fast: Callable, reference: Callable, random: Random) -> None:
        """The library draws its own mask. With the identity for v, the output is the weights and shows it."""
        size, p = 64, 0.25  # so many sequences, of so many tokens, in one head of that size
        qk = random(size * size, 2 * size).requires_grad_()
        identities = torch.eye(size, device=qk.device, dtype=qk.dtype).repeat(size, 1)
        offsets = torch.arange(size + 1, device=qk.device, dtype=torch.int32) * size
        options, masks = self._options(random, heads=1, max_length=size)[0], []

        def weights(function: Callable, qk: Tensor, dropout: Dropout | None) -> Tensor:
            qkv = torch.cat([qk, identities], 1)
            rows = (qkv[offsets[:-1], :size], qkv[:, size:]) if self.first_only else (qkv,)
            return function(*rows, None, offsets, 1, size, dropout, *options)

        def dropped(qk: Tensor) -> Tensor:
            out = weights(fast, qk, Dropout(p, torch.tensor(0, device=qk.device), 0))
            masks.append(out != 0)
            return out

        assert_same_effects(dropped, lambda qk: weights(reference, qk, None) * masks[0] / (1 - p), (qk,))
        kept = masks[0].sum() / weights(reference, qk, None).count_nonzero()
        torch.testing.assert_close(kept.item(), 1 - p, rtol=0, atol=0.05)

    def _options(self, random: Random, heads: int, max_length: int) -> list[tuple]:
        """Windows and positions, for heads of size 64."""
        if self.kind == PLAIN:
            return [(None, None)]
        if self.kind == LOCAL:
            return [(20, None), (64, None)]  # without flash attention, in bands and padded
        table = random(heads, 2 * max_length - 1).requires_grad_()
        keys, queries = (random(72, heads * 64).requires_grad_() for _ in range(2))
        index = torch.arange(2 * max_length - 1, device=table.device, dtype=torch.int32) % 72
        return [(None, DistanceBias(table)), (None, Disentangled(keys, queries, index, 3))]
