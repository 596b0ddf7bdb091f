"""Any number of classes per row: listed in a cell, or flagged in a column each."""

import re
from array import array
from collections.abc import Callable, Iterator

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.formats.columns import FLAGS, Flagged, Reviewed, Row
from wcacl_fast.data.formats.lists import cell_items, flags_in, joined_labels, label_items, label_list
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.readers.numbering import Numbering
from wcacl_fast.kinds.readers.rows import Labels, RowReader
from wcacl_fast.kinds.readers.unreached import Unreached

_OTHER_SEPARATOR = re.compile(r"[;|\n]|^\[")


class MultilabelReader(RowReader):
    has_sets = True

    def parse_labels(self, rows: Iterator[Row], source: Source, notes: Notes) -> Labels:
        number, classes, counts = Numbering(source, notes), array("q"), array("q")
        read, unreached, order, has_plain_cells = self._way_to_read(source), Unreached(), _Order(), False
        for row in rows:
            labels = read(row, source)
            classes.extend(number(label, row.place) for label in labels)
            counts.append(len(labels))
            unreached.add(row.place, is_empty := not (labels or _says_none(row)))
            order.add(labels, is_empty)
            has_plain_cells = has_plain_cells or bool(labels and label_list(row.cells[0]) is None)
        targets = paired(np.repeat(np.arange(len(counts)), counts), np.asarray(classes), len(counts))
        if not self.config.tidies:
            return Labels(targets)
        if read == self._listed and has_plain_cells and not self.config.separator:
            _require_no_joined_labels(source, notes)
        left_out = [] if self.config.not_labels == [] else unreached.rows(notes)
        if left_out and order.is_sorted:
            raise InputError(
                f"{source} is sorted by its labels, and {len(left_out):,} rows at its start or end have "
                "none. If no label applies to them, set the task's `not_labels = []`. If nobody has labelled "
                "them yet, remove them."
            )
        return Labels(targets, left_out=left_out)

    def first_label(self, labels: Labels, notes: Notes) -> list[str]:
        return list(notes.labels)[: np.count_nonzero(labels.targets[0, 1::2])]

    def _way_to_read(self, source: Source) -> Callable[[Row, Source], list[str]]:
        if len(source.columns.labels) > 1:
            return self._listed if self.config.flags is False else _flagged
        return _ByPosition() if self.config.flags else self._listed

    def _listed(self, row: Row, source: Source) -> list[str]:
        separator, split = self.config.separator, label_items if self.config.tidies else cell_items
        labels = []
        for cell in row.cells:
            items = [label for label in split(cell, separator or ",") if label]
            if isinstance(cell, str) and not separator and any(map(_OTHER_SEPARATOR.search, items)):
                raise InputError(
                    f"{source}, {row.place}: {cell!r} could be one label or several. "
                    'Set the task\'s `separator` to what stands between labels, such as ";".'
                )
            if len(set(items)) < len(items) and all(label.lower() in FLAGS for label in items):
                raise InputError(
                    f"{source}, {row.place}: {cell!r} looks like a 1 or 0 for each class. If it is, set the "
                    "task's `flags = true`."
                )
            labels += items
        return labels

    @staticmethod
    def labelled(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        return unpaired(examples)[:2]


def _require_no_joined_labels(source: Source, notes: Notes) -> None:
    for label, mark in joined_labels(notes.labels):
        raise InputError(
            f"{source}, {notes.labels[label]}: {label!r} could be one label or several. Set the task's "
            f"`separator` = {mark!r} to part it, or ',' to keep it whole."
        )


class _Order:
    """Tells whether rows stand in the order of their labels, which would gather the true negatives too."""

    def __init__(self) -> None:
        self._firsts: list[str | None] = []  # the first label of each run of rows
        self._n_labelled, self._may_be_sorted = 0, True

    def add(self, labels: list[str], is_empty: bool) -> None:
        self._n_labelled += bool(labels)
        self._may_be_sorted &= bool(labels) or is_empty  # true negatives have another way to say so
        if self._may_be_sorted and self._firsts[-1:] != [first := next(iter(labels), None)]:
            self._may_be_sorted = first not in self._firsts
            self._firsts.append(first)

    @property
    def is_sorted(self) -> bool:
        return self._may_be_sorted and self._n_labelled >= 2 * len(self._firsts)


def _says_none(row: Row) -> bool:
    """Whether a row without labels was surely labelled so."""
    return isinstance(row, Reviewed) or any(
        isinstance(label_list(cell), Flagged) or flags_in(cell) for cell in row.cells
    )


class _ByPosition:
    """Reads a 1 or 0 for each class from one cell."""

    def __init__(self) -> None:
        self._width = 0

    def __call__(self, row: Row, source: Source) -> list[str]:
        flags = flags_in(row.cells[0])
        self._width = self._width or len(flags or ())
        if flags is None or len(flags) not in (0, self._width):
            raise InputError(
                f"{source}, {row.place}: {row.cells[0]!r} is not a 1 or 0 for each of {self._width or 'the'} "
                "classes. Correct it, or remove the task's `flags`."
            )
        return [str(position) for position, flag in enumerate(flags) if flag]


def _flagged(row: Row, source: Source) -> list[str]:
    """A column per label."""
    labels = []
    for column, cell in zip(source.columns.labels, row.cells, strict=True):
        if (flag := FLAGS.get(str(cell).strip().lower())) is None:
            raise InputError(
                f"{source}, {row.place}: column {column!r} holds {cell!r}. Write 1 or 0; or if the columns "
                "hold the names of classes, set the task's `flags = false`."
            )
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
