"""A head does not bring its prefix along, so a task that uses it has to be reminded."""

import logging
from collections.abc import Sequence

from wcacl_fast.config import TaskConfig
from wcacl_fast.kinds.settings import default_head

log = logging.getLogger(__name__)


def warn_of_forgotten_prefixes(tasks: Sequence[TaskConfig], earlier: Sequence[TaskConfig] = ()) -> None:
    """`earlier` are the tasks that the model was trained on. All are as `Task.config` gives them."""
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
