"""`wcacl check`: read everything, train nothing."""

import logging
from dataclasses import replace
from typing import Any

from wcacl_fast.config import Experiment
from wcacl_fast.fitting import make_plan
from wcacl_fast.hardware import A_GPU
from wcacl_fast.plan.plan import Plan
from wcacl_fast.tasks import leaks_between
from wcacl_fast.training.ranks import single
from wcacl_fast.training.strategy import strategy_for
from wcacl_fast.workflows.teacher import teacher_of

log = logging.getLogger(__name__)


def check(experiment: Experiment, for_gpu: bool = False) -> dict[str, Any]:
    """It leaves the model and the tokens in their caches, where nodes with no network find them."""
    ranks = single()
    machine = A_GPU if for_gpu else ranks.machine()
    plan = make_plan(experiment, ranks, only_for=machine, to_ship=True, teacher=teacher_of(experiment))
    tasks = plan.tasks
    strategy_for(plan.settings, tasks)
    warnings = [warning for task in tasks for warning in task.warnings()]
    warnings += leaks_between(tasks)
    for warning in warnings:
        log.warning("%s", warning)
    return {
        "tasks": {task.name: _summary(plan, n) | {"example": task.example()} for n, task in enumerate(tasks)},
        "warnings": [*(notice for task in tasks for notice in task.notices), *warnings],
    }


def _summary(plan: Plan, number: int) -> dict[str, Any]:
    """A cross-validated task is shown as its first fold divides it."""
    if not (task := plan.tasks[number]).cross_validated:
        return task.summary()
    first = next(fold.tasks[number] for fold in plan.folds if len(fold.dev_rows[number]))
    summary = replace(first, test=task.test).summary() | {"folds": len(plan.folds)}
    left_out = len(task.folds) - summary["train"] - summary["dev"]
    return {
        key: value for key, value in (summary | {"left_out": left_out}).items() if key != "left_out" or value
    }
