"""`wcacl train`."""

import logging
from pathlib import Path

from wcacl_fast.config import Experiment
from wcacl_fast.config.tasks import GLUE_TASKS
from wcacl_fast.engine.extensions import NO_EXTENSIONS, Extensions
from wcacl_fast.engine.preparation import prepare
from wcacl_fast.engine.prepared import Prepared
from wcacl_fast.run.folder import Results, Run
from wcacl_fast.tasks import InMemory
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.workflows.parts import ensure_report

log = logging.getLogger(__name__)

_TRIAL = 0.05  # of the budget, spent before it on measuring the speed


def train(
    experiment: Experiment,
    out: Path,
    ranks: Ranks,
    ds_config: Path | None = None,
    resume: bool = False,
    in_memory: InMemory | None = None,
    extensions: Extensions = NO_EXTENSIONS,
) -> Results:
    with ranks.together():  # before the data is read, which can take minutes
        if ranks.leads:
            Run(out).require_available(resume)
    prepared = prepare(experiment, ranks, ds_config, in_memory, out, extensions=extensions)
    for task in prepared.tasks:
        for warning in task.label_warnings():
            log.warning("%s", warning)
    if _has_papers_rate_for_other_data(experiment):
        log.info(
            'These are the paper\'s settings for GLUE. On other data, train.recipe = "auto" learns faster.'
        )
    if experiment.train.minutes and experiment.train.steps is not None:
        log.info("train.steps overrides train.minutes. Remove it to train by the clock.")
    results = _within_its_minutes(prepared).fit(out, resume, appraise=True)
    for task_scores in results["tasks"].values():
        for warning in task_scores.get("warnings", ()):
            log.warning("%s", warning)
    ensure_report(Run(out), ranks)
    return results


def _has_papers_rate_for_other_data(experiment: Experiment) -> bool:
    is_chosen = experiment.meta or {"recipe", "lr"} & experiment.train.model_fields_set
    presets = [name.lower() for name in GLUE_TASKS]
    return not is_chosen and any(task.preset not in presets for task in experiment.tasks)


def _within_its_minutes(prepared: Prepared) -> Prepared:
    train = prepared.experiment.train
    if not train.minutes or train.steps is not None or train.plans or prepared.experiment.meta:
        return prepared
    steps = prepared.steps_in(60 * train.minutes, 60 * train.minutes * _TRIAL)
    log.info("train.minutes: about %s steps fit into %g minute(s).", f"{steps:,}", train.minutes)
    return prepared.with_first_plan(steps)
