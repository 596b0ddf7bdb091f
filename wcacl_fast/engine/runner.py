"""Runs batches through a back end: merged into few passes, and shared between ranks by token count."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.batching.packing import Batch, Item, Rounding, pack
from wcacl_fast.batching.passes import Pass, plan_passes
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.engine import hardware
from wcacl_fast.engine.backends.base import Backend, Inference
from wcacl_fast.kinds import KINDS

_SEQUENCES_PER_CHUNK = 512


class Losses(NamedTuple):
    """The losses of some batches, still on the device and still spread over the ranks."""

    sizes: list[int]  # of the batches
    places: list[int]  # of this rank's sequences among all
    values: list[Tensor]  # of this rank's sequences, pass by pass


class Runner:
    def __init__(self, backend: Inference, max_tokens: int) -> None:
        self.backend, self.ranks, self.max_tokens = backend, backend.ranks, max_tokens
        self.rounding = backend.rounding or hardware.rounding(backend.network, backend.device)
        if backend.device.type == "cpu":
            hardware.keep_freed_memory()
        self._per_token = [KINDS[head.kind].per_token for head in backend.network.heads.heads]
        # A rank whose fast attention failed its check pads alone, but all have to cut their passes alike.
        self._pads = bool(self.ranks.most(int(backend.network.encoder.pads_on(backend.device))))

    def plan(self, lengths: Sequence[int]) -> list[Pass]:
        """This rank's passes over sequences of these lengths."""
        return plan_passes(lengths, self.ranks.size, self.max_tokens, self._pads)[self.ranks.rank]

    def score(self, batches: Sequence[Sequence[Item]]) -> Losses:
        return self._losses(batches, lambda batch, _, every_token: self.backend.score(batch, every_token))

    def learn(self, batches: Sequence[Sequence[Item]], seed: int, step: int) -> Losses:
        """Leaves the gradient of the mean of the batches' mean losses with the back end."""
        backend = self.backend
        assert isinstance(backend, Backend)

        def learn(batch: Batch, number: int, every_token: bool) -> Tensor:
            position = f"{seed} {step} {self.ranks.rank} {number}".encode()
            key = int.from_bytes(hashlib.blake2b(position, digest_size=8).digest()) >> 1
            return backend.learn(batch, key, every_token)

        weighted = [
            [item._replace(weight=1 / len(items) / len(batches)) for item in items] for items in batches
        ]
        return self._losses(weighted, learn)

    def fetch(self, pending: Sequence[Losses]) -> np.ndarray:
        """Each batch's mean loss, in order and equal on every rank. Only this waits for the device."""
        sizes = np.array([size for losses in pending for size in losses.sizes])
        starts = np.cumsum([0, *(sum(losses.sizes) for losses in pending)])
        places = [
            start + place for losses, start in zip(pending, starts, strict=False) for place in losses.places
        ]
        everyones = np.zeros(starts[-1])
        everyones[places] = torch.cat([value for losses in pending for value in losses.values]).cpu().numpy()
        return np.add.reduceat(self.ranks.total(everyones), np.cumsum(sizes) - sizes) / sizes

    def logits(self, examples: Examples, head: Head, poll: Callable[[], None] = lambda: None) -> np.ndarray:
        """[sequences, labels], or [tokens, labels] for a per-token head. `poll` is called between chunks."""
        number, width = self.backend.network.heads.index(head.name), len(head.labels)
        per_token = self._per_token[number]
        starts = examples.offsets if per_token else np.arange(len(examples) + 1)
        logits = np.zeros((starts[-1], width), dtype=np.float32)
        chunk = _SEQUENCES_PER_CHUNK * self.ranks.size
        for first in range(0, len(examples), chunk):
            poll()
            lengths = examples.lengths[first : first + chunk].tolist()
            items = [Item(examples, first + index, length, number) for index, length in enumerate(lengths)]
            rows, values = [], []
            for indices, batch in self._passes(items, rounding=None):
                outputs = self.backend.infer(batch, per_token)
                own = [row for index in indices for row in range(*starts[first + index : first + index + 2])]
                computed = outputs.sentence_logits if outputs.token_logits is None else outputs.token_logits
                rows += own
                values.append(computed[: len(own), :width])
            logits[rows] = torch.cat(values).cpu().numpy()
        return self.ranks.total(logits)

    def _losses(self, batches: Sequence[Sequence[Item]], run: Callable[[Batch, int, bool], Tensor]) -> Losses:
        items = [item for items in batches for item in items]
        # Decided for all ranks alike: ZeRO needs gradients to arrive in the same order everywhere.
        every_token = any(self._per_token[items[0].head] for items in batches)
        losses = Losses([len(items) for items in batches], [], [])
        for number, (indices, batch) in enumerate(self._passes(items, self.rounding)):
            losses.places.extend(indices)
            losses.values.append(run(batch, number, every_token)[: len(indices)])
        return losses

    def _passes(self, items: Sequence[Item], rounding: Rounding | None) -> Iterator[tuple[Pass, Batch]]:
        """Packing and the pinned copy overlap with earlier passes, which are still queued on a GPU."""
        pin = self.backend.device.type == "cuda"
        for indices in self.plan([item.length for item in items]):
            yield indices, pack([items[index] for index in indices], rounding, pin)
