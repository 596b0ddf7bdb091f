"""fastText's format: a row to a line, whose labels are the words that start with `__label__`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from wcacl_fast.data.files import read_lines
from wcacl_fast.data.formats.columns import Row, find_column

HEADER = ("text", "label")

_LABEL = re.compile(r"(?<!\S)__label__(\S+)")


def is_fasttext(path: Path, encoding: str) -> bool:
    return ".csv" not in path.name.lower() and bool(
        _LABEL.search(next(filter(str.strip, read_lines(path, encoding)), ""))
    )


def read_fasttext(path: Path, columns: Sequence[str], encoding: str) -> Iterator[Row]:
    """Its columns are those of HEADER."""
    indices = [find_column(column, HEADER, str(path)) for column in columns]
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            cells = _LABEL.sub("", line).strip(), _LABEL.findall(line)
            yield Row(f"line {number}", [cells[index] for index in indices])
