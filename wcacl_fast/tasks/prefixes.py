"""The prefix that a task's head, or else the encoder, was trained with."""

import logging
from collections.abc import Collection, Sequence
from itertools import takewhile

from wcacl_fast.config import TaskConfig
from wcacl_fast.kinds.settings import default_head, head_name

log = logging.getLogger(__name__)


def expected_prefix(
    task: TaskConfig,
    listed: Sequence[TaskConfig],
    earlier: Sequence[TaskConfig],
    known_heads: Collection[str],
    of_the_encoder: str | None,
) -> str | None:
    """`listed` are the experiment's tasks, and `earlier` those that the model was trained on."""
    head = task.head or head_name(task, known_heads)
    before = takewhile(lambda other: other.name != task.name, listed)
    teachers = [other for other in earlier if other.name == task.name]
    teachers += [other for other in earlier if _head(other) == head]
    teachers += [other for other in before if _head(other) == head and other.prefix is not None]
    if teachers:
        return teachers[0].prefix
    common = {other.prefix for other in earlier}
    return common.pop() if len(common) == 1 and None not in common else of_the_encoder


def warn_of_forgotten_prefixes(tasks: Sequence[TaskConfig], earlier: Sequence[TaskConfig] = ()) -> None:
    """Only the paper's recipe leaves a prefix open. All tasks are as `Task.config` gives them."""
    prefixes = {_head(task): task.prefix for task in (*earlier, *tasks) if task.prefix}
    for task in tasks:
        if task.prefix is None and (prefix := prefixes.get(head := _head(task))):
            log.warning(
                "task %r has no `prefix`, but its head %r is trained with %r. Give it the same, or set "
                '`prefix = ""` if it should have none.',
                *(task.name, head, prefix),
            )


def _head(task: TaskConfig) -> str:
    return task.head or default_head(task)
