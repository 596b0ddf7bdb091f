"""What a reader provides."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples, Window, fixed_order
from wcacl_fast.data.formats.columns import plain
from wcacl_fast.data.locations import columns_of
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.presets import preset_of
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.data.sources import Columns, Source
from wcacl_fast.data.spellings import usual_spellings, usual_tags
from wcacl_fast.errors import InputError
from wcacl_fast.terms import COMPARING_HEADS, SAN

if TYPE_CHECKING:
    from wcacl_fast.config import TaskConfig

log = logging.getLogger(__name__)

CHUNK_ROWS = 1024  # tokenised at once. Readers of the same table give it in the same chunks
# The keys that stand beside a row's own columns, in a list of mistakes, of doubtful labels or of changes.
BESIDE_A_ROW = (
    "task",
    "place",
    "truth",
    "answer",
    "confidence",
    "error",
    "doubt",
    "conflicts",
    "before",
    "change",
)


class Survey(NamedTuple):
    notes: Notes
    texts: Sequence[str] = ()  # of the first example, if there is one
    label: Any = None  # and its label, as it was understood


class NewRow(NamedTuple):
    """A row that needs no label."""

    place: str
    cells: dict[str, Any]  # its text columns, as they are written
    texts: Sequence[str]  # the one text or the pair that those stand for


class Reader(ABC):
    """From a source's rows to examples, for one task. It knows nothing of heads."""

    def __init__(self, config: TaskConfig) -> None:
        self.config, self.prefix = config, config.prefix or ""
        self.second_first = config.head_type == SAN  # whether a pair's texts change places

    @property
    def max_length(self) -> int:
        assert self.config.max_length
        return self.config.max_length

    @property
    def settings(self) -> tuple:
        """All that decides the sequences, besides the sequencer."""
        config = self.config
        lengths = config.max_length, config.overlap, config.windows or 1
        return *lengths, self.prefix, self.second_first, config.joins_texts

    @cached_property
    def takes_bare_texts(self) -> bool:
        """Says whether a text, as it stands, is a whole row."""
        return columns_of(self.config).has_one_plain_text

    @property
    def limiting_key(self) -> str:
        """Names the setting that decides where a row is cut."""
        return "windows" if (self.config.windows or 1) > 1 else "max_length"

    def window(self, sequencer: Sequencer) -> Window | None:
        """Describes the windows that are pooled over a long row, if it may have several."""
        return sequencer.window(self.max_length, self.prefix) if (self.config.windows or 1) > 1 else None

    def longest(self, sequencer: Sequencer) -> int:
        """Gives the most tokens of a sequence."""
        window = self.window(sequencer)
        return window.longest_in(self.config.windows or 1) if window else self.max_length

    def check(self, sequencer: Sequencer) -> None:
        """Refuses a sequencer whose pairs the head could not take apart."""
        suits = sequencer.ends_both_texts_alike if self.second_first else sequencer.can_part_pairs
        if (head_type := self.config.head_type) in (SAN, *COMPARING_HEADS) and not suits:
            raise InputError(
                f"task {self.config.name!r}: a {head_type!r} head parts a pair at its special tokens, and "
                "this encoder's tokeniser puts them elsewhere. Remove `head_type`."
            )

    @abstractmethod
    def read(self, source: Source, sequencer: Sequencer, training: bool) -> tuple[Examples, Notes]:
        """All labelled rows, as they are cached. Labels are numbered in the order of the notes."""

    @abstractmethod
    def survey(self, source: Source, training: bool) -> Survey:
        """Refuses the labels that `read` would refuse, but needs no tokeniser."""

    @abstractmethod
    def stream(self, source: Source, sequencer: Sequencer) -> Iterator[Examples]:
        """All rows, a chunk at a time and in order, needing no labels."""

    def of_texts(self, texts: Sequence[str], sequencer: Sequencer) -> Examples:
        """Gives the one chunk that `stream` would make of these rows, if it `takes_bare_texts`."""
        raise NotImplementedError

    @abstractmethod
    def texts(self, source: Source) -> Iterator[str]:
        """Of all rows, as they are written."""

    @abstractmethod
    def inputs(self, source: Source, examples: Examples) -> list[dict[str, Any]]:
        """The texts of each of these rows, which were read from the source, for people to see."""

    @abstractmethod
    def new_rows(self, source: Source) -> Iterator[NewRow]:
        """Yields the rows of `stream`."""

    def copied(self, source: Source, names: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the place of each row of a table, and these of its columns."""
        if not self.is_table(source):
            raise InputError(
                f"{source} is no table, and has no columns to copy. Leave out --copy, or give a table."
            )
        return ((place, dict(zip(names, values, strict=False))) for place, values in source.values(names))

    def classes(self, source: Source, notes: Notes) -> list[str]:
        """Lists the source's labels in order, each under its usual spelling."""
        if not self.config.tidies or self.config.label_map:
            return sorted(notes.labels)
        usual = (usual_tags if self.config.kind == "tagging" else usual_spellings)(notes.counts)
        if merged := [f"{label!r} as {usual[label]!r}" for label in usual if usual[label] != label]:
            log.info("%s: read %s%s", source, ", ".join(merged[:10]), ", and more" * (len(merged) > 10))
        return sorted(set(usual.values()))

    @property
    def text_columns(self) -> Sequence[object]:
        return (preset_of(self.config) or self.config).text

    def is_table(self, source: Source) -> bool:
        """Whether `stream` answers once for each of the source's rows."""
        return True

    def reads_as(self, source: Source) -> str:
        """What `stream` takes the source for. Tasks that agree on it find the same rows."""
        return "a table"

    def cluster(self, value: object) -> str:
        """Names a value of `split_by`, in the same way for all tasks. An empty cell has no name."""
        text = str(value).strip()
        return text and f"{plain(self.config.split_by or '')}={text}"

    def clusters(self, source: Source) -> Callable[[str], str]:
        """Gives the way from a row's place to its `cluster`, for readers that do not read whole rows."""
        if not (column := self.config.split_by):
            return lambda place: ""

        @cache
        def values() -> dict[str, str]:
            rows = replace(source, columns=Columns((column,), source.columns.labels)).rows(labelled=False)
            return {place: self.cluster(cells[0]) for place, cells in rows if cells}

        def at(place: str) -> str:
            if place not in values():
                raise InputError(f"{source}, {place}: there is no column {column!r} here. Remove `split_by`.")
            return values()[place]

        return at

    def held_out(self, examples: Examples) -> np.ndarray:
        """About a tenth of the rows, always the same, to evaluate on. Empty if none can be spared."""
        tenth = every_tenth(fixed_order(examples.n_rows), examples.n_rows)
        rest = np.bincount(tenth, minlength=examples.n_rows) == 0
        return np.setdiff1d(tenth, self.last_of_their_labels(examples, rest))

    def held_out_units(self, examples: Examples, units: np.ndarray) -> np.ndarray:
        """About a tenth of the units, given [rows] each row's. Its first row stands for a unit."""
        firsts = np.sort(np.unique(units, return_index=True)[1])
        standing = examples if len(firsts) == len(units) else examples.take_rows(firsts)
        return units[firsts[self.held_out(standing)]]

    def last_of_their_labels(self, examples: Examples, trained: np.ndarray) -> np.ndarray:
        """The first row of each label that none of the rows in `trained`, [rows] bool, has."""
        rows, labels = self.labelled(examples)
        lost = ~np.isin(labels, labels[trained[rows]])
        return rows[lost][np.unique(labels[lost], return_index=True)[1]]

    @staticmethod
    def labelled(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """The row and the number of each label that occurs, for the kinds that have labels."""
        return np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int64)


def without_rows(examples: Examples, rows: Sequence[int]) -> Examples:
    return examples.take_rows(np.setdiff1d(np.arange(examples.n_rows), rows)) if rows else examples


def changed_in_use(source: Source) -> InputError:
    return InputError(f"{source} has changed while it was in use. Try again.")


def every_tenth(order: np.ndarray, total: int) -> np.ndarray:
    """A tenth of `total` items, spread evenly over `order`. No two are neighbours there."""
    count = min(max(round(total / 10), 1), len(order) // 2)
    return order[(2 * np.arange(count) + 1) * len(order) // max(2 * count, 1)]
