"""The one way to run a model without training it: for scores, for answers and for a gate's features."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wcacl_fast import hardware
from wcacl_fast.batching.packing import Item, Wanted
from wcacl_fast.config import TrainConfig
from wcacl_fast.data.examples import Examples, Head, offsets_of
from wcacl_fast.kinds import KINDS
from wcacl_fast.model.network import Network
from wcacl_fast.training.backends.base import Inference
from wcacl_fast.training.feeder import Feeder
from wcacl_fast.training.ranks import Ranks

_SEQUENCES_PER_CHUNK = 512  # on each rank


class _Output(NamedTuple):
    per_token: bool  # whether it has a row for each token, or for each sequence
    width: int


class Predictor:
    """The ranks share the work, and each gets the whole result. `poll` is called between chunks."""

    def __init__(self, feeder: Feeder, poll: Callable[[], None] = lambda: None) -> None:
        self._feeder, self._poll, self.network = feeder, poll, feeder.backend.network

    @classmethod
    def of(
        cls, network: Network, train: TrainConfig, ranks: Ranks, poll: Callable[[], None] = lambda: None
    ) -> "Predictor":
        """With no back end. Reported scores come from the model as it is saved, so that they reproduce."""
        network.to(ranks.device).encoder.keep_rows_apart()
        backend = Inference(network, ranks)
        return cls(Feeder(backend, hardware.max_tokens(train, ranks.device)), poll)

    def logits(self, examples: Examples, head: Head) -> np.ndarray:
        """[sequences, labels], or [tokens, labels] for a head on every token."""
        items = _items(examples, range(len(examples)))
        return self._logits(items, examples.lengths, [head])[head]

    def shared_logits(self, chunks: Sequence[Examples], heads: Sequence[Head]) -> list[np.ndarray]:
        """`logits` of each chunk under its head. Heads share a sequence's pass where they can."""
        numbers = [self.network.heads.index(head.name) for head in heads]
        results: dict[int, np.ndarray] = {}
        for places in self.network.sharing_passes(numbers):
            shared = self._in_one_pass(
                [chunks[place] for place in places], [heads[place] for place in places]
            )
            results |= zip(places, shared, strict=True)
        return [results[place] for place in range(len(heads))]

    def _in_one_pass(self, chunks: Sequence[Examples], heads: Sequence[Head]) -> list[np.ndarray]:
        """Each distinct sequence goes through the encoder once."""
        items, numbers = _distinct(chunks)
        lengths = np.array([item.length for item in items])
        computed, starts = self._logits(items, lengths, list(dict.fromkeys(heads))), offsets_of(lengths)
        return [
            computed[head][_rows(np.array(numbers[chunk]), starts, KINDS[head.kind].per_token)]
            for chunk, head in zip(chunks, heads, strict=True)
        ]

    def mean_states(self, examples: Examples) -> Tensor:
        """[rows, H]: the encoder's mean output over each row, or over the first window of a long one."""
        firsts, output = examples.row_starts, _Output(False, self.network.encoder.config.hidden_size)
        items = _items(examples, firsts.tolist())
        return torch.from_numpy(
            self._compute(items, examples.lengths[firsts], Wanted(means=True), [output])[0]
        )

    def _logits(
        self, items: Iterable[Item], lengths: np.ndarray, heads: list[Head]
    ) -> dict[Head, np.ndarray]:
        outputs = [_Output(KINDS[head.kind].per_token, len(head.labels)) for head in heads]
        numbers = tuple(self.network.heads.index(head.name) for head in heads)
        wanted = Wanted(per_token=any(output.per_token for output in outputs), logits=numbers)
        items = (item._replace(head=numbers[0]) for item in items)  # whose adapter they take, if it has one
        return dict(zip(heads, self._compute(items, lengths, wanted, outputs), strict=True))

    def _compute(
        self, items: Iterable[Item], lengths: np.ndarray, wanted: Wanted, outputs: Sequence[_Output]
    ) -> list[np.ndarray]:
        """`outputs` describe what the network returns for `wanted`."""
        feeder, starts, remaining = self._feeder, offsets_of(lengths), iter(items)
        results = [
            np.zeros((starts[-1] if per_token else len(lengths), width), dtype=np.float32)
            for per_token, width in outputs
        ]
        size = _SEQUENCES_PER_CHUNK * feeder.ranks.size
        for first in range(0, len(lengths), size):
            self._poll()
            passes = feeder.passes(list(islice(remaining, size)), wanted)
            # All of a chunk's passes are queued before the host waits for any.
            for indices, values in [(indices, feeder.backend.infer(batch)) for indices, batch in passes]:
                for result, output, own in zip(results, outputs, values, strict=True):
                    rows = _rows(first + np.array(indices, dtype=np.int64), starts, output.per_token)
                    result[rows] = own[: len(rows)].cpu().numpy()
        return [feeder.ranks.total(result) for result in results]


def _items(examples: Examples, numbers: Iterable[int]) -> Iterable[Item]:
    return (Item(examples, number, int(examples.lengths[number]), head=0) for number in numbers)


def _rows(sequences: np.ndarray, starts: np.ndarray, per_token: bool) -> np.ndarray:
    """Where the outputs of these sequences lie among those of all. `starts` are the tokens' offsets."""
    if not per_token:
        return sequences
    lengths = starts[sequences + 1] - starts[sequences]
    return np.arange(lengths.sum()) + np.repeat(starts[sequences] - offsets_of(lengths)[:-1], lengths)


def _distinct(chunks: Sequence[Examples]) -> tuple[list[Item], dict[Examples, list[int]]]:
    """The distinct sequences, and which of them each chunk's are."""
    items: list[Item] = []
    seen: dict[bytes, int] = {}
    numbers: dict[Examples, list[int]] = {chunk: [] for chunk in chunks}
    for chunk, own in numbers.items():
        for sequence, (start, stop) in enumerate(pairwise(chunk.offsets.tolist())):
            content = chunk.tokens[start:stop].tobytes() + chunk.segments[start:stop].tobytes()
            if content not in seen:
                seen[content] = len(items)
                items.append(Item(chunk, sequence, stop - start, head=0))
            own.append(seen[content])
    return items, numbers
