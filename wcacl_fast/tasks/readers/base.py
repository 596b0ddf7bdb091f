"""What a reader provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.config.tasks import COMPARING_HEADS, SAN
from wcacl_fast.data.examples import Examples
from wcacl_fast.data.sources import Source
from wcacl_fast.data.splits import Notes
from wcacl_fast.data.tokeniser import Encoded, Tokeniser
from wcacl_fast.errors import InputError
from wcacl_fast.tasks.settings import preset_of

CHUNK_ROWS = 1024  # tokenised at once. Readers of the same table give it in the same chunks


@dataclass(frozen=True)
class Reading:
    """How text becomes sequences."""

    tokeniser: Tokeniser
    max_length: int
    overlap: int | None  # between windows, for the kinds that have them
    prefix: str  # tokenised together with the text that follows it
    second_first: bool = False  # whether a pair's texts change places

    @classmethod
    def of(cls, config: TaskConfig, tokenizer: Any, max_length: int) -> Self:
        tokeniser = Tokeniser.of(tokenizer)
        suits = {SAN: tokeniser.ends_both_texts_alike} | dict.fromkeys(
            COMPARING_HEADS, tokeniser.can_part_pairs
        )
        if not suits.get(config.head_type or "", True):
            raise InputError(
                f"task {config.name!r}: a {config.head_type!r} head parts a pair at its special tokens, "
                "and this encoder's tokeniser puts them elsewhere. Remove `head_type`."
            )
        return cls(tokeniser, max_length, config.overlap, config.prefix or "", config.head_type == SAN)

    @property
    def settings(self) -> tuple:
        """All that decides the sequences, besides the tokeniser."""
        return self.max_length, self.overlap, self.prefix, self.second_first

    def encode(self, rows: Sequence[Sequence[str]]) -> Iterator[Encoded]:
        """Rows of one text or two."""
        ordered = [texts[::-1] for texts in rows] if self.second_first else rows
        return self.tokeniser.encode(ordered, self.max_length, self.prefix)


class Reader(ABC):
    """From a source's rows to examples, for one task. It knows nothing of heads."""

    def __init__(self, config: TaskConfig) -> None:
        self.config = config

    @abstractmethod
    def read(self, source: Source, reading: Reading, training: bool) -> tuple[Examples, Notes]:
        """All labelled rows, as they are cached. Labels are numbered in the order of the notes."""

    @abstractmethod
    def stream(self, source: Source, reading: Reading) -> Iterator[Examples]:
        """All rows, a chunk at a time and in order, needing no labels."""

    @abstractmethod
    def texts(self, source: Source) -> Iterator[str]:
        """Of all rows, as they are written."""

    @abstractmethod
    def inputs(self, source: Source, examples: Examples) -> list[dict[str, Any]]:
        """The texts of each of these rows, which were read from the source, for people to see."""

    @property
    def text_columns(self) -> Sequence[object]:
        preset = preset_of(self.config)
        return preset.columns.text if preset else self.config.text

    def is_table(self, source: Source) -> bool:
        """Whether `stream` answers once for each of the source's rows."""
        return True

    def reads_as(self, source: Source) -> str:
        """What `stream` takes the source for. Tasks that agree on it find the same rows."""
        return "a table"

    @abstractmethod
    def held_out(self, examples: Examples) -> np.ndarray:
        """About a tenth of the rows, always the same, to evaluate on. Empty if none can be spared."""

    def held_out_units(self, examples: Examples, units: np.ndarray) -> np.ndarray:
        """About a tenth of the units, given [rows] each row's. Its first row stands for a unit."""
        firsts = np.sort(np.unique(units, return_index=True)[1])
        return units[
            firsts[self.held_out(examples if len(firsts) == len(units) else examples.take_rows(firsts))]
        ]

    def labelled(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """The row and the number of each label that occurs, for the kinds that have labels."""
        return np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int64)
