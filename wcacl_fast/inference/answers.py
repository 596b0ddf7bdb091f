"""From new rows to a model's answers, a chunk at a time."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.errors import InputError
from wcacl_fast.inference.model import Answer, Model
from wcacl_fast.inference.unlabelled import are_a_few_bare_texts, load_in_step, portions
from wcacl_fast.kinds import TaskSpec

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_NEWS = 30


def answers(
    model: Model,
    tasks: Sequence[TaskSpec],
    tokenizer: Any,
    data: Any,
    copy: Sequence[str] = (),
    by_name: bool = False,
) -> Iterator[Answer]:
    """Yields the first task's answer to each row, or `by_name` all tasks'. `copy` names columns to keep."""
    if not (copy or by_name) and are_a_few_bare_texts(data, tasks[0]):
        chunk = tasks[0].reader.of_texts(data, Sequencer.of(tokenizer))
        yield from model.answers([chunk], tasks)[0]
        _warn_of_cut_rows(tasks[0], chunk.n_truncated, len(data))
        return
    names, answered, cut, told = [task.name for task in tasks], 0, [0] * len(tasks), time.monotonic()
    for sources in portions(tasks, data):
        copies = tasks[0].reader.copied(sources[0], copy) if copy else None
        for chunks in load_in_step(tasks, sources, tokenizer):
            if time.monotonic() - told > _SECONDS_BETWEEN_NEWS:
                told = time.monotonic()
                log.info("Answered %s rows", f"{answered:,}")
            answered += chunks[0].n_rows
            cut = [count + chunk.n_truncated for count, chunk in zip(cut, chunks, strict=True)]
            for by_task in zip(*model.answers(chunks, tasks), strict=True):
                answer = dict(zip(names, by_task, strict=True)) if by_name else by_task[0]
                yield _with(next(copies)[1], answer) if copies else answer
        assert not copies or next(copies, None) is None
    for task, count in zip(tasks, cut, strict=True):
        _warn_of_cut_rows(task, count, answered)


def _warn_of_cut_rows(task: TaskSpec, count: int, answered: int) -> None:
    if count:
        rows, key = f"{count:,} of {answered:,}", task.reader.limiting_key
        log.warning("task %r: %s rows were cut to fit its `%s`.", task.name, rows, key)


def with_top(tasks: Sequence[TaskSpec], top: int | None) -> Sequence[TaskSpec]:
    """Makes the tasks that have classes give the probabilities of only the `top` likeliest."""
    if top is None:
        return tasks
    if not isinstance(top, Integral) or top < 1:
        raise InputError(f"top is {top!r}. Give a number of classes, 1 or more.")
    if not any(task.kind.lists_classes for task in tasks):
        raise tasks[0].kind.refusal(
            f"--top is for `classification` and `multilabel`, not {tasks[0].kind.name!r}. Leave it out."
        )
    return [replace(task, top=top) if task.kind.lists_classes else task for task in tasks]


def _with(copied: dict[str, Any], answer: Answer) -> Answer:
    if clash := next((name for name in copied if name in answer and name != "id"), None):
        raise InputError(
            f"the column {clash!r} cannot be copied, since answers have a key of that name. Rename it."
        )
    return copied | answer | copied  # first in order, and in place of a question's own id
