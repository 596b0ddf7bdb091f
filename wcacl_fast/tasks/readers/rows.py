"""What the readers share that make one sequence of each row of a table."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from wcacl_fast.data.columns import Row, plain, wrong_type
from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import IdentityCollector
from wcacl_fast.data.sources import Source
from wcacl_fast.data.splits import Collector, Notes
from wcacl_fast.data.tokeniser import chunked
from wcacl_fast.tasks.readers.base import CHUNK_ROWS, Reader, Reading

Labels = tuple[np.ndarray, dict[str, np.ndarray]]  # the targets [N, k], and any extras


class RowReader(Reader):
    has_sets: ClassVar[bool] = False  # whether a label is a list, so that an empty one is a label too

    @abstractmethod
    def parse_labels(self, rows: Iterator[Row], source: Source, notes: Notes) -> Labels:
        """The rows hold the cells of `source.columns.labels`."""

    def read(self, source: Source, reading: Reading, training: bool) -> tuple[Examples, Notes]:
        collector, identities, notes = Collector(), IdentityCollector(), Notes()
        columns, split_by = source.columns, self.config.split_by if training else None
        n_texts, first_label = len(columns.text), len(columns.text) + bool(split_by)
        wider = (
            replace(source, columns=replace(columns, labels=(split_by, *columns.labels)))
            if split_by
            else source
        )

        def labels() -> Iterator[Row]:
            for rows in chunked(self._labelled_rows(wider, notes), CHUNK_ROWS):
                yield from (Row(row.place, row.cells[first_label:]) for row in rows)
                texts = [row.cells[:n_texts] for row in rows]
                for own, (_, cells) in zip(texts, rows, strict=True):
                    value = str(cells[n_texts]).strip() if split_by else ""
                    group = cells[first_label].strip() if self.config.group else ""
                    identities.add(own, value and f"{plain(split_by or '')}={value}", group)
                for sequence in reading.tokeniser.encode(texts, reading.max_length, reading.prefix):
                    collector.add(sequence)

        targets, extras = self.parse_labels(labels(), source, notes)
        return identities.attached_to(collector.examples(targets, **extras)), notes

    def stream(self, source: Source, reading: Reading) -> Iterator[Examples]:
        for rows in chunked(source.rows(labelled=False), CHUNK_ROWS):
            collector = Collector()
            texts = [row.cells for row in rows]
            for sequence in reading.tokeniser.encode(texts, reading.max_length, reading.prefix):
                collector.add(sequence)
            yield collector.examples(np.zeros((len(rows), 1)))

    def texts(self, source: Source) -> Iterator[str]:
        return (text for row in source.rows(labelled=False) for text in row.cells)

    def _labelled_rows(self, source: Source, notes: Notes) -> Iterator[Row]:
        columns = source.columns
        for row in source.rows(labelled=True, lists=self.has_sets):
            texts = row.cells[: len(columns.text)]
            for column, text in zip(columns.text, texts, strict=False):
                if not isinstance(text, str):
                    raise wrong_type(text, column, f"{source}, {row.place}")
            if not row.cells:
                notes.skip("the wrong number of fields", row.place)
            elif not self.has_sets and row.cells[-1].strip() in ("", *columns.unlabelled):
                notes.skip("no label", row.place)
            elif not any(map(str.strip, texts)):  # such as a spreadsheet's row of totals
                notes.skip("no text", row.place)
            else:
                yield row
