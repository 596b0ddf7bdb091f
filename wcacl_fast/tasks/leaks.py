"""Scored rows that training gives away, which flatters their score."""

from collections.abc import Iterator, Sequence

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.tasks.overlap import Marks, numbered
from wcacl_fast.tasks.task import Task


def leaks_between(tasks: Sequence[Task]) -> Iterator[str]:
    """A warning for each dev or test split whose rows another task trains on."""
    if len(tasks) < 2:
        return
    scored = [(task, *split) for task in tasks for split in (task.dev | task.test).items()]
    for (task, split, _), (rows, trainers) in zip(scored, _given_away(tasks, scored, own=False), strict=True):
        if rows.any():
            yield (
                f"task {task.name!r}: {rows.sum():,} of {len(rows):,} {split} rows are training rows of "
                f"{trainers}, which flatters the score. Remove them from one side."
            )


def leaks_of_held_out(tasks: Sequence[Task]) -> Iterator[str]:
    """A warning for each task that was divided alone, and whose held-out rows any task trains on."""
    scored = [
        (task, "dev", task.dev["dev"])
        for task in tasks
        if task.held_out is not None and not len(task.held_out)
    ]
    for (task, _, _), (rows, trainers) in zip(scored, _given_away(tasks, scored, own=True), strict=True):
        if rows.any():
            yield (
                f"task {task.name!r}: {rows.sum():,} of {len(rows):,} held-out rows are training rows of "
                f"{trainers}, which flatters the score. If release 0.1 began this run, train a new one. "
                "Otherwise the task has too few distinct texts: add some, or give it a `dev`."
            )


def rows_trained_on(task: Task, examples: Examples) -> int:
    [(rows, _)] = _given_away([task], [(task, "dev", examples)], own=True)
    return int(rows.sum())


def _given_away(
    tasks: Sequence[Task], scored: Sequence[tuple[Task, str, Examples]], own: bool
) -> Iterator[tuple[np.ndarray, str]]:
    """For each scored split: [rows] bool, and the tasks that train on them. `own` counts its own task."""
    if not scored:
        return
    rows, size = numbered([*(task.train for task in tasks), *(examples for _, _, examples in scored)])
    everything = Marks(size)
    for split in rows[len(tasks) :]:
        everything.add(split)
    # Few rows overlap as a rule, so only those are compared task by task.
    suspects = [
        (task, train.take(everything.give_away(train))) for task, train in zip(tasks, rows, strict=False)
    ]
    suspects = [(task, train) for task, train in suspects if len(train.inputs)]
    for (task, _, _), split in zip(scored, rows[len(tasks) :], strict=True):
        scoring, trained, names = Marks(size), Marks(size), []
        scoring.add(split)
        for other, train in suspects:
            if (own or other is not task) and scoring.give_away(train).any():
                trained.add(train)
                names.append(repr(other.name))
        yield trained.give_away(split), ", ".join(names[:3]) + " and others" * (len(names) > 3)
