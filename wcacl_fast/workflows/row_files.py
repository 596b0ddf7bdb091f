"""Rows as JSON Lines, CSV, TSV or a workbook. Users' text stays text in each."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from wcacl_fast.errors import InputError
from wcacl_fast.kinds.classes import Likeliest
from wcacl_fast.text import printable
from wcacl_fast.workflows.destinations import file_at

Row = Mapping[str, Any]

FORMATS = ("jsonl", "csv", "tsv", "xlsx")

_OTHER_FORMATS = re.compile(
    r"\.(parquet|pq|arrow|feather|xls[mb]?|ods|numbers|gz|bz2|xz|zst|zip|html?|xml|pdf|ya?ml)"
)
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 1_048_576, 16_384, 32_767


def format_of(path: Path, flag: str) -> str:
    """What its name says. A name that says nothing gets JSON Lines."""
    suffix = path.suffix.lower()
    if _OTHER_FORMATS.fullmatch(suffix):
        raise InputError(
            f"{flag} {path}: {suffix} cannot be written. End the name in .jsonl, .csv, .tsv or .xlsx."
        )
    return suffix[1:] if suffix[1:] in FORMATS else "jsonl"


@contextmanager
def rows_to(out: Path | None, flag: str, needed: Iterable[Path]) -> Iterator[Callable[[Iterable[Row]], None]]:
    """Refuses an unusable file before the work, and yields the way to write it. Without one, nothing is."""
    if out is None:
        yield lambda rows: None
        return
    format = format_of(out, flag)
    with file_at(out, needed, flag) as draft:
        yield lambda rows: write_rows(rows, draft, format)


def write_rows(rows: Iterable[Row], path: Path, format: str) -> None:
    if format == "xlsx":
        _write_workbook(_table(rows), path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            write_text_rows(rows, file, format)


def write_text_rows(rows: Iterable[Row], file: IO[str], format: str) -> None:
    if format == "jsonl":
        file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
    else:
        writer = csv.writer(file, delimiter="," if format == "csv" else "\t")
        as_text = _for_a_terminal if file.isatty() else _defused
        writer.writerows(map(as_text, cells) for cells in _table(rows))


def _table(rows: Iterable[Row]) -> Iterator[list[Any]]:
    """The header, then the cells. Of rows that are not all at hand, the first has to have every column."""
    flat = map(flattened, rows)
    known = list(flat if isinstance(rows, Sequence) else islice(flat, 1))
    header = list(dict.fromkeys(name for row in known for name in row))
    if header:
        yield header
    for row in chain(known, flat):
        yield [_cell(row.get(name)) for name in header]


def flattened(row: Row, prefix: str = "") -> dict[str, Any]:
    """A dictionary within becomes columns, such as `probabilities.spam`."""
    cells: dict[str, Any] = {}
    for key, value in row.items():
        if isinstance(value, Likeliest):  # its classes differ from row to row, and columns cannot
            for rank, (label, probability) in enumerate(value.items(), 1):
                cells |= flattened({"label": label, "probability": probability}, f"{prefix}top.{rank}.")
        elif isinstance(value, Mapping):
            cells |= flattened(value, f"{prefix}{key}.")
        else:
            cells[prefix + key] = value
    return cells


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value if isinstance(value, int | float | None) else str(value)


def _defused(cell: Any) -> Any:
    """A spreadsheet would run it as a formula. An apostrophe before it says that it is text."""
    return (
        f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
    )


def _for_a_terminal(cell: Any) -> Any:
    return printable(_defused(cell)) if isinstance(cell, str) else cell


def _write_workbook(table: Iterator[list[Any]], path: Path) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def as_text(text: str) -> Any:
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", text))
        cell.data_type = "s"
        return cell

    try:
        for number, cells in enumerate(table, 1):
            longest = max((len(cell) for cell in cells if isinstance(cell, str)), default=0)
            if number > _SHEET_ROWS or len(cells) > _SHEET_COLUMNS or longest > _CELL_CHARACTERS:
                raise InputError(
                    f"row {number:,} is beyond what a workbook can hold. Write .csv or .jsonl instead."
                )
            sheet.append([as_text(cell) if isinstance(cell, str) else cell for cell in cells])
    except BaseException:
        with suppress(Exception):  # the first failure is the one to report
            book.save(BytesIO())  # which removes its temporary files
        raise
    book.save(archive := BytesIO())  # on a full disk it would leave the archive open, to fail again later
    path.write_bytes(archive.getbuffer())
