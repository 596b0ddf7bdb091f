"""From a data set's files to its tasks."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, permutations
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple, get_args

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.files import read_lines
from wcacl_fast.data.formats.columns import plain
from wcacl_fast.data.formats.conll import Conll
from wcacl_fast.data.formats.delimited import Layout
from wcacl_fast.data.formats.fasttext import HEADER, is_fasttext, read_fasttext
from wcacl_fast.data.formats.tables import read_header, read_table, table_format
from wcacl_fast.data.sources import Columns, FileSource
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.workflows.init.columns import Column
from wcacl_fast.workflows.init.pairing import DataSet

_KINDS = [kind for kind in get_args(TaskConfig.model_fields["kind"].annotation) if kind != "ranking"]
_SAMPLE = 5000  # rows, and up to twice as many
_QUESTIONS = re.compile(r'"(paragraphs|qas|answer_start)"\s*:')  # SQuAD's, MRQA's or the hub's layout


class Hints(NamedTuple):
    """What the user has said. A column applies to the files that have it."""

    texts: Sequence[str] = ()
    labels: Sequence[str] = ()
    kinds: Sequence[str] = ()  # KIND, or COLUMN=KIND
    encoding: str = "utf-8"
    sheet: str | None = None


class Guess(NamedTuple):
    data_set: DataSet
    files: dict[str, Path]
    keys: dict[str, Any]  # of its [[task]], besides the name and the files
    comments: list[str]


class Guesser:
    def __init__(self, hints: Hints) -> None:
        self.notes: list[str] = []  # what was guessed or left out, and the flag that says otherwise
        self._hints, self._seen = hints, dict[str, None]()
        self._is_headerless = False  # the data set at hand
        self._kinds = {
            plain(column): kind for column, _, kind in (hint.rpartition("=") for hint in hints.kinds)
        }
        for kind in self._kinds.values():
            if kind not in _KINDS:
                raise InputError(f"--kind: `init` knows no kind {kind!r}. {suggest(kind, _KINDS)}")

    def tasks_of(self, data_set: DataSet) -> list[Guess]:
        path, hints = data_set.files["train"], self._hints
        reading = {"encoding": hints.encoding} if hints.encoding != "utf-8" else {}
        if hints.sheet and table_format(path) == "xlsx":
            reading["sheet"] = hints.sheet
        if whole := self._keys_of_whole_file(path):
            return [Guess(data_set, data_set.files, whole | reading, [])]
        self._is_headerless = self._starts_with_a_row(path)
        columns = self._columns(path, self._is_headerless)
        if self._is_headerless:
            self.notes.append(
                f"{path}: its first line looks like a row, so columns are named by their positions."
            )
        texts = self._texts(path, columns)
        labels = self._labels(path, [column for column in columns if column not in texts])
        self._note_what_is_left(path, [column for column in columns if column not in (*texts, *labels)])
        names = [_key(column.name, self._is_headerless) for column in texts]
        guesses = []
        for label in labels:
            keys = {"text": names if names[1:] else names[0], "label": _key(label.name, self._is_headerless)}
            keys |= self._kind(path, label, texts) | reading
            files = dict(self._labelled_files(data_set, label))
            guesses.append(Guess(data_set, files, keys, list(_comments(keys, label, columns, files))))
        return guesses

    def require_all_hints_used(self) -> None:
        seen = set(map(plain, self._seen))
        for name in (*self._hints.texts, *self._hints.labels, *filter(None, self._kinds)):
            if plain(name) not in seen:
                raise InputError(f"no file has a column {name!r}. {suggest(name, self._seen)}")

    def _keys_of_whole_file(self, path: Path) -> dict[str, Any] | None:
        """For the files that are no tables."""
        encoding = self._hints.encoding
        if self._kinds.get("") == "qa":
            return {"kind": "qa"}
        if table_format(path) == "json":
            opening = islice(read_lines(path, encoding), 200)
            return {"kind": "qa"} if any(map(_QUESTIONS.search, opening)) else None
        if table_format(path) != "tsv":
            return None
        if is_fasttext(path, encoding):
            has_sets = any(len(row.cells[1]) > 1 for row in read_fasttext(path, HEADER, encoding))
            return {"kind": self._kinds.get("") or ("multilabel" if has_sets else "classification")}
        conll = Conll(FileSource(Columns((), ()), path, encoding))
        if not conll.is_one:
            return None
        hints = {"text": self._hints.texts, "label": self._hints.labels}
        hinted = {key: names[0] for key, names in hints.items() if names}
        self._seen |= dict.fromkeys(hinted.values())
        return {"kind": "tagging"} | conll.guessed_keys() | {key: _key(hinted[key], True) for key in hinted}

    def _columns(self, path: Path, headerless: bool) -> list[Column]:
        """From all over the file, since files are often sorted by their label."""
        layout = Layout(sheet=self._hints.sheet, headerless=headerless, class_names=True)
        header = read_header(path, self._hints.encoding, layout)
        self._seen |= dict.fromkeys(header)
        names = _distinct_names(header)
        rows, stride = [], 1
        for number, row in enumerate(read_table(path, names, self._hints.encoding, layout) if names else ()):
            if number % stride == 0:
                rows.append(row.cells)
            if len(rows) == 2 * _SAMPLE:
                rows, stride = rows[::2], 2 * stride
        if not rows:
            raise InputError(f"{path}: there are no rows. It needs a header, and a row per example.")
        return [Column(name, cells) for name, cells in zip(names, zip(*rows, strict=True), strict=True)]

    def _starts_with_a_row(self, path: Path) -> bool:
        """A hint that is no position says that there is a header."""
        hints = [*self._hints.texts, *self._hints.labels]
        if table_format(path) in ("json", "parquet") or not all(map(str.isdecimal, hints)):
            return False
        encoding, layout = self._hints.encoding, Layout(sheet=self._hints.sheet, may_repeat_header=True)
        first = _distinct_names(read_header(path, encoding, layout))
        if hints:
            return not set(hints) <= set(first)
        rows = islice(read_table(path, first, encoding, layout), _SAMPLE) if first else ()
        others = (row.cells for row in rows if list(row.cells) != first)
        has_a_sentence = any(len(name.split()) > 6 for name in first)
        return has_a_sentence or any(any(map(eq, first, cells)) for cells in others)

    def _texts(self, path: Path, columns: Sequence[Column]) -> list[Column]:
        labels = _named(columns, self._hints.labels)
        texts = _named(columns, self._hints.texts)
        if not texts:
            texts = [one for one in columns if one.is_text and not one.uselessness and one not in labels]
            classes = [one for one in columns if not (one.is_text or one.uselessness)]
            texts = [one for one in texts if not any(map(one.spells_out, classes))]  # it would be the answer
            for words, tags in permutations(texts[:3], 2):  # a sentence's tags look like a text too
                if tags.tags(words) and words.vocabulary > 2 * tags.vocabulary:
                    texts = [one for one in texts if one is not tags]
        if len(texts) not in (1, 2):
            found = f"{_listed(texts)} could all be the text" if texts else "no column looks like a text"
            raise InputError(
                f"{path}: {found}. Name it with --text COLUMN, or a pair with two of them. The columns are "
                f"{_listed(columns)}."
            )
        return texts

    def _labels(self, path: Path, others: Sequence[Column]) -> list[Column]:
        usable = [column for column in others if not column.uselessness and column.as_label()]
        prodigys = [one for one in _named(others, ["answer"]) if {"accept", "reject"} <= set(one.values)]
        usable = [column for column in usable if column.has_spans] or usable or prodigys
        named = _named(others, self._hints.labels) or [one for one in usable if one.is_named_as_label]
        labels = named or usable
        if not labels:
            raise InputError(
                f"{path}: no column looks like a label. Name one with --label COLUMN. Besides the text there "
                f"is {_listed(others) or 'none'}."
            )
        return labels

    def _kind(self, path: Path, label: Column, texts: Sequence[Column]) -> dict[str, Any]:
        guessed = label.as_label() or {"kind": "classification"}
        if label.has_spans or (len(texts) == 1 and label.tags(texts[0])):
            guessed = {"kind": "tagging"}
        if kind := self._kinds.get(plain(label.name)) or self._kinds.get(""):
            return guessed if kind == guessed["kind"] else {"kind": kind}
        if guessed["kind"] == "multilabel" and label.is_multi_hot:
            raise InputError(
                f"{path}: {label.name!r} has a 1 or 0 for each class. List the names of the classes that "
                "apply instead, or give each class a column."
            )
        if guessed["kind"] == "regression" and (others := label.non_numbers):
            self.notes.append(
                f"{path}: {label.name!r} also holds {others[:3]}. Empty those cells, or `train` will stop."
            )
        if label.may_be_either:
            taken, other = "classes", "regression"
            if guessed["kind"] == other:
                taken, other = "a scale", "classification"
            self.notes.append(
                f"{path}: the {label.distinct} numbers in {label.name!r} are taken as {taken}. If they are "
                f'not, set kind = "{other}".'
            )
        return guessed

    def _labelled_files(self, data_set: DataSet, label: Column) -> Iterator[tuple[str, Path]]:
        """A competition's test file comes without labels, or with one such as -1 on every row."""
        for split, path in data_set.files.items():
            columns = [label] if split == "train" else self._columns(path, self._is_headerless)
            values = {text for column in _named(columns, [label.name]) for text in column.values}
            if len(values) > 1 or values & set(label.values):
                yield split, path
            else:
                self.notes.append(f"{path} has no labels in {label.name!r}, so it is left out.")

    def _note_what_is_left(self, path: Path, columns: Sequence[Column]) -> None:
        if columns:
            reasons = ", ".join(
                f"{one.name!r} ({one.uselessness or 'not named as the label'})" for one in columns
            )
            self.notes.append(f"{path}: left out {reasons}. To learn one of them, use --label.")


def _comments(
    keys: dict[str, Any], label: Column, columns: Sequence[Column], files: dict[str, Path]
) -> Iterator[str]:
    if keys["kind"] == "classification":
        some = ", ".join(repr(text[:30]) for text in sorted(set(label.values))[:3])
        yield f"{label.distinct} classes, such as {some}."
    if "dev" not in files:
        yield "With no `dev` file, a tenth of the rows is held out."
        for column in columns if keys["kind"] != "tagging" else ():
            if column.is_named_as_id and 1 < column.distinct < len(column.values):
                yield f"If rows that share this id are alike, add: split_by = {column.name!r}"


def _key(name: str, is_headerless: bool) -> str | int:
    return int(name) if is_headerless and name.isdecimal() else name


def _named(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    wanted = dict.fromkeys(map(plain, names))
    return [column for name in wanted for column in columns if plain(column.name) == name]


def _listed(columns: Sequence[Column]) -> str:
    return ", ".join(repr(column.name[:40]) for column in columns[:30])


def _distinct_names(header: Sequence[str]) -> list[str]:
    return [name for name in header if name.strip() and header.count(name) == 1]
