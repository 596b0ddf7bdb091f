"""A file's columns, from a sample of its rows, and which of its first lines are a header."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from pathlib import Path

from wcacl_fast.data.formats.columns import plain
from wcacl_fast.data.formats.delimited import Layout
from wcacl_fast.data.formats.numbers import TOTAL
from wcacl_fast.data.formats.tables import read_header, read_table, table_format
from wcacl_fast.errors import InputError
from wcacl_fast.workflows.init import names
from wcacl_fast.workflows.init.hints import Hints
from wcacl_fast.workflows.init.profile import Cell, Column, Holds, n_words

_SAMPLE = 5000  # rows, and up to twice as many
_MORE_HEADERS = 3  # lines at most
_LEAST_ROWS = 10  # to judge a line by
_KNOWN_NAMES = names.ID | names.CLASS | names.TEXT | names.DOCUMENT | names.DATE


@dataclass(frozen=True)
class Table:
    path: Path
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    is_headerless: bool = False
    more_headers: Sequence[Sequence[Cell]] = ()  # further lines, which readers take for rows

    def columns(self) -> list[Column]:
        cells = zip(*self.rows, strict=True)
        return [Column(name, column) for name, column in zip(self.header, cells, strict=True)]

    def joined(self, other: "Table") -> "Table":
        """Adds the rows of a table that has the same columns, in any order."""
        order = [list(map(plain, other.header)).index(plain(name)) for name in self.header]
        rows, more = (
            [[row[n] for n in order] for row in lines] for lines in (other.rows, other.more_headers)
        )
        return replace(self, rows=[*self.rows, *rows], more_headers=[*self.more_headers, *more])


def sampled(path: Path, hints: Hints, headerless: bool | None = None) -> Table:
    """A hint that is no position says that there is a header."""
    hinted = [*hints.texts, *hints.labels]
    if table_format(path) in ("json", "parquet"):
        return _read(path, hints)
    if headerless:
        return _read(path, hints, headerless=True)
    table = _read(path, hints, known=[name for name in hinted if not name.isdecimal()])
    may_have_none = headerless is None and all(map(str.isdecimal, hinted))
    if may_have_none and (not set(hinted) <= set(table.header) if hinted else _starts_with_a_row(table)):
        return _read(path, hints, headerless=True)
    table = _with_more_headers(table)
    if table.more_headers and not hinted:  # a line that names groups of columns leaves some unnamed
        known = [
            name for cell in table.more_headers[0] for name in ([cell] if isinstance(cell, str) else cell)
        ]
        lower = _read(path, hints, known=known)
        if len(lower.header) > len(table.header):
            return _with_more_headers(lower)
    return table


def _read(path: Path, hints: Hints, headerless: bool = False, known: Sequence[str] = ()) -> Table:
    """Takes rows from all over the file, since files are often sorted by their label."""
    layout = Layout(sheet=hints.sheet, headerless=headerless, may_repeat_header=True, class_names=True)
    found = read_header(path, hints.encoding, layout, known)
    if known and not set(map(plain, known)) & set(map(plain, found)):
        found = read_header(path, hints.encoding, layout)
    header = list({name.strip(): name for name in found if name.strip()}.values())
    layout = replace(layout, repeatable=tuple(header))
    lines = (row.cells for row in read_table(path, header, hints.encoding, layout)) if header else iter(())
    rows = (cells for cells in lines if list(cells) != header and not _is_a_total(cells))
    opening, sample, stride = list(islice(rows, _MORE_HEADERS)), [], 1
    for number, cells in enumerate(rows):
        if number % stride == 0:
            sample.append(cells)
        if len(sample) == 2 * _SAMPLE:
            sample, stride = sample[::2], 2 * stride
    if not opening:
        raise InputError(f"{path}: there are no rows. It needs a header, and a row per example.")
    return Table(path, header, opening + sample, headerless)


def _is_a_total(cells: Sequence[Cell]) -> bool:
    first = next(filter(None, cells), "")
    return isinstance(first, str) and bool(TOTAL.fullmatch(first))


def _starts_with_a_row(table: Table) -> bool:
    """A header may name a class, or ask a long question, so all columns have a say."""
    columns = table.columns()
    if any(map(_is_surely_a_name, columns)):
        return False
    if any(column.fits(column.name) for column in columns):
        return True
    classes = [column for column in columns if column.holds is Holds.CLASSES]
    is_cased_alike = all(one.name.islower() in map(str.islower, one.counts) for one in classes)
    return is_cased_alike and any(n_words(column.name) > 6 for column in columns)


def _is_surely_a_name(column: Column) -> bool:
    name = column.name.strip()
    if name in column.counts:
        return False
    if column.is_named(_KNOWN_NAMES) and n_words(name) < 3:
        return True
    if column.holds is Holds.PROSE:
        asks = name.endswith(("?", ":")) and name[-1] not in {text[-1] for text in column.values}
        lengths = sorted(map(n_words, column.values[:500]))
        return asks or lengths[len(lengths) // 30] > 2 * n_words(name)  # far shorter than nearly all
    return column.holds not in (Holds.CLASSES, Holds.LISTS, Holds.CONSTANT) and column.fits(name) is False


def _with_more_headers(table: Table) -> Table:
    """Such a line has a cell that is unlike those below it, and none that is like them."""
    opening, body = table.rows[:_MORE_HEADERS], table.rows[_MORE_HEADERS:]
    if len(body) < _LEAST_ROWS:
        return table
    columns = replace(table, rows=body).columns()

    def verdicts(row: Sequence[Cell]) -> Iterator[bool | None]:
        for number, (column, cell) in enumerate(zip(columns, row, strict=True)):
            is_alone = [other[number] for other in opening].count(cell) == 1
            yield verdict if (verdict := column.fits(cell)) or is_alone else None

    more = list(takewhile(lambda row: set(verdicts(row)) - {None} == {False}, opening))
    return replace(table, rows=table.rows[len(more) :], more_headers=more)
