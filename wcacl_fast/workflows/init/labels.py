"""Which columns are labels, and the keys by which each is read."""

import re
from collections.abc import Sequence
from typing import Any

from wcacl_fast.data.formats.columns import Flagged, plain
from wcacl_fast.data.formats.lists import label_list
from wcacl_fast.data.formats.numbers import NO_NUMBER
from wcacl_fast.errors import InputError
from wcacl_fast.workflows.init import names
from wcacl_fast.workflows.init.hints import Hints
from wcacl_fast.workflows.init.profile import FEW, LABELS, Column, Holds, Numbers, is_money

Keys = dict[str, Any]


def with_gathered_labels(columns: Sequence[Column]) -> list[Column]:
    """Makes one of columns such as `tag1` and `tag2`. Those of several raters differ in that they agree."""
    groups: dict[str, list[Column]] = {}
    for column in columns:
        if column.holds in (Holds.CLASSES, Holds.CONSTANT, Holds.SCRAPS) and names.stem_of(column.name):
            groups.setdefault(names.stem_of(column.name), []).append(column)
    kept = list(columns)
    for first, *others in groups.values():
        rows = [list(filter(None, row)) for row in zip(*(one.texts for one in (first, *others)), strict=True)]
        are_sparser = others and all(one.fullness < first.fullness for one in others)
        shares_classes = any(one.counts.keys() & first.counts.keys() for one in others)
        if are_sparser and shares_classes and all(len(set(row)) == len(row) for row in rows):
            gathered = Column(first.name, rows, [one.name for one in (first, *others)])
            kept = [gathered if one is first else one for one in kept if one not in others]
    return kept


def label_columns(others: Sequence[Column], words: Column | None) -> list[Column]:
    """Those named as labels rule out the rest. Beside tags or spans, an intent is a task too."""
    tagging = [one for one in others if one.holds is Holds.SPANS or _are_tags(one, words)]
    usable = [one for one in others if one.holds in LABELS and one not in tagging]
    usable = [one for one in usable if not _are_sentences(one)] or usable
    named = [one for one in others if one.is_named(names.LABEL) and one.holds in (*LABELS, Holds.MIXED_UNITS)]
    if tagging:
        is_strict = named or any(one.holds is Holds.SPANS for one in tagging)
        beside = [one for one in usable if one.is_named(names.CLASS) or not is_strict]
        return ([one for one in tagging if one in named] or tagging) + beside
    prodigys = [
        one for one in others if plain(one.name) == "answer" and {"accept", "reject"} <= set(one.counts)
    ]
    return named or usable or prodigys


def _are_sentences(column: Column) -> bool:
    """A few stock replies repeat as classes do."""
    return column.holds is Holds.CLASSES and column.length >= 6 and not column.is_named(names.CLASS)


def _are_tags(column: Column, words: Column | None) -> bool:
    """A cleaned copy of the text has an item for each word too."""
    if not (words and column.tags(words)):
        return False
    return column.holds is not Holds.PROSE or words.vocabulary > 2 * column.vocabulary


def label_keys(label: Column, words: Column | None, hints: Hints, where: str) -> Keys:
    kind = hints.kind_of(label.name) or _kind(label, words, where)
    if kind == "multilabel":
        return {"kind": kind} | _keys_of_lists(label)
    if kind == "regression" and label.numbers:
        return {"kind": kind} | _keys_of_numbers(label.numbers, hints, f"{where}: {label.name!r}")
    marks = [text for text in label.counts if NO_NUMBER.fullmatch(text)]
    are_gaps = label.numbers and 0 < sum(label.counts[mark] for mark in marks) < len(label.values) / 10
    return {"kind": kind} | ({"not_labels": sorted(marks)} if are_gaps else {})


def _kind(label: Column, words: Column | None, where: str) -> str:
    if label.as_label is Holds.SPANS or (words and label.tags(words)):
        return "tagging"
    if label.as_label is Holds.MIXED_UNITS:
        raise InputError(
            f"{where}: {label.name!r} holds numbers in several units. Convert them to one, or give "
            "--kind classification if they are classes."
        )
    if label.numbers and label.as_label is Holds.NUMBERS:
        return _kind_of_numbers(label, label.numbers, where)
    return "classification" if label.as_label is Holds.CLASSES or _has_one_each(label) else "multilabel"


def _has_one_each(label: Column) -> bool:
    """Labelling tools write a single class as a list, too."""
    lists = [cell for cell in label.cells if cell != ""]
    has_sets = any(len(label_list(cell) or ()) > 1 for cell in lists)
    says_none = any(isinstance(cell, Flagged) and not cell for cell in lists)
    are_lists = all(isinstance(cell, list) for cell in lists) and label.distinct > 1
    return not (has_sets or says_none) and (label.has_choices or are_lists)


def _kind_of_numbers(label: Column, numbers: Numbers, where: str) -> str:
    def ask(what: str, kind: str) -> InputError:
        flags = (f"--kind {f'{label.name}={one}'!r}" for one in (kind, "regression"))
        return InputError(
            f"{where}: {label.name!r} could hold {what}, or a quantity. Give {' or '.join(flags)}."
        )

    distinct, is_named_so = len(set(numbers.values)), label.is_named(names.SCALE | names.QUANTITY)
    if label.may_list_ids and not is_named_so:
        if label.is_named(names.CLASS):
            return "multilabel"
        raise ask("lists of classes", "multilabel")
    if distinct <= 2:
        return "classification"
    is_measured = any(is_money(unit) or unit == "%" for unit in numbers.units)
    if label.is_named(names.SCALE) or is_measured or not all(value.is_integer() for value in numbers.values):
        return "regression"
    if distinct <= FEW:
        return "regression" if is_named_so else "classification"
    if is_named_so or numbers.units or not label.repeats:
        return "regression"
    if label.is_named(names.CLASS) or any(re.fullmatch(r"0\d+", text) for text in label.counts):
        return "classification"
    if min(numbers.values) >= 100 and len(set(map(len, label.counts))) == 1:
        raise ask("the codes of classes", "classification")
    return "regression"


def _keys_of_lists(label: Column) -> Keys:
    if label.parts or label.as_label is Holds.FLAGS:
        return {"flags": not label.parts}
    separator = None if label.is_bracketed or label.has_choices else label.separator
    return {"separator": separator} if separator else {}


def _keys_of_numbers(numbers: Numbers, hints: Hints, where: str) -> Keys:
    if len(numbers.decimals) > 1 and not hints.decimal:
        raise InputError(
            f"{where} has numbers such as 1.200 or 1,200, whose mark could part decimals or thousands. Say "
            "which mark is the decimal one, with --decimal . or --decimal ,"
        )
    keys = {
        "unit": numbers.units if numbers.units[1:] else "".join(numbers.units),
        "decimal": hints.decimal or "".join(numbers.decimals),
        "not_labels": [text for text in numbers.others if not any(map(str.isdecimal, text))][:FEW],
    }
    return {key: value for key, value in keys.items() if value}
