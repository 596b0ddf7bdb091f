"""A class per row."""

from collections.abc import Iterator, Mapping

import numpy as np

from wcacl_fast.data.examples import Examples, fixed_order
from wcacl_fast.data.formats.columns import Row
from wcacl_fast.data.formats.tables import table_format
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.sources import FileSource, Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.readers.base import every_tenth
from wcacl_fast.kinds.readers.numbering import Numbering
from wcacl_fast.kinds.readers.rows import Labels, RowReader

_COMMON = 5  # rows of a class


class ClassificationReader(RowReader):
    def parse_labels(self, rows: Iterator[Row], source: Source, notes: Notes) -> Labels:
        number = Numbering(source, notes)
        classes = np.fromiter((number(row.cells[-1], row.place) for row in rows), np.int64)
        return Labels(classes.astype(np.float32)[:, None])

    def first_label(self, labels: Labels, notes: Notes) -> str:
        return next(iter(notes.labels))

    def require_no_second_header(self, source: Source, notes: Notes) -> None:
        config, first = self.config, next(iter(notes.labels), "")
        is_a_sheet = isinstance(source, FileSource) and table_format(source.path) in ("csv", "tsv", "xlsx")
        if is_a_sheet and config.tidies and config.not_labels is None and is_lone_first(notes.counts):
            raise InputError(
                f"{source}, {notes.labels[first]}: only the first row has the class {first!r}. If it belongs "
                f"to the header, set the task's `not_labels = [{first!r}]`; otherwise `not_labels = []`."
            )

    def held_out(self, examples: Examples) -> np.ndarray:
        classes, order = classes_of(examples), fixed_order(len(examples))
        order = order[np.bincount(classes)[classes[order]] > 1]
        return every_tenth(order[np.argsort(classes[order], kind="stable")], len(examples))

    @staticmethod
    def labelled(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        return examples.rows, classes_of(examples)


def is_lone_first(counts: Mapping[str, int]) -> bool:
    """Whether the first class has one row, and several others all have many."""
    first, *others = counts.values() or [0]
    return first == 1 and len(others) > 1 and min(others) >= _COMMON


def classes_of(examples: Examples) -> np.ndarray:
    return examples.targets[:, 0].astype(np.int64)
