"""Folds of the training files, in which each row is scored once by a model that has not seen it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples, fixed_order
from wcacl_fast.data.identity import Identities, Marks, RowSet, keys_of, numbered, spread, units_of
from wcacl_fast.tasks.split import TRAIN
from wcacl_fast.tasks.task import Task, in_terms_of, weighted_for

_NO_FOLD = -1


class Fold(NamedTuple):
    tasks: list[Task]  # a task with few rows may have no training rows or no dev rows here
    dev_rows: list[np.ndarray]  # for each task, rising: its dev rows' numbers among its `usable_rows`


def can_be_folded(task: Task) -> bool:
    return task.holds_out and task.has_score


def cross_validated(tasks: Sequence[Task], k: int) -> tuple[list[Task], list[Fold]]:
    """Gives the tasks with every row, and the folds that score any. Those with a dev file keep it."""
    of_files = [
        rows for task in tasks for rows in (task.test | ({} if task.holds_out else task.dev)).values()
    ]
    in_files = RowSet.of(map(Identities.by_families, of_files))
    tasks = [replace(task, barred=task.barred | _spared_for(in_files, task)) for task in tasks]
    folds = [fold for fold in cross_validation_folds(tasks, k) if any(map(len, fold.dev_rows))]

    def whole(number: int, task: Task) -> Task:
        if not can_be_folded(task):
            return with_every_row(task)
        scored = usable_rows(task).take_rows(np.concatenate([fold.dev_rows[number] for fold in folds]))
        keys = np.unique(keys_of(scored))
        return replace(with_every_row(task), dev={"dev": scored}, held_out=keys, cross_validated=True)

    return [whole(number, task) for number, task in enumerate(tasks)], folds


def trains_every_task(folds: Sequence[Fold]) -> bool:
    return all(len(task.train) for fold in folds for task in fold.tasks)


def usable_rows(task: Task) -> Examples:
    """Gives the training file's rows, held-out ones too, but for those that give away another file's."""
    return all_rows(task).take_rows(np.flatnonzero(_is_usable(task)))


def with_every_row(task: Task) -> Task:
    """Trains on all usable rows. If it holds rows out, its `dev` is then good only for a training score."""
    return replace(
        task,
        train=weighted_for(task, usable_rows(task).sample_rows(task.config.max_rows)),
        seen=task.seen | task.dev.keys() if task.holds_out else task.seen,
        fingerprint=f"{task.fingerprint} whole",
    )


def cross_validation_folds(tasks: Sequence[Task], k: int) -> list[Fold]:
    """Each usable row is a dev row in one fold, unless an earlier run has seen it or its task is not folded.

    Within a fold, no task trains on a row that gives away a dev row of any task.
    """
    tables = list(map(usable_rows, tasks))
    rows, size = numbered(tables)
    units, held = list(map(units_of, tables)), [Marks(size) for _ in range(k)]
    folds = [np.full(table.n_rows, _NO_FOLD) for table in tables]
    # The task that has the least choice comes first, and the others follow it where they share its rows.
    for number in sorted(range(len(tasks)), key=lambda number: units[number].max()):
        task, of_rows = tasks[number], folds[number]
        scorable = ~np.broadcast_to(task.unscorable, task.folds.shape)[_is_usable(task)] & can_be_folded(task)
        for fold in range(k):
            of_rows[scorable & ~spread(~held[fold].give_away(rows[number]), units[number])] = fold
        is_open = scorable & (of_rows == _NO_FOLD)
        of_rows[is_open] = _turns(task, tables[number], units[number], is_open) % k
        for fold in range(k):
            held[fold].add(rows[number].take(of_rows == fold))

    def in_fold(task: Task, table: Examples, identities: Identities, dev: np.ndarray, fold: int) -> Task:
        train = table.take_rows(np.flatnonzero(~held[fold].give_away(identities)))
        return replace(
            task,
            train=weighted_for(task, train.sample_rows(task.config.max_rows)),
            dev={"dev": table.take_rows(dev)},
            test={},
            seen=frozenset(),
            fingerprint=f"{task.fingerprint} {fold} of {k}",
        )

    devs = [[np.flatnonzero(of_rows == fold) for of_rows in folds] for fold in range(k)]
    return [
        Fold([in_fold(*each, fold) for each in zip(tasks, tables, rows, dev_rows, strict=True)], dev_rows)
        for fold, dev_rows in enumerate(devs)
    ]


def all_rows(task: Task) -> Examples:
    file = task.files["train"]
    return in_terms_of(task, file, file.examples, task.copies)


def _spared_for(in_files: RowSet, task: Task) -> np.ndarray:
    """Dev and test files were cleared only of the rows that would train if a tenth were held out."""
    return (task.folds != TRAIN) & task.has_score & in_files.give_away(Identities.by_families(all_rows(task)))


def _is_usable(task: Task) -> np.ndarray:
    return ~np.broadcast_to(task.barred, task.folds.shape)


def _turns(task: Task, table: Examples, units: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Numbers the units of these rows so that those whose rarest label is the same follow each other."""
    rows, labels = task.reader.labelled(table)
    ranks = np.argsort(np.argsort(np.bincount(labels), kind="stable"))
    rarest = np.full(units.max() + 1, len(ranks))
    np.minimum.at(rarest, units[rows], ranks[labels])
    chosen, of_rows = np.unique(units[among], return_inverse=True)
    return np.argsort(np.lexsort([fixed_order(len(chosen)), rarest[chosen]]))[of_rows]
