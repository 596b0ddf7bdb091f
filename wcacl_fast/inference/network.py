"""A network as a `Model`: the one way to run it without training it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.batching.packing import Batch, Item, Wanted
from wcacl_fast.data.examples import Examples, Head, Window, offsets_of
from wcacl_fast.hardware import TOKENS_A_PASS
from wcacl_fast.hardware.ranks import Ranks
from wcacl_fast.inference.model import Answer, Model
from wcacl_fast.inference.packer import Packer
from wcacl_fast.kinds import KINDS, TaskSpec
from wcacl_fast.model.centres import Centres
from wcacl_fast.model.network import Network
from wcacl_fast.ops.compiled import uncompiled

Poll = Callable[[], None]
Computed = tuple[list[int], list[np.ndarray]]  # which sequences, and each output's values for them, flat

# By the type of device, for each rank. The host waits once a chunk, so a GPU's are several passes long.
_SEQUENCES_A_CHUNK = {"cpu": 512, "cuda": 4096}
_TOKENS_WORTH_COMPILING = 5_000_000


class Output(NamedTuple):
    per_token: bool  # whether it has a row for each token, or for each sequence
    width: int


class NetworkModel(Model):
    """The ranks share the work, and each gets the whole result. `poll` is called between chunks."""

    has_features = True

    def __init__(
        self, packer: Packer, poll: Poll | None = None, infer: Callable[[Batch], list[Tensor]] | None = None
    ) -> None:
        """A network that is being trained computes through its back end's `infer`."""
        self.network, self.packer, self.poll = packer.network, packer, poll
        self._infer, self._tokens_so_far = infer, 0

    @staticmethod
    def of(
        network: Network, ranks: Ranks, max_tokens: int | None = None, poll: Poll | None = None
    ) -> "NetworkModel":
        """Moves the network to the device, where no row's answer depends on the other rows of its pass."""
        network.to(ranks.device).encoder.keep_rows_apart()
        return NetworkModel(Packer(network, ranks, max_tokens or TOKENS_A_PASS[ranks.device.type]), poll)

    def logits(self, examples: Examples, task: TaskSpec) -> np.ndarray:
        return self.head_logits(examples, task.head)

    def head_logits(self, examples: Examples, head: Head) -> np.ndarray:
        [logits] = self._logits(_items(examples, range(len(examples))), examples.lengths, [head])
        return self._with_ngrams(logits, examples, head)

    def features(self, examples: Examples, task: TaskSpec) -> np.ndarray:
        return self._logits(_items(examples, range(len(examples))), examples.lengths, [task.head], True)[1]

    def answers(self, chunks: Sequence[Examples], tasks: Sequence[TaskSpec]) -> list[list[Answer]]:
        measured = [bool(task.calibration.centres) for task in tasks]
        outputs = self._shared(chunks, [task.head for task in tasks], measured)
        return [
            task.answers(logits, chunk, None if features is None else _distances(task, features))
            for task, chunk, (logits, features) in zip(tasks, chunks, outputs, strict=True)
        ]

    def shared_logits(self, chunks: Sequence[Examples], heads: Sequence[Head]) -> list[np.ndarray]:
        """Gives each chunk's logits under its head. Where heads can share a sequence, it is encoded once."""
        return [logits for logits, _ in self._shared(chunks, heads, [False] * len(heads))]

    def _shared(
        self, chunks: Sequence[Examples], heads: Sequence[Head], with_features: Sequence[bool]
    ) -> list[tuple[np.ndarray, np.ndarray | None]]:
        results = {}
        groups = self.network.sharing_passes([self.network.heads.index(head.name) for head in heads])
        for places in (part for group in groups for part in _windowed_alike(group, chunks)):
            items, numbers = _distinct([chunks[place] for place in places])
            lengths = np.array([item.length for item in items])
            sharing = list(dict.fromkeys(heads[place] for place in places))
            outputs = self._logits(items, lengths, sharing, any(with_features[place] for place in places))
            for place in places:
                head, sequences = heads[place], np.array(numbers[chunks[place]])
                rows = _rows(sequences, offsets_of(lengths), KINDS[head.kind].per_token)
                logits = self._with_ngrams(outputs[sharing.index(head)][rows], chunks[place], head)
                results[place] = logits, outputs[-1][sequences] if with_features[place] else None
        return [results[place] for place in range(len(heads))]

    def mean_states(self, examples: Examples) -> Tensor:
        """Gives [rows, H]: the encoder's mean output over each row, or over its first sequence of several."""
        firsts, output = examples.row_starts, Output(False, self.network.encoder.config.hidden_size)
        items = _items(examples, firsts.tolist())
        return torch.from_numpy(
            self._outputs(items, examples.lengths[firsts], Wanted(means=True), [output])[0]
        )

    def _with_ngrams(self, logits: np.ndarray, examples: Examples, head: Head) -> np.ndarray:
        ngrams = self.network.ngrams.get(head)
        return ngrams.blended_with(logits, examples) if ngrams else logits

    def _logits(
        self, items: Iterable[Item], lengths: np.ndarray, heads: list[Head], with_features: bool = False
    ) -> list[np.ndarray]:
        """Gives each head's, and after them any features."""
        outputs = [Output(KINDS[head.kind].per_token, len(head.labels)) for head in heads]
        outputs += [Output(False, self.network.feature_width)] * with_features
        numbers = tuple(self.network.heads.index(head.name) for head in heads)
        wanted = Wanted(any(output.per_token for output in outputs), numbers, with_features)
        items = (item._replace(head=numbers[0]) for item in items)  # whose adapter they take, if it has one
        return self._outputs(items, lengths, wanted, outputs)

    def _outputs(
        self, items: Iterable[Item], lengths: np.ndarray, wanted: Wanted, outputs: Sequence[Output]
    ) -> list[np.ndarray]:
        """`outputs` describe what the network returns for `wanted`."""
        ranks, starts, remaining = self.packer.ranks, offsets_of(lengths), iter(items)
        results = [
            np.zeros((starts[-1] if per_token else len(lengths), width), dtype=np.float32)
            for per_token, width in outputs
        ]
        self._tokens_so_far += int(starts[-1]) // ranks.size
        size = _SEQUENCES_A_CHUNK[ranks.device.type] * ranks.size
        for first in range(0, len(lengths), size):
            if self.poll:
                self.poll()
            indices, computed = self.compute(list(islice(remaining, size)), wanted, outputs)
            for result, output, values in zip(results, outputs, computed, strict=True):
                rows = _rows(first + np.array(indices, dtype=np.int64), starts, output.per_token)
                result[rows] = values.reshape(-1, output.width)
        return [ranks.total(result) for result in results]

    def compute(self, items: Sequence[Item], wanted: Wanted, outputs: Sequence[Output]) -> Computed:
        """Queues all passes of this rank's share, and then waits for the device once."""
        infer, share, pieces = self._infer or self._forward, [], [list[Tensor]() for _ in outputs]
        for indices, batch in self.packer.passes(items, wanted):
            share += indices
            tokens = sum(items[index].length for index in indices)
            for kept, output, values in zip(pieces, outputs, infer(batch), strict=True):
                kept.append(values[: tokens if output.per_token else len(indices)].flatten())
        flat = torch.cat([piece for kept in pieces for piece in kept]).cpu().numpy()
        return share, np.split(flat, np.cumsum([sum(map(len, kept)) for kept in pieces[:-1]], dtype=int))

    @torch.no_grad()
    def _forward(self, batch: Batch) -> list[Tensor]:
        with nullcontext() if self._tokens_so_far > _TOKENS_WORTH_COMPILING else uncompiled():
            return self.packer.network(batch.to(self.packer.ranks.device))


