"""Excel workbooks. Cells are read as they are stored, whatever format displays them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

from wcacl_fast.data import limits
from wcacl_fast.data.files import reading
from wcacl_fast.data.formats.columns import (
    HEADER_WITHIN,
    Row,
    by_position,
    find_columns,
    is_title,
    n_named,
    picked,
    positions,
    spell,
)
from wcacl_fast.data.formats.delimited import Layout
from wcacl_fast.errors import InputError, suggest

_CARRIAGE_RETURN = re.compile("_x000D_\n?")  # as Excel stores it, and openpyxl leaves it


class _Header(NamedTuple):
    sheet: Any
    number: int
    names: list[str]


def read_workbook(path: Path, columns: Sequence[str], layout: Layout) -> Iterator[Row]:
    with _opened(path) as book:
        header = _find_header(path, book, () if layout.headerless else columns, layout)
        if layout.headerless:
            header = _Header(header.sheet, 0, positions(len(header.names)))
            columns = by_position(columns, len(header.names), layout.keeps_empty_rows)
        yield from _rows(path, header, columns, layout)


def workbook_header(path: Path, layout: Layout, known: Sequence[str]) -> list[str]:
    with _opened(path) as book:
        tables = [sheet.title for sheet in book.worksheets if _has_a_table(sheet)]
        if layout.sheet is None and len(tables) > 1:
            raise InputError(f"{path} has the sheets {tables}. Choose one with --sheet.")
        layout = replace(layout, sheet=layout.sheet or next(iter(tables), None))
        names = _find_header(path, book, known, layout).names
        return positions(len(names)) if layout.headerless else names


def _has_a_table(sheet: Any) -> bool:
    """A sheet of remarks has one cell on a row."""
    sheet.reset_dimensions()
    rows = sheet.iter_rows(max_row=HEADER_WITHIN, values_only=True)
    return sum(len(row) - row.count(None) > 1 for row in rows) > 1


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import openpyxl

    with reading(path), path.open("rb") as file:
        try:
            with ZipFile(file) as archive:  # which unpacks no part beyond its stated size
                limits.require_modest_growth(path, (part.file_size for part in archive.infolist()))
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                yield book
        except InputError:
            raise
        except Exception as error:  # the ZIP reader, the XML parser and openpyxl share no base class
            raise InputError(
                f"{path}: this is not a sound .xlsx workbook ({error}). Save it again, without a password."
            ) from None


def _find_header(path: Path, book: Any, columns: Sequence[str], layout: Layout) -> _Header:
    sheets, name = {sheet.title: sheet for sheet in book.worksheets}, layout.sheet
    if name is not None and name not in sheets:
        raise InputError(f"{path}: there is no sheet {name!r}. {suggest(name, sheets)}")
    candidates = []
    for sheet in [sheets[name]] if name else sheets.values():
        sheet.reset_dimensions()  # some writers state a size that is too small
        candidates += [
            _Header(sheet, number, ["" if value is None else str(value) for value in values])
            for number, values in enumerate(sheet.iter_rows(max_row=HEADER_WITHIN, values_only=True), 1)
            if any(value is not None for value in values)
        ]
    if not candidates:
        raise InputError(f"{path}: there are no rows. It needs a header, and a row per example.")
    whole = sorted({h.sheet.title for h in candidates if n_named(columns, h.names) == len(set(columns))})
    if len(whole) > 1:
        raise InputError(f"{path}: the sheets {whole} all hold the columns. Choose one with `sheet`.")
    if not (columns or layout.headerless):
        rows = [header.names for header in candidates]
        padded = [names + [""] * (max(map(len, rows)) - len(names)) for names in rows]
        first = next(n for n in range(len(rows)) if not is_title(padded[n], padded[n + 1 : n + 7]))
        candidates = [one._replace(names=names) for one, names in zip(candidates, padded, strict=True)][
            first:
        ]
    return max(candidates, key=lambda header: (n_named(columns, header.names), any(header.names[1:])))


def _rows(path: Path, header: _Header, columns: Sequence[str], layout: Layout) -> Iterator[Row]:
    sheet = f"sheet {header.sheet.title!r}"
    where = f"{path}, {sheet}, row {header.number}"
    indices = find_columns(columns, header.names, where, layout.repeatable)
    first = unread = header.number + 1
    checks_header = header.number and not layout.may_repeat_header
    for number, cells in enumerate(header.sheet.iter_rows(first, max_col=len(header.names)), first):
        if all(cell.value is None or not str(cell.value).strip() for cell in cells):
            continue
        if layout.keeps_empty_rows:  # only now: for its formats' sake, a sheet often goes on below its rows
            yield from (Row(f"{sheet}, row {empty}", [""] * len(columns)) for empty in range(unread, number))
        place, unread = f"{sheet}, row {number}", number + 1
        where = f"{path}, {place}"
        if [str(cell.value or "") for cell in cells] == header.names and len(cells) > 1 and checks_header:
            raise InputError(f"{where}: the header is repeated here. Remove this row.")
        texts = [_text(cell.value, name, where) for cell, name in zip(cells, header.names, strict=True)]
        yield Row(place, picked(texts, indices))


def _text(value: Any, column: str, where: str) -> str:
    text = str(value) if isinstance(value, timedelta) else spell(value, column, where)
    return _CARRIAGE_RETURN.sub("\n", text)
