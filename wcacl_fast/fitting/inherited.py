"""What training does to the tasks of the run that it starts from, on the rows that that run was scored on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wcacl_fast.data.identity import Identities
from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.errors import InputError
from wcacl_fast.inference.model import Model
from wcacl_fast.plan.plan import Plan
from wcacl_fast.plan.reading import changing_tasks, keeps_files, trained_task
from wcacl_fast.scoring.evaluation import evaluate
from wcacl_fast.tasks import Task, load_for_evaluation
from wcacl_fast.tasks.apart import without_seen_rows
from wcacl_fast.tasks.history import known_rows, scored_in
from wcacl_fast.tasks.replay import OF_THE_MODEL

log = logging.getLogger(__name__)

_NOTABLE_LOSS = 1.0  # points of a score


class Sides(NamedTuple):
    """One task's earlier dev rows, as the model read them before training and as it reads them after."""

    then: Task
    now: Task


AtRisk = Mapping[str, Sides | None]  # None if those rows can no longer be read, or are trained on


def tasks_at_risk(plan: Plan) -> AtRisk:
    """Finds the earlier tasks whose answers can change. Its warnings are of use only before training."""
    changing, listed = changing_tasks(plan.settings, plan.base), {task.name: task for task in plan.tasks}
    ours = [TaskRecord(task.config, None, None, rows=known_rows(task)) for task in plan.tasks if changing]
    at_risk: dict[str, Sides | None] = {}
    for record in changing:
        name = record.config.name
        try:
            sides = _sides(plan, record, listed.get(name))
            at_risk[name] = Sides(*(_unseen(plan, task, [*plan.base.earlier, *ours]) for task in sides))
        except InputError as error:
            at_risk[name] = None
            if name in listed:
                log.info("Task %r cannot be scored before and after: %s", name, error)
                continue
            log.warning(
                "Training may harm the earlier task %r, and that cannot be measured: %s "
                "To keep it as it is, %s.",
                *(name, error, _remedy(plan)),
            )
    return at_risk


def before_and_after(plan: Plan, *sides: tuple[Model, Sequence[Task]]) -> dict[str, Any]:
    then, now = (evaluate(model, tasks, plan.settings.train.eval_rows)["tasks"] for model, tasks in sides)
    scores, listed = {}, {task.name for task in plan.tasks}
    for name in now:
        before, after = then[name]["score"], now[name]["score"]
        scores[name] = {"before": before, "after": after}
        if after < before - _NOTABLE_LOSS:
            remedy = "" if name in listed else f" List it again, or {_remedy(plan)}."
            log.warning(
                "The earlier task %r fell from %.1f to %.1f, on %s rows.%s",
                *(name, before, after, f"{now[name]['examples']:,}", remedy),
            )
    return scores


def _sides(plan: Plan, record: TaskRecord, listed: Task | None) -> Sides:
    spec, tokenizer = trained_task(record, plan.settings, plan.base), plan.base.tokenizer
    if not listed:
        return Sides(*[load_for_evaluation(spec, tokenizer)] * 2)
    if listed.head.name != spec.head.name:
        raise InputError("it has another head now.")
    config = spec.config.replace(**{key: getattr(listed.config, key) for key in OF_THE_MODEL})
    try:
        then = load_for_evaluation(spec, tokenizer)
        return Sides(then, load_for_evaluation(replace(spec, config=config, head=listed.head), tokenizer))
    except InputError:  # the rows may have been given again, in another file or from memory
        scored, dev = scored_in([record]), {}
        for split, examples in listed.dev.items():
            if len(rows := np.flatnonzero(scored.holds(Identities.by_letters(examples)))):
                dev[split] = examples.take_rows(rows)
        if not dev:
            raise
        return Sides(*[replace(listed, dev=dev, test={})] * 2)


def _unseen(plan: Plan, task: Task, records: Sequence[TaskRecord]) -> Task:
    task = without_seen_rows(replace(task, test={}), records, plan.base.tokenizer, keeps_files(plan.settings))
    if task.seen:
        raise InputError("its earlier dev rows are trained on.")
    return task


def _remedy(plan: Plan) -> str:
    return (
        "give the new task its own name as `head`"
        if plan.settings.model.frozen
        else "set model.frozen = true"
    )
