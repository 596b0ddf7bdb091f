"""A class per row, and the group that the row belongs to."""

from array import array
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from wcacl_fast.data.examples import Examples, fixed_order
from wcacl_fast.data.formats.columns import Row
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.readers.base import every_tenth
from wcacl_fast.kinds.readers.classification import ClassificationReader, classes_of
from wcacl_fast.kinds.readers.rows import Labels


class RankingReader(ClassificationReader):
    def parse_labels(self, rows: Iterator[Row], source: Source, notes: Notes) -> Labels:
        numbers: dict[str, int] = {}
        groups = array("q")

        def grouped() -> Iterator[Row]:
            for row in rows:
                if not (group := row.cells[0].strip()):
                    column = source.columns.labels[0]
                    raise InputError(f"{source}, {row.place}: {column!r} is empty. Give every row its group.")
                groups.append(numbers.setdefault(group, len(numbers)))
                yield row

        targets = super().parse_labels(grouped(), source, notes).targets
        return Labels(targets, {"group": np.asarray(groups)})

    def held_out(self, examples: Examples) -> np.ndarray:
        """Whole groups. Those with both labels, which alone tell a ranking's worth, get their share."""
        groups, classes = examples.extras["group"], classes_of(examples)
        mixed = np.bincount(groups, classes) % np.bincount(groups) > 0
        order = fixed_order(len(mixed))
        parts = order[mixed[order]], order[~mixed[order]]
        chosen = np.concatenate([every_tenth(part, len(part)) for part in parts])
        return np.flatnonzero(np.isin(groups, chosen))

    def held_out_units(self, examples: Examples, units: np.ndarray) -> np.ndarray:
        as_groups = replace(examples, extras={"group": np.unique(units, return_inverse=True)[1]})
        return units[self.held_out(as_groups)]
