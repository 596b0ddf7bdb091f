"""Where one split of a task comes from: a local file, a data set on the hub, or one in memory."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from wcacl_fast import clock
from wcacl_fast.data import limits
from wcacl_fast.data.files import BYTE_ORDER_MARK, file_digest, read_lines
from wcacl_fast.data.formats.annotations import flattened
from wcacl_fast.data.formats.columns import LeftOut, MissingColumn, Row, changed, find_column, wrong_type
from wcacl_fast.data.formats.delimited import Layout
from wcacl_fast.data.formats.lists import cell_list
from wcacl_fast.data.formats.tables import (
    BATCH_ROWS,
    arrow_records,
    arrow_rows,
    json_records,
    open_parquet,
    read_table,
    table_format,
    with_class_names,
)
from wcacl_fast.errors import InputError

_WINDOWS_FILES = ("Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class Columns:
    text: tuple[str, ...]
    labels: tuple[str, ...]  # all that prediction does without; the label itself comes last
    unlabelled: tuple[str, ...] = ()  # what stands for "no label", besides an empty cell
    escapes: tuple[tuple[str, str], ...] = ()  # markup in the text, and what it stands for
    n_joined: int = 1  # how many of the first columns are one text
    has_words: bool = False  # whether a list in a text column is the words of one text
    sentence: str | None = None  # the column that says whose word a row is, if a file has a word per row

    @property
    def has_one_plain_text(self) -> bool:
        return len(self.text) == 1 and not (self.escapes or self.has_words or self.sentence)


@dataclass(frozen=True)
class Source(ABC):
    """`str(source)` names it in messages."""

    columns: Columns

    @property
    def label(self) -> str:
        return self.columns.labels[-1]

    @property
    def parts(self) -> Sequence["Source"]:
        """Lists its files, if it has several, or else itself."""
        return [self]

    def rows(self, labelled: bool, lists: bool = False) -> Iterator[Row]:
        """The cells are the texts, then the labels if they are asked for."""
        n_texts, escapes = len(self.columns.text), self.columns.escapes
        names = self.columns.text + self.columns.labels if labelled else self.columns.text
        for row in self._sentences(names, labelled) if self.has_a_word_per_row else self._rows(names):
            if self.columns.has_words:
                row = changed(row, cells=[*map(_as_text, row.cells[:n_texts]), *row.cells[n_texts:]])
            for name, cell in zip(names, row.cells, strict=False):
                if isinstance(cell, list) and not lists:
                    raise wrong_type(cell, name, f"{self}, {row.place}")
                if len(cell) > limits.LONGEST_FIELD:
                    raise limits.too_long(f"{self}, {row.place}")
            for escape, meaning in escapes:
                texts = [text.replace(escape, meaning) for text in row.cells[:n_texts]]
                row = Row(row.place, [*texts, *row.cells[n_texts:]])
            is_marked = any(cell[:1] == BYTE_ORDER_MARK for cell in row.cells[n_texts:])  # files were joined
            if is_marked and not isinstance(row, LeftOut):
                labels = [cell[1:] if cell[:1] == BYTE_ORDER_MARK else cell for cell in row.cells[n_texts:]]
                row = Row(row.place, [*row.cells[:n_texts], *labels])
            yield row

    @property
    def has_a_word_per_row(self) -> bool:
        try:
            return bool(self.columns.sentence and next(self._rows([self.columns.sentence]), None))
        except MissingColumn:
            return False

    def _sentences(self, names: Sequence[str], labelled: bool) -> Iterator[Row]:
        """Lists the words and the tags of neighbouring rows. Only a sentence's first row needs its id."""
        latest = ""

        def sentence_of(row: Row) -> str:
            nonlocal latest
            return (latest := row.cells[-1].strip() or latest)

        for _, grouped in groupby(self._rows([*names, self.columns.sentence or ""]), sentence_of):
            rows = list(grouped)
            *cells, _ = rows[0].cells
            for column in {0, -1} if labelled else {0}:
                cells[column] = [row.cells[:-1][column] for row in rows]
            yield Row(rows[0].place, cells)

    def with_columns(self, **changes: Any) -> Self:
        return replace(self, columns=replace(self.columns, **changes))

    def with_texts(self, *choices: tuple[str, ...]) -> Self:
        """With the first of these lists of columns that it has as its texts. The error names the last."""
        source = self if choices[0] == self.columns.text else self.with_columns(text=choices[0])
        try:
            next(source.rows(labelled=False, lists=True), None)
        except MissingColumn:
            if len(choices) == 1:
                raise
            return self.with_texts(*choices[1:])
        return source

    def values(self, names: Sequence[str]) -> Iterator[tuple[str, list[Any]]]:
        """Yields each row's place and these columns, with the types that the source gives them."""
        if (records := self.records()) is None:
            return ((row.place, list(row.cells)) for row in self._rows(names))
        return _picked(records, names, str(self))

    def records(self) -> Iterator[tuple[str, Any]] | None:
        """Each row's place and dictionary, if it has types of its own."""
        return None

    @abstractmethod
    def _rows(self, names: Sequence[str]) -> Iterator[Row]: ...

    @abstractmethod
    def identity(self) -> object:
        """Its `repr` changes if the rows may have. It holds the content's digest, and no path."""


def _as_text(cell: str | list[str]) -> str:
    return str(cell) if (words := cell_list(cell)) is None else " ".join(words)


def _picked(
    records: Iterator[tuple[str, Any]], names: Sequence[str], source: str
) -> Iterator[tuple[str, list[Any]]]:
    """The first record has to have them all. A later one that lacks one gives None."""
    keys: list[str] = []
    for place, record in records:
        record = flattened(record) if isinstance(record, dict) else {}
        keys = keys or [list(record)[find_column(name, list(record), f"{source}, {place}")] for name in names]
        yield place, [record.get(key) for key in keys]


