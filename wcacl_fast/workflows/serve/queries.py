"""What a request may ask."""

import json
from collections.abc import Collection
from http import HTTPStatus
from typing import Any, NamedTuple

from wcacl_fast.errors import InputError, suggest
from wcacl_fast.text import shorten
from wcacl_fast.workflows.serve.refusals import Refusal

_KEYS = ("rows", "task", "top")
_FORM = 'Send {"task": NAME, "rows": [...]}.'


class Limits(NamedTuple):
    body: int  # bytes of a request
    rows: int  # of a request
    queue: int  # requests that have been taken, and have no answer yet


class Query(NamedTuple):
    rows: list[Any]
    names: tuple[str, ...]  # of the tasks
    by_name: bool  # whether each task's answer stands under its name
    top: int | None


def parse(body: bytes, tasks: Collection[str], only_task: str | None, most_rows: int) -> Query:
    """Checks all but the rows themselves, which is for the tasks' readers."""
    try:
        asked = json.loads(body)
    except ValueError as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"The body is not JSON ({error}). {_FORM}") from None
    if not isinstance(asked, dict):
        raise InputError(f"The body is not an object. {_FORM}")
    if (key := next((key for key in asked if key not in _KEYS), None)) is not None:
        raise InputError(f"There is no key {shorten(key)!r}. {suggest(shorten(key), _KEYS)}")
    rows, task, top = map(asked.get, _KEYS)
    if not isinstance(rows, list):
        raise InputError(f"`rows` has to be a list, even of one text. {_FORM}")
    if len(rows) > most_rows:
        raise Refusal(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"The request has {len(rows):,} rows, and the limit is {most_rows:,}. Send them in parts, or "
            "raise --max-rows.",
        )
    if top is not None and type(top) is not int:
        raise InputError("`top` has to be a whole number.")
    return Query(rows, _names(only_task if task is None else task, tasks), isinstance(task, list), top)


def _names(task: Any, known: Collection[str]) -> tuple[str, ...]:
    names = task if isinstance(task, list) else [task]
    if not (names and all(isinstance(name, str) for name in names)):
        raise InputError(f"`task` has to be a name, or a list of names. {suggest('', known)}")
    if (name := next((name for name in names if name not in known), None)) is not None:
        raise InputError(f"There is no task {shorten(name)!r}. {suggest(shorten(name), known)}")
    return tuple(dict.fromkeys(names))
