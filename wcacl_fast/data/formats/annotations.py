"""What labelling tools export: Label Studio, doccano, Prodigy, and spaCy's training data."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from wcacl_fast.data.windows import nearest
from wcacl_fast.errors import InputError

Placed = tuple[str, Any]  # a record, after its place in its source

_OF_A_FLAT_EXPORT = {"id", "annotation_id", "annotator"}
_NO_ANNOTATION = "no annotation in Label Studio"
_WRAPPED = re.compile(r"""\[\{["'](rating|number|taxonomy)["']""")
_CHOICES = re.compile(r"""\s*\{\s*["']choices["']""")
_PRODIGYS_KEYS = {"_input_hash", "_task_hash", "spans", "accept"}
_SPAN_LISTS = ("entities", "spans")
_NEARBY = 64  # characters by which a span that quotes its text may be off


class Span(NamedTuple):
    start: int  # in characters
    end: int
    label: str


def with_verdicts(records: Iterable[Placed], columns: Sequence[str]) -> Iterator[tuple[str, Any, str | None]]:
    """Each record flattened, and why its labeller would not have it trained on, if so.

    In Label Studio's full export, a project's only control is also called `label`.
    """
    rest = iter(records)
    first, only = list(islice(rest, 1)), None
    if first and _is_label_studios(first[0][1]):  # which is one document, and so in memory already
        first += rest
        controls = {name for _, task in first if _is_label_studios(task) for name in _controls(task)}
        only = controls.pop() if len(controls) == 1 else None
    previous = None
    for place, record in chain(first, rest):
        if not isinstance(record, dict):
            yield place, record, None
            continue
        flat = flattened(record)
        alias = {"label": flat[only]} if only in flat else {}
        yield place, alias | flat if alias else flat, _why_left_out(record, previous, columns)
        previous = record.get("id")


def flattened(record: dict[str, Any]) -> dict[str, Any]:
    """A row of any of Label Studio's exports, with a column for each control. Others stay as they are."""
    if _is_label_studios(record):
        return {"id": record.get("id")} | record["data"] | _controls(record)
    return {key: _unwrapped(value) for key, value in record.items()} if _is_flat_export(record) else record


def is_flat_header(line: str) -> bool:
    """Whether it is the first of Label Studio's CSV or TSV."""
    return set(re.findall(r"\w+", line)) >= _OF_A_FLAT_EXPORT


def _is_flat_export(record: Mapping[str, Any]) -> bool:
    """JSON-MIN, CSV or TSV. These have a row for each annotation, and one for a text that has none."""
    return record.keys() >= _OF_A_FLAT_EXPORT


def _is_label_studios(record: Any) -> bool:
    """Its full export, or what it imports."""
    if not (isinstance(record, dict) and isinstance(record.get("data"), dict)):
        return False
    is_an_import = record.keys() <= {"id", "data", "meta", "predictions"}
    return is_an_import or isinstance(record.get("annotations"), list)


def _annotations(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    annotations = record.get("annotations", ())
    return [one for one in annotations if isinstance(one, dict) and not one.get("was_cancelled")]


def _controls(record: Mapping[str, Any]) -> dict[str, Any]:
    """What the first annotation says, by control."""
    columns: dict[str, Any] = {}
    for result in next(iter(_annotations(record)), {}).get("result", ()):
        name, value = result.get("from_name") or "label", result.get("value") or {}
        if "start" in value and "labels" in value:
            columns.setdefault(name, []).append(value)
        elif (answer := _value_of(value)) is not None:
            columns[name] = answer
    return columns


def _value_of(control: Mapping[str, Any]) -> Any:
    if isinstance(paths := control.get("taxonomy"), list):
        return {"choices": [" / ".join(map(str, path)) for path in paths]}
    if "choices" in control:
        return {"choices": control["choices"]}
    return control.get("rating", control.get("number"))


def _unwrapped(cell: Any) -> Any:
    """A rating, a number or a taxonomy stands in a list, which a CSV file holds as text."""
    value = _parsed(cell) if isinstance(cell, str) and _WRAPPED.match(cell) else cell
    match value:
        case list([dict(control)]) if "start" not in control and (answer := _value_of(control)) is not None:
            return answer
    return cell


def _why_left_out(record: Mapping[str, Any], previous_id: Any, columns: Sequence[str]) -> str | None:
    if _is_label_studios(record):
        return None if _annotations(record) else _NO_ANNOTATION
    if _is_flat_export(record):
        if record["annotation_id"] in (None, ""):
            return _NO_ANNOTATION
        return "a second annotation in Label Studio" if record["id"] == previous_id else None
    unwanted = ("ignore",) if "answer" in columns else ("reject", "ignore")
    is_prodigys = _PRODIGYS_KEYS & record.keys()
    return "Prodigy's mark reject or ignore" if is_prodigys and record.get("answer") in unwanted else None


def choices_in(value: Any) -> list[str] | None:
    """Of Label Studio's `{"choices": [...]}`, which a CSV file holds as text."""
    if isinstance(value, str):
        if not _CHOICES.match(value):
            return None
        value = _parsed(value)
    is_one = isinstance(value, Mapping) and isinstance(value.get("choices"), list)
    return list(map(str, value["choices"])) if is_one else None


def span_entries(value: Any) -> list[Any] | None:
    """Of a cell that lists spans, in any tool's form. None for any other cell, and for an empty list."""
    if isinstance(value, str) and re.match(r"\s*(\[\s*[\[({]|\{)", value):
        value = _parsed(value)
    if isinstance(value, Mapping):
        return next((value[key] for key in _SPAN_LISTS if isinstance(value.get(key), list)), None)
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
            start, end = (entry[key if key in entry else f"{key}_offset"] for key in ("start", "end"))
            label = entry["labels" if "labels" in entry else "label"]
            labels = list(map(str, label if isinstance(label, list) else [label]))
            return _offset(start), _offset(end), labels, entry.get("text")
        if isinstance(entry, list | tuple):
            start, end, label = entry
            return _offset(start), _offset(end), [str(label)], None
    return None


def _offset(number: Any) -> int:
    """pandas may have written 4 as 4.0."""
    return int(str(number).removesuffix(".0"))


def _located(start: int, end: int, quoted: str | None, text: str, where: str) -> tuple[int, int]:
    """Browsers count an emoji as two characters, and Windows a line break. So a quoted text is sought."""
    if quoted and (wanted := quoted.strip()) and text[start:end].strip() != wanted:
        if (found := nearest(wanted, text, start, _NEARBY)) is None:
            raise InputError(
                f"{where}: the span from {start} to {end} should be {quoted[:40]!r}, but the text has "
                f"{text[start:end][:40]!r} there. Export it again, and leave the text as it is."
            )
        start, end = found, found + len(wanted)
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
