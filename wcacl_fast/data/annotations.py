"""What labelling tools export: Label Studio, doccano, Prodigy, and spaCy's training data."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from wcacl_fast.errors import InputError

_PRODIGYS_KEYS = {"_input_hash", "_task_hash", "spans", "accept"}
_SPAN_LISTS = ("entities", "spans")
_NEARBY = 64  # characters by which a span that quotes its text may be off


class Span(NamedTuple):
    start: int  # in characters
    end: int
    label: str


def flattened(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """A task of Label Studio's full export, as in its JSON-MIN. Any other record stays as it is.

    Each control of the first annotation becomes a column. The only one is also called `label`.
    """
    if not _is_label_studios(record):
        return record
    columns: dict[str, Any] = {}
    for result in next(iter(_annotations(record)), {}).get("result", ()):
        name, value = result.get("from_name"), result.get("value") or {}
        if "start" in value and "labels" in value:
            columns.setdefault(name, []).append(value)
        elif scalars := [value[key] for key in ("rating", "number") if key in value]:
            columns[name] = scalars[0]
        elif "choices" in value:
            columns[name] = {"choices": value["choices"]}
    only = {"label": next(iter(columns.values()))} if len(columns) == 1 else {}
    return {"id": record.get("id")} | only | record["data"] | columns


def why_left_out(record: Mapping[str, Any], columns: Sequence[str]) -> str | None:
    """Why the person who labelled it would not have it trained on."""
    if _is_label_studios(record):
        return None if _annotations(record) else "no annotation in Label Studio"
    is_prodigys = _PRODIGYS_KEYS & record.keys() and "answer" not in columns
    return (
        "Prodigy's mark reject or ignore"
        if is_prodigys and record.get("answer") in ("reject", "ignore")
        else None
    )


def _is_label_studios(record: Mapping[str, Any]) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def _annotations(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [own for own in record["annotations"] if isinstance(own, dict) and not own.get("was_cancelled")]


def choices_in(value: Any) -> list[str] | None:
    """Of Label Studio's `{"choices": [...]}`, which a CSV file holds as text."""
    if isinstance(value, str) and re.match(r"""\s*\{\s*["']choices["']""", value):
        value = _parsed(value)
    is_one = isinstance(value, Mapping) and isinstance(value.get("choices"), list)
    return list(map(str, value["choices"])) if is_one else None


def span_entries(value: Any) -> list[Any] | None:
    """Of a cell that lists spans, in any tool's form. None for any other cell, and for an empty list."""
    if isinstance(value, str) and re.match(r"\s*(\[\s*[\[({]|\{)", value):
        value = _parsed(value)
    if isinstance(value, Mapping):
        return next((own for key in _SPAN_LISTS if isinstance(own := value.get(key), list)), None)
    return list(value) if isinstance(value, list | tuple) and value and all(map(_fields, value)) else None


def spans_in(cell: Any, text: str, where: str) -> list[Span]:
    """In the order of their starts, the longer first, without spaces at their ends."""
    entries, spans = span_entries(cell), set()
    if entries is None and cell not in ("", "[]", []):
        raise InputError(
            f"{where}: other rows list spans, and this one holds {str(cell)[:40]!r}. Write it like "
            '[[0, 4, "PER"]], or leave it empty.'
        )
    for entry in entries or ():
        if not (fields := _fields(entry)):
            raise InputError(f"{where}: {entry!r} is no span. Give it a start, an end and a label.")
        start, end, labels, quoted = fields
        start, end = _located(start, end, quoted, text, where)
        spans |= {Span(start, end, label) for label in labels}
    return sorted(spans, key=lambda span: (span.start, -span.end, span.label))


def _fields(entry: Any) -> tuple[int, int, list[str], str | None] | None:
    """Its start, its end, its labels, and its text if it quotes that."""
    with suppress(ValueError, TypeError, KeyError):
        if isinstance(entry, Mapping):
            start, end = (
                int(entry[key] if key in entry else entry[f"{key}_offset"]) for key in ("start", "end")
            )
            label = entry["labels"] if "labels" in entry else entry["label"]
            return (
                start,
                end,
                list(map(str, label if isinstance(label, list) else [label])),
                entry.get("text"),
            )
        if isinstance(entry, list | tuple):
            start, end, label = entry
            return int(start), int(end), [str(label)], None
    return None


def _located(start: int, end: int, quoted: str | None, text: str, where: str) -> tuple[int, int]:
    """Browsers count an emoji as two characters, and Windows a line break. So a quoted text is sought."""
    if quoted and (wanted := quoted.strip()) and text[start:end].strip() != wanted:
        near = [at for at in range(max(start - _NEARBY, 0), start + _NEARBY) if text.startswith(wanted, at)]
        if not near:
            raise InputError(
                f"{where}: the span from {start} to {end} should be {quoted[:40]!r}, but the text has "
                f"{text[start:end][:40]!r} there. Export it again, and leave the text as it is."
            )
        start = min(near, key=lambda at: abs(at - start))
        end = start + len(wanted)
    if not (0 <= start < end <= len(text) and (content := text[start:end].strip())):
        raise InputError(
            f"{where}: the span from {start} to {end} marks nothing in a text of {len(text)} characters. "
            "Count characters from 0, and give the end as the first one after the span."
        )
    start = text.index(content, start)
    return start, start + len(content)


def _parsed(text: str) -> Any:
    """As JSON or Python print it."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return None
