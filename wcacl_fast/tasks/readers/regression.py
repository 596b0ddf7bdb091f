"""A number per row."""

import re
from array import array
from collections.abc import Iterator

import numpy as np

from wcacl_fast.data.columns import Row
from wcacl_fast.data.examples import Examples, fixed_order
from wcacl_fast.data.sources import Source
from wcacl_fast.data.splits import Notes, every_tenth
from wcacl_fast.errors import InputError
from wcacl_fast.tasks.readers.rows import Labels, RowReader

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
LARGEST = 1e18  # its square is still a float32


class RegressionReader(RowReader):
    def parse_labels(self, rows: Iterator[Row], source: Source, notes: Notes) -> Labels:
        """Commas are decimal if the column has no points, and one of them cannot be a thousands separator."""
        values = array("d")
        first_comma, has_point, has_decimal_comma = None, False, False
        for place, (label,) in rows:
            text = label.strip().replace("\N{MINUS SIGN}", "-")
            if not NUMBER.fullmatch(text) or abs(value := float(text.replace(",", "."))) > LARGEST:
                raise InputError(
                    f"{source}, {place}: {label!r} in column {source.label!r} is not a finite number within "
                    f"±{LARGEST:g}. Write it like 1234.5, with no unit or thousands separator, or leave "
                    "it empty to skip the row."
                )
            values.append(value)
            has_point |= "." in text
            if "," in text:
                first_comma = first_comma or f"{place}: the comma in {label!r}"
                has_decimal_comma |= not MAYBE_THOUSANDS.fullmatch(text)
        if first_comma and (has_point or not has_decimal_comma):
            raise InputError(
                f"{source}, {first_comma} could mark decimals or thousands. Write all of column "
                f"{source.label!r} with decimal points and no thousands separators."
            )
        return np.asarray(values)[:, None], {"value": np.asarray(values)}

    def held_out(self, examples: Examples) -> np.ndarray:
        order = fixed_order(len(examples))
        return every_tenth(order[np.argsort(examples.targets[order, 0], kind="stable")], len(examples))
