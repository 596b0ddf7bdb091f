"""A number per row."""

import re
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from wcacl_fast.data.examples import Examples, fixed_order
from wcacl_fast.data.formats.columns import Row
from wcacl_fast.data.formats.tables import table_format
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.sources import FileSource, Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.readers.base import every_tenth
from wcacl_fast.kinds.readers.rows import Labels, RowReader

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
LARGEST = 1e18  # its square is still a float32

_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    mark: re.compile(rf"[+-]?\d{{1,3}}([{other} \u00a0\u202f']\d{{3}})+(\{mark}\d*)?")
    for mark, other in (".,", ",.")
}
_TOTAL = re.compile(
    r"\W*((grand |sub-?)?tota(l|ls|le|al|ux)|sum|summe|somme|suma|gesamt\w*|average|mean"
    r"|итого|[合总總][计計])\W*",
    re.IGNORECASE,
)


class RegressionReader(RowReader):
    def inspect(self, texts: list[str], label: Any, place: str, notes: Notes) -> None:
        if _TOTAL.fullmatch(text := "".join(texts)):
            notes.doubts.append(
                f"{place}: {text!r} looks like a row of totals, yet is trained on. Remove it if it is one."
            )

    def parse_labels(self, rows: Iterator[Row], source: Source, notes: Notes) -> Labels:
        values, marks, place = array("d"), _Marks(), ""
        for place, (label,) in rows:
            text = _without_thousands(label.strip().replace("\N{MINUS SIGN}", "-"), self.config.decimal)
            if not NUMBER.fullmatch(text) or abs(value := float(text.replace(",", "."))) > LARGEST:
                raise InputError(
                    f"{source}, {place}: {label!r} in column {source.label!r} is not a finite number within "
                    f"±{LARGEST:g}. Write it like 1234.5, with no unit, or leave it empty to skip the row. "
                    "If marks part its thousands, set the task's `decimal`."
                )
            values.append(value)
            marks.note(text, place)
        is_typed = not isinstance(source, FileSource) or table_format(source.path) not in ("csv", "tsv")
        doubt = marks.doubt(trusts_points=is_typed or bool(self.config.preset))
        if doubt and not self.config.decimal:
            raise InputError(
                f"{source}, {doubt} could mark decimals or thousands. Say which mark is the decimal one in "
                f'column {source.label!r}, with the task\'s `decimal` = "." or ",".'
            )
        is_rising = len(values) > 3 and min(values) >= 0 and 0 < values[-2] < values[-1]
        is_sum = is_rising and values[-1] == round(sum(values[:-1]), 6)
        if is_sum and not any(doubt.startswith(f"{place}:") for doubt in notes.doubts):
            notes.doubts.append(
                f"{place}: its number is the sum of all others, yet is trained on. Remove it if it is a "
                "total."
            )
        return np.asarray(values)[:, None], {"value": np.asarray(values)}

    def held_out(self, examples: Examples) -> np.ndarray:
        order = fixed_order(len(examples))
        return every_tenth(order[np.argsort(examples.targets[order, 0], kind="stable")], len(examples))


class _Marks:
    """What a column's points and commas tell of their meaning."""

    def __init__(self) -> None:
        self._first: dict[str, str] = {}  # by mark: its place and its number
        self._surely_decimal, self._has_whole = set[str](), False

    def note(self, text: str, place: str) -> None:
        mark = "," if "," in text else "." if "." in text else ""
        self._has_whole |= not mark
        self._first.setdefault(mark, f"{place}: the {'comma' if mark == ',' else 'point'} in {text!r}")
        if not _MAYBE_THOUSANDS.fullmatch(text):
            self._surely_decimal.add(mark)

    def doubt(self, trusts_points: bool) -> str | None:
        """Points are decimal if every number has one: read the other way, only the unit would differ."""
        if "," in self._first and ("." in self._first or "," not in self._surely_decimal):
            return self._first[","]
        is_clear = trusts_points or "." in self._surely_decimal or not self._has_whole
        return None if is_clear else self._first.get(".")


def _without_thousands(text: str, decimal: str | None) -> str:
    """With a known decimal mark, the other one may only stand between groups of three digits."""
    if decimal is None:
        return text
    if _GROUPED[decimal].fullmatch(text):
        return re.sub(rf"[^-+\d{decimal}]", "", text)
    return "" if {".": ",", ",": "."}[decimal] in text else text
