"""Examples of any tasks, concatenated into one buffer with no padding between them."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.batching.pairs import halves
from wcacl_fast.data.examples import SOFT, Examples

MOST_TOKENS_TRAINED = 4096  # of one row in one step, since a pass keeps the activations of all its tokens


class Item(NamedTuple):
    """One sequence on its way into a pass."""

    examples: Examples
    number: int
    length: int
    head: int
    weight: float = 0.0  # its share of the step's loss
    others: tuple["Item", ...] = ()  # the same sequence in other tasks, which train on it too
    draw: float | None = None  # in training, from 0 to 1: picks among the windows of a very long row

    def windows(self) -> list[np.ndarray]:
        """Gives the places of each window's tokens, or nothing for a sequence that is read at once.

        A `draw` spreads its picks evenly over the row, and gives every window the same chance.
        """
        if (window := self.examples.window) is None or self.length <= window.size:
            return []
        count = window.needed_for(self.length)
        kept = count if self.draw is None else min(count, max(MOST_TOKENS_TRAINED // window.size, 1))
        shift = int((self.draw or 0) * count)
        return [window.places(self.length, (pick * count + shift) // kept) for pick in range(kept)]

    def tokens_read(self, padded: bool = False) -> int:
        if (window := self.examples.window) and (windows := self.windows()):
            return window.size * len(windows) if padded else sum(map(len, windows))
        return self.length

    def part_of(self, per_token: np.ndarray) -> np.ndarray:
        """`per_token` has a row for each token of all its examples."""
        first = int(self.examples.offsets[self.number])
        return per_token[first : first + self.length]


class Shape(NamedTuple):
    """All that the host knows about a batch. Equal shapes launch equal kernels."""

    tokens: int  # T
    sequences: int  # S
    max_length: int
    targets: int = 1  # k
    has_windows: bool = False  # whether any row is several sequences
    soft: int = 0  # the widest of a teacher's probabilities for a sequence
    token_soft: int = 0  # and for a token


class Wanted(NamedTuple):
    """What a pass is to compute: by default, each sequence's loss. It is the same on every rank."""

    per_token: bool = False  # whether a head that takes part reads every token
    logits: tuple[int, ...] = ()  # instead, the logits of each of these heads, for all sequences
    features: bool = False  # and after them, what heads on whole sentences read
    means: bool = False  # instead, the mean of each sequence's last states
    labels: int = 1  # L: the most that a sequence has. The losses are [L × S], its own task's first


LOSSES = Wanted()

Rounding = Callable[[Shape], Shape]


