"""Out-of-fold logits for every row of a training file, as cheaply as they can be had."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import Identities, keys_of
from wcacl_fast.errors import InputError
from wcacl_fast.fitting.appraisal import final_model
from wcacl_fast.fitting.folds import plan_for, trained
from wcacl_fast.fitting.frozen import FrozenEncoder
from wcacl_fast.fitting.heads import Solution, frozen_encoder, solve_heads
from wcacl_fast.fitting.stages import trainer_for
from wcacl_fast.inference.model import Model
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.plan import effort
from wcacl_fast.plan.plan import Plan
from wcacl_fast.plan.reading import heads_to_solve
from wcacl_fast.run.progress import counted
from wcacl_fast.scoring.doubts import Answered, Findings
from wcacl_fast.scoring.evaluation import MOST_LOGITS, rows_that_fit
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.cross_validation import Fold, all_rows, cross_validation_folds, trains_every_task
from wcacl_fast.tasks.history import labelled_in
from wcacl_fast.tasks.split import DEV, TRAIN
from wcacl_fast.training.ranks import Ranks

log = logging.getLogger(__name__)

_TOKENS_A_PART = 2**16
_SUSPECT, _MOST_SUSPECTS = 3.5, 0.25  # the doubt from which a row is not learnt from, and a share of the rows


def examine(plan: Plan, tasks: Sequence[Task], ranks: Ranks, fine_tunes: bool) -> dict[str, Findings]:
    """Every rank makes this call. Heads are only solved where they can be, unless it `fine_tunes`."""
    for task in tasks:
        _require_unseen(plan, task)
    has_steps = plan.settings.train.steps != 0
    solved = [task for task in tasks if heads_to_solve([task], plan.base) and not (fine_tunes and has_steps)]
    others = [task for task in tasks if task not in solved]
    if others and not has_steps:
        raise others[0].kind.refusal("its head has to be trained to audit it. Remove train.steps = 0.")
    frozen = frozen_encoder(plan, ranks)
    found = {task.name: Findings.of(task.kind, by_solving(plan, task, ranks, frozen)) for task in solved}
    del frozen  # with its copy of the encoder
    return found | (_by_training(plan, others, ranks) if others else {})


def by_solving(plan: Plan, task: Task, ranks: Ranks, frozen: FrozenEncoder) -> Iterator[Answered]:
    """Among few rows, a wrong label misleads the answers to the others. So they get a second round."""
    folds = _folds(plan, [task], [task])
    plan = plan.with_train(steps=0, fit_heads=True, ngrams=True)

    def answered(doing: str, suspects: np.ndarray) -> Iterator[Answered]:
        models = []
        for number, fold in enumerate(folds, 1):
            log.info("%s: fold %d of %d", doing, number, len(folds))
            train = fold.tasks[0].train
            trusted = train.take_rows(np.flatnonzero(~np.isin(keys_of(train), suspects)))
            alone = replace(task, train=trusted if len(trusted) else train)
            heads = solve_heads(replace(plan, tasks=[alone]), ranks, frozen, level=logging.DEBUG)
            models.append(_SolvedHead(frozen, task, heads.solutions[task.head]))
        # Only now, since a row that any fold learns from is then known, and is not encoded again.
        for fold, model in zip(folds, models, strict=True):
            yield from _answered(model, fold.tasks[0], fold.dev_rows[0])

    first = answered(f"Solving the head of {task.name!r} on the frozen encoder", np.zeros(0, np.uint64))
    if len(task.folds) > effort.FEW_ROWS:
        return first
    parts = list(first)
    [doubts] = ranks.from_the_first(lambda: [Findings.of(task.kind, parts).doubts])
    is_suspect = doubts > max(_SUSPECT, np.quantile(doubts, 1 - _MOST_SUSPECTS))
    if not is_suspect.any():
        return iter(parts)
    doing = f"Solving it again without the {is_suspect.sum():,} most doubtful row(s)"
    return answered(doing, keys_of(all_rows(task))[is_suspect])


def _by_training(plan: Plan, tasks: Sequence[Task], ranks: Ranks) -> dict[str, Findings]:
    """All the plan's tasks train together, as they will in the end."""
    folds, parts = _folds(plan, plan.tasks, tasks), defaultdict[str, list[Answered]](list)
    for number, fold in enumerate(folds, 1):
        log.info(
            "Training to audit %s: fold %d of %d", ", ".join(task.name for task in tasks), number, len(folds)
        )
        its_plan = plan_for(plan, fold)
        heads = solve_heads(its_plan, ranks, level=logging.DEBUG)
        model = final_model(plan, trained(trainer_for(its_plan, ranks, heads), lambda: None), ranks)
        for task, rows in zip(fold.tasks, fold.dev_rows, strict=True):
            parts[task.name] += _answered(model, task, rows) if len(rows) else ()
    return {task.name: Findings.of(task.kind, parts[task.name]) for task in tasks}


def _folds(plan: Plan, tasks: Sequence[Task], audited: Sequence[Task]) -> list[Fold]:
    """They score all rows of the `audited` tasks' training files, also those that `train` would set aside."""
    whole = [
        replace(
            task,
            folds=np.full(len(task.folds), DEV if task in audited else TRAIN),
            barred=False,
            unscorable=False,
            seen=frozenset(),
        )
        for task in tasks
    ]
    folds = cross_validation_folds(whole, plan.settings.train.folds or effort.FOLDS)
    if not trains_every_task(folds := [fold for fold in folds if any(map(len, fold.dev_rows))]):
        raise audited[0].kind.refusal(
            "it has too few different rows to audit: without one fold, none is left to learn from. Add other "
            "texts, or other values of `split_by`."
        )
    return folds


def _answered(model: Model, task: Task, rows: np.ndarray) -> Iterator[Answered]:
    dev, done = task.dev["dev"], 0
    size = min(_TOKENS_A_PART * dev.n_rows // len(dev.tokens), rows_that_fit(task, dev, MOST_LOGITS))
    news = f"Answered %s of the {dev.n_rows:,} rows of a fold"
    for part in counted(dev.parts(max(size, 1)), news, lambda part: part.n_rows):
        yield Answered(rows[done : (done := done + part.n_rows)], part, model.logits(part, task))


class _SolvedHead(Model):
    def __init__(self, frozen: FrozenEncoder, task: Task, solution: Solution) -> None:
        self._frozen, self._task, self._solution = frozen, task, solution

    def logits(self, examples: Examples, task: TaskSpec) -> np.ndarray:
        return self._solution.logits(self._frozen.passing_features(self._task, examples), examples)


def _require_unseen(plan: Plan, task: Task) -> None:
    if seen := labelled_in(plan.base.earlier).holds(Identities.by_letters(all_rows(task))).sum():
        raise InputError(
            f"task {task.name!r}: {plan.settings.model.encoder} has trained on {seen:,} of its rows, and "
            "would only repeat their labels. Audit from a pretrained encoder, with --set model.encoder=NAME."
        )
