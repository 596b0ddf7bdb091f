"""CoNLL and CoNLL-U files: a line for each word, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from itertools import groupby, islice, pairwise

from wcacl_fast.data.files import read_lines
from wcacl_fast.data.formats.columns import plain
from wcacl_fast.data.schemes import is_tag
from wcacl_fast.data.sources import FileSource
from wcacl_fast.errors import InputError, suggest

_UNIVERSAL = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_WORD_NAMES = {"word", "words", "token", "tokens", "text", "form", "char"}
_TAG_NAMES = {
    "tag",
    "tags",
    "label",
    "labels",
    "ner",
    "ne",
    "ner_tag",
    "ner_tags",
    "pos",
    "upos",
    "bio",
    "iob",
    "entity",
}
_COMMENT = re.compile(r"-DOCSTART-|# \w+ = |# id ")
_FIELD = re.compile(r"[^ \t\n]+")  # a no-break space is part of its word
_NO_WORD = re.compile(r"\d+[-.]\d+")  # in CoNLL-U, the id of a range of words, or of an empty node
_SAMPLE = 2000  # lines
_NEARLY_ALL = 0.9

Fields = list[str]


class Conll:
    """What its columns are is told from the first lines."""

    def __init__(self, source: FileSource) -> None:
        self._source, self._header, self._header_line = source, list[str](), 0
        self._fits_its_header = True
        filled = ((number, line) for number, line in self._lines() if line.strip() and line[0] != "#")
        lines = list(islice(filled, _SAMPLE))
        self._is_universal = bool(lines) and all(_is_universal(line) for _, line in lines)
        widths = [{len(split(line)) for _, line in lines} for split in (_FIELD.findall, _between_tabs)]
        has_spaces_in_words = len(widths[0]) > 1 and len(widths[1]) == 1 and widths[1] != {1}
        self._is_tabbed = self._is_universal or has_spaces_in_words
        self._sample = [self._split(line) for _, line in lines]
        if self._is_universal:
            self._header = list(_UNIVERSAL)
        elif (
            self._sample and _WORD_NAMES & (names := set(map(plain, self._sample[0]))) and _TAG_NAMES & names
        ):
            self._header, self._header_line = list(map(plain, self._sample.pop(0))), lines[0][0]
            # A table of whole sentences has such a header too, and more fields in its rows.
            self._fits_its_header = all(len(fields) == len(self._header) for fields in self._sample[:20])
        self._width = len(self._sample[0]) if self._sample else 0
        self._columns = list(zip(*(row for row in self._sample if len(row) == self._width), strict=True))

    @property
    def is_one(self) -> bool:
        """Whether it is such a file at all, and not plain text or a table."""
        is_even = (
            self._fits_its_header
            and not self._has_whole_sentences
            and self._width > 1
            and all(len(fields) == self._width for fields in self._sample[:20])
        )
        return (
            ".conll" in self._source.path.name.lower()
            or self._is_universal
            or (is_even and bool(self._tag_columns))
        )

    def guessed_keys(self) -> dict[str, int | str]:
        """Those that a task needs to read it."""
        if self._is_universal:
            return {"label": "upos"}
        if self._is_numbered and self._width > 2:
            return {"text": 2, "label": next(iter(self._tag_columns), self._width - 1) + 1}
        return {}

    def require_one_column_of_tags(self) -> None:
        """CoNLL-2003's column of phrases, which has tags such as I-NP, is never the one that is meant."""
        if self._header or self._source.layout.headerless or self._width < 3:
            return
        word, tag = self._word_and_tag(labelled=True)
        for other in self._tag_columns:
            values = set(self._columns[other])
            if other != tag and len(values) > 1 and {"B-NP", "I-NP"}.isdisjoint(values):
                raise self._unclear(
                    f"columns {other + 1} and {tag + 1} both have tags",
                    f"text = {word + 1} and label = {tag + 1}",
                )

    def sentences(self, labelled: bool) -> Iterator[tuple[str, Fields, Fields]]:
        """Yields the place, the words and the tags of each sentence."""
        if self._has_whole_sentences:
            raise InputError(
                f"{self._source}: its lines hold whole sentences, and CoNLL format has a word on each. Save "
                "it as a .tsv file, with a header that names the task's `text` and `label`."
            )
        word, tag = self._word_and_tag(labelled)
        width = max(self._width, 1 + labelled)
        known = set(self._columns[tag] if self._columns else ())
        for filled, lines in groupby(self._lines(), key=lambda line: bool(line[1].strip())):
            split = ((n, self._split(line)) for n, line in lines if filled and n != self._header_line)
            rows = {number: fields for number, fields in split if self._is_a_word(fields, tag, known)}
            for number, fields in rows.items():
                if len(fields) != width:
                    raise InputError(
                        f"{self._source}, line {number}: expected {width} fields but found {len(fields)}. In "
                        "CoNLL format all lines have as many: a word, its tag, and perhaps other columns."
                    )
            if rows:
                words, tags = ([fields[column] for fields in rows.values()] for column in (word, tag))
                yield f"line {min(rows)}", words, tags

    def _lines(self) -> Iterator[tuple[int, str]]:
        lines = enumerate(read_lines(self._source.path, self._source.encoding), 1)
        return (line for line in lines if not _COMMENT.match(line[1]))

    def _split(self, line: str) -> Fields:
        fields = _between_tabs(line) if self._is_tabbed else _FIELD.findall(line)
        is_label_studios = fields[1:3] == ["-X-", "_"]  # whose labels may have spaces
        return [*fields[:3], " ".join(fields[3:])] if is_label_studios else fields

    def _is_a_word(self, fields: Fields, tag: int, known: set[str]) -> bool:
        """`#` may begin a comment, or be a word."""
        if self._is_universal and _NO_WORD.fullmatch(fields[0]):
            return False
        if not fields[0].startswith("#") or not self._width:
            return True
        if len(fields) != self._width or self._is_universal or self._is_numbered:
            return False
        return fields[0] != "#" or fields[tag] in known or fields[tag] == "#" or is_tag(fields[tag])

    @property
    def _has_whole_sentences(self) -> bool:
        """Between tabs, some words and tags may hold spaces. In a table of sentences, both mostly do."""
        named = [n for n, name in enumerate(self._header) if name in _WORD_NAMES | _TAG_NAMES]
        rows = (
            [cell for n, cell in enumerate(fields) if (n in named if named else not cell.isdecimal())]
            for fields in self._sample
        )
        spaced = [len(fields) > 1 and all(" " in cell for cell in fields) for fields in rows]
        return not self._is_universal and sum(spaced) > len(spaced) / 2

    @property
    def _tag_columns(self) -> list[int]:
        return [
            number
            for number, values in enumerate(self._columns)
            if sum(map(is_tag, values)) >= _NEARLY_ALL * len(values) and set(values) != {"0"}
        ]

    @property
    def _is_numbered(self) -> bool:
        """Whether the first column counts the words."""
        if self._width < 2 or len(firsts := self._columns[0]) < 3 or not all(map(str.isdecimal, firsts)):
            return False
        steps = list(pairwise(map(int, firsts)))
        return self._width > 2 and all(after in (before + 1, 0, 1) for before, after in steps)

    def _word_and_tag(self, labelled: bool) -> tuple[int, int]:
        if self._width < 2:
            return 0, -1
        columns = self._source.columns
        word = self._named(columns.text[0], _WORD_NAMES)
        tag = self._named(columns.labels[-1], _TAG_NAMES, labelled)
        if self._is_universal and tag is None and labelled:
            raise InputError(
                f"{self._source} is CoNLL-U, which has several columns of tags. Name one as the task's "
                "`label`. " + suggest("", _UNIVERSAL[3:])
            )
        if tag is None:
            tag = self._width - 1 if self._is_universal else self._likely_tag(labelled)
        if word is None and self._is_numbered:
            keys = self.guessed_keys()
            raise self._unclear("its first column numbers the words", f"text = 2 and label = {keys['label']}")
        return int(tag == 0) if word is None else word, tag

    def _named(self, name: str, usual: set[str], required: bool = True) -> int | None:
        """The column that the task names, or that the header has a usual name for."""
        if self._source.layout.headerless and name.isdecimal():
            if required and int(name) > self._width:
                raise self._unclear(f"there is no column {name}", "text = 1 and label = 2")
            return int(name) - 1 if int(name) <= self._width else None
        if plain(name) in self._header:
            return self._header.index(plain(name))
        found = [number for number, title in enumerate(self._header) if title in usual]
        return found[-1] if found and not (self._is_universal and usual is _TAG_NAMES) else None

    def _likely_tag(self, labelled: bool) -> int:
        """The last column, unless that cannot be it."""
        last, candidates = self._width - 1, self._tag_columns
        first_sorts, last_sorts = (len(set(self._columns[column])) for column in (0, last))
        if last in candidates or (0 not in candidates and last_sorts < first_sorts / 2):
            return last
        if len(candidates) == 1 and (candidates[0] > 0 or self._width == 2):
            return candidates[0]
        if labelled and (candidates or (last_sorts > 2 * first_sorts and len(self._sample) > 100)):
            raise self._unclear("it is unclear which column has the tags", "text = 2 and label = 1")
        return last

    def _unclear(self, problem: str, example: str) -> InputError:
        openings = (" ".join(values[:4])[:40] for values in self._columns[:12])
        shown = "; ".join(f"{number}: {opening!r}" for number, opening in enumerate(openings, 1))
        return InputError(
            f"{self._source}: {problem}. Its columns are {shown}. Name those of the words and of the tags by "
            f"their positions in the task, as in {example}. `init` takes them as --text and --label."
        )


def _between_tabs(line: str) -> Fields:
    return line.strip().split("\t")


def _is_universal(line: str) -> bool:
    fields = _between_tabs(line)
    return len(fields) == len(_UNIVERSAL) and (fields[0].isdecimal() or bool(_NO_WORD.fullmatch(fields[0])))
