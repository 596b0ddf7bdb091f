"""What `wcacl train` makes of its final model, besides the bare scores. One rank does all of it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from wcacl_fast.errors import InputError
from wcacl_fast.inference.model import Model
from wcacl_fast.inference.network import NetworkModel, Poll
from wcacl_fast.inference.precision import answering
from wcacl_fast.model.network import Network
from wcacl_fast.plan.plan import Plan
from wcacl_fast.plan.reading import trained_task
from wcacl_fast.run.folder import source_of
from wcacl_fast.scoring.appraisal import appraised
from wcacl_fast.scoring.calibration import calibrations
from wcacl_fast.scoring.diagnosis import Diagnosis
from wcacl_fast.scoring.evaluation import Scores, evaluate, measured
from wcacl_fast.scoring.measuring import Outputs
from wcacl_fast.tasks import Task, head_name, load_for_evaluation
from wcacl_fast.training.ranks import Ranks

log = logging.getLogger(__name__)

_NOTABLE_LOSS = 1.0  # points of a score

AtRisk = Mapping[str, Task | None]  # None if its dev rows can no longer be read


def final_model(plan: Plan, network: Network, ranks: Ranks, poll: Poll | None = None) -> NetworkModel:
    """Computes as `predict` will under `auto`. Other precisions change the weights, so they get fp32."""
    precision = "auto" if plan.settings.predict.precision == "auto" else "fp32"
    return answering(network, plan.base.tokenizer, precision, ranks, plan.settings.train.max_tokens, poll)


def tasks_at_risk(plan: Plan) -> AtRisk:
    """Finds the inherited tasks whose answers can change. Its warnings are of use only before training."""
    base, settings, changing = plan.base, plan.settings, {task.head.name for task in plan.tasks}
    at_risk: dict[str, Task | None] = {}
    for task in base.inherited_by(settings):
        if settings.model.frozen and head_name(task.config, base.known_heads) not in changing:
            continue
        trained = trained_task(task, settings, base)
        try:
            at_risk[trained.name] = load_for_evaluation(trained, base.tokenizer)
        except InputError as error:
            at_risk[trained.name] = None
            log.warning(
                "Training may harm the earlier task %r, and that cannot be measured: %s "
                "To keep it as it is, %s.",
                *(trained.name, error, _remedy(plan)),
            )
    return at_risk


def appraise(
    plan: Plan,
    network: Network,
    device: torch.device,
    dev: Sequence[Outputs],
    test: Sequence[Outputs],
    at_risk: AtRisk,
) -> tuple[Scores, dict[str, Any]]:
    """Gives the scores with their intervals and baselines, and each task's calibration."""
    train = plan.settings.train
    scores, final = measured(dev, appraised), final_model(plan, network, Ranks(device))
    if test:
        scores["test"] = measured(test, appraised)
    if earlier := [task for task in at_risk.values() if task]:
        first = final_model(plan, plan.base.copy().network(), Ranks(device))
        scores["earlier"] = _before_and_after(plan, earlier, first, final)

    unchanged = {task.config.name for task in plan.base.inherited_by(plan.settings)} - at_risk.keys()
    stored = source_of(plan.settings.model.encoder).calibrations() if unchanged else {}
    kept = {name: calibration for name, calibration in stored.items() if name in unchanged}
    fitted = calibrations(final, plan.tasks, train.eval_rows, known=dev) if train.calibrate else {}
    for name, calibration in fitted.items():
        for warning in calibration["warnings"]:
            log.info("Calibrating task %r: %s", name, warning)
    return scores, kept | fitted


def _before_and_after(plan: Plan, tasks: Sequence[Task], first: Model, final: Model) -> dict[str, Any]:
    then, now = (evaluate(model, tasks, plan.settings.train.eval_rows)["tasks"] for model in (first, final))
    scores = {}
    for name in now:
        before, after = then[name]["score"], now[name]["score"]
        scores[name] = {"before": before, "after": after}
        if after < before - _NOTABLE_LOSS:
            log.warning(
                "The earlier task %r fell from %.1f to %.1f. List it again, or %s.",
                *(name, before, after, _remedy(plan)),
            )
    return scores


def _remedy(plan: Plan) -> str:
    return (
        "give the new task its own name as `head`"
        if plan.settings.model.frozen
        else "set model.frozen = true"
    )


def diagnoses(dev: Sequence[Outputs]) -> dict[str, Any]:
    found = {}
    for outputs in dev:
        try:
            found[outputs.task.name] = Diagnosis(outputs).as_json()
        except InputError as error:  # its file has gone or changed since, which must not cost the run
            log.warning("The report shows no mistakes of task %r: %s", outputs.task.name, error)
    return found
