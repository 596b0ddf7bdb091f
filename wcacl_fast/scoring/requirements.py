"""Bounds that scores have to meet, such as "fraud.recall>=80". Whatever is in doubt does not pass."""

import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from wcacl_fast.errors import InputError, suggest
from wcacl_fast.kinds.classes import ClassKind
from wcacl_fast.scoring.measuring import is_scored_in_percent
from wcacl_fast.tasks.task import TRAINING, Task
from wcacl_fast.terms import ERRORS

_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_FORM = re.compile(r"\s*(.+?)\s*([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(%?)\s*")
_OF_A_CLASS = "precision", "recall", "f1"
_FLAGS = {"sure": "--data, and a run that is calibrated with --precision", "difference": "--against"}
_DIGITS = 9  # in floats, 57 rows of 100 are 56.99999999999999%

Entry = Mapping[str, Any]


class Requirement(NamedTuple):
    text: str
    name: str
    operator: str
    bound: float
    says_percent: bool

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        if not (match := _FORM.fullmatch(text)):
            raise InputError(
                f"--require {text}: write a figure, one of >= <= > <, and a number. A shell needs quotes "
                'around them, as in --require "score>=85".'
            )
        return cls(text, match[1], match[2], float(match[3]), bool(match[4]))


class Figure(NamedTuple):
    name: str
    value: float | None
    is_percent: bool = False
    starred: str = ""  # the name that it shares with those of the other classes, or values of a column


def verdicts(
    requirements: Sequence[Requirement], tasks: Sequence[Task], scores: Entry
) -> list[dict[str, Any]]:
    """Gives one for each figure that a requirement names. Without a task's name, that is in every task."""
    named = defaultdict[str, list[Figure]](list)
    for name in ("average", "worst"):
        is_known = all(_is_trusted(scores["tasks"][task.name]) for task in tasks)
        named[name].append(
            Figure(name, scores[name] if is_known else None, all(map(is_scored_in_percent, tasks)))
        )
    for task in tasks:
        entry = scores["tasks"][task.name]
        for figure in _figures(task, entry):
            whole = figure._replace(name=f"{task.name}.{figure.name}")
            for name in filter(None, (figure.name, figure.starred)):
                for key in (name, f"{task.name}.{name}"):
                    named[key].append(whole if _is_trusted(entry) else whole._replace(value=None))
    return [_verdict(each, figure) for each in requirements for figure in _named_by(each, named)]


def _is_trusted(entry: Entry) -> bool:
    return entry["score"] is not None and entry.get("scored_on") != TRAINING


def _named_by(requirement: Requirement, named: Mapping[str, list[Figure]]) -> list[Figure]:
    text, name = requirement.text, requirement.name
    if name not in named:
        parts = {part for known in named for part in known.split(".")}
        needs = [f"It needs {_FLAGS[part]}." for part in name.split(".") if part in _FLAGS.keys() - parts]
        remedy = needs[0] if needs else suggest(name, named)
        raise InputError(f"--require {text}: there is no figure {name!r}. {remedy}")
    if 0 < requirement.bound <= 1 and not requirement.says_percent and any(f.is_percent for f in named[name]):
        raise InputError(
            f"--require {text}: this figure is in percent. Write {100 * requirement.bound:g}, or if you mean "
            f"so little, {requirement.bound:g}%."
        )
    return named[name]


def _verdict(requirement: Requirement, figure: Figure) -> dict[str, Any]:
    holds = _OPERATORS[requirement.operator]
    is_met = figure.value is not None and holds(round(figure.value - requirement.bound, _DIGITS), 0)
    return {
        "requirement": requirement.text,
        "figure": figure.name,
        "value": figure.value,
        "met": bool(is_met),
    }


def _figures(task: Task, entry: Entry) -> Iterator[Figure]:
    """A class that no scored row has still has its figures, as None."""
    yield from _of_scores(task, entry)
    labels = task.kind.names.values() if isinstance(task.kind, ClassKind) and not task.kind.per_token else ()
    classes = entry.get(
        "classes", {} if entry["score"] is not None else {label: {"examples": 0} for label in labels}
    )
    for label, scores in classes.items():
        yield Figure(f"{label}.examples", scores["examples"], starred="*.examples")
        for key in _OF_A_CLASS:
            yield Figure(f"{label}.{key}", scores[key] if scores["examples"] else None, True, f"*.{key}")
    for key, value in entry.get("sure", {}).items():
        yield Figure(f"sure.{key}", value, True)
    for column, values in entry.get("by", {}).items():
        for value, scores in values.items():
            for name, *rest, _ in _of_scores(task, scores):
                yield Figure._make([f"{column}.{value}.{name}", *rest, f"{column}.*.{name}"])


def _of_scores(task: Task, entry: Entry) -> Iterator[Figure]:
    kind = task.kind
    yield from _with_ends("score", entry, is_scored_in_percent(task))
    yield Figure("examples", entry["examples"])
    for name, value in (dict.fromkeys([*kind.usual_metrics, *kind.scored]) | entry["metrics"]).items():
        yield Figure(name, value, name in kind.known_metrics and name not in ERRORS)
    if "against" in entry:
        yield from _with_ends(
            "difference", entry["against"], is_percent=False
        )  # half a point is a usual bound


def _with_ends(name: str, entry: Entry, is_percent: bool) -> Iterator[Figure]:
    yield Figure(name, entry[name], is_percent)
    for end, value in zip(("low", "high"), entry.get("interval", (None, None)), strict=True):
        yield Figure(f"{name}.{end}", value, is_percent)
