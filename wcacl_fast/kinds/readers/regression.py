"""A number per row."""

from array import array
from collections.abc import Iterator

import numpy as np

from wcacl_fast.data.examples import Examples, fixed_order
from wcacl_fast.data.formats.columns import Row
from wcacl_fast.data.formats.numbers import NO_NUMBER, Marks, bare_number, value_of
from wcacl_fast.data.formats.tables import table_format
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.sources import FileSource, Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.readers.base import every_tenth
from wcacl_fast.kinds.readers.rows import Labels, RowReader

LARGEST = 1e18  # its square is still a float32

_LEAST_SUMMED = 5  # rows


class RegressionReader(RowReader):
    def flaw(self, texts: list[str], labels: list[str]) -> str | None:
        return "no number" if NO_NUMBER.fullmatch(labels[0]) else super().flaw(texts, labels)

    def parse_labels(self, rows: Iterator[Row], source: Source, notes: Notes) -> Labels:
        values, marks, place, config = array("d"), Marks(), "", self.config
        for place, (label,) in rows:
            text = bare_number(label, config.decimal, config.unit or ())
            if text is None or abs(value := value_of(text)) > LARGEST:
                raise InputError(
                    f"{source}, {place}: {label!r} in column {source.label!r} is not a finite number within "
                    f"±{LARGEST:g}. Write it like 1234.5, or leave it empty to skip the row. If numbers have "
                    "a unit, set the task's `unit`, and if marks part their thousands, its `decimal`."
                )
            values.append(value)
            marks.note(text, place)
        files = [part for part in source.parts if isinstance(part, FileSource)]
        is_typed = not any(table_format(file.path) in ("csv", "tsv") for file in files)
        doubt = marks.doubt(trusts_points=(is_typed and not config.unit) or bool(config.preset))
        if doubt and not config.decimal:
            raise InputError(
                f"{source}, {doubt} could mark decimals or thousands. Say which mark is the decimal one in "
                f'column {source.label!r}, with the task\'s `decimal` = "." or ",".'
            )
        numbers = np.asarray(values)
        totals = [len(numbers) - 1] if config.tidies and _ends_in_its_sum(numbers) else []
        if totals:
            notes.skip("a total", place)
        return Labels(numbers[:, None], {"value": numbers}, totals)

    def first_label(self, labels: Labels, notes: Notes) -> float:
        return float(labels.targets[0, 0])

    def held_out(self, examples: Examples) -> np.ndarray:
        order = fixed_order(len(examples))
        return every_tenth(order[np.argsort(examples.targets[order, 0], kind="stable")], len(examples))


def _ends_in_its_sum(numbers: np.ndarray) -> bool:
    """A spreadsheet adds up more digits than it shows, so the sum may be off a little."""
    if len(numbers) < _LEAST_SUMMED + 1:
        return False
    others, last = numbers[:-1], numbers[-1]
    return bool(abs(last) > np.abs(others).max() and np.isclose(last, others.sum(), rtol=1e-3))
