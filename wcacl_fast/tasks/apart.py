"""Keeping scored rows apart from trained ones across files and runs, and saying what that took.

A training row gives way to a scored one. Where it cannot, because it has been trained already or nothing else
is left to train, the scored row gives way. A split that would lose all its rows gives a training score.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import Identities, RowSet, find, keys_of, spread, units_of
from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.kinds.readers.base import Reader
from wcacl_fast.tasks.files import Files, has_dev
from wcacl_fast.tasks.history import History, scored_in, trained_in
from wcacl_fast.tasks.split import DEV, LEFT_OUT, SEEN, Flags, Past, divide
from wcacl_fast.tasks.task import TOO_FEW, Task

log = logging.getLogger(__name__)

_LEAST_LEFT = 0.1  # of a training file. With less, its rows do not give way


class Division(NamedTuple):
    """These are the fields of a `Task` that say what became of its training file's rows."""

    folds: np.ndarray
    barred: Flags | bool = False
    unscorable: Flags | bool = False
    notices: tuple[str, ...] = ()


def divided_apart(
    read: Sequence[Files], readers: Sequence[Reader], history: History, keeps_files: bool, replays: bool
) -> list[Division]:
    """Under `replays`, no task trains on what an earlier one was scored on."""
    mark = history.copies.marked
    tables = [mark(files["train"].examples) for files in read]
    named = [] if keeps_files else [files[split] for files in read for split in files.keys() - {"train"}]
    in_files = RowSet.of(Identities.by_families(mark(file.examples)) for file in named)
    holding_out = [record for record in history.records if record.held_out is not None]
    trained = history.recalling(trained_in(history.records))
    scored = history.recalling(scored_in(history.records if replays else holding_out))
    keys = np.sort(np.concatenate([np.zeros(0, np.uint64), *(record.held_out for record in holding_out)]))

    pasts, repeats, owed = {}, [], []
    for task, (files, table) in enumerate(zip(read, tables, strict=True)):
        repeats.append(_if_affordable(in_files.give_away(Identities.by_families(table))))
        owed.append(_if_affordable(scored.give_away(table), besides=repeats[task]))
        if history.records and not has_dev(files):
            units = units_of(table)
            seen = spread(trained.give_away(table), units)
            again = ~spread(~owed[task], units) | spread(find(keys_of(table), keys)[1], units)
            if (again := _if_affordable(again & ~seen)).any() or seen.any():
                pasts[task] = Past(seen, again)

    given = [
        np.zeros(len(flags), bool) if has_dev(files) else None
        for files, flags in zip(read, owed, strict=True)
    ]
    divisions = []
    for task, folds in enumerate(divide(tables, readers, given, pasts=pasts, unparted=SEEN)):
        barred = repeats[task] | (owed[task] & (folds != DEV) & replays)
        folds = np.where(barred & (folds != DEV), LEFT_OUT, folds)
        reasons = {"a dev or test file": repeats[task], "what an earlier run was scored on": ~repeats[task]}
        notices = tuple(
            f"task {readers[task].config.name!r}: {count:,} of its {len(folds):,} training rows are left "
            f"out, since they repeat {what}."
            for what, rows in reasons.items()
            if (count := int((rows & barred & (folds == LEFT_OUT)).sum()))
        )
        divisions.append(Division(folds, barred, pasts[task].seen if task in pasts else False, notices))
    return divisions


def scoring_unseen_rows(tasks: Sequence[Task], history: History, keeps_files: bool) -> list[Task]:
    """Takes from each dev and test file the rows that these tasks or earlier ones train on."""
    if all(task.holds_out and SEEN not in task.folds and not task.test for task in tasks):
        return list(tasks)
    before = history.recalling(trained_in(history.records))
    now = RowSet.of(Identities.by_families(task.train) for task in tasks)

    def is_seen(examples: Examples) -> Flags:
        return before.give_away(examples) | now.give_away(Identities.by_families(examples))

    return [
        _without(replace(task, seen=frozenset({"dev"} if SEEN in task.folds else ())), is_seen, keeps_files)
        for task in tasks
    ]


def without_seen_rows(task: Task, records: Sequence[TaskRecord], tokenizer: Any, keeps_files: bool) -> Task:
    """Does the same for a finished model, of whose tasks these are the records."""
    trained, scored = trained_in(records), scored_in(records)

    def were_scored(examples: Examples) -> Flags:
        rows = Identities.by_letters(examples)
        return scored.holds(rows) & ~trained.give_away(rows)

    if all(were_scored(examples).all() for examples in (task.dev | task.test).values()):
        return task
    history = History.of(records, Sequencer.of(tokenizer), task.files.values())
    before = history.recalling(trained)
    return _without(
        task, lambda rows: before.give_away(history.copies.marked(rows)) & ~were_scored(rows), keeps_files
    )


def _if_affordable(rows: Flags, besides: Flags | bool = False) -> Flags:
    return rows & (1 - (rows | besides).mean() >= _LEAST_LEFT)


def _without(task: Task, is_seen: Callable[[Examples], Flags], keeps_files: bool) -> Task:
    splits, seen, notices = task.dev | task.test, set(task.seen), []
    for split, examples in splits.items():
        flags = is_seen(examples)
        counted = f"the model has seen {flags.sum():,} of the {len(flags):,} {split} rows in training"
        if split in seen or flags.all():
            seen.add(split)
            notices.append(_of_training_score(task, split))
        elif flags.any() and keeps_files and (split == "test" or not task.holds_out):
            level = logging.INFO if len(task.train) else logging.WARNING  # where no `check` can tell of it
            log.log(level, 'task %r: %s, and recipe = "paper" scores them too.', task.name, counted)
        elif flags.any():
            splits[split] = examples.take_rows(np.flatnonzero(~flags))
            notices.append(f"{counted}, so those are left out.")
    dev, test = ({split: splits[split] for split in part} for part in (task.dev, task.test))
    named = (f"task {task.name!r}: {notice}" for notice in notices)
    return replace(task, dev=dev, test=test, seen=frozenset(seen), notices=(*task.notices, *named))


def _of_training_score(task: Task, split: str) -> str:
    if split == "dev" and task.holds_out:
        return TOO_FEW
    return (
        f"the model has trained on all its {split} rows, so their score is a training score, which says "
        "nothing about new rows."
    )
