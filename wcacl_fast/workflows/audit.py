"""`wcacl audit`: the training rows whose labels are likely wrong."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from math import isnan
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wcacl_fast.config import Experiment
from wcacl_fast.data.locations import paths_of
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.fitting import make_plan
from wcacl_fast.fitting.auditing import examine
from wcacl_fast.plan.plan import Plan
from wcacl_fast.scoring.doubts import Findings, conflicts
from wcacl_fast.tasks import InMemory, Task, resolved
from wcacl_fast.tasks.cross_validation import all_rows
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.workflows.row_files import rows_to

log = logging.getLogger(__name__)


class Asked(NamedTuple):
    tasks: Sequence[str] = ()  # none stands for all that can be audited
    copy: Sequence[str] = ()
    every_row: bool = False
    fine_tune: bool = False


class Audit(NamedTuple):
    rows: list[dict[str, Any]]  # the most doubtful first
    tasks: dict[str, dict[str, int]]  # their counts


def audit(
    experiment: Experiment,
    out: Path | None,
    ranks: Ranks,
    asked: Asked,
    ds_config: Path | None = None,
    in_memory: InMemory | None = None,
) -> Audit:
    """Every rank makes this call, and the first one writes."""
    with ExitStack() as stack:
        with ranks.together():
            names = _names(experiment, asked.tasks)
            needed = [Path(experiment.model.encoder), *paths_of(experiment.tasks)]
            write = stack.enter_context(rows_to(out if ranks.leads else None, "--out", needed))
        plan = plan_to_audit(experiment, ranks, ds_config, in_memory)
        tasks = [task for task in plan.tasks if task.name in names]
        with ranks.together():
            for task in tasks if asked.copy else ():  # a missing column shows now, and not after the work
                task.inputs("train", task.train.sample_rows(1), asked.copy)
        found = examine(plan, tasks, ranks, asked.fine_tune)
        with ranks.together(), stack.pop_all():  # so that all ranks hear of a full disk
            each = {task.name: _listed(task, found[task.name], asked) for task in tasks}
            rows = sorted((row for rows, _ in each.values() for row in rows), key=lambda row: -row["doubt"])
            write(rows)
    return Audit(rows, {name: counts for name, (_, counts) in each.items()})


def plan_to_audit(
    experiment: Experiment, ranks: Ranks, ds_config: Path | None = None, in_memory: InMemory | None = None
) -> Plan:
    """The recipe chooses as for `train`, but nothing that needs dev rows or the clock."""
    train = experiment.train.replace(folds=0, eval_every=0, keep_best=None, patience=None, minutes=None)
    train = train.replace(self_teach=False)
    plain = experiment.replace(train=train, meta=None, experts=None, transfer=None)
    plan = make_plan(plain, ranks, ds_config, in_memory=in_memory, to_ship=True)
    return plan.with_train(folds=experiment.train.folds)


def _names(experiment: Experiment, asked: Sequence[str]) -> list[str]:
    kinds = {task.name: resolved(task).kind for task in experiment.tasks}
    if unknown := next((name for name in asked if name not in kinds), None):
        raise InputError(f"The experiment has no task {unknown!r}. {suggest(unknown, kinds)}")
    names = [name for name in asked or kinds if kinds[name] != "qa"]
    if left_out := [name for name in asked or kinds if name not in names]:
        reason = f"task {left_out[0]!r}: answers to questions cannot be audited."
        if asked or not names:
            raise InputError(f"{reason} Look at the mistakes of a run, with `wcacl evaluate --errors`.")
        log.warning("%s It is left out.", reason)
    return names


def _listed(task: Task, found: Findings, asked: Asked) -> tuple[list[dict[str, Any]], dict[str, int]]:
    table = all_rows(task)
    rivals, is_listed = conflicts(task.kind, table), found.is_disputed | asked.every_row
    is_listed[list(rivals)] = True
    counts = {"rows": table.n_rows, "disputed": int(found.is_disputed.sum()), "conflicting": len(rivals)}
    if not len(numbers := np.flatnonzero(is_listed)):
        return [], counts
    examples = table.take_rows(numbers)
    inputs = dict(zip(numbers.tolist(), task.inputs("train", examples, asked.copy), strict=True))

    def described(row: int, truth: Any) -> dict[str, Any]:
        answer, confidence = found.answers[row], float(found.confidences[row])
        sureness = (
            {"confidence": None, "error": answer - truth} if isnan(confidence) else {"confidence": confidence}
        )
        return {
            "task": task.name,
            **inputs[row],
            "truth": truth,
            "answer": answer,
            **sureness,
            "doubt": float(found.doubts[row]),
            "conflicts": "; ".join(inputs[other]["place"] for other in rivals.get(row, ())) or None,
        }

    return list(map(described, inputs, task.kind.truths(examples))), counts
