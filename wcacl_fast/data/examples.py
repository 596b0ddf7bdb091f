"""What the engine knows of a task once its text is tokenised."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

CLASSIFIER = "classifier"  # the name of the head that a hub model comes with
SOFT = "soft"  # the extra, of sequences or of tokens, that holds a teacher's probabilities
Index = slice | np.ndarray
_STORED_OF_A_HEAD = ("kind", "labels", "mean", "deviation", "abstains", "longest_answer")


@dataclass(frozen=True)
class Head:
    """A slice of the head matrix. Tasks that name the same head share it."""

    name: str
    kind: str
    labels: tuple[str, ...]  # one per output, in order
    mean: float = 0.0  # a regression predicts mean + deviation * output
    deviation: float = 1.0
    # For QA. They say how to decode, and do not tell one head from another.
    abstains: bool | None = field(default=None, compare=False)  # whether it may; None leaves that to the file
    longest_answer: int = field(default=30, compare=False)  # tokens
    positive: int | None = field(default=None, compare=False)  # of a ranking: the output for "right"

    @property
    def width(self) -> int:
        return len(self.labels)

    def as_json(self) -> dict[str, Any]:
        """Leaves out its name, which it is stored under."""
        return {key: getattr(self, key) for key in _STORED_OF_A_HEAD}

    @classmethod
    def from_json(cls, name: str, entry: Mapping[str, Any]) -> "Head":
        stored = {key: entry[key] for key in _STORED_OF_A_HEAD if key in entry}
        stored["labels"] = tuple(stored["labels"])
        return cls(name, **stored)


class Window(NamedTuple):
    """A longer sequence is read in even windows, each between copies of its first and its last tokens."""

    size: int
    lead: int  # the special tokens before the text, and the prefix
    tail: int  # the special tokens after it

    @property
    def frame(self) -> int:
        return self.lead + self.tail

    @property
    def room(self) -> int:
        return self.size - self.frame

    def needed_for(self, length: int) -> int:
        return max(-(-(length - self.frame) // self.room), 1)

    def longest_in(self, count: int) -> int:
        """Gives the length of a sequence that fills so many windows."""
        return self.frame + count * self.room

    def places(self, length: int, number: int) -> np.ndarray:
        """Finds the tokens of one window in a sequence of this length."""
        text, count = length - self.frame, self.needed_for(length)
        start, stop = (self.lead + text * border // count for border in (number, number + 1))
        return np.r_[: self.lead, start:stop, length - self.tail : length]


@dataclass(frozen=True, eq=False)
class Examples:
    """N token sequences, end to end. A table's row is one, however long; a question is one per window."""

    tokens: np.ndarray  # [total] int32
    segments: np.ndarray  # [total] uint8, the token type ids
    offsets: np.ndarray  # [N + 1] int64
    targets: np.ndarray  # [N, k] float32; their meaning is the kind's, and zeros are valid for every kind
    rows: np.ndarray  # [N] int64, rising from 0 without gaps: the row that each sequence came from
    # What the kind needs for decoding, grouped by how it is cut when rows are taken:
    extras: Mapping[str, np.ndarray] = field(default_factory=dict)  # [N, ...] each
    token_extras: Mapping[str, np.ndarray] = field(default_factory=dict)  # [total, ...] each
    shared: Mapping[str, np.ndarray] = field(default_factory=dict)  # never cut; `extras` point into them
    # Three names mean something outside the kind: rows of equal extras["group"] are sampled together,
    # extras["identity"] is explained in identity.py, and token_extras["targets"], [total, 2] float32, is
    # packed as `Batch.token_targets`.

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def n_rows(self) -> int:
        return int(self.rows[-1]) + 1 if len(self) else 0

    @property
    def n_truncated(self) -> int:
        """Rows."""
        truncated = self.extras["truncated"]
        return int(np.count_nonzero(truncated if len(self) == self.n_rows else truncated[self.row_starts]))

    @cached_property
    def window(self) -> Window | None:
        """Says how the encoder is to read sequences that are too long for it, if any may be."""
        return Window(*self.shared["window"].tolist()) if "window" in self.shared else None

    def read_in(self, window: Window | None) -> "Examples":
        others = {name: values for name, values in self.shared.items() if name != "window"}
        return replace(self, shared=others | as_shared(window))

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def row_starts(self) -> np.ndarray:
        """[n_rows] the first sequence of each row."""
        return self.rows.searchsorted(np.arange(self.n_rows))

    @cached_property
    def row_offsets(self) -> np.ndarray:
        """[n_rows + 1] where each row begins among the tokens."""
        return self.offsets[self.rows.searchsorted(np.arange(self.n_rows + 1))]

    def token_hashes(self) -> np.ndarray:
        """[n_rows] int64, equal for rows that the encoder cannot tell apart. They last for one process."""
        borders = pairwise(self.row_offsets.tolist())
        return np.fromiter((hash(self.tokens[start:stop].tobytes()) for start, stop in borders), np.int64)

    def padded_places(self, sequences: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Gives [sequences, the longest] places among the tokens, and which of them are no padding."""
        lengths, starts = self.lengths[list(sequences)], self.offsets[list(sequences)]
        real = np.arange(lengths.max()) < lengths[:, None]
        return (starts[:, None] + np.arange(lengths.max())) * real, real

    def take_rows(self, rows: np.ndarray) -> "Examples":
        """A copy that holds only these rows, each once, in the order they have here."""
        kept = np.isin(self.rows, rows)
        renumbered = np.unique(self.rows[kept], return_inverse=True)[1]
        return self._cut(kept, np.repeat(kept, self.lengths), offsets_of(self.lengths[kept]), renumbered)

    def parts(self, rows: int) -> Iterator["Examples"]:
        """Views of so many rows at a time."""
        starts = [*self.row_starts[::rows].tolist(), len(self)]
        for first, stop in pairwise(starts):
            sequences, tokens = slice(first, stop), slice(self.offsets[first], self.offsets[stop])
            offsets = self.offsets[first : stop + 1] - tokens.start
            yield self._cut(sequences, tokens, offsets, self.rows[sequences] - self.rows[first])

    def _cut(self, sequences: Index, tokens: Index, offsets: np.ndarray, rows: np.ndarray) -> "Examples":
        return replace(
            self,
            tokens=self.tokens[tokens],
            segments=self.segments[tokens],
            offsets=offsets,
            targets=self.targets[sequences],
            rows=rows,
            extras={name: values[sequences] for name, values in self.extras.items()},
            token_extras={name: values[tokens] for name, values in self.token_extras.items()},
        )

    def sample_rows(self, n: int | None, seed: int = 0) -> "Examples":
        """At most n rows from all over the file, since files are often sorted; or else one whole group."""
        if n is None or n >= self.n_rows:
            return self
        if "group" not in self.extras or n == 0:
            return self.take_rows(fixed_order(self.n_rows, seed)[:n])
        groups, sizes = np.unique(self.extras["group"], return_counts=True)
        order = fixed_order(len(groups), seed)
        count = max(int(np.searchsorted(sizes[order].cumsum(), n, side="right")), 1)
        return self.take_rows(self.rows[np.isin(self.extras["group"], groups[order[:count]])])


def as_shared(window: Window | None) -> dict[str, np.ndarray]:
    return {"window": np.array(window)} if window else {}


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def fixed_order(n: int, seed: int = 0) -> np.ndarray:
    """A shuffle of 0..n-1. NumPy keeps RandomState's stream the same for ever."""
    return np.random.RandomState(divmod(seed, 2**32) if seed else 0).permutation(n)
