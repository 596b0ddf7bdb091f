"""`train.teacher`: what a student takes from its teacher, before any row is answered."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from wcacl_fast.config import Experiment
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.inference.model import Model
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.model.base import Base
from wcacl_fast.tasks import Task


class Teacher(NamedTuple):
    """A finished run."""

    base: Base  # its tokeniser and its heads, with its tasks and all their rows as `earlier`
    tasks: Mapping[str, TaskSpec]
    results: Mapping[str, Any]
    digest: str
    load: Callable[[], Model]  # anew each time, so that it takes no device's memory between its uses

    def lending_to(self, settings: Experiment, student: Base) -> tuple[Experiment, Base]:
        """A student reads its rows as an update would: under the same heads, and scoring no known row."""
        for task in settings.tasks:
            if task.name not in self.tasks:
                remedy = suggest(task.name, self.tasks)
                raise InputError(
                    f"train.teacher: {settings.train.teacher} has no task {task.name!r}. {remedy}"
                )
        earlier = [each._replace(config=each.config.replace(prefix=None)) for each in self.base.earlier]
        replaying = settings.replace(train=settings.train.replace(replay=True))
        return replaying, replace(student, earlier=earlier, former=self.base)

    def require_knowing(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if task.head != (head := self.tasks[task.name].head):
                raise task.kind.refusal(
                    f"its head has the labels {list(task.head.labels)}, and the teacher's "
                    f"{list(head.labels)}. Restore the task's file, or first update the teacher on it."
                )
