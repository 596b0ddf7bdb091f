"""`wcacl train`."""

import logging
from dataclasses import replace
from pathlib import Path

from wcacl_fast import clock
from wcacl_fast.config import Experiment
from wcacl_fast.fitting import fit_into, make_plan
from wcacl_fast.plan.extensions import NO_EXTENSIONS, Extensions
from wcacl_fast.run.folder import Results, Run, on_first_rank
from wcacl_fast.tasks import InMemory
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.workflows.parts import ensure_report
from wcacl_fast.workflows.teacher import teacher_of

log = logging.getLogger(__name__)


def train(
    experiment: Experiment,
    out: Path,
    ranks: Ranks,
    ds_config: Path | None = None,
    resume: bool = False,
    in_memory: InMemory | None = None,
    extensions: Extensions = NO_EXTENSIONS,
    started: float | None = None,
) -> Results:
    """`train.minutes` run from when the command has `started`, by `clock`, or else from now."""
    run, started = Run(out), clock.now() if started is None else started
    on_first_rank(ranks, lambda: run.require_available(resume))  # reading the data can take minutes
    with ranks.together():
        teacher = teacher_of(experiment)
    begun = run.decisions(ranks)
    plan = make_plan(
        experiment, ranks, ds_config, begun, in_memory, extensions, to_ship=True, teacher=teacher
    )
    for task in plan.tasks:
        for warning in task.label_warnings():
            log.warning("%s", warning)
    if experiment.train.minutes and experiment.train.steps is not None:
        log.info("train.steps overrides train.minutes. Remove it to train by the clock.")
    plan = replace(plan, started=started) if plan.settings.train.is_timed else plan
    results = fit_into(run, plan, ranks, resume, appraises=True)
    told = {notice for task in plan.tasks for notice in task.notices}
    for task_scores in results["tasks"].values():
        for warning in task_scores.get("warnings", ()):
            if warning not in told:
                log.warning("%s", warning)
    ensure_report(run, ranks)
    return results
