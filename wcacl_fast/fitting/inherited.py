"""What training does to the tasks of the run that it starts from, on the rows that that run was scored on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wcacl_fast.data.identity import Identities, RowSet
from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.errors import InputError
from wcacl_fast.inference.model import Model
from wcacl_fast.plan.plan import Plan
from wcacl_fast.plan.reading import changing_tasks, keeps_files, trained_task
from wcacl_fast.run.folder import source_of
from wcacl_fast.scoring.evaluation import evaluate
from wcacl_fast.tasks import Task, load_for_evaluation
from wcacl_fast.tasks.apart import without_seen_rows
from wcacl_fast.tasks.history import known_rows, scored_in, trained_in
from wcacl_fast.tasks.out_of_fold import OutOfFold
from wcacl_fast.tasks.replay import OF_THE_MODEL

log = logging.getLogger(__name__)

_NOTABLE_LOSS = 1.0  # points of a score
_TRAINED_ON = "its earlier dev rows are trained on."


class Sides(NamedTuple):
    """One task's earlier dev rows, as the model read them before training and as it reads them after."""

    then: Task
    now: Task | None  # unless they were cross-validated, and no model is now new to them


AtRisk = Mapping[str, Sides | None]  # None if those rows can no longer be read, or are trained on


def tasks_at_risk(plan: Plan, out_of_fold: Mapping[str, OutOfFold]) -> AtRisk:
    """Finds the earlier tasks whose answers can change. Its warnings are of use only before training."""
    former, listed = plan.base.former or plan.base, {task.name: task for task in plan.tasks}
    changing, stored = changing_tasks(plan.settings, former), _earlier_logits(plan)
    ours = [TaskRecord(task.config, None, None, rows=known_rows(task)) for task in plan.tasks if changing]
    at_risk: dict[str, Sides | None] = {}
    for record in changing:
        name = record.config.name
        at_risk[name] = None
        if (
            record.rows
            and len(record.rows.unlabelled.inputs)
            and not (name in listed and listed[name].unlabelled)
        ):
            log.warning(
                "The earlier task %r has learnt from unlabelled rows, which do not train again, so it may "
                "lose what they taught. For a student, update its teacher and distil that again.",
                name,
            )
        try:
            then, now = _sides(plan, record, listed.get(name), was_folded=name in stored)
            then = _unseen(plan, then, former.earlier, stored.get(name))
            if name in stored:
                at_risk[name] = Sides(then, None)
            now = _unseen(plan, now, [*plan.base.earlier, *ours], out_of_fold.get(name))
            if not (common := _among(then, _rows_of(now))).dev:
                raise InputError(_TRAINED_ON)
            at_risk[name] = Sides(common, _among(now, _rows_of(then)))
        except InputError as error:
            if name in listed:
                log.info("Task %r cannot be scored before and after: %s", name, error)
                continue
            log.warning(
                "Training may harm the earlier task %r, and that cannot be measured: %s "
                "To keep it as it is, %s.",
                *(name, error, _remedy(plan)),
            )
    return at_risk


def inherited_logits(plan: Plan) -> dict[str, OutOfFold]:
    """Gives those of the earlier tasks that answer as they did."""
    changing = {record.config.name for record in changing_tasks(plan.settings, plan.base)}
    unchanged = {record.config.name for record in plan.base.inherited_by(plan.settings)} - changing
    return {name: logits for name, logits in _earlier_logits(plan).items() if name in unchanged}


def before_and_after(plan: Plan, *sides: tuple[Model, Sequence[Task]]) -> dict[str, Any]:
    then, now = (evaluate(model, tasks, plan.settings.train.eval_rows)["tasks"] for model, tasks in sides)
    scores, listed = {}, {task.name for task in plan.tasks}
    for name in then:
        before, after = then[name]["score"], now.get(name, {}).get("score")
        scores[name] = {"before": before, "after": after}
        if after is not None and after < before - _NOTABLE_LOSS:
            remedy = "" if name in listed else f" List it again, or {_remedy(plan)}."
            log.warning(
                "The earlier task %r fell from %.1f to %.1f, on %s rows.%s",
                *(name, before, after, f"{now[name]['examples']:,}", remedy),
            )
    return scores


def _earlier_logits(plan: Plan) -> dict[str, OutOfFold]:
    return source_of(plan.settings.model.encoder).out_of_fold() if plan.base.earlier else {}


def _sides(plan: Plan, record: TaskRecord, listed: Task | None, was_folded: bool) -> Sequence[Task]:
    spec, tokenizer = trained_task(record, plan.settings, plan.base), plan.base.tokenizer
    if not listed:
        return [load_for_evaluation(spec, tokenizer)] * 2
    if listed.head.name != spec.head.name:
        raise InputError("it has another head now.")
    config = spec.config.replace(**{key: getattr(listed.config, key) for key in OF_THE_MODEL})
    try:
        then = load_for_evaluation(spec, tokenizer)
        return then, load_for_evaluation(replace(spec, config=config, head=listed.head), tokenizer)
    except InputError:  # the rows may have been given again, in another file or from memory
        scored = trained_in([record]) if was_folded else scored_in([record])
        if not (again := _among(listed, scored)).dev:
            raise
        return [again] * 2


def _rows_of(task: Task) -> RowSet:
    return RowSet.of(map(Identities.by_letters, task.dev.values()))


def _among(task: Task, rows: RowSet) -> Task:
    held = {split: np.flatnonzero(rows.holds(Identities.by_letters(task.dev[split]))) for split in task.dev}
    dev = {split: task.dev[split].take_rows(held[split]) for split in held if len(held[split])}
    return replace(task, dev=dev, test={})


def _unseen(plan: Plan, task: Task, records: Sequence[TaskRecord], out_of_fold: OutOfFold | None) -> Task:
    """Gives the dev rows that have such logits, or else those that no task on record has trained on."""
    if out_of_fold and "dev" in task.dev and out_of_fold.knows_any(task.dev["dev"]):
        return out_of_fold.attached_to(replace(task, test={}))
    task = without_seen_rows(replace(task, test={}), records, plan.base.tokenizer, keeps_files(plan.settings))
    if task.seen:
        raise InputError(_TRAINED_ON)
    return task


def _remedy(plan: Plan) -> str:
    return (
        "give the new task its own name as `head`"
        if plan.settings.model.frozen
        else "set model.frozen = true"
    )