def round_up(value: int, least_step: int, sizes_per_doubling: int) -> int:
    step = max(least_step, (1 << value.bit_length()) // (2 * sizes_per_doubling))
    return -(-value // step) * step


def round_shape(
    exact: Shape, sizes_per_doubling: int = 16, least_tokens: int = 64, least_sequences: int = 16
) -> Shape:
    """One of few counts of tokens and of sequences, with room for fillers of 1 to `max_length` tokens."""
    sequences = exact.sequences
    while True:
        sequences = round_up(sequences + 1, least_sequences, sizes_per_doubling)
        fillers = sequences - exact.sequences
        tokens = round_up(exact.tokens + fillers, least_tokens, sizes_per_doubling)
        if tokens - exact.tokens <= fillers * exact.max_length:
            return exact._replace(tokens=tokens, sequences=sequences)


@dataclass(frozen=True)
class Batch:
    """Views of one int32 buffer, so that a batch reaches the GPU in a single copy.

    Sequences of zero weight follow the items: the second texts of pairs that are read apart, the further
    windows of long rows, and then fillers, where the shape was rounded up.
    """

    buffer: Tensor
    shape: Shape
    wanted: Wanted
    tokens: Tensor  # [T]
    segments: Tensor  # [T]
    positions: Tensor  # [T], from 0 in each sequence
    owners: Tensor  # [T], the sequence of each token
    offsets: Tensor  # [S + 1]
    partners: Tensor  # [S], the sequence that holds each one's second text: itself, unless read apart
    rows: Tensor  # [S], the sequence that begins each one's row: itself, unless it is a further window
    heads: Tensor  # [L × S]
    weights: Tensor  # [L × S] float32
    targets: Tensor  # [L × S, k] float32
    token_targets: Tensor  # [T, 2] float32, zeros unless the examples have them
    soft: Tensor  # [L × S, `shape.soft`] float32, zeros unless the examples were taught
    token_soft: Tensor  # [T, `shape.token_soft`] float32, the same

    @classmethod
    def view(cls, buffer: Tensor, shape: Shape, wanted: Wanted) -> "Batch":
        parts = buffer.split(_sizes(shape, wanted))
        weights, *floats = (part.view(torch.float32) for part in parts[-5:])
        tables = (part.view(size) for part, size in zip(floats, _tables(shape, wanted), strict=True))
        return cls(buffer, shape, wanted, *(*parts[:-5], weights, *tables))

    def to(self, device: torch.device) -> "Batch":
        if self.buffer.device == device:
            return self
        return Batch.view(self.buffer.to(device, non_blocking=True), self.shape, self.wanted)


def _sizes(shape: Shape, wanted: Wanted) -> list[int]:
    labels = wanted.labels * shape.sequences
    return [shape.tokens] * 4 + [
        shape.sequences + 1,
        shape.sequences,
        shape.sequences,
        labels,
        labels,
        *(rows * columns for rows, columns in _tables(shape, wanted)),
    ]


def _tables(shape: Shape, wanted: Wanted) -> list[tuple[int, int]]:
    labels, tokens = wanted.labels * shape.sequences, shape.tokens
    return [(labels, shape.targets), (tokens, 2), (labels, shape.soft), (tokens, shape.token_soft)]


def pack(
    items: Sequence[Item],
    rounding: Rounding | None = None,
    pin: bool = False,
    wanted: Wanted = LOSSES,
    apart: Container[int] = (),
) -> Batch:
    """With no items, the batch is one token of zero weight: a rank without examples still makes its pass.

    `apart` are the heads that read each text of a pair as a sequence of its own.
    """
    texts = [item.part_of(item.examples.tokens) for item in items]
    parted = [row for row, item in enumerate(items) if item.head in apart]
    for row in parted:
        texts[row], second = halves(texts[row])
        texts.append(second)
    types = {
        row: item.part_of(item.examples.segments) for row, item in enumerate(items) if item.head not in apart
    }
    continued = []  # the row of each further window
    for row, item in enumerate(items):
        if windows := item.windows():
            whole, its_types = texts[row], types[row]
            texts[row], types[row] = whole[windows[0]], its_types[windows[0]]
            for window in windows[1:]:
                types[len(texts)] = its_types[window]
                texts.append(whole[window])
                continued.append(row)
    lengths = list(map(len, texts))
    labels = [
        (layer, row, labelled)
        for row, item in enumerate(items)
        for layer, labelled in enumerate((item, *item.others))
    ]
    distinct = {labelled.examples for _, _, labelled in labels}
    exact = Shape(
        tokens=max(sum(lengths), 1),
        sequences=max(len(texts), 1),
        max_length=max(lengths, default=1),
        targets=max((each.targets.shape[1] for each in distinct), default=1),
        has_windows=bool(continued),
        soft=max((each.extras[SOFT].shape[1] for each in distinct if SOFT in each.extras), default=0),
        token_soft=max(
            (each.token_extras[SOFT].shape[1] for each in distinct if SOFT in each.token_extras), default=0
        ),
    )
    shape = rounding(exact) if rounding else exact
    spare, fillers = shape.tokens - sum(lengths), shape.sequences - len(texts)
    lengths += [(spare + filler) // fillers for filler in range(fillers)]

    batch = Batch.view(
        torch.zeros(sum(_sizes(shape, wanted)), dtype=torch.int32, pin_memory=pin), shape, wanted
    )
    tokens, segments, targets = batch.tokens.numpy(), batch.segments.numpy(), batch.targets.numpy()
    offsets = np.cumsum([0, *lengths])
    places = [slice(*ends) for ends in pairwise(offsets.tolist())]
    for text, place in zip(texts, places, strict=False):
        tokens[place] = text
    for sequence, its_types in types.items():
        segments[places[sequence]] = its_types
    for item, place in zip(items, places, strict=False):
        if (per_token := item.examples.token_extras.get("targets")) is not None:
            batch.token_targets.numpy()[place] = item.part_of(per_token)
        if (soft := item.examples.token_extras.get(SOFT)) is not None:
            batch.token_soft.numpy()[place, : soft.shape[1]] = item.part_of(soft)
    owners = np.repeat(np.arange(shape.sequences), lengths)
    batch.owners.numpy()[:] = owners
    batch.positions.numpy()[:] = np.arange(shape.tokens) - offsets[owners]
    batch.offsets.numpy()[:] = offsets
    heads, weights, partners = batch.heads.numpy(), batch.weights.numpy(), batch.partners.numpy()
    for layer, row, labelled in labels:
        label = layer * shape.sequences + row
        heads[label], weights[label] = labelled.head, labelled.weight
        targets[label, : labelled.examples.targets.shape[1]] = labelled.examples.targets[labelled.number]
        if (soft := labelled.examples.extras.get(SOFT)) is not None:
            batch.soft.numpy()[label, : soft.shape[1]] = soft[labelled.number]
    rows, first_window = batch.rows.numpy(), len(items) + len(parted)
    partners[:] = rows[:] = np.arange(shape.sequences)
    partners[parted], rows[first_window : len(texts)] = range(len(items), first_window), continued
    heads[len(items) : len(texts)] = heads[parted + continued]  # so that all of a row takes the same adapter
    return batch


def pack_all(examples: Examples) -> Batch:
    """Makes one sequence of each example, however long, as a loss on their logits needs."""
    whole = examples.read_in(None)
    return pack([Item(whole, number, length, 0) for number, length in enumerate(whole.lengths.tolist())])
