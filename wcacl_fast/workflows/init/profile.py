"""The profile of a column, from a sample of its cells: how full, varied and long, and what they parse as."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from wcacl_fast.data.formats.annotations import choices_in, span_entries
from wcacl_fast.data.formats.columns import Flagged
from wcacl_fast.data.formats.lists import cell_items, flags_in, label_items, label_list
from wcacl_fast.data.formats.numbers import NO_NUMBER, SPREADSHEET_ERROR, Marks, bare_number, value_of
from wcacl_fast.data.spellings import essence
from wcacl_fast.workflows.init import names, shapes
from wcacl_fast.workflows.init.pairing import SPLIT_WORDS

Cell = str | list[str]

FEW = 20  # distinct values
_NEARLY_ALL = 0.9
_PROBED = 200  # cells, for the tests that are slow
_CURRENCIES = {"USD", "EUR", "GBP", "CHF", "JPY", "CNY", "INR", "CAD", "AUD", "BRL", "SEK", "NOK", "KR", "RS"}
_AMOUNT = re.compile(r"[(+\-−]?([^\d.,+\-−]{0,5}?) ?[+\-−]?\d[\d.,'’\s]*([^\d()]{0,12})\)?")


class Holds(Enum):
    """What a column's cells are. Those after CLASSES are neither text nor label, and the value says why."""

    PROSE = "a text"
    SPANS = "spans"
    NUMBERS = "numbers"
    FLAGS = "a 1 or 0 for each class"
    LISTS = "lists of classes"
    CLASSES = "classes"
    NOTHING = "empty"
    CONSTANT = "always the same"
    BOOKKEEPING = "a labelling tool's own"
    SPLITS = "the name of a split"
    DATES = "a date"
    IDS = "an id"
    PEOPLE = "a name, an address or a phone number"
    MIXED_UNITS = "numbers in several units"
    SCRAPS = "too varied for a class, and too short for a text"


LABELS = (Holds.SPANS, Holds.NUMBERS, Holds.FLAGS, Holds.LISTS, Holds.CLASSES)


