"""Tagged sentences: CoNLL files and tables of token lists; for prediction also plain text."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

from wcacl_fast.data import limits
from wcacl_fast.data.columns import n_named
from wcacl_fast.data.files import read_lines
from wcacl_fast.data.sources import FileSource, Source
from wcacl_fast.data.tables import cell_items, cell_list, table_format
from wcacl_fast.errors import InputError

_COMMENT = re.compile(r"-DOCSTART-|# \w+ = |# id ")
_ENDS_IN_TAG = re.compile(r"\s(O|[BIESLU]-\S+)\s*$")
_FIELD = re.compile(r"[^ \t\n]+")  # a no-break space is part of its word


class Sentence(NamedTuple):
    place: str
    text: str  # where words are given, they are joined by spaces
    words: list[str] | None = None
    tags: list[str] | None = None


def read_sentences(source: Source, labelled: bool) -> Iterator[Sentence]:
    if not isinstance(source, FileSource) or is_table(source):
        sentences = _tagged_rows(source) if labelled else _untagged_rows(source)
    elif labelled or is_conll(source):
        sentences = _conll(source, labelled)
    else:
        lines = enumerate(read_lines(source.path, source.encoding), 1)
        sentences = (Sentence(f"line {number}", line.rstrip("\n")) for number, line in lines)
    for sentence in sentences:
        if len(sentence.text) > limits.LONGEST_FIELD:
            raise limits.too_long(f"{source}, {sentence.place}")
        yield sentence


def _lines(source: FileSource) -> Iterator[tuple[int, str]]:
    lines = enumerate(read_lines(source.path, source.encoding), 1)
    return (line for line in lines if not _COMMENT.match(line[1]))


def _opening(source: FileSource) -> list[str]:
    return list(islice((line for _, line in _lines(source) if line.strip()), 20))


def is_table(source: Source) -> bool:
    """CoNLL files go by any name, .tsv too, so there only a header makes a table."""
    if not isinstance(source, FileSource) or table_format(source.path) != "tsv":
        return True
    header = "".join(_opening(source)[:1]).split("\t")
    return ".tsv" in source.path.name.lower() and n_named((*source.columns.text, "text"), header) > 0


def is_conll(source: FileSource) -> bool:
    return ".conll" in source.path.name.lower() or all(map(_ENDS_IN_TAG.search, _opening(source)))


def _conll(source: FileSource, labelled: bool) -> Iterator[Sentence]:
    """A line per word, with the word first and its tag last, and a blank line after each sentence."""
    width = 0
    for filled, lines in groupby(_lines(source), key=lambda line: bool(line[1].strip())):
        if not filled:
            continue
        rows = {number: _FIELD.findall(line) for number, line in lines}
        for number, fields in rows.items():
            width = width or max(len(fields), 1 + labelled)
            if len(fields) != width:
                raise InputError(
                    f"{source}, line {number}: expected {width} fields but found {len(fields)}. In CoNLL "
                    "format all lines have as many, the word first and its tag last."
                )
        words, tags = ([fields[column] for fields in rows.values()] for column in (0, -1))
        yield Sentence(f"line {min(rows)}", " ".join(words), words, tags if labelled else None)


def _tagged_rows(source: Source) -> Iterator[Sentence]:
    longest = 0
    for place, cells in source.rows(labelled=True, lists=True):
        words, tags = (cell_items(cell, separator=None) for cell in cells)
        if any(tags) and (len(words) != len(tags) or not all(tags)):
            raise InputError(
                f"{source}, {place}: there are {len(words)} words but {sum(map(bool, tags))} tags. "
                "Give each word one tag."
            )
        longest = max(longest, len(words))
        yield Sentence(place, " ".join(words), words, tags if any(tags) else None)
    if longest == 1:
        raise InputError(
            f"{source}: every row holds one word, but a row of a table is a whole sentence. Save a word per "
            "line as a .conll file, with no header and a blank line after each sentence."
        )


def _untagged_rows(source: Source) -> Iterator[Sentence]:
    """A task that learnt from a column of words also answers for one named `text`."""
    own = source.columns.text
    source = source.with_texts(own, ("text",), own)  # again, so that the error names the task's own
    for place, (cell,) in source.rows(labelled=False, lists=True):
        words = cell_list(cell)
        yield Sentence(place, cell) if words is None else Sentence(place, " ".join(words), words)
