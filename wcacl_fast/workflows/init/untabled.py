"""Files that are no tables, and folders: their format alone says what the task is."""

import re
from itertools import islice
from pathlib import Path
from typing import Any

from wcacl_fast.data.files import read_lines, subfolders
from wcacl_fast.data.formats.conll import Conll
from wcacl_fast.data.formats.fasttext import HEADER, is_fasttext, read_fasttext
from wcacl_fast.data.formats.questions import has_a_row_per_question, read_passages
from wcacl_fast.data.formats.tables import open_parquet, table_format
from wcacl_fast.data.sources import Columns, FileSource
from wcacl_fast.workflows.init import names
from wcacl_fast.workflows.init.hints import Hints
from wcacl_fast.workflows.init.profile import Column
from wcacl_fast.workflows.init.sampling import sampled

_QUESTIONS = re.compile(r'"(paragraphs|qas|answer_start)"\s*:')  # SQuAD's, MRQA's or the hub's layout
_OPENING = 200  # lines


def keys_of_format(path: Path, hints: Hints) -> dict[str, Any] | None:
    """A table gives None."""
    if subfolders(path):
        return {"kind": "classification"}
    if hints.kind_of() == "qa":
        return {"kind": "qa"}
    if table_format(path) == "parquet":
        with open_parquet(path) as table:
            return {"kind": "qa"} if _has_questions(table.schema_arrow) else None
    if table_format(path) not in ("json", "tsv"):
        return None
    opening = list(islice(read_lines(path, hints.encoding), _OPENING))
    if table_format(path) == "json" or "".join(opening[:1]).startswith("{"):
        if any(map(_QUESTIONS.search, opening)):
            return {"kind": "qa"}
        if table_format(path) == "json":
            return None
    if is_fasttext(path, hints.encoding):
        has_sets = any(len(row.cells[1]) > 1 for row in read_fasttext(path, HEADER, hints.encoding))
        return {"kind": hints.kind_of() or ("multilabel" if has_sets else "classification")}
    conll = Conll(FileSource(Columns((), ()), path, hints.encoding))
    if not conll.is_one or _is_a_table(opening):
        return None
    hinted = {key: given[0] for key, given in (("text", hints.texts), ("label", hints.labels)) if given}
    columns = {key: int(name) if name.isdecimal() else name for key, name in hinted.items()}
    return {"kind": "tagging"} | conll.guessed_keys() | columns


def columns_of_questions(path: Path, hints: Hints) -> list[Column]:
    """Gives the passages first, and then what else the file says of each."""
    source = FileSource(Columns((), ()), path, hints.encoding)
    if has_a_row_per_question(source):
        return sorted(sampled(path, hints._replace(texts=(), labels=())).columns(), key=_is_no_passage)
    rows = [(str(hash(passage.context)), str(passage.title or "")) for passage in read_passages(source)]
    return [Column(name, [row[n] for row in rows]) for n, name in enumerate(["context", "title"])]


def _has_questions(schema: Any) -> bool:
    """The hub's layout says where each answer starts."""
    types = dict(zip(schema.names, schema.types, strict=True))
    return {"context", "question"} <= types.keys() and "answer_start" in str(types.get("answers"))


def _is_no_passage(column: Column) -> bool:
    return column.name != "context"


def _is_a_table(opening: list[str]) -> bool:
    """A CoNLL file has no prose between its tabs, and parts its sentences by blank lines, not by an id."""
    rows = [line.split("\t") for line in opening if "\t" in line and not line.startswith("#")]
    has_prose = sum(any(len(cell.split()) > 4 for cell in row) for row in rows) > len(rows) / 2
    has_ids = any(names.SENTENCE & set(names.words_of(name)) for row in rows[:1] for name in row)
    return has_prose or (has_ids and all(map(str.strip, opening[:-1])))
