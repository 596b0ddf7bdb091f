"""Tagged sentences: CoNLL files, tables of words and tags, texts with spans; and plain text, to answer."""

from collections.abc import Iterator
from typing import NamedTuple

from wcacl_fast.data import limits
from wcacl_fast.data.files import read_lines
from wcacl_fast.data.formats.annotations import Span, span_entries, spans_in
from wcacl_fast.data.formats.columns import LeftOut, Reviewed, n_named
from wcacl_fast.data.formats.conll import Conll
from wcacl_fast.data.formats.lists import cell_items, cell_list
from wcacl_fast.data.formats.tables import table_format
from wcacl_fast.data.sources import FileSource, JoinedSource, Source
from wcacl_fast.errors import InputError


class Sentence(NamedTuple):
    place: str
    text: str  # where words are given, they are joined by spaces
    words: list[str] | None = None
    tags: list[str] | None = None  # of the words
    spans: list[Span] | None = None  # in place of words and tags
    left_out: str = ""  # why it is not to be trained on
    is_reviewed: bool = False  # whether its tool says that somebody has looked at it


def read_sentences(source: Source, labelled: bool) -> Iterator[Sentence]:
    if isinstance(source, JoinedSource):
        sentences: Iterator[Sentence] = (
            sentence._replace(place=f"{name}, {sentence.place}")
            for name, part in source.named_parts()
            for sentence in read_sentences(part, labelled)
        )
    elif not isinstance(source, FileSource) or is_table(source):
        sentences = _labelled_rows(source) if labelled else _untagged_rows(source)
    elif (conll := Conll(source)).is_one or labelled:
        sentences = (
            Sentence(place, " ".join(words), words, tags if labelled else None)
            for place, words, tags in conll.sentences(labelled)
        )
    else:
        lines = enumerate(read_lines(source.path, source.encoding), 1)
        sentences = (Sentence(f"line {number}", line.rstrip("\n")) for number, line in lines)
    for sentence in sentences:
        if len(sentence.text) > limits.LONGEST_FIELD:
            raise limits.too_long(f"{source}, {sentence.place}")
        yield sentence


def require_one_column_of_tags(source: Source) -> None:
    for part in source.parts:
        if isinstance(part, FileSource) and not is_table(part):
            Conll(part).require_one_column_of_tags()


def is_table(source: Source) -> bool:
    """CoNLL files go by any name, .tsv too, so there only a header above whole sentences makes a table."""
    if not isinstance(source, FileSource) or table_format(source.path) != "tsv" or source.has_a_word_per_row:
        return True
    if ".tsv" not in source.path.name.lower() or source.layout.headerless:
        return False
    header = next((line for line in read_lines(source.path, source.encoding) if line.strip()), "").split("\t")
    return n_named((*source.columns.text, "text"), header) > 0 and not Conll(source).is_one


def _labelled_rows(source: Source) -> Iterator[Sentence]:
    """The first row that has any label tells which form they take."""
    labels = (row.cells[-1] for row in source.rows(labelled=True, lists=True))
    first = next((cell for cell in labels if cell not in ("", "[]", [])), None)
    return _rows_with_tags(source) if span_entries(first) is None else _rows_with_spans(source)


def _rows_with_spans(source: Source) -> Iterator[Sentence]:
    """A row without any is a text that has no entity."""
    for row in source.rows(labelled=True, lists=True):
        (text, cell), where = row.cells, f"{source}, {row.place}"
        if not isinstance(text, str):
            raise InputError(
                f"{where}: spans count characters, and this row is a list of words. Give its text."
            )
        if isinstance(row, LeftOut) or not text.strip():
            yield Sentence(row.place, text, left_out=row.reason if isinstance(row, LeftOut) else "no text")
        else:
            yield Sentence(
                row.place, text, spans=spans_in(cell, text, where), is_reviewed=isinstance(row, Reviewed)
            )


def _rows_with_tags(source: Source) -> Iterator[Sentence]:
    longest = 0
    for row in source.rows(labelled=True, lists=True):
        place, cells = row
        words, tags = (cell_items(cell, separator=None) for cell in cells)
        if any(tags) and (len(words) != len(tags) or not all(tags)):
            raise InputError(
                f"{source}, {place}: there are {len(words)} words but {sum(map(bool, tags))} tags. "
                "Give each word one tag."
            )
        longest = max(longest, len(words))
        left_out = row.reason if isinstance(row, LeftOut) else "" if any(tags) else "no tags"
        yield Sentence(place, " ".join(words), words, tags, left_out=left_out)
    if longest == 1:
        raise InputError(
            f"{source}: every row holds one word, but a row of a table is a whole sentence. Name the "
            "column that says which sentence a word belongs to as the task's `group`."
        )


def _untagged_rows(source: Source) -> Iterator[Sentence]:
    """A task that learnt from a column of words also answers for one named `text`."""
    words_column = source.columns.text
    source = source.with_texts(words_column, ("text",), words_column)  # again, for the error to name it
    for place, (cell,) in source.rows(labelled=False, lists=True):
        yield untagged(place, cell)


def untagged(place: str, cell: str) -> Sentence:
    words = cell_list(cell)
    return Sentence(place, cell) if words is None else Sentence(place, " ".join(words), words)
