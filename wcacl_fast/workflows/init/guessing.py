"""From a data set's files to its tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from wcacl_fast.data.formats.columns import plain
from wcacl_fast.data.formats.tables import table_format
from wcacl_fast.data.schemes import is_tag
from wcacl_fast.errors import InputError
from wcacl_fast.workflows.init import names
from wcacl_fast.workflows.init.groups import OF_GROUPS, best_to_split_by, gathers, repeated_ids
from wcacl_fast.workflows.init.hints import Hints
from wcacl_fast.workflows.init.labels import Keys, label_columns, label_keys, with_gathered_labels
from wcacl_fast.workflows.init.pairing import DataSet, are_parts_of_a_series
from wcacl_fast.workflows.init.profile import FEW, LABELS, Column, Holds
from wcacl_fast.workflows.init.sampling import Table, sampled
from wcacl_fast.workflows.init.texts import prose_in, unfit_texts, way_to_combine
from wcacl_fast.workflows.init.untabled import columns_of_questions, keys_of_format

_OF_ANY_TASK = {"yes", "no", "true", "false", "y", "n", "pos", "neg", "positive", "negative", "neutral"}

Content = Table | Keys  # a sample of a table, or the keys that another format implies


@dataclass(frozen=True)
class Guess:
    data_set: DataSet
    files: dict[str, list[Path]]  # by split
    keys: Keys  # of its [[task]], besides the name and the files
    comments: list[str] = field(default_factory=list)


class Guesser:
    def __init__(self, hints: Hints) -> None:
        self.notes: list[str] = []  # what was guessed or left out, and the flag that says otherwise
        self._hints = hints

    def tasks_of(self, data_sets: Sequence[DataSet]) -> list[Guess]:
        contents = self._contents(data_sets)
        self._hints.require_all_among([name for each in contents.items() for name in self._columns_in(*each)])
        guesses = []
        for data_set, content in contents.items():
            reading = {"encoding": self._hints.encoding} if self._hints.encoding != "utf-8" else {}
            if self._hints.sheet and table_format(data_set.files["train"][0]) == "xlsx":
                reading["sheet"] = self._hints.sheet
            if isinstance(content, Table):
                found = list(self._of_table(data_set, content))
            elif content["kind"] == "qa":
                passage, *columns = columns_of_questions(data_set.files["train"][0], self._hints)
                ids = [one for one in columns if one.holds in OF_GROUPS or plain(one.name) == "title"]
                ids = [one for one in ids if one.fullness == 1 and gathers(one, passage)]
                found = [self._grouped(data_set, content, columns, ids)]
            else:
                found = [Guess(data_set, data_set.files, content)]
            guesses += [replace(guess, keys=guess.keys | reading) for guess in found]
        return guesses

    def _contents(self, data_sets: Sequence[DataSet]) -> dict[DataSet, Content]:
        """Data sets that continue each other, such as monthly exports, become one."""
        contents: dict[DataSet, Content] = {}
        for data_set in data_sets:
            path = data_set.files["train"][0]
            content = keys_of_format(path, self._hints) or sampled(path, self._hints)
            earlier = next(
                (one for one in contents if _continues(one, contents[one], data_set, content)), None
            )
            if earlier:
                self.notes.append(f"{path} is like {earlier.files['train'][0]}, so they train the same task.")
                data_set, before = earlier.joined(data_set), contents.pop(earlier)
                if isinstance(before, Table) and isinstance(content, Table):
                    content = before.joined(content)
            contents[data_set] = content
        return contents

    def _columns_in(self, data_set: DataSet, content: Content) -> Sequence[str]:
        if isinstance(content, Table):
            return content.header
        if content["kind"] == "qa" and self._hints.split_by:
            return [one.name for one in columns_of_questions(data_set.files["train"][0], self._hints)]
        return [str(content[key]) for key in ("text", "label") if key in content]

    def _of_table(self, data_set: DataSet, table: Table) -> Iterator[Guess]:
        where, columns = str(table.path), with_gathered_labels(table.columns())
        if table.is_headerless:
            self.notes.append(
                f"{where}: its first line looks like a row, so columns are named by their positions."
            )
        if table.more_headers:
            self.notes.append(f"{where}: its header goes on for {len(table.more_headers)} more line(s).")
        if by_word := self._keys_of_a_word_per_row(table, columns):
            [sentence], tags = _named(columns, [by_word[0]["group"]]), [keys["label"] for keys in by_word]
            ids = [one for one in columns if one.holds in OF_GROUPS or _parts_sentences(one)]
            ids = [one for one in ids if one.name not in tags and gathers(one, sentence)]
            yield from (self._grouped(data_set, keys, columns, ids) for keys in by_word)
            return
        texts, labels = self._roles(where, columns)
        words = texts[0] if len(texts) == 1 else None
        tasks = {label: label_keys(label, words, self._hints, where) for label in labels}
        ids = repeated_ids([one for one in columns if one not in (*texts, *labels)], texts)
        scored = self._scored_files(data_set, table)
        split_by = next(iter(_named(columns, [self._hints.split_by or ""])), None)
        if self._hints.split_by is None:
            theirs = [column for _, other in scored for column in other.columns()]
            split_by = best_to_split_by(ids, labels, theirs, "dev" in data_set.files, where)
        for label, keys in tasks.items():
            keys = self._text_keys(table, texts, labels, keys["kind"]) | {"label": _key(label, table)} | keys
            if split_by:
                keys["split_by"] = split_by.name
            if headings := _headings_of(label, table):
                keys["not_labels"] = [*headings, *keys.get("not_labels", ())]
            files = {"train": data_set.files["train"]} | self._labelled_files(scored, texts, label)
            self._note_a_close_call(where, label, keys["kind"])
            yield Guess(data_set, files, keys, list(_comments(keys, label, ids, files)))

    def _grouped(
        self, data_set: DataSet, keys: Keys, columns: Sequence[Column], ids: Sequence[Column]
    ) -> Guess:
        """Tags and answers cannot show whether an id tells them, so dev and test files are trusted."""
        split_by = next(iter(_named(columns, [self._hints.split_by or ""])), None)
        if self._hints.split_by is None and data_set.files.keys() == {"train"}:
            split_by = best_to_split_by(ids, [], [], False, data_set.name)
        if not split_by:
            return Guess(data_set, data_set.files, keys)
        return Guess(data_set, data_set.files, keys | {"split_by": split_by.name}, [_together(split_by.name)])

    def _roles(self, where: str, columns: Sequence[Column]) -> tuple[list[Column], list[Column]]:
        """Finds the texts and the labels, and notes why each other column is neither."""
        hinted_texts, labels = _named(columns, self._hints.texts), _named(columns, self._hints.labels)
        texts = hinted_texts or prose_in([column for column in columns if column not in labels])
        if not texts:
            raise _no_text("no column looks like a text", where, columns)
        others = [column for column in columns if column not in texts]
        labels = [one for one in labels if one in others] or label_columns(
            others, None if texts[1:] else texts[0]
        )
        if not labels:
            found = ", ".join(f"{one.name[:40]!r} ({one.holds.value})" for one in columns[:30])
            raise InputError(
                f"{where}: no column looks like a label. Name one with --label COLUMN. There are {found}."
            )
        unfit = {} if hinted_texts else unfit_texts(texts, labels, where)
        texts = [text for text in texts if text not in unfit]
        if left := [column for column in columns if column not in (*texts, *labels)]:
            reasons = ", ".join(f"{one.name!r} ({unfit.get(one) or _why_unused(one)})" for one in left)
            self.notes.append(
                f"{where}: left out {reasons}. To use one of them, name it with --label or --text."
            )
        return texts, labels

    def _text_keys(self, table: Table, texts: Sequence[Column], labels: Sequence[Column], kind: str) -> Keys:
        has_words = kind != "tagging" and any(text.is_bracketed for text in texts)
        words = {"words": True} if has_words else {}
        if len(texts) == 1:
            return {"text": _key(texts[0], table)} | words
        way = self._hints.combining or way_to_combine(texts, labels)
        if not way and _named(texts, self._hints.texts):
            way = "pair" if len(texts) == 2 else "joined"
        if not way and len(texts) > 2:
            raise _no_text(f"{_listed(texts)} could all be the text", str(table.path), table.columns())
        if not way:
            raise InputError(
                f"{table.path}: {_listed(texts)} could be parts of one document, or two texts to compare. "
                "Give --texts joined or --texts pair, or name only one with --text COLUMN."
            )
        return {"text": [_key(text, table) for text in texts], "texts": way} | words

    def _keys_of_a_word_per_row(self, table: Table, columns: Sequence[Column]) -> list[Keys]:
        """Such a table has tags, single words, and an id that stays the same for a few rows on end."""
        tags = [one for one in columns if one.distinct > 1 and one.mostly(is_tag) and not one.numbers]
        tags = [one for one in tags if one.counts.keys() & set("Oo0")]
        tags = (
            _named(columns, self._hints.labels) if self._hints.kind_of() == "tagging" and not tags else tags
        )
        ids = [one for one in columns if one not in tags and _parts_sentences(one)]
        others = [one for one in columns if one not in (*tags, *ids) and not one.numbers and one.values]
        if not (tags and ids and others) or any(one.length > 2 and one.distinct > FEW for one in others):
            return []
        sentence = max(
            ids, key=lambda one: (bool(names.SENTENCE & set(names.words_of(one.name))), one.distinct)
        )
        word = next(iter(_named(others, self._hints.texts)), max(others, key=lambda one: one.distinct))
        return [
            {"kind": "tagging", "text": _key(word, table), "label": _key(one, table), "group": sentence.name}
            for one in _named(columns, self._hints.labels) or tags
        ]

    def _scored_files(self, data_set: DataSet, train: Table) -> list[tuple[str, Table]]:
        splits = (
            (split, path) for split, paths in data_set.files.items() if split != "train" for path in paths
        )
        return [(split, sampled(path, self._hints, train.is_headerless)) for split, path in splits]

    def _labelled_files(
        self, scored: Sequence[tuple[str, Table]], texts: Sequence[Column], label: Column
    ) -> dict[str, list[Path]]:
        """A competition's test file comes without labels, or with one such as -1 on every row."""
        files: dict[str, list[Path]] = {}
        for split, table in scored:
            columns = table.columns()
            values = {text for column in _named(columns, [label.name]) for text in column.counts}
            has_texts = not table.is_headerless or len(_named(columns, [one.name for one in texts])) == len(
                texts
            )
            if has_texts and (len(values) > 1 or values & label.counts.keys()):
                files.setdefault(split, []).append(table.path)
            else:
                self.notes.append(f"{table.path} has no labels in {label.name!r}, so it is left out.")
        return files

    def _note_a_close_call(self, where: str, label: Column, kind: str) -> None:
        """A few whole numbers may name classes, or be a scale."""
        numbers = set(label.numbers.values if label.numbers else ())
        is_open = kind in ("classification", "regression") and not self._hints.kind_of(label.name)
        if is_open and 2 < len(numbers) <= FEW and all(number.is_integer() for number in numbers):
            taken, other = (
                ("a scale", "classification") if kind == "regression" else ("classes", "regression")
            )
            self.notes.append(
                f"{where}: the {len(numbers)} numbers in {label.name!r} are taken as {taken}. If they are "
                f'not, set kind = "{other}".'
            )