@dataclass(frozen=True)
class FileSource(Source):
    path: Path
    encoding: str = "utf-8"
    layout: Layout = field(default_factory=Layout)

    def __str__(self) -> str:
        return str(self.path)

    def _rows(self, names: Sequence[str]) -> Iterator[Row]:
        return read_table(self.path, names, self.encoding, self.layout, self.columns.n_joined)

    def records(self) -> Iterator[tuple[str, Any]] | None:
        if (format := table_format(self.path)) == "json":
            return json_records(self.path, self.encoding, as_written=False)
        return self._parquet_records() if format == "parquet" else None

    def _parquet_records(self) -> Iterator[tuple[str, Any]]:
        with open_parquet(self.path) as table:
            yield from arrow_records(table.iter_batches(BATCH_ROWS))

    def identity(self) -> object:
        return file_digest(self.path), table_format(self.path), self.encoding, self.layout, self.columns


@dataclass(frozen=True)
class JoinedSource(Source):
    """Several files, one after the other. It goes by their folder, and a place names its file."""

    files: Sequence[FileSource]

    def __str__(self) -> str:
        return os.path.commonpath([file.path.absolute() for file in self.files])

    @property
    def parts(self) -> Sequence[FileSource]:
        return [replace(file, columns=self.columns) for file in self.files]

    def named_parts(self) -> Iterator[tuple[str, FileSource]]:
        return ((os.path.relpath(part.path, str(self)), part) for part in self.parts)

    def _rows(self, names: Sequence[str]) -> Iterator[Row]:
        for name, part in self.named_parts():
            yield from (changed(row, place=f"{name}, {row.place}") for row in part._rows(names))

    def identity(self) -> object:
        return [(name, part.identity()) for name, part in self.named_parts()]


@dataclass(frozen=True)
class LinesSource(FileSource):
    """Texts to answer, one on each line."""

    def _rows(self, names: Sequence[str]) -> Iterator[Row]:
        for name in names:
            find_column(name, self.columns.text, str(self))
        for number, line in enumerate(read_lines(self.path, self.encoding), 1):
            yield Row(f"line {number}", [line.rstrip("\n")] * len(names))


@dataclass(frozen=True)
class FolderSource(Source):
    """A folder per label, with a text file per row."""

    path: Path
    encoding: str
    folders: Mapping[str, str]  # name -> label
    pattern: str = "[!.]*.txt"  # of the files within a label's folder

    def __str__(self) -> str:
        return str(self.path)

    def _files(self) -> Iterator[tuple[Path, str]]:
        for name, label in self.folders.items():
            found = sorted((self.path / name).glob(self.pattern))
            if not (files := [file for file in found if file.is_file() and file.name not in _WINDOWS_FILES]):
                raise InputError(
                    f"{self.path / name}: there are no text files. Add some, or remove the folder."
                )
            yield from ((file, label) for file in files)

    def _rows(self, names: Sequence[str]) -> Iterator[Row]:
        indices = [find_column(name, [self.columns.text[0], self.label], str(self)) for name in names]
        for file, label in self._files():
            cells = "".join(read_lines(file, self.encoding)), label
            yield Row(str(file.relative_to(self.path)), [cells[index] for index in indices])

    def identity(self) -> object:
        return [(file_digest(file), label) for file, label in self._files()], self.encoding, self.columns


@dataclass(frozen=True)
class DatasetSource(Source):
    """A `datasets.Dataset`."""

    name: str
    dataset: Any
    spellings: Mapping[str, str] = field(default_factory=dict, kw_only=True)  # its name of a class -> ours

    def __str__(self) -> str:
        return self.name

    @property
    def data(self) -> Any:
        return self.dataset

    def batches(self) -> Iterator[Any]:
        return self.data.with_format("arrow").iter(BATCH_ROWS)

    def records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return arrow_records(self.batches())

    def _rows(self, names: Sequence[str]) -> Iterator[Row]:
        header = self.data.column_names
        names = [header[find_column(name, header, str(self))] for name in names]
        return with_class_names(arrow_rows(self.batches(), names, str(self)), list(map(self._classes, names)))

    def _classes(self, column: str) -> list[str]:
        feature = self.data.features[column]
        names = getattr(getattr(feature, "feature", feature), "names", None) or ()
        return [self.spellings.get(name, name) for name in names]

    def identity(self) -> object:
        digest = hashlib.sha256()
        for table in self.batches():
            for batch in table.to_batches():
                digest.update(batch.serialize())
        return digest.hexdigest(), self.data.features, self.columns, self.spellings


@dataclass(frozen=True)
class HubSource(DatasetSource):
    """Its `dataset` is a name on the hub, or a folder in the hub's layout. Its `name` is the split's."""

    subset: str | None

    def __str__(self) -> str:
        return f"{self.dataset} ({', '.join(filter(None, (self.subset, self.name)))})"

    @cached_property
    def data(self) -> Any:
        try:
            import datasets
        except ImportError:
            raise InputError(
                f"{self}: the hub is read with `datasets`, which is not installed. "
                "Run `pip install datasets`, or give the task local files."
            ) from None
        try:
            with clock.fetching():
                return datasets.load_dataset(self.dataset, self.subset, split=self.name)
        except Exception as error:  # the library and its HTTP client share no base class
            raise InputError(
                f"{self}: the data set cannot be loaded ({' '.join(str(error).split())}). Check its name, "
                "subset and split, and the connection; or give the task local files."
            ) from None
