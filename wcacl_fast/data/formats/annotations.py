"""What labelling tools export: Label Studio, doccano, Prodigy, and spaCy's training data."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice
from statistics import median
from typing import Any, NamedTuple

from wcacl_fast.data.formats.votes import majority
from wcacl_fast.data.windows import nearest
from wcacl_fast.errors import InputError

Placed = tuple[str, Any]  # a record, after its place in its source

_OF_A_FLAT_EXPORT = {"id", "annotation_id", "annotator"}
_NO_ANNOTATION = "no annotation in Label Studio"
_UNDECIDED = "annotations of which none has a majority"
_OF_ONE_ANNOTATION = {"annotation_id", "annotator", "created_at", "updated_at", "lead_time"}
_WRAPPED = re.compile(r"""\[\{["'](rating|number|taxonomy)["']""")
_CHOICES = re.compile(r"""\s*\{\s*["']choices["']""")
_PRODIGYS_KEYS = {"_input_hash", "_task_hash", "spans", "accept"}
_REFUSALS = ("reject", "ignore")
_SPAN_LISTS = ("entities", "spans")
_SPAN_LABELS = ("labels", "label", "entity", "entity_group", "type", "tag")
_NEARBY = 64  # characters by which a span that quotes its text may be off


class Span(NamedTuple):
    start: int  # in characters
    end: int
    label: str


class Verdict(NamedTuple):
    place: str
    record: Any  # flattened
    reason: str | None = None  # why it is not to be trained on
    is_reviewed: bool = False  # whether its tool says that somebody has looked at it


def with_verdicts(records: Iterable[Placed], columns: Sequence[str], tidy: bool) -> Iterator[Verdict]:
    """Gives each record with what its annotators agree on, or unless `tidy`, with what the first one says.

    In Label Studio's full export, a project's only control is also called `label`.
    """
    rest = iter(records)
    first, only = list(islice(rest, 1)), None
    opening = first[0][1] if first else None
    if isinstance(opening, dict) and _is_flat_export(opening):
        yield from _of_flat_export(chain(first, rest), columns, tidy)
        return
    if _is_label_studios(opening):  # which is one document, and so in memory already
        first += rest
        tasks = (task for _, task in first if _is_label_studios(task))
        controls = {name for task in tasks for one in _voters(task, tidy) for name in _controls(one)}
        only = controls.pop() if len(controls) == 1 else None
    for place, record in chain(first, rest):
        if _is_label_studios(record):
            yield _of_label_studios(place, record, columns, only, tidy)
        elif isinstance(record, dict) and "answer" in record and _PRODIGYS_KEYS & record.keys():
            yield _of_prodigys(place, record, columns, tidy)
        else:
            yield Verdict(place, record)


def flattened(record: dict[str, Any]) -> dict[str, Any]:
    """A row of any of Label Studio's exports, with a column for each control. Others stay as they are."""
    if _is_label_studios(record):
        return _of_label_studios("", record, (), None, tidy=True).record
    return {key: _unwrapped(value) for key, value in record.items()} if _is_flat_export(record) else record


def _of_label_studios(
    place: str, task: dict[str, Any], columns: Sequence[str], only: str | None, tidy: bool
) -> Verdict:
    ballots = list(map(_controls, _voters(task, tidy)))
    names = dict.fromkeys(name for ballot in ballots for name in ballot)
    agreed = {name: _agreed([ballot.get(name) for ballot in ballots]) for name in names}
    agreed = ({"label": agreed[only]} if only in agreed and "label" not in task["data"] else {}) | agreed
    reason = _why_undecided(agreed, columns) if ballots else _NO_ANNOTATION
    return Verdict(place, {"id": task.get("id")} | task["data"] | agreed, reason, is_reviewed=True)


def _of_flat_export(records: Iterable[Placed], columns: Sequence[str], tidy: bool) -> Iterator[Verdict]:
    """A text has a row for each annotation. The first of them gets the outcome of their vote."""
    for _, rows in groupby(records, lambda row: row[1].get("id") if isinstance(row[1], dict) else row):
        (place, first), *others = rows
        if not isinstance(first, dict):
            yield Verdict(place, first)
            continue
        voters = [first, *(record for _, record in others if tidy)]
        agreed = {}
        for name in dict.fromkeys(name for record in voters for name in record):
            cells = [record.get(name) for record in voters]
            if name not in _OF_ONE_ANNOTATION and any(cell != cells[0] for cell in cells):
                agreed[name] = _agreed(list(map(_as_answer, cells)))
        is_annotated = first.get("annotation_id") not in (None, "")
        reason = _why_undecided(agreed, columns) if is_annotated else _NO_ANNOTATION
        yield Verdict(place, flattened(first) | agreed, reason, is_reviewed=True)
        yield from (Verdict(at, flattened(row), "a further annotation of a text") for at, row in others)


def _of_prodigys(place: str, record: dict[str, Any], columns: Sequence[str], tidy: bool) -> Verdict:
    if tidy and isinstance(spans := record.get("spans"), list):
        refused = [span for span in spans if isinstance(span, dict) and span.get("answer") in _REFUSALS]
        record = record | {"spans": [span for span in spans if span not in refused]}
    unwanted = ("ignore",) if "answer" in columns else _REFUSALS
    reason = "Prodigy's mark reject or ignore" if record["answer"] in unwanted else None
    return Verdict(place, record, reason, is_reviewed=True)


def _why_undecided(agreed: Mapping[str, Any], columns: Sequence[str]) -> str | None:
    undecided = {name.casefold() for name, answer in agreed.items() if answer is None}
    return _UNDECIDED if undecided.intersection(map(str.casefold, columns)) else None


def _agreed(answers: Sequence[Any]) -> Any:
    """Numbers give their median, and choices or spans their majority. None says that there is none."""
    given = [answer for answer in answers if answer is not None]
    if len(answers) == 1 or not given:
        return given[0] if given else ""
    if all(isinstance(answer, list) for answer in given):
        entries = {_identity(entry): entry for answer in given for entry in answer}
        spans = majority([list(map(_identity, answer or ())) for answer in answers])
        return spans and [entries[span] for span in spans]
    with suppress(TypeError, ValueError):
        return f"{median(map(float, given)):.15g}"
    choices = majority([choices_in(answer) or () for answer in answers])
    return None if choices is None else {"choices": choices}


def _identity(span: Any) -> str:
    """Annotators who mark the same words differ in whether they drag over a space."""
    if not (fields := _fields(span)):
        return repr(span)
    start, end, labels, quoted = fields
    if quoted:
        start, end = start + len(quoted) - len(quoted.lstrip()), end - len(quoted) + len(quoted.rstrip())
    return repr((start, end, sorted(labels)))


def _as_answer(cell: Any) -> Any:
    """Gives a flat export's cell as the full export has it, where one choice is a list too."""
    if cell in (None, "", "[]", []):
        return None
    if (answer := _unwrapped(cell)) is not cell:
        return answer
    return span_entries(cell) or {"choices": choices_in(cell) or [str(cell)]}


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


def _voters(task: Mapping[str, Any], tidy: bool) -> list[dict[str, Any]]:
    """An annotation that is marked as the ground truth overrules the others."""
    given = [one for one in task.get("annotations", ()) if isinstance(one, dict)]
    given = [one for one in given if not one.get("was_cancelled")]
    return ([one for one in given if one.get("ground_truth")] or given) if tidy else given[:1]


def _controls(annotation: Mapping[str, Any]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for result in annotation.get("result", ()):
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
    value = parsed(cell) if isinstance(cell, str) and _WRAPPED.match(cell) else cell
    match value:
        case list([dict(control)]) if "start" not in control and (answer := _value_of(control)) is not None:
            return answer
    return cell


def choices_in(value: Any) -> list[str] | None:
    """Of Label Studio's `{"choices": [...]}`, which a CSV file holds as text."""
    if isinstance(value, str):
        if not _CHOICES.match(value):
            return None
        value = parsed(value)
    is_one = isinstance(value, Mapping) and isinstance(value.get("choices"), list)
    return list(map(str, value["choices"])) if is_one else None


def span_entries(value: Any) -> list[Any] | None:
    """Of a cell that lists spans, in any tool's form. None for any other cell, and for an empty list."""
    if isinstance(value, str) and re.match(r"\s*(\[\s*[\[({]|\{)", value):
        value = parsed(value)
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


def in_layers(spans: Iterable[Span]) -> list[list[Span]]:
    """Parts ordered spans so that none overlap within a layer. Each goes to the first that has room."""
    layers: list[list[Span]] = []
    for span in spans:
        if (layer := next((layer for layer in layers if layer[-1].end <= span.start), None)) is None:
            layers.append(layer := [])
        layer.append(span)
    return layers


def _fields(entry: Any) -> tuple[int, int, list[str], str | None] | None:
    """Its start, its end, its labels, and its text if it quotes that."""
    with suppress(ValueError, TypeError, KeyError):
        if isinstance(entry, Mapping):
            start, end = (entry[key if key in entry else f"{key}_offset"] for key in ("start", "end"))
            label = entry[next((key for key in _SPAN_LABELS if key in entry), "label")]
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


def parsed(text: str) -> Any:
    """As JSON or Python print it."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return None
