"""Feeds sequences to a back end: merged into few passes, and shared between ranks by token count."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wcacl_fast import hardware
from wcacl_fast.batching.packing import Batch, Item, Wanted
from wcacl_fast.errors import TrainingError
from wcacl_fast.inference.packer import Packer
from wcacl_fast.kinds import KINDS
from wcacl_fast.training.backends.base import Backend

log = logging.getLogger(__name__)


class Losses(NamedTuple):
    """The losses of some batches, still on the device and still spread over the ranks."""

    sizes: list[int]  # of the batches
    places: list[int]  # of this rank's sequences among all
    values: list[Tensor]  # of this rank's sequences, pass by pass


class Feeder(Packer):
    """Making one is collective, as is every method."""

    def __init__(self, backend: Backend, max_tokens: int) -> None:
        super().__init__(backend.network, backend.ranks, max_tokens)
        self.backend = backend
        self.rounding = backend.rounding or hardware.rounding(backend.network, backend.device)
        self._per_token = [KINDS[head.kind].per_token for head in backend.network.heads.heads]

    def score(self, batches: Sequence[Sequence[Item]]) -> Losses:
        return self._losses(batches, lambda batch, _: self.backend.score(batch))

    def learn(self, batches: Sequence[Sequence[Item]], seed: int, step: int) -> Losses:
        """Leaves the gradient of the mean of the batches' mean losses with the back end.

        A sequence with several labels counts the mean of their losses, and returns its own task's.
        """

        def learn(batch: Batch, number: int) -> Tensor:
            position = f"{seed} {step} {self.ranks.rank} {number}".encode()
            key = int.from_bytes(hashlib.blake2b(position, digest_size=8).digest()) >> 1
            return self.backend.learn(batch, key)

        weighted = [[_weighted(item, 1 / len(items) / len(batches)) for item in items] for items in batches]
        return self._losses(weighted, learn)

    def fetch(self, pending: Sequence[Losses]) -> np.ndarray:
        """Each batch's mean loss, in order and equal on every rank. Only this waits for the device."""
        sizes = np.array([size for losses in pending for size in losses.sizes])
        starts = np.cumsum([0, *(sum(losses.sizes) for losses in pending)])
        places = [
            start + place for losses, start in zip(pending, starts, strict=False) for place in losses.places
        ]
        everyones = np.zeros(starts[-1] + self.ranks.size)  # the losses, and then each rank's limit
        everyones[places] = torch.cat([value for losses in pending for value in losses.values]).cpu().numpy()
        everyones[starts[-1] + self.ranks.rank] = self.max_tokens
        everyones, limits = np.split(self.ranks.total(everyones), starts[-1:])
        self.max_tokens = int(limits.min())  # what one rank has found too much, none tries again
        return np.add.reduceat(everyones, np.cumsum(sizes) - sizes) / sizes

    def _losses(self, batches: Sequence[Sequence[Item]], run: Callable[[Batch, int], Tensor]) -> Losses:
        """If a pass runs out of memory, this rank begins its share again in passes of half that size."""
        items = [item for items in batches for item in items]
        per_token = any(self._per_token[items[0].head] for items in batches)
        wanted = Wanted(per_token, labels=1 + max((len(item.others) for item in items), default=0))
        while True:
            losses, lengths = Losses([len(items) for items in batches], [], []), []
            try:
                for number, (indices, batch) in enumerate(self.passes(items, wanted, self.rounding)):
                    lengths = [items[index].tokens_read(self._pads) for index in indices]
                    losses.places.extend(indices)
                    losses.values.append(run(batch, number)[: len(indices)])
                return losses
            except torch.OutOfMemoryError:
                if self.backend.passes_are_collective:
                    raise
            self._halve(lengths)  # only now, since the exception held the pass's tensors

    def _halve(self, lengths: Sequence[int]) -> None:
        device = self.backend.device
        if len(lengths) < 2 and self.backend.give_up_graphs():
            self.backend.start_again()
            log.warning("%s ran out of memory on a single sequence, so it goes on without graphs.", device)
            return
        if len(lengths) < 2:
            raise TrainingError(
                f"{device} ran out of memory on a single sequence of {sum(lengths)} tokens. Set "
                "train.activation_checkpointing, or use ZeRO's stage 3 or offload; then continue with "
                "--resume. A lower model.max_length or a smaller encoder needs a new run."
            )
        tokens = max(lengths) * len(lengths) if self._pads else sum(lengths)
        self.max_tokens = min(self.max_tokens, tokens) // 2
        self.backend.start_again()
        log.warning("%s ran out of memory, so a pass now has at most %d tokens.", device, self.max_tokens)


def _weighted(item: Item, weight: float) -> Item:
    each = weight / (1 + len(item.others))
    return item._replace(weight=each, others=tuple(other._replace(weight=each) for other in item.others))