def _distances(task: TaskSpec, features: np.ndarray) -> np.ndarray:
    return Centres.from_text(task.calibration.centres).distances_of(features)


def _items(examples: Examples, numbers: Iterable[int]) -> Iterable[Item]:
    return (Item(examples, number, int(examples.lengths[number]), head=0) for number in numbers)


def _rows(sequences: np.ndarray, starts: np.ndarray, per_token: bool) -> np.ndarray:
    """Finds the outputs of these sequences among those of all. `starts` are the tokens' offsets."""
    if not per_token:
        return sequences
    lengths = starts[sequences + 1] - starts[sequences]
    return np.arange(lengths.sum()) + np.repeat(starts[sequences] - offsets_of(lengths)[:-1], lengths)


def _windowed_alike(places: Sequence[int], chunks: Sequence[Examples]) -> Iterable[list[int]]:
    """Equal tokens give equal states only in equal windows. Chunks of short rows need none."""
    groups: dict[Window | None, list[int]] = {}
    for place in places:
        window, longest = chunks[place].window, chunks[place].lengths.max(initial=0)
        groups.setdefault(window if window and longest > window.size else None, []).append(place)
    return groups.values()


def _distinct(chunks: Sequence[Examples]) -> tuple[list[Item], dict[Examples, list[int]]]:
    """Gives the distinct sequences, and which of them each chunk's are."""
    items: list[Item] = []
    seen: dict[bytes, int] = {}
    numbers: dict[Examples, list[int]] = {chunk: [] for chunk in chunks}
    for chunk in numbers:
        for sequence, (start, stop) in enumerate(pairwise(chunk.offsets.tolist())):
            content = chunk.tokens[start:stop].tobytes() + chunk.segments[start:stop].tobytes()
            if content not in seen:
                seen[content] = len(items)
                items.append(Item(chunk, sequence, stop - start, head=0))
            numbers[chunk].append(seen[content])
    return items, numbers