def _continues(earlier: DataSet, before: Content, later: DataSet, content: Content) -> bool:
    """Classes such as 0 and 1 suit any task, so then the files' names have to say it."""
    is_a_series = are_parts_of_a_series(earlier, later)
    if not (isinstance(before, Table) and isinstance(content, Table)):
        return is_a_series and before == content and later.files["train"][0].is_file()
    if sorted(map(plain, before.header)) != sorted(map(plain, content.header)):
        return False
    others, shared = {plain(column.name): column for column in content.columns()}, set[str]()
    columns = before.columns()
    for label in label_columns([one for one in columns if one.holds is not Holds.PROSE], None):
        if label.as_label in (Holds.CLASSES, Holds.LISTS):
            first, second = label.classes.keys(), others[plain(label.name)].classes.keys()
            if len(first & second) < min(len(first), len(second)) / 2:
                return False
            shared |= first & second
    return is_a_series or bool(shared - _OF_ANY_TASK)


def _parts_sentences(column: Column) -> bool:
    runs = [text for text, _ in groupby(column.values)]
    is_counted = column.mostly(lambda text: any(map(str.isdecimal, text)))
    return is_counted and 1 < len(runs) <= len(column.cells) / 2 and len(runs) < 1.1 * column.distinct


def _headings_of(label: Column, table: Table) -> list[str]:
    cells = (line[table.header.index(label.name)] for line in table.more_headers)
    return list(dict.fromkeys(str(cell).strip() for cell in cells if cell))


