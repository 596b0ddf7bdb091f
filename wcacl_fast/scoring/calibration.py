"""Fitting a task's calibration on its dev rows, and cross-validating what that is worth."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from wcacl_fast.batching.packing import pack_all
from wcacl_fast.data.examples import fixed_order
from wcacl_fast.data.identity import units_of
from wcacl_fast.inference.model import Model
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.classes import is_gist
from wcacl_fast.kinds.thresholds import LEAST_OF_EACH
from wcacl_fast.model.objectives import mean_loss
from wcacl_fast.scoring.diagnosis import calibration_error, reliability
from wcacl_fast.scoring.evaluation import rows_that_fit, sampled
from wcacl_fast.scoring.measuring import Outputs
from wcacl_fast.tasks.task import Task

_LEAST_ROWS, _FOLDS = 50, 5
_MOST_LOGITS = 2**24  # for more, a sample of the rows has to do
_LEAST_MISTAKES = 5  # without any, the best temperature is 0
_TEMPERATURES = 0.05, 50.0
_LEAST_SURE_ROWS = 30


class Calibrated(NamedTuple):
    calibration: Calibration
    figures: dict[str, Any]  # cross-validated, as JSON data
    warnings: list[str]


def has_probabilities(task: Task) -> bool:
    return task.kind.name != "regression"


def calibrations(
    model: Model,
    tasks: Sequence[Task],
    rows: int | None,
    precision: float | None = None,
    known: Sequence[Outputs] = (),
) -> dict[str, dict[str, Any]]:
    """Fits each task's, in the form that a run stores. `known` outputs are not computed again."""
    whole = {each.task.name: each for each in known if not any(map(is_gist, each.logits.values()))}
    fitted = {}
    for task in filter(has_probabilities, tasks):
        if not (outputs := whole.get(task.name)):
            most = min(rows_that_fit(task, examples, _MOST_LOGITS) for examples in task.dev.values())
            splits = sampled(task.dev, min(rows or most, most))
            outputs = Outputs(task, {name: model.logits(splits[name], task) for name in splits}, splits)
        calibration, figures, warnings = calibrate(outputs, precision)
        fitted[task.name] = asdict(calibration) | {"figures": figures, "warnings": warnings}
    return fitted


def calibrate(outputs: Outputs, precision: float | None = None) -> Calibrated:
    """`precision` is the share of right answers that those marked as sure are to have."""
    outputs = outputs.under(Calibration())
    units = {name: units_of(rows) for name, rows in outputs.splits.items()}
    folds = {name: fixed_order(units[name].max() + 1)[units[name]] % _FOLDS for name in units}
    rows = sum(map(len, folds.values()))
    if rows < _LEAST_ROWS or any(of_rows.max() < _FOLDS - 1 for of_rows in folds.values()):
        remedy = f"Give it at least {_LEAST_ROWS}, from several groups."
        warning = f"{rows} dev rows are too few to calibrate on. {remedy}"
        return Calibrated(Calibration(), {"rows": rows}, [warning])

    trials = []  # each fold, under the calibration of the others
    for fold in range(_FOLDS):
        calibration, _ = _fit(outputs.only({name: folds[name] != fold for name in folds}))
        trials.append(outputs.only({name: folds[name] == fold for name in folds}).under(calibration))
    calibration, warnings = _fit(outputs)
    before, after = _judged(outputs), _judged(*trials)
    figures = {
        "rows": rows,
        "calibration_error": {"before": calibration_error(*before), "after": calibration_error(*after)},
        "score": {
            "before": float(np.mean([trial.under(Calibration()).measure()["score"] for trial in trials])),
            "after": float(np.mean([trial.measure()["score"] for trial in trials])),
        },
        "reliability": reliability(*after),
    }
    if precision is not None:
        if (least := _least_confidence(*_judged(outputs.under(calibration)), precision)) is None:
            warnings.append(
                f"its dev rows do not show that any {_LEAST_SURE_ROWS} answers are right "
                f"{100 * precision:g}% of the time, so `predict` marks none. Ask for less, give it more dev "
                "rows, or train a better model."
            )
        else:
            calibration = replace(calibration, least_confidence=least)
            figures["sure"] = {"wanted": precision} | _sure(trials, precision)
    return Calibrated(calibration, figures, warnings)


def _fit(outputs: Outputs) -> tuple[Calibration, list[str]]:
    task, logits, splits = outputs
    warnings, calibration = [], Calibration()
    if (~outputs.verdicts().right).sum() >= _LEAST_MISTAKES:
        calibration = Calibration(temperature=_temperature(outputs))
    else:
        warnings.append(
            f"it makes under {_LEAST_MISTAKES} mistakes on its dev rows, too few to fit a temperature."
        )
    # Only MNLI has several splits, and it has no threshold.
    largest = max(splits, key=lambda name: len(splits[name]))
    calibration, lacking = task.kind.calibrated(calibration).fitted(logits[largest], splits[largest])
    if lacking:
        warnings.append(
            f"{lacking[:10]} keep the usual threshold: to fit one takes {LEAST_OF_EACH} dev rows with that "
            "label, and as many without."
        )
    return calibration, warnings


def _temperature(outputs: Outputs) -> float:
    """Finds the one that gives the lowest training loss."""
    task, logits, splits = outputs
    parts = [(torch.from_numpy(task.kind.masked(logits[name])), pack_all(splits[name])) for name in splits]

    def loss(log_temperature: float) -> float:
        return sum(
            float(mean_loss(task.head, part / np.exp(log_temperature), batch)) for part, batch in parts
        )

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), options={"xatol": 1e-3}).x))


def _judged(*outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
    """Gives each row's confidence, and whether it is right."""
    _, right, confidences = zip(*(each.verdicts() for each in outputs), strict=True)
    return np.concatenate(confidences), np.concatenate(right)


def _least_confidence(confidences: np.ndarray, right: np.ndarray, precision: float) -> float | None:
    """Finds the lowest at which the share of right answers clears `precision` by its own standard error."""
    order = np.argsort(-confidences, kind="stable")
    counts, falling = np.arange(1, len(order) + 1), confidences[order]
    clears = right[order].cumsum() / counts - np.sqrt(precision * (1 - precision) / counts) >= precision
    is_a_cut = np.diff(falling, append=-1) < 0  # equal confidences fall on one side
    usable = np.flatnonzero(clears & is_a_cut & (counts >= _LEAST_SURE_ROWS))
    return float(falling[usable[-1]]) if len(usable) else None


def _sure(trials: list[Outputs], precision: float) -> dict[str, float | None]:
    """Gives the share of rows that are marked as sure, and of those the share that is right."""
    judged, marked = list(map(_judged, trials)), []
    for fold, (confidences, right) in enumerate(judged):
        others = (np.concatenate(side) for side in zip(*judged[:fold], *judged[fold + 1 :], strict=True))
        least = _least_confidence(next(others), next(others), precision)
        marked += right[confidences >= (np.inf if least is None else least)].tolist()
    rows = sum(len(right) for _, right in judged)
    return {"share": len(marked) / rows, "precision": float(np.mean(marked)) if marked else None}
