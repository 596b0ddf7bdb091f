"""Rows that a program holds: texts, tuples, dicts or a pandas DataFrame, in a list or from a generator."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from os import PathLike
from typing import Any

from wcacl_fast.data import limits
from wcacl_fast.data.formats.columns import Row, by_position
from wcacl_fast.data.formats.tables import BATCH_ROWS, record_rows
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError

FORMS = "a list of texts, of tuples or of dicts, a generator of those, a DataFrame or a `datasets.Dataset`"
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")


def is_path(data: Any) -> bool:
    return isinstance(data, str | PathLike)


def is_dataset(data: Any) -> bool:
    """Told without importing `datasets`, which is optional and slow to import."""
    return hasattr(data, "with_format") and hasattr(data, "features") and hasattr(data, "__len__")


def items_of(data: Any, name: str) -> Iterator[Any]:
    """One for each row. `name` says in a message what the data is."""
    if type(data) is list:
        return iter(data)
    if hasattr(data, "iloc"):
        return _of_pandas(data, name)
    if isinstance(data, str | bytes | Mapping | set) or not isinstance(data, Iterable):
        raise InputError(f"{name} is of type {type(data).__name__}. Give one split, as {FORMS}.")
    return iter(data)


def _of_pandas(table: Any, name: str) -> Iterator[Any]:
    if table.ndim > 1 and table.columns.has_duplicates:
        repeated = table.columns[table.columns.duplicated()][0]
        raise InputError(f"{name}: several columns are named {repeated!r}. Rename all but one.")
    table = table.convert_dtypes()  # or one empty cell makes the label 1 of the other rows 1.0
    for first in range(0, len(table), BATCH_ROWS):
        part = table.iloc[first : first + BATCH_ROWS].astype(object)
        part = part.where(part.notna(), None)
        yield from part.to_dict("records") if part.ndim > 1 else part.tolist()


@dataclass(frozen=True)
class ItemSource(Source):
    name: str
    items: Sequence[Any]
    fields: tuple[str, ...]  # what the parts of a tuple are. Labels may be left out
    n_texts: int
    has_words: bool = False  # whether a list of strings is one text
    first: int = 1  # the number of its first row, if it is a part of more
    by_position: bool = False

    def __str__(self) -> str:
        return self.name

    def rows(self, labelled: bool, lists: bool = False) -> Iterator[Row]:
        """Bare texts with nothing to mend or refuse need not become records first."""
        is_plain = self.columns.has_one_plain_text and self.columns.text == self.fields[: self.n_texts]
        if is_plain and not labelled and all(map(is_sound_text, self.items)):
            return (Row(f"row {number}", [text]) for number, text in enumerate(self.items, self.first))
        return super().rows(labelled, lists)

    def records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for number, item in enumerate(self.items, self.first):
            place = f"row {number}"
            pairs = self._keyed(item) if isinstance(item, Mapping) else self._named(item, place)
            yield place, {str(key): as_plain(value) for key, value in pairs}

    def _keyed(self, item: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
        """If the task names its columns by position, a row's are `text` and `label`, or else in order."""
        if not (self.by_position and item):
            return item.items()
        if "text" in item and self.n_texts == 1:
            return {**item, self.fields[0]: item["text"], self.fields[-1]: item.get("label")}.items()
        names = by_position(self.fields[: self.n_texts], len(item), texts_alone=True)
        placed = {str(number): value for number, value in enumerate(item.values(), 1)}
        named = zip(self.fields, names, strict=False)
        return (placed | {field: placed[name] for field, name in named if name in placed}).items()

    def _named(self, item: Any, place: str) -> Iterable[tuple[str, Any]]:
        if hasattr(item, "_asdict") and self.fields[0] in item._fields:
            return item._asdict().items()
        if isinstance(item, Set):
            raise InputError(f"{self}, {place}: this row is a set, which has no order. Give it as a tuple.")
        item = as_plain(item) if not isinstance(item, tuple) else item
        is_words = self.has_words and isinstance(item, list) and all(isinstance(word, str) for word in item)
        parts = item if isinstance(item, tuple | list) and not is_words else [item]
        if len(parts) not in (self.n_texts, len(self.fields)):
            texts, everything = (", ".join(self.fields[:count]) for count in (self.n_texts, None))
            raise InputError(
                f"{self}, {place}: this row has {len(parts)} part(s). Give a list of rows, each as "
                f"({texts}), with its labels as ({everything}), or as a dict."
            )
        return zip(self.fields, parts, strict=False)

    def labels_by_position(self) -> Iterator[tuple[str, Any]]:
        """Yields the place and the last part of each row in which only its position makes that a label."""
        for item, (place, record) in zip(self.items, self.records(), strict=True):
            is_named = isinstance(item, Mapping) or self.fields[0] in getattr(item, "_fields", ())
            if not is_named and len(record) > self.n_texts:
                yield place, record[self.fields[-1]]

    def _rows(self, names: Sequence[str]) -> Iterator[Row]:
        return record_rows(self.records(), names, self.name, self.columns.n_joined)

    def identity(self) -> object:
        digest = hashlib.sha256()
        for _, record in self.records():
            digest.update(ascii(record).encode())
        return digest.hexdigest(), self.columns


def is_sound_text(item: Any) -> bool:
    is_text = type(item) is str and len(item) <= limits.LONGEST_FIELD
    return is_text and (item.isascii() or not _HALF_A_CHARACTER.search(item))


def as_plain(value: Any) -> Any:
    """Gives NumPy's arrays and numbers as Python's, and the missing values of pandas as None."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: as_plain(part) for key, part in value.items()}
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set):
        return [as_plain(part) for part in (sorted(value) if isinstance(value, set) else value)]
    return value
