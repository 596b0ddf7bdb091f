"""CSV and TSV files, as programs, people and spreadsheets save them."""

import importlib.util
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile, islice
from pathlib import Path
from statistics import mode
from typing import Any

from wcacl_fast.data import limits
from wcacl_fast.data.files import BYTE_ORDER_MARK, read_lines
from wcacl_fast.data.formats.columns import (
    HEADER_WITHIN,
    Row,
    by_position,
    find_columns,
    is_title,
    n_named,
    picked,
    positions,
)
from wcacl_fast.errors import InputError

SEPARATORS = "\t;,|"  # by priority: a comma may well be part of a column's name, a tab never is

_MOSTLY = 0.9


def _private_csv() -> Any:
    """`csv` has one limit on a field's length for all its users. A second copy of its parser has its own."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    spec.loader.exec_module(parser := importlib.util.module_from_spec(spec))
    parser.field_size_limit(limits.LONGEST_FIELD + 1)
    return parser


_csv = _private_csv()


@dataclass(frozen=True)
class Layout:
    """What is known of a file, as a preset knows its originals. The default assumes nothing."""

    verbatim: bool = False  # between tabs, quotes and carriage returns are text
    header: tuple[str, ...] = ()  # for files that have none
    has_broken_rows: bool = False
    sheet: str | None = None  # of a workbook
    keeps_empty_rows: bool = False  # so that predictions line up with the rows that a spreadsheet shows
    headerless: bool = False  # its columns are called "1", "2" and so on
    may_repeat_header: bool = False  # while it is not known whether the first line is one
    class_names: bool = False  # whether Parquet's numbers of classes are read as their names
    repeatable: tuple[str, ...] = ()  # names that several columns may have, whose cells are then a list
    tidy: bool = True  # the task's key


@dataclass(frozen=True)
class _Table:
    path: Path
    encoding: str
    header: Sequence[str]
    header_line: int  # 0 if the file has no header
    separator: str
    spaced: bool = False  # a space follows each separator
    quoted: bool = True
    newline: str | None = None

    def records(self, keeps_empty_rows: bool = False) -> Iterator[tuple[int, list[str] | None]]:
        """The first line and the fields of each row. Broken quoting ends it with None.

        A blank line is an empty row only in a single column, and only if another row follows.
        """
        width, blank = len(self.header), range(0)
        for number, fields in self._split():
            if fields == []:
                blank = range(blank.start or number, number + 1)
                continue
            if keeps_empty_rows and width == 1:
                yield from ((line, [""]) for line in blank)
            blank = range(0)
            fits = fields is not None and len(fields) == width
            if fields is None or any(map(str.strip, fields)) or (fits and (keeps_empty_rows or width == 1)):
                yield number, fields

    def _split(self) -> Iterator[tuple[int, list[str] | None]]:
        # Below a header, a byte-order mark may be part of a cell's text.
        whole = read_lines(self.path, self.encoding, self.newline, marks=self.header_line > 0)
        lines = islice(whole, self.header_line, None)
        if not self.quoted:
            for number, line in enumerate(lines, self.header_line + 1):
                content = line.rstrip("\r\n")
                yield number, content.split(self.separator) if content else []
            return
        number = self.header_line + 1  # of the line on which the next row begins
        opened = (
            line[1:] if at == number and line.startswith(f'{BYTE_ORDER_MARK}"') else line
            for at, line in enumerate(lines, number)
        )
        reader = _csv.reader(opened, delimiter=self.separator, skipinitialspace=self.spaced, strict=True)
        try:
            for fields in reader:
                yield number, fields
                number = self.header_line + reader.line_num + 1
        except _csv.Error as error:
            if "field limit" in str(error):
                raise limits.too_long(f"{self.path}, line {number}") from None
            yield number, None

    def is_header(self, fields: list[str]) -> bool:
        ends_alike = len(fields) > 1 and fields[-1] == self.header[-1]
        return ends_alike and [fields[0].removeprefix(BYTE_ORDER_MARK), *fields[1:]] == self.header

    def is_a_title(self) -> bool:
        return is_title(self.header, [fields or [] for _, fields in islice(self.records(), 6)])

    def soundness(self) -> tuple[bool, int]:
        """Whether every row fits the header, and how many do before the first that does not."""
        count = 0
        for _, fields in self.records():
            if fields is None or len(fields) != len(self.header):
                return False, count
            count += 1
        return True, count


def read_delimited(path: Path, columns: Sequence[str], encoding: str, layout: Layout) -> Iterator[Row]:
    table = _table(path, columns, encoding, layout)
    if layout.headerless:
        columns = by_position(columns, len(table.header), layout.keeps_empty_rows)
    where = f"{path}, line {table.header_line}" if table.header_line else str(path)
    indices = find_columns(columns, table.header, where, layout.repeatable)
    if table.separator == "\t":
        verbatim = layout.verbatim and not _is_saved_anew(table)
        table = replace(table, quoted=False, newline="\n") if verbatim else _settle_quoting(table)
    for number, fields in table.records(layout.keeps_empty_rows):
        if fields is None:
            raise InputError(
                f"{path}, line {number}: a quote opens a field in this row and does not close at the field's "
                'end. Close it, and write a quote inside a quoted field twice ("").'
            )
        if table.is_header(fields) and not layout.headerless:
            if not layout.may_repeat_header:
                raise InputError(f"{path}, line {number}: the header is repeated here. Remove this line.")
            fields = list(table.header)
        if len(fields) == len(table.header):
            yield Row(f"line {number}", picked(fields, indices))
        elif layout.has_broken_rows:
            yield Row(f"line {number}", ())
        else:
            raise InputError(
                f"{path}, line {number}: expected {len(table.header)} fields, as in the "
                f"{'header' if table.header_line else 'other rows'}, but found {len(fields)}. Add what is "
                f"missing, or put quotes around text that holds {table.separator!r} or a line break."
            )


def delimited_header(path: Path, encoding: str, layout: Layout, known: Sequence[str] = ()) -> list[str]:
    """With no column known, it is the first line that has several fields and is no title."""
    return list(_table(path, known, encoding, layout).header)


def _table(path: Path, columns: Sequence[str], encoding: str, layout: Layout) -> _Table:
    """Its header is the first line that holds all the columns, or the likeliest, for an error to name."""
    if layout.headerless:
        return _by_position(path, encoding, layout.tidy)
    candidates = [
        _as_header(path, encoding, opening, number, columns) for opening, number in _openings(path, encoding)
    ]
    first = candidates[0]
    if not columns:
        candidates = list(dropwhile(_Table.is_a_title, candidates)) or candidates
    if layout.header and n_named(columns, first.header) < len(set(columns)):
        return _Table(path, encoding, layout.header, 0, _usual_separator(path))
    return max(candidates, key=lambda table: (n_named(columns, table.header), any(table.header[1:])))


def _by_position(path: Path, encoding: str, tidy: bool) -> _Table:
    """Any mark may stand in its first row, so the separator is one that all rows have as often.

    If none is, the one that most rows have as often lets the error name the odd row.
    """
    opening, _ = _openings(path, encoding)[0]

    def reading(separator: str) -> tuple[tuple[bool, bool, float], _Table]:
        widths = [len(fields) for fields in _parsed(opening, separator) if fields][:-1]
        width = mode(widths) if widths else opening[0].count(separator) + 1
        table = _Table(path, encoding, positions(width), 0, separator)
        is_sound = width > 1 and (separator == "\t" or table.soundness()[0])
        is_prose = tidy and all(line.count(separator) == line.count(f"{separator} ") for line in opening)
        evenness = 0 if is_sound or width == 1 else widths.count(width) / max(len(widths), 1)
        return (is_sound, is_sound and not is_prose, evenness * (evenness > _MOSTLY)), table

    separators = _usual_separator(path), *("\t;|," if tidy else "\t;")
    return max(map(reading, separators), key=lambda pair: pair[0])[1]


def _openings(path: Path, encoding: str) -> list[tuple[list[str], int]]:
    """The lines from each of the first that could be a header, and its number."""
    lines = [line[: limits.LONGEST_FIELD] for line in islice(read_lines(path, encoding), HEADER_WITHIN)]
    if not any(map(str.strip, lines)):
        raise InputError(f"{path}: the file is empty. It needs a header, and a row per example.")
    return [(lines[index:], index + 1) for index, line in enumerate(lines) if line.strip()]


def _parsed(lines: list[str], separator: str) -> list[list[str]]:
    """Between tabs, a quote need not mean anything."""
    quoting = _csv.QUOTE_NONE if separator == "\t" else _csv.QUOTE_MINIMAL
    try:
        return list(_csv.reader(lines, delimiter=separator, quoting=quoting))
    except _csv.Error:
        return []


def _usual_separator(path: Path) -> str:
    return "," if ".csv" in path.name.lower() else "\t"


def _as_header(path: Path, encoding: str, lines: list[str], number: int, columns: Sequence[str]) -> _Table:
    """By the separator that shows the columns; or else by one that suits the next row too."""
    bare = re.sub(r'"[^"]*"', "x", lines[0][:1000])

    def reading(separator: str) -> tuple[tuple[int, bool], _Table]:
        spaced = 0 < bare.count(separator) == bare.count(f"{separator} ")
        options: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced}
        reader = _csv.reader(lines, strict=True, **options)
        try:
            header, last_line = next(reader), number + reader.line_num - 1
        except _csv.Error:  # a quote that is never closed
            header, last_line, reader = next(_csv.reader(lines[:1], **options)), number, _csv.reader(())
        fits = False
        with suppress(_csv.Error):
            fits = len(next(filter(None, reader), ())) == len(header)
        return (n_named(columns, header), fits), _Table(path, encoding, header, last_line, separator, spaced)

    separators = [mark for mark in SEPARATORS if mark in bare] or [_usual_separator(path)]
    return max(map(reading, separators), key=lambda pair: pair[0])[1]


def _is_saved_anew(table: _Table) -> bool:
    """No original file quotes its header, or ends its first line with a carriage return alone."""
    first = next(read_lines(table.path, table.encoding, newline=""))
    return first.endswith("\r") or (table.header_line == 1 and first.startswith('"'))


def _settle_quoting(quoted: _Table) -> _Table:
    """Spreadsheets quote TSV fields, and most programs do not. Take the reading that explains more rows.

    A stray quote either breaks the quoted reading or swallows rows; a quoted line break breaks the other.
    """
    verbatim = replace(quoted, quoted=False)
    if len(quoted.header) == 1:  # every line is a sound row, so their number says nothing
        return quoted if quoted.soundness()[0] else verbatim
    return max(quoted, verbatim, key=_Table.soundness)