class Numbers(NamedTuple):
    values: list[float]
    others: list[str]  # the few cells that are none
    units: list[str]
    decimals: list[str]  # the marks that would do as the key `decimal`, if that is needed


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    cells: Sequence[Cell]  # with the empty ones
    parts: Sequence[str] = ()  # the columns that it gathers, if it stands for several

    @cached_property
    def texts(self) -> list[str]:
        """Has one for each cell, which is empty for a spreadsheet's error."""
        texts = ((cell if isinstance(cell, str) else " ".join(cell)).strip() for cell in self.cells)
        return ["" if SPREADSHEET_ERROR.fullmatch(text) else text for text in texts]

    @cached_property
    def values(self) -> list[str]:
        return list(filter(None, self.texts))

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.values)

    @property
    def distinct(self) -> int:
        return len(self.counts)

    @property
    def fullness(self) -> float:
        return len(self.values) / len(self.cells)

    @property
    def repeats(self) -> bool:
        return self.distinct <= len(self.values) / 2

    @cached_property
    def length(self) -> float:
        """Counts the words of an average cell."""
        return fmean(map(n_words, self._probe or [""]))

    @cached_property
    def vocabulary(self) -> int:
        """Counts the distinct words or items of its first cells."""
        return len({item for cell in self.cells[:500] for item in cell_items(cell, None)})

    def is_named(self, known: Collection[str]) -> bool:
        words = names.words_of(self.name)
        if words[-1:] == ["name"] and len(words) > 1 and words[-2] not in names.LABEL | names.OF_NAMES:
            words.pop()  # a product's name is a product
        return 0 < len(words) <= 4 and words[-1] in known  # a question's last word says nothing

    def mentions(self, known: frozenset[str]) -> bool:
        """Whether any word of its name is one of these, as in `label_id` or `agent_comment`."""
        return not known.isdisjoint(names.words_of(self.name))

    @cached_property
    def holds(self) -> Holds:
        """Judges by the cells, and by the name where cells could be either."""
        if self.as_label is Holds.SPANS:
            return Holds.SPANS
        if self.name.lower() in names.TOOLS or (self.name == "answer" and "accept" in self.counts):
            return Holds.BOOKKEEPING
        if self.distinct + any(isinstance(cell, Flagged) and not cell for cell in self.cells) < 2:
            return Holds.CONSTANT if self.distinct else Holds.NOTHING
        if all(text.lower() in SPLIT_WORDS for text in self.counts):
            return Holds.SPLITS
        if self.is_named(names.LABEL):
            return self.as_label
        if self.as_label in (Holds.CLASSES, Holds.MIXED_UNITS) and self.mostly(shapes.is_date):
            return Holds.DATES
        if self.mostly(shapes.is_contact) and not self.is_named(names.QUANTITY):
            return Holds.PEOPLE
        if self.is_named(names.ADDRESS) and self.length < 12:
            return Holds.PEOPLE
        if self._is_prose:
            return Holds.IDS if self.is_named(names.ID) else Holds.PROSE
        if self.is_named(names.DATE):
            return Holds.DATES
        if self.is_named(names.ID) or self.name.lower() == "unnamed: 0" or self._are_ids:
            return Holds.IDS
        if self.is_named(names.PERSON) and self.distinct > 3 and not self.mentions(names.CLASS):
            return Holds.PEOPLE
        return self.as_label if self.repeats or self.as_label is not Holds.CLASSES else Holds.SCRAPS

    @cached_property
    def as_label(self) -> Holds:
        """Says how its cells read, if it is a label."""
        if any(span_entries(cell) for cell in self.cells):
            return Holds.SPANS
        if self._are_flags:
            return Holds.FLAGS
        if self.is_bracketed or self.has_choices:
            return Holds.LISTS
        if self.numbers:
            return Holds.NUMBERS
        if self.separator and not self.mostly(shapes.is_date):
            return Holds.LISTS
        is_measured = self.distinct > FEW and len(self._units) > 1 and len(self._units) < self.distinct / 4
        return Holds.MIXED_UNITS if is_measured else Holds.CLASSES

    def fits(self, cell: Cell) -> bool | None:
        """Whether the cell is like its own. None says that the column or the cell cannot tell."""
        text = (cell if isinstance(cell, str) else " ".join(cell)).strip()
        if not text or NO_NUMBER.fullmatch(text) or SPREADSHEET_ERROR.fullmatch(text):
            return None
        if text in self.counts:
            return True
        if self.as_label in (Holds.NUMBERS, Holds.FLAGS):
            return self._is_number(text) or flags_in(cell) is not None
        if self.mostly(shapes.is_date):
            return shapes.is_date(text)
        if self.holds not in (Holds.CLASSES, Holds.LISTS, Holds.CONSTANT):
            return None
        if not self.classes.keys().isdisjoint(map(essence, self._items(cell))):
            return True
        return False if min(self.classes.values(), default=0) > 2 else None

    @cached_property
    def classes(self) -> Counter[str]:
        """Counts its classes by their essence."""
        cells = (cell for cell, text in zip(self.cells, self.texts, strict=True) if text)
        items = Counter(item for cell in cells for item in self._items(cell))
        classes = Counter[str]()
        for item, count in items.items():
            classes[essence(item)] += count
        return classes

    def tags(self, words: "Column") -> bool:
        """Whether each cell has an item for each of the other's words."""
        rows = (pair for pair in zip(self.cells[:500], words.cells, strict=False) if pair[0])
        counts = {tuple(len(cell_items(cell, None)) for cell in pair) for pair in rows}
        is_telling = len(counts) > 1 or any("O" in cell_items(cell, None)[1:] for cell in self.cells[:FEW])
        return is_telling and all(n_tags == n_words for n_tags, n_words in counts)

    def mostly(self, matches: Callable[[str], object]) -> bool:
        misses = 0
        for text in self._probe:
            if (misses := misses + (not matches(text))) >= (1 - _NEARLY_ALL) * len(self._probe):
                return False
        return bool(self._probe)

    @cached_property
    def numbers(self) -> Numbers | None:
        units = self._units
        if len({unit.casefold().rstrip("s.") for unit in self._units}) > 1 or not self.mostly(
            self._is_number
        ):
            return None
        readings = {
            mark: [bare_number(text, mark, units) for text in self._known] for mark in (None, ".", ",")
        }
        fewest = min(reading.count(None) for reading in readings.values())
        best = [mark for mark, reading in readings.items() if reading.count(None) == fewest]
        marks = Marks()
        for text in filter(None, readings[None]):
            marks.note(text, "")
        if best[0] is None and not marks.doubt(trusts_points=False):
            best = [None]
        elif len(best) > 1:
            best = [mark for mark in best if mark]
            best = best[:1] if readings["."] == readings[","] else best
        reading = readings[best[0]]
        others = sorted({text for text, number in zip(self._known, reading, strict=True) if number is None})
        return Numbers(
            [value_of(number) for number in reading if number], others, units, list(filter(None, best))
        )

    @cached_property
    def separator(self) -> str | None:
        """Finds one that parts the cells into few labels, which also occur in other company."""
        for separator in (*";|,#\n/+&", " and ", " ") if self.length < 2 * FEW else ():
            parted = [{item.strip() for item in text.split(separator)} for text in self.counts]
            labels = set().union(*parted)
            # These marks also stand within the name of one class.
            is_a_list = (
                "" not in labels if separator == "#" else separator in ";|,\n" or self._has_each(labels)
            )
            if is_a_list and len(labels) < len(parted) and len(labels) <= len(self.values) / 2:
                are_names = max(map(len, labels)) < 50 and fmean(map(n_words, labels)) < 5
                return separator if are_names else None
        return None

    @cached_property
    def may_list_ids(self) -> bool:
        """Whether a number with a decimal comma, such as 3,12, could as well be two of its other cells."""
        pairs = [text.split(",") for text in self.counts if "," in text]
        parts = {part for pair in pairs for part in pair}
        are_halves = {pair[-1] for pair in pairs} <= {"0", "5"}
        return not are_halves and all(len(set(pair)) == len(pair) for pair in pairs) and self._has_each(parts)

    @cached_property
    def is_bracketed(self) -> bool:
        cells = [cell for cell, text in zip(self.cells, self.texts, strict=True) if text]
        return bool(cells) and all(label_list(cell) is not None for cell in cells)

    @cached_property
    def has_choices(self) -> bool:
        """Label Studio writes one choice as it is, and only several as a list."""
        kinds = {isinstance(cell, list) for cell in self.cells if cell}
        return len(kinds) > 1 or any(choices_in(cell) is not None for cell in self.cells)

    def _has_each(self, labels: set[str]) -> bool:
        """Whether nearly each also stands alone in some cell."""
        return len(labels & self.counts.keys()) >= 0.8 * len(labels)

    def _items(self, cell: Cell) -> list[str]:
        return label_items(cell, self.separator or ",") if self.as_label is Holds.LISTS else ["".join(cell)]

    @cached_property
    def _known(self) -> list[str]:
        return [text for text in self.values if not NO_NUMBER.fullmatch(text)]

    @cached_property
    def _probe(self) -> list[str]:
        return self._known[:: len(self._known) // _PROBED + 1]

    def _is_number(self, text: str) -> bool:
        return any(bare_number(text, mark, self._units) for mark in ".,")

    @cached_property
    def _units(self) -> list[str]:
        """Lists what stands beside its numbers. Letters before one, as in P1, make a code instead."""
        if not self.mostly(_AMOUNT.fullmatch):
            return []
        sides = {match.groups() for text in self.counts if (match := _AMOUNT.fullmatch(text))}
        before = {unit.strip() for unit, _ in sides} - {""}
        are_currencies = all(map(is_money, before))
        return sorted((before | {unit.strip() for _, unit in sides}) - {""}) if are_currencies else []

    @cached_property
    def _are_flags(self) -> bool:
        cells = [cell for cell, text in zip(self.cells[:_PROBED], self.texts, strict=False) if text]
        if not self.mostly(flags_in) and not self.is_bracketed:
            return False
        rows = [flags for cell in cells if (flags := flags_in(cell))]
        is_even = len(rows) > _NEARLY_ALL * len(cells) and len(set(map(len, rows))) == 1
        return is_even and any(any(flags[1:]) for flags in rows)  # 1,0 may be a number

    @property
    def _is_prose(self) -> bool:
        if self.is_bracketed and not self.has_choices and self.as_label is Holds.LISTS:  # words, or labels?
            is_named_so = self.is_named(names.TEXT | {"tokens", "words"})
            return self.length >= 3 and (is_named_so or self.vocabulary > len(self.values[:500]) / 2)
        if self.as_label is not Holds.CLASSES:
            return False
        if self.is_named(names.TEXT) and (not self.repeats or self.length >= 3):
            return True
        return (self.length >= 3 and not self.repeats) or (self.length >= 6 and self.distinct > FEW)

    @property
    def _are_ids(self) -> bool:
        """Such are many codes like C35, and whole numbers that never repeat and seem to count something."""
        if self.is_named(names.CLASS | names.SCALE | names.QUANTITY):
            return False
        if not self.numbers:
            return self.as_label is Holds.CLASSES and self.distinct > FEW and self.mostly(shapes.is_id)
        numbers = self.numbers.values
        if not self.mostly(str.isdecimal):
            return False
        if len(set(numbers)) < len(numbers):
            return min(numbers) > 10**7
        is_ordered, widths = sorted(numbers) in (numbers, numbers[::-1]), set(map(len, self._known))
        is_dense = max(numbers) - min(numbers) < 2 * len(numbers)
        are_alike = len(numbers) > FEW and (is_dense or (len(widths) == 1 and min(widths) > 3))
        return is_ordered or are_alike or min(numbers) > 10**7


def n_words(text: str) -> float:
    """Scripts without spaces have about two characters to a word."""
    return max(len(text[:9999].split()), sum(character >= "\u0e00" for character in text[:99]) / 2)


def is_money(unit: str) -> bool:
    return unit.upper() in _CURRENCIES or any(unicodedata.category(character) == "Sc" for character in unit)
