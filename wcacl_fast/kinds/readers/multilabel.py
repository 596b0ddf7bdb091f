"""Any number of classes per row: listed in a cell, or flagged in a column each."""

import re
from array import array
from collections.abc import Iterator

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.formats.columns import Row
from wcacl_fast.data.formats.tables import cell_items
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.readers.numbering import Numbering
from wcacl_fast.kinds.readers.rows import Labels, RowReader

_YES, _NO = ("1", "1.0", "true", "yes"), ("0", "0.0", "false", "no", "")
_FLAGS = {flag: flag in _YES for flag in _YES + _NO}
_OTHER_SEPARATOR = re.compile(r"[;|\n]|^\[")


class MultilabelReader(RowReader):
    has_sets = True

    def parse_labels(self, rows: Iterator[Row], source: Source, notes: Notes) -> Labels:
        number, classes, counts = Numbering(source, notes), array("q"), array("q")
        read = self._listed if len(source.columns.labels) == 1 else _flagged
        for row in rows:
            labels = read(row, source)
            classes.extend(number(label, row.place) for label in labels)
            counts.append(len(labels))
        return paired(np.repeat(np.arange(len(counts)), counts), np.asarray(classes), len(counts)), {}

    def _listed(self, row: Row, source: Source) -> list[str]:
        (cell,), separator = row.cells, self.config.separator
        labels = [label for label in cell_items(cell, separator or ",") if label]
        if isinstance(cell, str) and not separator and any(map(_OTHER_SEPARATOR.search, labels)):
            raise InputError(
                f"{source}, {row.place}: {cell!r} could be one label or several. "
                'Set the task\'s `separator` to what stands between labels, such as ";".'
            )
        if len(set(labels)) < len(labels) and all(label.lower() in _FLAGS for label in labels):
            raise InputError(
                f"{source}, {row.place}: {cell!r} looks like a 1 or 0 for each class. List the names of the "
                "classes that apply instead, or give each class a column and name them all as `label`."
            )
        return labels

    @staticmethod
    def labelled(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        return unpaired(examples)[:2]


def _flagged(row: Row, source: Source) -> list[str]:
    """A column per label."""
    labels = []
    for column, cell in zip(source.columns.labels, row.cells, strict=True):
        if (flag := _FLAGS.get(str(cell).strip().lower())) is None:
            raise InputError(f"{source}, {row.place}: column {column!r} holds {cell!r}. Write 1 or 0.")
        labels += [column] * flag
    return labels


def paired(rows: np.ndarray, classes: np.ndarray, n_rows: int) -> np.ndarray:
    """Targets from the row and the class of every label. A class that is given twice in a row counts once."""
    rows, classes = np.divmod(np.unique(rows * 2**32 + classes), 2**32)
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
    targets = np.zeros((n_rows, 2 * slots.max(initial=0) + 2), dtype=np.float32)
    targets[rows, 2 * slots], targets[rows, 2 * slots + 1] = classes, 1
    return targets


def unpaired(examples: Examples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, the class and the weight of every label that is present."""
    rows, slots = np.nonzero(examples.targets[:, 1::2])
    return rows, examples.targets[rows, 2 * slots].astype(np.int64), examples.targets[rows, 2 * slots + 1]
