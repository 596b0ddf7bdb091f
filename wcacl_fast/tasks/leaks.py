"""Scored rows that training gives away, which flatters their score."""

from collections.abc import Iterator, Sequence

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import Marks, keys_of, numbered, spread, units_of
from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.data.locations import IN_MEMORY
from wcacl_fast.tasks.task import HELD_OUT, Task


def leaks_between(tasks: Sequence[Task]) -> Iterator[str]:
    """A warning for each dev or test split whose rows another task trains on."""
    splits = ((task, *split) for task in tasks for split in (task.dev | task.test).items())
    scored = [(task, name, examples) for task, name, examples in splits if name not in task.seen]
    for leak in _leaks(tasks, scored if len(tasks) > 1 else [], within_a_task=False):
        yield f"{leak} Remove them from one side."


def leaks_of_held_out(tasks: Sequence[Task]) -> Iterator[str]:
    """A warning for each task whose held-out rows were not kept apart, and which any task trains on."""
    scored = [(task, HELD_OUT, task.dev["dev"]) for task in tasks if task.holds_out and task.held_out is None]
    for leak in _leaks(tasks, scored, within_a_task=True):
        yield f"{leak} A new run keeps them apart."


def leaks_from_earlier(tasks: Sequence[Task], earlier: Sequence[TaskRecord]) -> Iterator[str]:
    """A warning for each task that holds out rows which an earlier task has probably trained on."""
    known = np.concatenate([np.zeros(0, np.uint64), *(t.held_out for t in earlier if t.held_out is not None)])
    for task in tasks:
        if (
            task.holds_out
            and task.has_score
            and (related := [other for other in earlier if _shares_rows(task, other)])
        ):
            dev = task.dev["dev"]
            if doubtful := int((~spread(np.isin(keys_of(dev), known), units_of(dev))).sum()):
                yield (
                    f"task {task.name!r}: the earlier run's {related[0].config.name!r} may have trained on "
                    f"{doubtful:,} of its {dev.n_rows:,} held-out rows, which would flatter the score. "
                    "Give it a `dev` that the earlier run has not seen."
                )


def _shares_rows(task: Task, earlier: TaskRecord) -> bool:
    now, then = task.config, earlier.config
    if earlier.held_out is not None:
        if any(np.isin(keys_of(rows), earlier.held_out).any() for rows in (task.train, task.dev["dev"])):
            return True
        if (now.text, now.split_by, now.group) == (then.text, then.split_by, then.group):
            return False  # the same rows would have had the same keys
    return now.name == then.name or now.train == then.train != IN_MEMORY


def _leaks(
    tasks: Sequence[Task], scored: Sequence[tuple[Task, str, Examples]], within_a_task: bool
) -> Iterator[str]:
    """Says of each scored split that training gives away how much of it, and by which tasks."""
    if not scored:
        return
    rows, size = numbered([*(task.train for task in tasks), *(examples for _, _, examples in scored)])
    everything = Marks(size, splits := rows[len(tasks) :])
    # Few rows overlap as a rule, so only those are compared task by task.
    suspects = {
        task: train.take(everything.give_away(train)) for task, train in zip(tasks, rows, strict=False)
    }
    suspects = {task: train for task, train in suspects.items() if len(train.inputs)}
    for (task, name, _), split in zip(scored, splits, strict=True):
        scoring = Marks(size, [split])
        others = (other for other in suspects if within_a_task or other is not task)
        if trainers := [other for other in others if scoring.give_away(suspects[other]).any()]:
            leaked = Marks(size, map(suspects.__getitem__, trainers)).give_away(split)
            names = ", ".join(repr(other.name) for other in trainers[:3])
            names += " and others" if len(trainers) > 3 else ""
            yield (
                f"task {task.name!r}: {leaked.sum():,} of {len(leaked):,} {name} rows are training rows of "
                f"{names}, which flatters the score."
            )
