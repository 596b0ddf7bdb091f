"""`wcacl experts`: a focused meta-run per task, a gate that tells the tasks apart, and their blends."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from wcacl_fast.config import Experiment, ExpertsConfig, MetaConfig, SamplerConfig
from wcacl_fast.errors import InputError
from wcacl_fast.fitting import make_plan
from wcacl_fast.model.heads import LINEAR
from wcacl_fast.plan.plan import Plan
from wcacl_fast.run.folder import Results, Run
from wcacl_fast.tasks import HELD_OUT, Task, with_tenths_held_out
from wcacl_fast.training.meta import inner_steps
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.workflows.experts.blending import gate_and_blend
from wcacl_fast.workflows.experts.table import FINE_TUNED, GAIN_MEASURES, SYSTEMS
from wcacl_fast.workflows.finished_run import expert_folder
from wcacl_fast.workflows.parts import claimed, finish, fit_part


def experts(experiment: Experiment, out: Path, ranks: Ranks, ds_config: Path | None, resume: bool) -> Results:
    settings, meta = experiment.experts or ExpertsConfig(), experiment.meta or MetaConfig()
    folder, unfocused = Run(out), experiment.replace(experts=settings, meta=meta.replace(focus=None))
    plan = make_plan(unfocused, ranks, ds_config, folder.decisions(ranks))
    with ranks.together():
        _require_alike(plan.tasks)
        tasks = _holding_out(plan) if settings.choose_on == "held-out" else plan.tasks
    with claimed(folder, plan, ranks, resume, command="experts") as finished:
        if finished:
            return finished
        runs = {FINE_TUNED: Path(FINE_TUNED)} | {task.name: expert_folder(task.name) for task in tasks}
        trained = {
            name: fit_part(
                out / run, replace(plan, settings=_settings_of(plan.settings, name), tasks=tasks), ranks
            )
            for name, run in runs.items()
        }
        results = gate_and_blend(plan, ranks, settings, tasks, folder, runs)
        _add_training(results, [trained[task.name] for task in tasks])
        return finish(folder, ranks, results)


def _require_alike(tasks: Sequence[Task]) -> None:
    if len(tasks) < 2:
        raise InputError("Experts need two tasks or more, one for each. Add a [[task]].")
    for task in tasks:
        if task.name in (*SYSTEMS, "average", "worst"):
            raise InputError(
                f"task {task.name!r}: the table of experts has a row of that name. Rename the task."
            )
        if task.config.kind not in GAIN_MEASURES:
            raise InputError(
                f"task {task.name!r}: experts blend the kinds {list(GAIN_MEASURES)}. Leave it out."
            )
        if (task.head.kind, set(task.head.labels)) != (tasks[0].head.kind, set(tasks[0].head.labels)):
            raise InputError(
                f"Experts need tasks of one kind with the same labels, but {tasks[0].name!r} has "
                f"{list(tasks[0].head.labels)} and {task.name!r} has {list(task.head.labels)}. Give one a "
                "`label_map`, or leave it out."
            )
        if (task.config.head_type or LINEAR) != (tasks[0].config.head_type or LINEAR):
            raise InputError(
                f"Tasks {tasks[0].name!r} and {task.name!r} differ in `head_type`. Give all tasks the same."
            )
        if (task.config.prefix or "") != (tasks[0].config.prefix or ""):
            raise InputError(
                f"Tasks {tasks[0].name!r} and {task.name!r} differ in `prefix`, from which the gate would "
                "read the task that it is meant to guess. Give all tasks the same."
            )


def _holding_out(plan: Plan) -> list[Task]:
    """The tasks, each with a tenth of its training rows in place of its dev rows."""
    tasks = with_tenths_held_out(plan.tasks, alone=plan.conventions.splits_alone)
    for task in tasks:
        if not (len(task.train) and len(task.dev[HELD_OUT])):
            raise InputError(
                f'task {task.name!r} has no row to spare. Add rows, or set experts.choose_on = "dev".'
            )
    return tasks


def _settings_of(experiment: Experiment, name: str) -> Experiment:
    """An expert gets a focused meta-run. Its baseline fine-tunes all tasks for as many optimiser steps."""
    train, meta = experiment.train, experiment.meta
    assert meta and experiment.experts
    if experiment.experts.keep == "last":
        train = train.replace(keep_best=None, patience=None, eval_every=train.eval_every or 0)
    else:
        train = train.replace(keep_best="average" if name == FINE_TUNED else name)
    if name != FINE_TUNED:
        return experiment.replace(train=train, meta=meta.replace(focus=name), experts=None)
    steps = meta.tasks_per_step * sum(inner_steps(meta, step) for step in range(meta.steps))
    stride = steps // (meta.steps or 1)
    train = train.replace(
        steps=0 if train.steps == 0 else steps,
        eval_every=train.eval_every and train.eval_every * stride,
        checkpoint_every=train.checkpoint_every * stride,
    )
    return experiment.replace(
        train=train, meta=None, experts=None, sampler=SamplerConfig(strategy="proportional")
    )


def _add_training(results: dict[str, Any], runs: Sequence[Results]) -> None:
    """What all experts' runs came to."""
    counts = ("steps", "examples", "tokens", "scored_tokens", "seconds", "startup_seconds")
    results["train"] = {key: sum(run["train"][key] for run in runs) for key in counts}
    results["train"]["packed"] = all(run["train"].get("packed", False) for run in runs)
    results["tasks"] = {
        name: task | {"share": fmean(run["tasks"][name]["share"] for run in runs)}
        for name, task in results["tasks"].items()
    }
