"""`fit`: cross-validates, solves the heads, trains, scores and calibrates. It needs no folder."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from wcacl_fast import hardware
from wcacl_fast.errors import TrainingError
from wcacl_fast.fitting.appraisal import appraise, final_model
from wcacl_fast.fitting.folds import CrossValidated, cross_validate
from wcacl_fast.fitting.heads import SolvedHeads, solve_heads
from wcacl_fast.fitting.inherited import inherited_logits, tasks_at_risk
from wcacl_fast.fitting.teaching import with_soft_targets
from wcacl_fast.fitting.timing import seconds_of_the_ending, steps_that_fit
from wcacl_fast.inference.network import NetworkModel
from wcacl_fast.model.network import Network
from wcacl_fast.plan import card
from wcacl_fast.plan.plan import Plan
from wcacl_fast.plan.reading import heads_to_solve
from wcacl_fast.run.folder import Results, Run, on_first_rank
from wcacl_fast.run.keeping import rewind, saving_when_stopped, train_in
from wcacl_fast.run.parts import Parts, computed
from wcacl_fast.run.signals import deferred_signals
from wcacl_fast.scoring.evaluation import Scores, evaluate, measured, outputs_of
from wcacl_fast.scoring.measuring import Outputs
from wcacl_fast.tasks import HELD_OUT, Task
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.strategy import strategy_for
from wcacl_fast.training.trainer import Judge, Trainer

log = logging.getLogger(__name__)

_MANY_UNKNOWN = 0.02


class Fitted(NamedTuple):
    model: NetworkModel
    results: Results
    calibrations: dict[str, Any]  # by task


def fit_into(run: Run, plan: Plan, ranks: Ranks, resume: bool = False, appraises: bool = False) -> Results:
    """Claims the folder, and fits unless it is finished."""
    with run.claimed(plan, ranks, resume, command="train") as results:
        if results:
            log.info("%s is already finished.", run.path)
        return results or fit(plan, ranks, run, appraises).results


def fit(plan: Plan, ranks: Ranks, run: Run | None = None, appraises: bool = False) -> Fitted:
    """Every rank makes this call, and gets the same model and results.

    With a `run`, it goes on from the last checkpoint there, saves when a signal comes, and stores the model.
    `appraises` adds intervals, baselines, the scores of inherited tasks and a calibration.
    """
    with naming_the_limit_on_memory(ranks), ExitStack() as kept:
        plan, out_of_fold, frozen = _cross_validated(plan, ranks, run)
        with ranks.together():
            at_risk = tasks_at_risk(plan, out_of_fold) if appraises and ranks.leads else {}
        checkpoint = rewind(run, ranks) if run else None
        # A checkpoint holds the heads, but not their n-grams, nor that an earlier run's were dropped.
        changes_ngrams = plan.settings.train.ngrams or any(task.renews_head for task in plan.tasks)
        keep = Parts(run, ranks).arrays if run and changes_ngrams else computed
        tasks = with_soft_targets(plan, ranks, Parts(run, ranks).arrays if run else computed)
        has_heads = checkpoint and keep is computed
        heads = SolvedHeads() if has_heads else solve_heads(replace(plan, tasks=tasks), ranks, frozen, keep)
        del frozen  # with its copy of the encoder
        if plan.settings.train.is_timed and checkpoint:
            plan = plan.with_train(plans=checkpoint.state["loop"]["plans"])
        elif plan.settings.train.is_timed:
            if plan.started is not None:
                plan = replace(plan, started=plan.started - seconds_of_the_ending(plan, ranks, heads))
            steps = steps_that_fit(replace(plan, tasks=tasks), lambda trial: trainer_for(trial, ranks, heads))
            plan = plan.with_train(plans=[[0, steps]])
        poll = kept.enter_context(deferred_signals(ranks)) if run else lambda: None
        scorer = _Scorer(plan, ranks, poll)
        trainer = trainer_for(replace(plan, tasks=tasks), ranks, heads, scorer.judge)
        _announce(plan, trainer, run)
        trainer.compute_frozen_layers_once(poll)
        if run:
            kept.enter_context(saving_when_stopped(run, trainer))
            train_in(run, trainer, checkpoint, poll)
        else:
            trainer.run()
        (dev, test), network = scorer.final_outputs(trainer), trainer.network()

        def conclude() -> tuple[Results, dict[str, Any]]:
            if run:
                run.save_model(network, plan)
            if appraises:
                scores, calibrations, diagnoses = appraise(plan, network, ranks.device, dev, test, at_risk)
            else:
                scores = measured(dev) | ({"test": measured(test)} if test else {})
                calibrations, diagnoses = {}, {}
            results, schedule = _results(plan, trainer, scores), trainer.loop.schedule
            if run:
                run.save_out_of_fold({**inherited_logits(plan), **out_of_fold})
                run.save_diagnoses(diagnoses)
                run.save_calibrations(calibrations)
                if schedule.budget:  # so that its experiment repeats it
                    run.save_experiment(plan.with_train(steps=schedule.steps, plans=schedule.plans).settings)
                results = run.finish(results)
                Parts(run, ranks).drop()
            return results, calibrations

        results, calibrations = on_first_rank(ranks, conclude)
        return Fitted(final_model(plan, network, ranks), results, calibrations)


def _cross_validated(plan: Plan, ranks: Ranks, run: Run | None) -> CrossValidated:
    if not plan.folds:
        return CrossValidated(plan, {}, None)
    if not run:
        return cross_validate(plan, ranks, trainer_for, computed, lambda: None)
    with deferred_signals(ranks) as poll:
        found = cross_validate(plan, ranks, trainer_for, Parts(run, ranks).arrays, poll)
        if found.plan.settings != plan.settings:
            on_first_rank(ranks, lambda: run.save_decisions(found.plan))
    return found


def trainer_for(
    plan: Plan, ranks: Ranks, heads: SolvedHeads | None = None, judge: Judge | None = None
) -> Trainer:
    """Builds a Trainer at its first step. The heads are solved now, unless they are given."""
    settings, tasks, base = plan.settings, plan.tasks, plan.base
    heads = heads or solve_heads(plan, ranks)
    network = heads.put_into(plan.network())
    solved = {task.head for task in heads_to_solve(tasks, base) if settings.train.fit_heads}
    starts_trained = all(task.head in solved or base.has_trained(task.head) for task in tasks)

    longest = max(min(int(task.train.lengths.max()), task.reader.max_length) for task in tasks)
    stage = plan.deepspeed.stage if plan.deepspeed else 0
    tokens, reason = card.max_tokens(plan.machine, network, settings.train, longest, stage)
    if plan.machine.on_gpu:
        log.info("train.max_tokens = %d: %s", tokens, reason)

    strategy = strategy_for(settings, tasks, plan.extensions.strategy)
    trainer = Trainer(settings, tasks, network, strategy, ranks, plan.deepspeed, judge, starts_trained)
    trainer.loop.feeder.max_tokens = tokens  # not in the settings, which are stored and may resume elsewhere
    trainer.standing.seconds += heads.seconds
    trainer.started = plan.started
    return trainer


class _Scorer:
    """Final scores come from whole weights, as they are saved, so that they reproduce."""

    def __init__(self, plan: Plan, ranks: Ranks, poll: Callable[[], None]) -> None:
        self._plan, self._ranks, self._poll = plan, ranks, poll
        self._tasks, self._rows = plan.tasks, plan.settings.train.eval_rows
        self._of_the_last_step: list[Outputs] = []

    def judge(self, trainer: Trainer) -> Scores:
        if trainer.step < trainer.loop.steps:
            return evaluate(trainer.loop.model(self._poll), self._tasks, self._rows)
        self._of_the_last_step = self._outputs(trainer.network(best=False), self._tasks, self._rows)
        return measured(self._of_the_last_step)

    def final_outputs(self, trainer: Trainer) -> tuple[list[Outputs], list[Outputs]]:
        """Gives those of the weights that are kept, on the dev rows and on the test rows."""
        dev = self._of_the_last_step
        if not dev or trainer.standing.best_step not in (None, trainer.step):
            dev = self._outputs(trainer.network(), self._tasks, self._rows)
        tested = [replace(task, dev=task.test) for task in self._tasks if task.test]
        return dev, self._outputs(trainer.network(), tested, None) if tested else []

    def _outputs(self, network: Network, tasks: Sequence[Task], rows: int | None) -> list[Outputs]:
        model = final_model(self._plan, network, self._ranks, self._poll)
        return [outputs_of(model, task, rows) for task in tasks]


def _announce(plan: Plan, trainer: Trainer, run: Run | None) -> None:
    name, share = max(plan.unknown_tokens().items(), key=lambda pair: pair[1])
    if share > _MANY_UNKNOWN:
        remedy = "Leave out model.encoder, or name one that knows their script."
        log.warning("task %r: %.0f%% of its tokens are unknown to the encoder. %s", name, 100 * share, remedy)
    else:
        log.info("At most %.2f%% of a task's tokens are unknown to the encoder.", 100 * share)
    ranks, place = trainer.ranks, str(trainer.ranks.device)
    if plan.deepspeed:
        place = f"{ranks.size} rank(s) on {ranks.device.type} at ZeRO stage {plan.deepspeed.stage}"
    log.info(
        "Training %s on %d task(s) for %d steps (%s, %s)%s",
        *(plan.settings.model.encoder, len(plan.tasks), trainer.loop.steps),
        *(place, plan.settings.train.precision, f" into {run.path}" if run else ""),
    )


def _results(plan: Plan, trainer: Trainer, scores: Scores) -> Results:
    loop, standing = trainer.loop, trainer.standing
    for task, tally in zip(loop.tasks, loop.tallies, strict=True):
        scores["tasks"][task.name] |= {
            "share": tally.trained / (loop.total("trained") or 1),
            "passes": tally.examples / len(task.train),
        }
    for name, share in plan.unknown_tokens().items():
        scores["tasks"][name]["unknown_tokens"] = share
    train: dict[str, float] = {"steps": loop.step}
    train |= {count: loop.total(count) for count in ("examples", "tokens", "scored_tokens")}
    train |= {"seconds": standing.seconds, "startup_seconds": trainer.startup_seconds}
    train["packed"] = loop.backend.network.encoder.packed
    if plan.folds:
        train["folds"] = len(plan.folds)
    if loop.experiment.train.keep_best:
        train["best_step"], scores["chosen_on"] = standing.best_step or 0, "dev"
    if any(HELD_OUT in task.dev for task in loop.tasks):
        scores["scored_on"] = HELD_OUT
    return scores | {"train": train}


@contextmanager
def naming_the_limit_on_memory(ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        raise TrainingError(
            f"{ranks.device} ran out of memory. Lower train.max_tokens, or set "
            "train.activation_checkpointing; then continue with --resume."
        ) from error
