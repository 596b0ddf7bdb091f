"""Questions about passages: SQuAD's JSON, MRQA's JSON Lines, and tables of one question per row."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from wcacl_fast.data.files import read_lines
from wcacl_fast.data.formats.passages import FORMATS, Passage, Question, flat_passage
from wcacl_fast.data.formats.tables import json_records, table_format
from wcacl_fast.data.sources import FileSource, JoinedSource, Source
from wcacl_fast.errors import InputError

_LINES_KEYS = {"header", "context", "question", "qas"}  # of which the first of JSON Lines has one


def read_passages(source: Source) -> Iterator[Passage]:
    if isinstance(source, JoinedSource):
        return (_within(name, one) for name, part in source.named_parts() for one in read_passages(part))
    if not isinstance(source, FileSource) or (format := table_format(source.path)) == "parquet":
        return (flat_passage(record, str(source), place) for place, record in source.records() or ())
    return _unanswered(source) if format == "xlsx" or _is_delimited(source) else _json(source)


def _within(file: str, passage: Passage) -> Passage:
    return passage._replace(
        questions=[one._replace(place=f"{file}, {one.place}") for one in passage.questions]
    )


def has_a_row_per_question(source: Source) -> bool:
    if not isinstance(source, FileSource) or table_format(source.path) in ("parquet", "xlsx"):
        return True
    if (is_delimited := _is_delimited(source)) or table_format(source.path) != "json":
        return is_delimited
    return not any("qas[" in question.place for question in next(_json(source)).questions)


def _is_delimited(source: FileSource) -> bool:
    """JSON is JSON, whatever the file is called."""
    opening = next(filter(None, map(str.strip, read_lines(source.path, source.encoding))), "")
    return bool({".csv", ".tsv"} & set(map(str.lower, source.path.suffixes))) and opening[:1] not in "{["


def _unanswered(source: Source) -> Iterator[Passage]:
    """A spreadsheet has no cell for where an answer starts, so it serves prediction alone."""
    columns = ("context", "question")
    for place, (context, text, *id) in source.with_texts((*columns, "id"), columns).rows(labelled=False):
        yield Passage(context, [Question(place, "".join(id) or place, text, [], [])], False)


def _json(source: FileSource) -> Iterator[Passage]:
    """The format is told from the content, since these files often have no extension."""
    lines = (line for line in enumerate(read_lines(source.path, source.encoding), 1) if line[1].strip())
    first = next(lines, None)
    if first is None:
        raise InputError(f"{source}: the file is empty. {FORMATS}")
    keys = _keys(first[1])
    is_a_list, is_a_document = first[1].lstrip().startswith("["), "data" in keys or not keys & _LINES_KEYS
    if "question" in keys and not is_a_document:
        records = json_records(source.path, source.encoding)
        yield from (flat_passage(record, str(source), place) for place, record in records)
        return
    from wcacl_fast.data.formats import squad  # it needs pydantic, which serving does without

    if is_a_list:
        for place, record in json_records(source.path, source.encoding):
            if isinstance(record, dict) and "question" in record:
                yield flat_passage(record, str(source), place)
            else:
                yield squad.read_paragraph(json.dumps(record), str(source), place)
    elif is_a_document:
        yield from squad.read_articles("".join(read_lines(source.path, source.encoding)), str(source))
    else:
        for number, line in chain([] if "header" in keys and "context" not in keys else [first], lines):
            yield squad.read_paragraph(line, str(source), f"line {number}")


def _keys(line: str) -> set[str]:
    try:
        record: Any = json.loads(line)
    except (json.JSONDecodeError, RecursionError):  # the start of a document that spans lines
        return set()
    return set(record) if isinstance(record, dict) else set()
