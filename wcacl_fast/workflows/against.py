"""`wcacl evaluate --against`: the same rows as two runs read them, less any that either has trained on."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.formats.columns import MissingColumn
from wcacl_fast.data.spellings import respelt
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.scoring.unknown_classes import Widened, with_any_classes
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.apart import without_seen_rows
from wcacl_fast.tasks.out_of_fold import OutOfFold, carried_logits
from wcacl_fast.tasks.replay import OF_THE_MODEL
from wcacl_fast.workflows.finished_run import FinishedRun

log = logging.getLogger(__name__)

# The keys that a model keeps. Our task gives the rest, so that both have the same rows, labels and metric.
_ITS_OWN = (*OF_THE_MODEL, "name", "head", "label_map", "texts", "split_by", "scheme", "max_answer_length")

Load = Callable[[TaskSpec], Task]
Places = Mapping[str, Sequence[str]]  # of each row, by split


def on_common_rows(
    run: FinishedRun, tasks: Sequence[Task], other: FinishedRun, load: Load, uses_folds: bool
) -> tuple[list[Task], dict[str, Task]]:
    """Gives our tasks, and under their names those of the other run, each pair with the same dev rows.

    `load` reads at least our rows for the other run. With `uses_folds`, a row that it has cross-validated
    is answered by its stored logits.
    """
    specs = _counterparts(tasks, other)
    pairs = {
        task.name: _paired(run, task, other, _read_like(task, specs[task.name], load), uses_folds)
        for task in tasks
        if task.name in specs
    }
    ours = [pairs[task.name][0] if task.name in pairs else task for task in tasks]
    return ours, {name: theirs for name, (_, theirs) in pairs.items()}


def _counterparts(tasks: Sequence[Task], other: FinishedRun) -> dict[str, TaskSpec]:
    """Finds the other run's task of each name. One task stands against its only one, whatever their names."""
    names = {task.name: task.name for task in tasks if task.name in other.records}
    if not names and len(tasks) == len(other.records) == 1:
        names = {tasks[0].name: other.listed_names[0]}
    if not names:
        raise InputError(
            f"--against {other.folder.path} has none of these tasks, but {list(other.records)}. Name "
            "another run."
        )
    for task in (task for task in tasks if task.name not in names):
        log.warning("task %r is not compared, since %s lacks it.", task.name, other.folder.path)
    return {ours: other.task(theirs) for ours, theirs in names.items()}


def _paired(
    run: FinishedRun, ours: Task, other: FinishedRun, theirs: Task, uses_folds: bool
) -> tuple[Task, Task]:
    """Rows are known by their places, since the runs may read other columns with other tokenisers."""
    given = _n_rows(ours)
    ours = ours if ours.cross_validated else _unseen(run, ours)
    theirs = _at(theirs, places := _places(ours))
    stored = other.folder.out_of_fold().get(theirs.name) if uses_folds and "dev" in theirs.dev else None
    if stored and stored.knows_any(theirs.dev["dev"]):
        theirs = _out_of_fold_or_unseen(other, theirs, stored)
    else:
        theirs = _unseen(other, theirs)
    ours = _at(ours, _places(theirs), places)
    if not ours.dev:
        raise ours.kind.refusal(
            f"none of its {given:,} rows is new to both {run.folder.path} and {other.folder.path}. Give "
            "other rows with --data."
        )
    if left_out := given - _n_rows(ours):
        log.warning(
            "task %r: %s of %s rows are left out of the comparison, since one of the runs has trained on "
            "them or finds no text in them.",
            *(ours.name, f"{left_out:,}", f"{given:,}"),
        )
    return ours, replace(theirs, custom_metric=ours.custom_metric)


def _read_like(ours: Task, spec: TaskSpec, load: Load) -> Task:
    """It reads its own text columns. If those have since been renamed, it reads ours."""
    _require_comparable(ours, spec)
    config = ours.config.replace(class_weights=None, **{key: getattr(spec.config, key) for key in _ITS_OWN})
    labels = tuple(respelt(spec.head.labels, ours.head.labels))
    if not config.label_map and len(set(labels)) == len(labels):
        spec = replace(spec, head=replace(spec.head, labels=labels))
    replayed = tuple(each.replace(label_map=config.label_map) for each in ours.replayed)

    def reading(columns: Sequence[object]) -> Task:
        its = replace(spec, config=config.replace(text=columns), replayed=replayed)
        return with_any_classes(its, load, "the other run's ")

    own, our = list(spec.reader.text_columns), list(ours.reader.text_columns)
    try:
        theirs = reading(own)
    except MissingColumn:
        if len(own) != len(our):
            raise
        log.warning("task %r: the other run reads %s, since there is no %s.", ours.name, our, own)
        return reading(our)
    if own != our:
        log.warning("task %r reads %s, and in the other run %s.", ours.name, our, own)
    return theirs


def _require_comparable(ours: Task, theirs: TaskSpec) -> None:
    if ours.kind.name != theirs.kind.name:
        raise ours.kind.refusal(
            f"it is of kind {ours.kind.name!r}, but in the other run {theirs.kind.name!r}. Name another run."
        )
    maps = [task.config.label_map or {} for task in (ours, theirs)]
    if maps[0] != maps[1] and any(len(set(each.values())) < len(each) for each in maps):
        raise ours.kind.refusal(
            "the two runs merge its labels in different ways, so their scores do not compare. Give both one "
            "`label_map`."
        )


def _unseen(run: FinishedRun, task: Task) -> Task:
    task = without_seen_rows(replace(task, test={}), run.history, run.sequencer, keeps_files=False)
    dev = {split: examples for split, examples in task.dev.items() if split not in task.seen}
    return replace(task, dev=dev, seen=frozenset())


def _out_of_fold_or_unseen(run: FinishedRun, task: Task, stored: OutOfFold) -> Task:
    """The model answers the rows that are new to it now, so that all rows carry their logits."""
    known = stored.attached_to(task).dev["dev"]
    parts = [(known, carried_logits(known))]
    if new := _unseen(run, task).dev.get("dev"):
        parts.append((new, Widened(run.model, run.base.known_heads).logits(new, task)))
    found = [OutOfFold.of(task, examples, 0, np.asarray(logits)) for examples, logits in parts]
    return OutOfFold.joined(found).attached_to(task)


def _places(task: Task) -> Places:
    return {split: [row["place"] for row in task.inputs(split, rows)] for split, rows in task.dev.items()}


def _at(task: Task, wanted: Places, own: Places | None = None) -> Task:
    """Keeps the dev rows at these places, and the splits that have any."""
    dev: dict[str, Examples] = {}
    for split, places in (own or _places(task)).items():
        among = set(wanted.get(split, ()))
        if rows := [row for row, place in enumerate(places) if place in among]:
            dev[split] = task.dev[split].take_rows(np.array(rows))
    return replace(task, dev=dev)


def _n_rows(task: Task) -> int:
    return sum(examples.n_rows for examples in task.dev.values())
