"""Local tables, row by row and as text: nothing is retyped, and nothing is held in memory."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from wcacl_fast.data import limits
from wcacl_fast.data.files import read_lines, reading
from wcacl_fast.data.formats import fasttext
from wcacl_fast.data.formats.annotations import flattened, is_flat_header, with_verdicts
from wcacl_fast.data.formats.columns import (
    LeftOut,
    MissingColumn,
    Reviewed,
    Row,
    find_column,
    plain,
    require_whole_characters,
    spell,
)
from wcacl_fast.data.formats.delimited import Layout, delimited_header, read_delimited
from wcacl_fast.data.formats.documents import rows_in
from wcacl_fast.data.formats.workbooks import read_workbook, workbook_header
from wcacl_fast.errors import InputError

BATCH_ROWS = 4096

_JSON_FORMS = "Write one whole object, {...}, on each line, or one array of objects."


def table_format(path: Path) -> str:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".xls", ".ods", ".numbers"):
        raise InputError(f"{path}: this kind of workbook cannot be read. Save it as .xlsx, or as CSV.")
    if suffix in (".xlsx", ".xlsm"):
        return "xlsx"
    if suffix in (".jsonl", ".ndjson", ".json"):
        return "json"
    return "parquet" if suffix in (".parquet", ".pq") else "csv" if suffix == ".csv" else "tsv"


def read_table(
    path: Path, columns: Sequence[str], encoding: str, layout: Layout, n_joined: int = 1
) -> Iterator[Row]:
    match table_format(path):
        case "json":
            return record_rows(json_records(path, encoding), columns, str(path), n_joined, layout.tidy)
        case "parquet":
            return _read_parquet(path, columns, layout.class_names)
        case "xlsx":
            return read_workbook(path, columns, layout)
        case _ if fasttext.is_fasttext(path, encoding):
            return fasttext.read_fasttext(path, columns, encoding)
        case _ if not layout.headerless and is_flat_header(next(read_lines(path, encoding), "")):
            header = delimited_header(path, encoding, layout)
            rows = read_delimited(path, header, encoding, layout)
            records = ((place, dict(zip(header, cells, strict=True))) for place, cells in rows)
            return record_rows(records, columns, str(path), tidy=layout.tidy)
        case _:
            return read_delimited(path, columns, encoding, layout)


def read_header(path: Path, encoding: str, layout: Layout, known: Sequence[str] = ()) -> list[str]:
    """The names of the columns that could be read: not those of nested objects. Some may be `known`."""
    match table_format(path):
        case "json":
            opening = islice(json_records(path, encoding), BATCH_ROWS)
            records = [flattened(record) for _, record in opening if isinstance(record, dict)]
        case "parquet":
            with open_parquet(path) as table:
                records = next((batch.to_pylist() for batch in table.iter_batches(BATCH_ROWS)), [])
        case "xlsx":
            return workbook_header(path, layout, known)
        case _ if fasttext.is_fasttext(path, encoding):
            return list(fasttext.HEADER)
        case _:
            return delimited_header(path, encoding, layout, known)
    names = dict.fromkeys(name for record in records for name in record)
    for record in records:
        for name, value in record.items():
            try:
                spell(value, name, "")
            except InputError:
                names.pop(name, None)
    # JSON is read on the premise that every record has the first column.
    return sorted(names, key=lambda name: not all(name in record for record in records))


def arrow_records(batches: Iterable[Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    rows = (row for batch in batches for row in batch.to_pylist())
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def arrow_rows(batches: Iterable[Any], columns: Sequence[str], source: str) -> Iterator[Row]:
    number = 0
    for batch in batches:
        for values in zip(*(batch.column(column).to_pylist() for column in columns), strict=True):
            number += 1
            where = f"{source}, row {number}"
            yield Row(f"row {number}", [spell(*cell, where) for cell in zip(values, columns, strict=True)])


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with reading(path), path.open("rb") as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, pre_buffer=False)  # else it keeps all that it has read
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            limits.require_modest_growth(path, (group.total_byte_size for group in groups))
            yield table
        except pyarrow.ArrowException as error:
            raise InputError(
                f"{path}: this is not a sound Parquet file ({error}). Export it again."
            ) from None


def with_class_names(rows: Iterable[Row], classes: Sequence[Sequence[str]]) -> Iterator[Row]:
    """A ClassLabel column of `datasets` holds positions in a list of names, and -1 for no label."""
    tables = [
        {"-1": ""} | {str(n): name for n, name in enumerate(names)} if names else {} for names in classes
    ]
    for place, cells in rows:
        named = [
            [spelt.get(item, item) for item in cell] if isinstance(cell, list) else spelt.get(cell, cell)
            for cell, spelt in zip(cells, tables, strict=True)
        ]
        yield Row(place, named)


def _class_names(metadata: dict[bytes, bytes] | None, column: str) -> list[str]:
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        feature = json.loads((metadata or {})[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return list(feature["names"])
    return []


def _read_parquet(path: Path, columns: Sequence[str], class_names: bool) -> Iterator[Row]:
    with open_parquet(path) as table:
        header = table.schema_arrow.names
        names = [header[find_column(column, header, str(path))] for column in columns]
        rows = arrow_rows(table.iter_batches(BATCH_ROWS, columns=sorted(set(names))), names, str(path))
        metadata = table.schema_arrow.metadata if class_names else None
        yield from with_class_names(rows, [_class_names(metadata, name) for name in names])


def record_rows(
    records: Iterable[tuple[str, Any]],
    columns: Sequence[str],
    source: str,
    n_joined: int = 1,
    tidy: bool = True,
) -> Iterator[Row]:
    """An absent key is an empty cell, since writers often leave nulls out, unless no line has that key.

    The first `n_joined` columns are one text, and a line that has none of them is no example at all.
    """
    first, unseen = None, list(columns)
    for place, record, reason, is_reviewed in with_verdicts(records, columns, tidy):
        where = f"{source}, {place}"
        if not isinstance(record, dict):
            raise InputError(f"{where}: this is not an object. {_JSON_FORMS}")
        first = first or (list(record), where)
        cells = []
        for column in columns:
            key = _json_key(column, record, where)
            if key is not None and column in unseen:
                unseen = [other for other in unseen if other != column]
            starts_the_text = key is None and column == columns[0]
            if starts_the_text and not any(_json_key(other, record, where) for other in columns[1:n_joined]):
                raise MissingColumn(column, list(record), where)
            cells.append("" if key is None else spell(record[key], column, where))
        require_whole_characters(
            "".join(cell if isinstance(cell, str) else "".join(cell) for cell in cells), where
        )
        row = Reviewed(place, cells) if is_reviewed else Row(place, cells)
        yield LeftOut.of(row, reason) if reason else row
    if first and unseen:
        raise MissingColumn(unseen[0], *first)


def json_records(path: Path, encoding: str, as_written: bool = True) -> Iterator[tuple[str, Any]]:
    """JSON Lines is streamed. One document, an array or an object around the rows, has to be held whole.

    `as_written` gives numbers as text, which keeps their spelling.
    """
    decoder = json.JSONDecoder(parse_int=str, parse_float=str) if as_written else json.JSONDecoder()
    lines, number = read_lines(path, encoding), 0
    try:
        for count, (number, line) in enumerate(each for each in enumerate(lines, 1) if each[1].strip()):
            if count == 0 and _opens_a_document(path, line, encoding):
                document = decoder.decode(line + "".join(lines))
                records = rows_in(document, str(path)) if isinstance(document, dict) else document
                if records is None:
                    yield f"line {number}", document
                yield from ((f"record {index}", record) for index, record in enumerate(records or (), 1))
            else:
                yield f"line {number}", decoder.decode(line.rstrip())
    except json.JSONDecodeError as error:
        place = f"line {number + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{path}, {place}: invalid JSON ({error.msg}). {_JSON_FORMS}") from None
    except RecursionError:
        raise InputError(
            f"{path}, line {number}: its brackets are nested too deeply. {_JSON_FORMS}"
        ) from None


def _opens_a_document(path: Path, line: str, encoding: str) -> bool:
    """An object is one if its first line leaves it open, or if it is all that a .json file has."""
    if (text := line.strip()).startswith("[") or (text.startswith("{") and text.endswith(("{", "[", ","))):
        return True
    is_named_so = text.startswith("{") and ".json" in map(str.lower, path.suffixes)
    filled = (other for other in read_lines(path, encoding) if other.strip())
    return is_named_so and not any(islice(filled, 1, 2))


def _json_key(column: str, record: Mapping[str, Any], where: str) -> str | None:
    if column in record:
        return column
    keys = list(record)
    return keys[find_column(column, keys, where)] if plain(column) in map(plain, keys) else None
