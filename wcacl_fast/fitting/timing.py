"""Trials that lay out a run by the clock: how long a step takes, and how long its ending will."""

import logging
from collections.abc import Callable
from dataclasses import replace

from wcacl_fast import clock
from wcacl_fast.fitting.appraisal import final_model
from wcacl_fast.fitting.heads import SolvedHeads
from wcacl_fast.plan.plan import Plan
from wcacl_fast.run.folder import on_first_rank
from wcacl_fast.scoring.appraisal import appraised
from wcacl_fast.scoring.evaluation import outputs_of, reported, sampled
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.trainer import Trainer

log = logging.getLogger(__name__)

TRIAL_STEPS = 10_000  # at most
_TRIAL = 0.02  # of a budget
_MOST_ASIDE = 0.75  # of a budget, without a warning
_SCORED_PART, _LEAST_SCORED = 0.02, 16  # of the rows of a split


def seconds_of_the_ending(plan: Plan, ranks: Ranks, heads: SolvedHeads) -> float:
    """Scores a few rows of each task. Answers take time by the token, and baselines by the training rows."""
    model, seconds, scored = final_model(plan, heads.put_into(plan.network()), ranks), 0.0, []
    for task in plan.tasks:
        splits = [*sampled(task.dev, plan.settings.train.eval_rows).values(), *task.test.values()]
        if not (tokens := sum(len(examples.tokens) for examples in splits)):
            continue
        started, most = clock.now(), max(examples.n_rows for examples in splits)
        rows = max(round(_SCORED_PART * most), _LEAST_SCORED * ranks.size)
        # A user's metric may not be defined on so few rows.
        sample = replace(task, dev=task.dev or task.test, custom_metric=None)
        scored.append(outputs := outputs_of(model, sample, rows))
        tried = sum(len(examples.tokens) for examples in outputs.splits.values())
        seconds += (clock.now() - started) * tokens / max(tried, 1)

    def with_the_appraisal() -> float:
        started = clock.now()
        reported(scored, appraised)
        return seconds + clock.now() - started

    return on_first_rank(ranks, with_the_appraisal)


def steps_that_fit(plan: Plan, trainer_for: Callable[[Plan], Trainer]) -> int:
    """Measures the speed on weights that it throws away."""
    budget = 60 * (plan.settings.train.minutes or 0)
    trainer = trainer_for(plan.with_train(steps=TRIAL_STEPS, plans=[[0, TRIAL_STEPS]]))
    for_heads = trainer.standing.seconds - trainer.startup_seconds
    per_step = trainer.seconds_per_step(_TRIAL * budget)
    aside = trainer.ranks.everyones(trainer.seconds_of_the_command)[0] or for_heads
    if aside > _MOST_ASIDE * budget:
        log.warning(
            "The work before and after the steps takes %.0f of the %.0f seconds, so the run has few steps, "
            "and may end late. Raise train.minutes.",
            *(aside, budget),
        )
    steps = max(round((budget - aside) / per_step), 1)
    log.info("train.minutes: about %s steps fit into %.3g minute(s).", f"{steps:,}", budget / 60)
    return steps
