"""A class per row."""

from collections.abc import Iterator

import numpy as np

from wcacl_fast.data.examples import Examples, fixed_order
from wcacl_fast.data.formats.columns import Row
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.sources import Source
from wcacl_fast.kinds.readers.base import every_tenth
from wcacl_fast.kinds.readers.numbering import Numbering
from wcacl_fast.kinds.readers.rows import Labels, RowReader

_COMMON = 3  # rows of a class


class ClassificationReader(RowReader):
    def parse_labels(self, rows: Iterator[Row], source: Source, notes: Notes) -> Labels:
        number = Numbering(source, notes)
        classes = np.fromiter((number(row.cells[-1], row.place) for row in rows), np.int64)
        counts = np.bincount(classes)
        if len(counts) > 2 and counts[0] == 1 and counts[1:].min() >= _COMMON:
            label, place = next(iter(notes.labels.items()))
            notes.doubts.append(
                f"{place}: only the first row has the class {label!r}. If it is a second line of the header, "
                "remove it."
            )
        return classes.astype(np.float32)[:, None], {}

    def held_out(self, examples: Examples) -> np.ndarray:
        classes, order = classes_of(examples), fixed_order(len(examples))
        order = order[np.bincount(classes)[classes[order]] > 1]
        return every_tenth(order[np.argsort(classes[order], kind="stable")], len(examples))

    @staticmethod
    def labelled(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        return examples.rows, classes_of(examples)


def classes_of(examples: Examples) -> np.ndarray:
    return examples.targets[:, 0].astype(np.int64)
