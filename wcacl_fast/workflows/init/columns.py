"""What a table's column holds, going by its name and a sample of its cells."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from wcacl_fast.data.formats.annotations import choices_in, span_entries
from wcacl_fast.data.formats.lists import cell_items, cell_list
from wcacl_fast.data.formats.numbers import NUMBER
from wcacl_fast.workflows.init.pairing import SPLIT_WORDS

Cell = str | list[str]

_ID_NAMES = {"id", "qid", "uid", "uuid", "guid", "idx", "index", "key", "url", "link", "phone"}
_DATE_NAMES = {"date", "time", "timestamp", "datetime", "created", "updated", "year", "month", "day"}
_TEXT_NAMES = {"text", "sentence", "question", "answer", "query", "title", "subject", "body", "content"}
_LABEL_NAMES = {"label", "labels", "target", "class"}
_BOOKKEEPING = {"annotator", "lead_time", "agreement", "_input_hash", "_task_hash", "_view_id", "_timestamp"}
_SCALE_NAMES = {"score", "rating", "stars", "urgency", "priority", "severity", "similarity", "grade", "level"}
_DAY = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|(\d{1,2} )?[A-Z][a-z]{2,8}\.?( \d{1,2},)? \d{4}"
_DATE = re.compile(rf"({_DAY}|\d{{1,2}}:\d\d)([ T,:][\d:.,+ZAPMUTC -]*)?")  # with any time after it
_MOST_CODES = 20  # whole numbers of more values are a quantity, unless the column is named as a label
_NEARLY_ALL = 0.9
_FEW = 500  # cells


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    cells: Sequence[Cell]  # with the empty ones

    @cached_property
    def values(self) -> list[str]:
        texts = (cell if isinstance(cell, str) else " ".join(cell) for cell in self.cells)
        return list(filter(None, map(str.strip, texts)))

    @cached_property
    def distinct(self) -> int:
        return len(set(self.values))

    @cached_property
    def vocabulary(self) -> int:
        """How many distinct words or items its first cells have."""
        return len({item for cell in self.cells[:_FEW] for item in cell_items(cell, None)})

    @property
    def is_named_as_label(self) -> bool:
        return self._is_named(_LABEL_NAMES) and not self.is_named_as_id

    @property
    def is_named_as_id(self) -> bool:
        return self._is_named(_ID_NAMES) or self.name.lower() == "unnamed: 0"

    @cached_property
    def uselessness(self) -> str | None:
        """Why it is neither a text nor a label."""
        if self.has_spans:
            return None
        if self.name.lower() in _BOOKKEEPING or (set(self.values) & {"accept"} and self.name == "answer"):
            return "a labelling tool's own"
        if self.distinct < 2:
            return "always the same" if self.distinct else "empty"
        if self._mostly(_DATE.fullmatch) or (self._is_named(_DATE_NAMES) and not self.is_text):
            return "a date"
        if self.is_named_as_id or self._counts_rows():
            return "an id"
        if all(text.lower() in SPLIT_WORDS for text in self.values):
            return "the name of a split"
        return None if self.is_text or self.as_label() else "too varied for a class, and too short for a text"

    @cached_property
    def is_text(self) -> bool:
        is_no_prose = self._is_numeric or self.has_spans or self._has_choices
        if is_no_prose or self._is_named(_LABEL_NAMES) or self._separator():
            return False
        # Scripts without spaces have about two characters to a word.
        words = fmean(
            max(len(text.split()), sum(c >= "\u0e00" for c in text[:99]) / 2) for text in self.values or [""]
        )
        variety = self.distinct / max(len(self.values), 1)
        if self._is_named(_TEXT_NAMES) and (variety > 0.5 or words >= 3):
            return True
        if self._is_list:  # words, and not labels
            return words >= 3 and self.vocabulary > len(self.values[:_FEW]) / 2
        return (words >= 3 and variety > 0.5) or (words >= 6 and self.distinct > _MOST_CODES)

    def as_label(self) -> dict[str, Any] | None:
        """The keys of a task that learns it."""
        if self._is_numeric:
            return {"kind": "regression" if self._is_quantity() else "classification"}
        if self.has_spans:
            return {"kind": "tagging"}
        if self._is_list or self._has_choices:
            has_sets = any(len(cell_list(cell) or ()) > 1 for cell in self.cells)
            are_lists = all(isinstance(cell, list) for cell in self.cells if cell != "")
            is_one_each = not has_sets and (self._has_choices or (are_lists and self.distinct > 1))
            return {"kind": "classification" if is_one_each else "multilabel"}
        if separator := self._separator():
            return {"kind": "multilabel", "separator": separator}
        repeats = self.distinct <= len(self.values) / 2
        return {"kind": "classification"} if repeats or self.is_named_as_label else None

    @cached_property
    def has_spans(self) -> bool:
        return any(span_entries(cell) for cell in self.cells[:_FEW])

    @property
    def is_multi_hot(self) -> bool:
        lists = [cell_list(cell) or () for cell in self.cells[:_FEW]]
        return any(len(items) > len(set(items)) for items in lists) and set().union(*lists) <= {"0", "1"}

    @cached_property
    def _has_choices(self) -> bool:
        """Label Studio writes one choice as it is, and only several as a list."""
        kinds = {isinstance(cell, list) for cell in self.cells if cell}
        return len(kinds) > 1 or any(choices_in(cell) is not None for cell in self.cells)

    @property
    def may_be_either(self) -> bool:
        """A few whole numbers may name classes, or be a scale."""
        return self._is_numeric and self._is_whole and 2 < self.distinct <= _MOST_CODES

    @property
    def non_numbers(self) -> list[str]:
        return sorted({text for text in self.values if not NUMBER.fullmatch(text)})

    def spells_out(self, other: "Column") -> bool:
        """Whether its few values and the other's are the same but for their names."""
        pairs = {tuple(map(str, pair)) for pair in zip(self.cells, other.cells, strict=True) if all(pair)}
        return self.distinct == other.distinct == len(pairs) <= len(self.values) / 2

    def tags(self, words: "Column") -> bool:
        """Whether each cell has an item for each of the other's words."""
        rows = (pair for pair in zip(self.cells, words.cells, strict=True) if pair[0])
        counts = {tuple(len(cell_items(cell, None)) for cell in pair) for pair in rows}
        return len(counts) > 1 and all(n_tags == n_words for n_tags, n_words in counts)

    @cached_property
    def _is_numeric(self) -> bool:
        return self._mostly(NUMBER.fullmatch) and all(isinstance(cell, str) for cell in self.cells)

    @cached_property
    def _is_whole(self) -> bool:
        return not any(re.search(r"[.,]\d*[1-9]", text) for text in self.values)

    @cached_property
    def _is_list(self) -> bool:
        return all(cell_list(cell) is not None for cell in self.cells if cell)

    def _is_quantity(self) -> bool:
        if self.distinct <= 2:
            return False
        if not self._is_whole or self._is_named(_SCALE_NAMES):
            return True
        are_codes = self.is_named_as_label and self.distinct <= len(self.values) / 2
        return self.distinct > _MOST_CODES and not are_codes

    def _counts_rows(self) -> bool:
        """Whole numbers that only rise, or that are long and never repeat."""
        if not all(text.isdecimal() for text in self.values) or self.distinct < len(self.values):
            return False
        numbers = [int(text[:30]) for text in self.values]
        return not self.is_named_as_label and (numbers == sorted(numbers) or min(numbers) > 10**7)

    def _separator(self) -> str | None:
        """One that parts the cells into few labels, which also occur in other company."""
        for separator in ";|,#":
            parted = [{item.strip() for item in text.split(separator)} for text in set(self.values)]
            labels = set().union(*parted)
            if (
                len(labels) < len(parted)
                and (separator != "#" or "" not in labels)
                and len(labels) <= len(self.values) / 2
                and max(map(len, labels)) < 50
            ):
                return separator
        return None

    def _mostly(self, matches: Callable[[str], object]) -> bool:
        return sum(bool(matches(text)) for text in self.values) > _NEARLY_ALL * len(self.values)

    def _is_named(self, names: set[str]) -> bool:
        """By its last word, as in `ticket_id`, `ticketId`, `sentence1` or `created_at`."""
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", self.name)
        words = [word for word in words if word not in ("at", "on")]
        return bool(words) and words[-1].lower() in names
