"""What `wcacl train` makes of its final model, besides the bare scores. One rank does all of it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from wcacl_fast.errors import InputError
from wcacl_fast.fitting.inherited import AtRisk, before_and_after
from wcacl_fast.fitting.teaching import beside_the_teacher, inherited_calibration
from wcacl_fast.inference.model import Model
from wcacl_fast.inference.network import NetworkModel, Poll
from wcacl_fast.inference.precision import answering
from wcacl_fast.kinds.calibration import NEVER_SURE, Calibration
from wcacl_fast.model.network import Network
from wcacl_fast.plan.plan import Plan
from wcacl_fast.run.folder import source_of
from wcacl_fast.scoring.appraisal import appraised
from wcacl_fast.scoring.calibration import as_entry, calibrations, uncalibrated
from wcacl_fast.scoring.diagnosis import Diagnosis
from wcacl_fast.scoring.evaluation import Scores, as_served, measured, reported
from wcacl_fast.scoring.measuring import Outputs
from wcacl_fast.scoring.unknown_classes import Widened
from wcacl_fast.tasks import Task
from wcacl_fast.training.ranks import Ranks

log = logging.getLogger(__name__)


class Appraisal(NamedTuple):
    scores: Scores  # with their intervals and baselines
    calibrations: dict[str, Any]  # by task
    diagnoses: dict[str, Any]


def final_model(plan: Plan, network: Network, ranks: Ranks, poll: Poll | None = None) -> NetworkModel:
    """Computes as `predict` will under `auto`. Other precisions change the weights, so they get fp32."""
    precision = "auto" if plan.settings.predict.precision == "auto" else "fp32"
    return answering(network, plan.base.tokenizer, precision, ranks, plan.settings.train.max_tokens, poll)


def appraise(
    plan: Plan,
    network: Network,
    device: torch.device,
    dev: Sequence[Outputs],
    test: Sequence[Outputs],
    at_risk: AtRisk,
) -> Appraisal:
    """Calibrates first, so that the scores are those of the answers that `predict` will give."""
    final = final_model(plan, network, Ranks(device))
    calibrated = _calibrations(plan, final, dev, at_risk)

    def served(outputs: Outputs) -> Outputs:
        return as_served(final, outputs, Calibration.from_json(calibrated.get(outputs.task.name, {})))

    dev = list(map(served, dev))
    scores = reported(dev, appraised)
    if test:
        scores["test"] = measured(list(map(served, test)), appraised)
    if earlier := [sides for sides in at_risk.values() if sides]:
        former = plan.base.former or plan.base
        first = Widened(final_model(plan, former.copy().network(), Ranks(device)), former.known_heads)
        then = _under(_earlier_calibrations(plan), [sides.then for sides in earlier])
        now = _under(calibrated, [sides.now for sides in earlier if sides.now])
        scores["earlier"] = before_and_after(plan, (first, then), (final, now))
    if plan.teacher:
        tasks = _under(calibrated, plan.tasks)
        try:
            scores["teacher"] = beside_the_teacher(plan.teacher, final, tasks, [*dev, *test])
        except InputError as error:  # it has gone or changed since, which must not cost the run
            log.warning("The student is not compared with its teacher: %s", error)
    return Appraisal(scores, calibrated, _diagnoses([each for each in dev if each.task.has_score]))


def _earlier_calibrations(plan: Plan) -> dict[str, Any]:
    return source_of(plan.settings.model.encoder).calibrations() if plan.base.earlier else {}


def _under(entries: Mapping[str, Any], tasks: Sequence[Task]) -> list[Task]:
    return [replace(task, calibration=Calibration.from_json(entries.get(task.name, {}))) for task in tasks]


def _calibrations(plan: Plan, final: Model, dev: Sequence[Outputs], at_risk: AtRisk) -> dict[str, Any]:
    """An earlier run's is kept where its task's logits are, and otherwise fitted again as it was asked.

    A student is asked for its teacher's precision.
    """
    train, earlier = plan.settings.train, _earlier_calibrations(plan)
    asked = source_of(train.teacher).calibrations() if train.teacher else earlier
    precisions = {name: entry["precision"] for name, entry in asked.items()}
    tasks = [task for task in plan.tasks if train.calibrate or precisions.get(task.name)]
    at_risk = {
        name: sides for name, sides in at_risk.items() if all(name != task.name for task in plan.tasks)
    }
    tasks += [sides.now for name, sides in at_risk.items() if sides and sides.now and name in earlier]
    fitted = calibrations(final, tasks, train.eval_rows, precisions, known=dev)
    for name in at_risk.keys() - fitted.keys():
        if precision := precisions.get(name):
            fitted[name] = as_entry(uncalibrated(0, precision, "its dev rows are gone."), precision)
    for task in tasks:
        if plan.teacher and task.name in fitted and task.seen & task.dev.keys():
            reason = "its teacher has trained on all its dev rows, so it takes the teacher's calibration."
            blank = uncalibrated(0, precision := precisions.get(task.name), reason)
            inherited = inherited_calibration(plan.teacher.tasks[task.name])
            calibration = replace(inherited, least_confidence=blank.calibration.least_confidence)
            fitted[task.name] = as_entry(blank._replace(calibration=calibration), precision)
    for name, entry in fitted.items():
        level = logging.WARNING if entry["least_confidence"] == NEVER_SURE else logging.INFO
        for warning in entry["warnings"]:
            log.log(level, "Calibrating task %r: %s", name, warning)
    unchanged = {task.config.name for task in plan.base.inherited_by(plan.settings)} - at_risk.keys()
    return {name: entry for name, entry in earlier.items() if name in unchanged} | fitted


def _diagnoses(dev: Sequence[Outputs]) -> dict[str, Any]:
    found = {}
    for outputs in dev:
        try:
            found[outputs.task.name] = Diagnosis(outputs).as_json()
        except InputError as error:  # its file has gone or changed since, which must not cost the run
            log.warning("The report shows no mistakes of task %r: %s", outputs.task.name, error)
    return found