def _comments(
    keys: Keys, label: Column, ids: Sequence[Column], files: dict[str, list[Path]]
) -> Iterator[str]:
    if keys["kind"] == "classification":
        some = [text for text in sorted(label.counts) if text not in keys.get("not_labels", ())]
        yield f"Classes such as {', '.join(repr(text[:30]) for text in some[:3])}."
    if keys.get("flags"):
        yield "Each class is named by its position in the cell, from 0."
    if "split_by" in keys:
        yield _together(keys["split_by"])
    elif ids and "dev" not in files:
        yield f"If rows that share this id are alike, add: split_by = {ids[0].name!r}"


def _together(column: str) -> str:
    return f"Rows that share their {column!r} are held out together."


def _why_unused(column: Column) -> str:
    if column.holds is Holds.PROSE:
        return "not named as the text"
    return "not named as the label" if column.holds in LABELS else column.holds.value


def _no_text(problem: str, where: str, columns: Sequence[Column]) -> InputError:
    return InputError(
        f"{where}: {problem}. Name it with --text COLUMN, once for each column to read. The columns are "
        f"{_listed(columns)}."
    )


def _key(column: Column, table: Table) -> Any:
    return int(column.name) if table.is_headerless else list(column.parts) or column.name


def _named(columns: Sequence[Column], wanted: Sequence[str]) -> list[Column]:
    return [
        column
        for name in dict.fromkeys(map(plain, wanted))
        for column in columns
        if plain(column.name) == name
    ]


def _listed(columns: Sequence[Column]) -> str:
    return ", ".join(repr(column.name[:40]) for column in columns[:30])
