"""fastText's format: a row to a line, whose labels are the words that start with `__label__`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from wcacl_fast.data.columns import Row
from wcacl_fast.data.files import read_lines
from wcacl_fast.errors import InputError

HEADER = ("text", "label")

_LABEL = re.compile(r"(?<!\S)__label__(\S+)")


def is_fasttext(path: Path, encoding: str) -> bool:
    return ".csv" not in path.name.lower() and bool(
        _LABEL.search(next(filter(str.strip, read_lines(path, encoding)), ""))
    )


def read_fasttext(path: Path, columns: Sequence[str], encoding: str) -> Iterator[Row]:
    """Whatever the columns are called, the first is the text, and the second the labels."""
    if len(columns) > len(HEADER):
        raise InputError(
            f"{path}: a fastText file has one text and its labels, and no other columns. Give a table."
        )
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            yield Row(f"line {number}", [_LABEL.sub("", line).strip(), _LABEL.findall(line)][: len(columns)])
