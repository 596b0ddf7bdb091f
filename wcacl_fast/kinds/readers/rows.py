"""What the readers share that make one sequence of each row of a table."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import numpy as np

from wcacl_fast.data import limits
from wcacl_fast.data.examples import Examples, as_shared
from wcacl_fast.data.formats.annotations import choices_in
from wcacl_fast.data.formats.columns import LeftOut, Row, wrong_type
from wcacl_fast.data.formats.numbers import SPREADSHEET_ERROR, TOTAL
from wcacl_fast.data.identity import Identities, IdentityCollector, hashes_of
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.sequencer import Collector, Sequencer, chunked
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.readers.base import (
    BESIDE_A_ROW,
    CHUNK_ROWS,
    NewRow,
    Reader,
    Survey,
    changed_in_use,
    without_rows,
)

BETWEEN_COLUMNS = "\n"  # of one document


class Labels(NamedTuple):
    targets: np.ndarray  # [N, k]
    extras: Mapping[str, np.ndarray] = {}
    left_out: Sequence[int] = ()  # rows that only the whole column shows to be no examples


class RowReader(Reader):
    has_sets: ClassVar[bool] = False  # whether a label is a list, so that an empty one is a label too

    @abstractmethod
    def parse_labels(self, rows: Iterator[Row], source: Source, notes: Notes) -> Labels:
        """The rows hold the cells of `source.columns.labels`."""

    def read(self, source: Source, sequencer: Sequencer, training: bool) -> tuple[Examples, Notes]:
        collector, identities, notes = Collector(), IdentityCollector(), Notes()
        columns, split_by = source.columns, self.config.split_by
        n_texts, first_label = len(columns.text), len(columns.text) + bool(split_by)
        wider = source.with_columns(labels=(split_by, *columns.labels)) if split_by else source

        def labels() -> Iterator[Row]:
            for rows in chunked(self._labelled_rows(wider, notes), CHUNK_ROWS):
                yield from (type(row)(row.place, row.cells[first_label:]) for row in rows)
                for _, cells in rows:
                    group = cells[first_label].strip() if self.config.group else ""
                    cluster = self.cluster(cells[n_texts]) if split_by else ""
                    identities.add(self._as_read(cells[:n_texts]), cluster, group)
                self._collect([row.cells[:n_texts] for row in rows], sequencer, collector)

        targets, extras, left_out = self.parse_labels(labels(), source, notes)
        if training:
            self.require_no_second_header(source, notes)
        examples = collector.examples(targets, extras, shared=as_shared(self.window(sequencer)))
        return without_rows(identities.attached_to(examples), left_out), notes

    def survey(self, source: Source, training: bool) -> Survey:
        notes, n_texts = Notes(), len(source.columns.text)
        rows = self._labelled_rows(source, notes)
        if (first := next(rows, None)) is None:
            return Survey(notes)
        unread = (type(row)(row.place, row.cells[n_texts:]) for row in chain([first], rows))
        labels = self.parse_labels(unread, source, notes)
        if training:
            self.require_no_second_header(source, notes)
        return Survey(notes, self._as_read(first.cells[:n_texts]), self.first_label(labels, notes))

    @abstractmethod
    def first_label(self, labels: Labels, notes: Notes) -> Any:
        """Gives the first row's label in the file's own terms."""

    def require_no_second_header(self, source: Source, notes: Notes) -> None:
        """Asks about a first training row whose label looks like the name of its column."""

    def stream(self, source: Source, sequencer: Sequencer) -> Iterator[Examples]:
        for rows in chunked(source.rows(labelled=False), CHUNK_ROWS):
            yield self._chunk([row.cells for row in rows], sequencer)

    def of_texts(self, texts: Sequence[str], sequencer: Sequencer) -> Examples:
        return self._chunk(list(zip(texts)), sequencer)

    def _chunk(self, rows: Sequence[Sequence[str]], sequencer: Sequencer) -> Examples:
        self._collect(rows, sequencer, collector := Collector())
        return collector.examples(np.zeros((len(rows), 1)), shared=as_shared(self.window(sequencer)))

    def new_rows(self, source: Source) -> Iterator[NewRow]:
        for place, cells in source.rows(labelled=False):
            yield NewRow(place, dict(zip(source.columns.text, cells, strict=True)), self._as_read(cells))

    def _as_read(self, cells: Sequence[str]) -> Sequence[str]:
        """Gives the one text or the pair that a row's text columns stand for."""
        return [BETWEEN_COLUMNS.join(filter(str.strip, cells))] if self.config.joins_texts else cells

    def _collect(self, rows: Sequence[Sequence[str]], sequencer: Sequencer, collector: Collector) -> None:
        ordered = [cells[::-1] if self.second_first else self._as_read(cells) for cells in rows]
        for sequence in sequencer.encode(ordered, self.longest(sequencer), self.prefix):
            collector.add(sequence)

    def texts(self, source: Source) -> Iterator[str]:
        return (text for row in source.rows(labelled=False) for text in row.cells)

    def inputs(self, source: Source, examples: Examples) -> list[dict[str, Any]]:
        """The rows keep the source's order, and are recognised by the hashes of their texts."""
        identities, names = Identities.of(examples), source.columns.text
        wanted = list(zip(identities.first.tolist(), identities.second.tolist(), strict=True))
        found: list[dict[str, Any]] = []
        for place, cells in self._labelled_rows(source, Notes()):
            if hashes_of(self._as_read(texts := cells[: len(names)])) == wanted[len(found)]:
                keys = [
                    f"text {name}" if name in BESIDE_A_ROW or name.isdecimal() else name for name in names
                ]
                found.append({"place": place, **dict(zip(keys, texts, strict=True))})
                if len(found) == len(wanted):
                    return found
        raise changed_in_use(source)

    def _labelled_rows(self, source: Source, notes: Notes) -> Iterator[Row]:
        columns, n_texts = source.columns, len(source.columns.text)
        names, tidy = columns.text + columns.labels, self.config.tidies
        no_label = {*columns.unlabelled, *([] if self.has_sets else [""])}
        first_label = len(names) - (len(self.config.label) if isinstance(self.config.label, list) else 1)
        seen = set[str]()  # labels, since a total is none of them
        for row in source.rows(labelled=True, lists=True):
            if not row.cells:
                notes.skip("the wrong number of fields", row.place)
                continue
            *others, label = row.cells
            for column, cell in zip(names, others, strict=False):
                if not isinstance(cell, str):
                    raise wrong_type(cell, column, f"{source}, {row.place}")
            label = label if self.has_sets else _only(label, source, row.place)
            texts, spelt = others[:n_texts], str(label).strip()
            if isinstance(row, LeftOut):
                notes.skip(row.reason, row.place)
            elif spelt in no_label:
                notes.skip("no label", row.place)
            elif not any(map(str.strip, texts)):
                notes.skip("no text", row.place)
            elif tidy and (flaw := self.flaw(texts, [*others[first_label:], spelt])):
                notes.skip(flaw, row.place)
            elif tidy and spelt not in seen and TOTAL.fullmatch("".join(texts)) and _has_digits(spelt):
                notes.skip("a total", row.place)
            else:
                if len(seen) < limits.MOST_CLASSES:
                    seen.add(spelt)
                yield type(row)(row.place, [*others, label])

    def flaw(self, texts: list[str], labels: list[str]) -> str | None:
        """Says why a row with these cells is no example."""
        if any(map(_is_error, labels)) or (any(map(_is_error, texts)) and _only_errors(texts)):
            return "a spreadsheet's error"
        return None


def _is_error(cell: str) -> bool:
    return len(cell) < 20 and bool(SPREADSHEET_ERROR.fullmatch(cell.strip()))


def _only_errors(texts: Sequence[str]) -> bool:
    return all(map(_is_error, filter(str.strip, texts)))


def _has_digits(label: str) -> bool:
    return any(map(str.isdecimal, label))


def _only(cell: str | list[str], source: Source, place: str) -> str:
    """Labelling tools write a single class as a list, too."""
    labels = cell if isinstance(cell, list) else choices_in(cell)
    if labels is not None and len(labels) > 1:
        raise InputError(
            f"{source}, {place}: column {source.label!r} holds a list of {len(labels)} labels, and this task "
            'takes one. For several, set kind = "multilabel".'
        )
    return "".join(cell if labels is None else labels)
