"""`train.folds`: goes through the whole procedure once for each fold, and keeps what it says of that fold."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from wcacl_fast.fitting.appraisal import final_model
from wcacl_fast.fitting.frozen import FrozenEncoder
from wcacl_fast.fitting.heads import SolvedHeads, frozen_encoder, solve_heads
from wcacl_fast.model.network import Network
from wcacl_fast.plan.plan import Plan
from wcacl_fast.plan.reading import heads_to_solve
from wcacl_fast.run.folder import on_first_rank
from wcacl_fast.run.parts import Arrays, Keep
from wcacl_fast.run.progress import meter
from wcacl_fast.scoring.familiarity import centres_of, has_distances
from wcacl_fast.scoring.measuring import measure
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.cross_validation import Fold
from wcacl_fast.tasks.out_of_fold import OutOfFold
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.trainer import Trainer

log = logging.getLogger(__name__)

_ROWS_WITH_DISTANCES = 150  # tell how far new rows lie. Each fold that measures them encodes its rows again

ByFold = Sequence[Arrays]  # of each task that the fold scores: the distances, and then the logits


class CrossValidated(NamedTuple):
    plan: Plan  # whose dev rows carry their logits, and which has no steps if those did harm
    logits: Mapping[str, OutOfFold]  # by task
    frozen: FrozenEncoder | None  # which has encoded every row, if the folds needed that


def cross_validate(
    plan: Plan,
    ranks: Ranks,
    trainer_for: Callable[[Plan, Ranks, SolvedHeads], Trainer],
    keep: Keep,
    poll: Callable[..., Any],
) -> CrossValidated:
    """Every rank makes this call, and gets the same plan."""
    train, folded = plan.settings.train, [task for task in plan.tasks if task.cross_validated]
    solved = {task.head for task in heads_to_solve(plan.tasks, plan.base) if train.fit_heads}
    is_solved = all(task.head in solved for task in folded)
    may_drop_steps = is_solved and "train.steps" in plan.reasons and len(folded) == len(plan.tasks)
    frozen = frozen_encoder(plan, ranks) if may_drop_steps or (is_solved and train.steps == 0) else None
    for task in plan.tasks:
        if frozen and task.head in solved:
            frozen.expect(task, task.train)

    def of_fold(plan: Plan, number: int) -> Arrays:
        """Gives the distances and the logits at the end, and then any logits from before the first step."""
        poll()
        log.info("Cross-validating: fold %d of %d", number + 1, len(plan.folds))
        its_plan, scored = plan_for(plan, plan.folds[number]), _scored_in(plan.folds[number])
        heads = solve_heads(its_plan, ranks, frozen, level=logging.DEBUG)
        at_first = [
            heads.solutions[task.head].logits(frozen.features(task, task.dev["dev"]), task.dev["dev"])
            for task in scored
            if frozen
        ]
        if frozen and plan.settings.train.steps == 0:
            return _distances(plan, number, lambda rows, task: frozen.features(task, rows).numpy()) + at_first
        model = final_model(plan, trained(trainer_for(its_plan, ranks, heads), poll), ranks, poll)
        logits = [model.logits(task.dev["dev"], task) for task in scored]
        return _distances(plan, number, model.features) + logits + at_first

    def of_all_folds(plan: Plan) -> ByFold:
        names = (f"fold {number} steps={plan.settings.train.steps}" for number in range(len(plan.folds)))
        return [keep(name, partial(of_fold, plan, number)) for number, name in enumerate(names)]

    by_fold = of_all_folds(plan)
    if may_drop_steps and train.steps and (reason := on_first_rank(ranks, lambda: _harm(plan, by_fold))):
        log.info("recipe: train.steps = 0: %s", reason)
        plan = replace(plan.with_train(steps=0), reasons={**plan.reasons, "train.steps": reason})
        by_fold = of_all_folds(plan)  # heads that have to do without steps are solved on more rows
    logits = _by_task(plan.folds, by_fold)
    tasks = [logits[task.name].attached_to(task) if task.cross_validated else task for task in plan.tasks]
    return CrossValidated(replace(plan, tasks=tasks), logits, frozen)


def plan_for(plan: Plan, fold: Fold) -> Plan:
    """It passes over its rows as often as the final training does."""
    if steps := plan.settings.train.steps:
        ours, all_rows = (sum(len(task.train) for task in tasks) for tasks in (fold.tasks, plan.tasks))
        plan = plan.with_train(steps=max(round(steps * ours / all_rows), 1), plans=None)
    return replace(plan, tasks=fold.tasks, folds=())


def _scored_in(fold: Fold) -> list[Task]:
    return [task for task in fold.tasks if len(task.dev["dev"])]


def _distances(plan: Plan, number: int, features: Callable[..., np.ndarray]) -> Arrays:
    """Measures a fold's dev rows against the classes of its training rows, unless enough are measured."""
    found = []
    for task in _scored_in(plan.folds[number]):
        rows, of_rows = task.dev["dev"], partial(features, task=task)
        earlier = (other for fold in plan.folds[:number] for other in fold.tasks if other.name == task.name)
        is_needed = has_distances(task) and sum(len(one.dev["dev"]) for one in earlier) < _ROWS_WITH_DISTANCES
        centres = centres_of(task, task.train, of_rows) if is_needed and len(task.train) else None
        found.append(centres.distances_of(of_rows(rows)) if centres else np.full(len(rows), np.nan))
    return found


def trained(trainer: Trainer, poll: Callable[..., Any]) -> Network:
    loop = trainer.loop
    trainer.compute_frozen_layers_once(poll)
    with meter(loop.steps, 0, 0) as progress:
        while not trainer.is_over:
            for line in trainer.run(loop.step + 1):
                progress.loss = line["loss"]
            progress.show(loop.step, loop.steps, loop.total("tokens"))
            poll()
    return trainer.network()


def _harm(plan: Plan, by_fold: ByFold) -> str | None:
    """Gives the figures, if the steps lose more than the standard error of that loss between folds."""

    def score(tasks: Sequence[Task], logits: Arrays) -> float:
        pairs = zip(tasks, logits, strict=True)
        return fmean(measure(task, {"dev": its}, task.dev)["score"] for task, its in pairs)

    with_steps, without = [], []
    for tasks, arrays in zip(map(_scored_in, plan.folds), by_fold, strict=True):
        logits = arrays[len(tasks) :]
        with_steps.append(score(tasks, logits[: len(tasks)]))
        without.append(score(tasks, logits[len(tasks) :]))
    losses = np.subtract(without, with_steps).tolist()
    if len(losses) < 2 or fmean(losses) <= stdev(losses) / len(losses) ** 0.5:
        return None
    return (
        f"the folds score {fmean(without):.1f} with solved heads alone, and {fmean(with_steps):.1f} after "
        "their steps"
    )


def _by_task(folds: Sequence[Fold], by_fold: ByFold) -> dict[str, OutOfFold]:
    parts: dict[str, list[OutOfFold]] = {}
    for number, (tasks, arrays) in enumerate(zip(map(_scored_in, folds), by_fold, strict=True)):
        for task, distances, logits in zip(tasks, arrays, arrays[len(tasks) :], strict=False):
            found = OutOfFold.of(task, task.dev["dev"], number, logits, distances)
            parts.setdefault(task.name, []).append(found)
    return {name: OutOfFold.joined(each) for name, each in parts.items()}
