"""Fitting a task's calibration on its dev rows, and cross-validating what that is worth."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from wcacl_fast.batching.packing import pack_all
from wcacl_fast.data.examples import Examples, fixed_order
from wcacl_fast.data.identity import units_of
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.thresholds import LEAST_OF_EACH
from wcacl_fast.model.objectives import mean_loss
from wcacl_fast.scoring.appraisal import take_rows
from wcacl_fast.scoring.diagnosis import calibration_error, reliability
from wcacl_fast.scoring.measuring import measure
from wcacl_fast.tasks.task import Task

LEAST_ROWS = 50

_FOLDS = 5
_LEAST_MISTAKES = 5  # without any, the best temperature is 0
_TEMPERATURES = 0.05, 50.0
_LEAST_SURE_ROWS = 30

Part = tuple[np.ndarray, Examples]  # logits, and the rows that they are of


class Calibrated(NamedTuple):
    calibration: Calibration
    figures: dict[str, Any]  # cross-validated, as JSON data
    warnings: list[str]

    def as_json(self) -> dict[str, Any]:
        return asdict(self.calibration) | {"figures": self.figures, "warnings": self.warnings}


def calibrate(task: Task, parts: list[Part], precision: float | None = None) -> Calibrated:
    """`precision` is the share of right answers that those marked as sure are to have."""
    task, rows = replace(task, calibration=Calibration()), sum(examples.n_rows for _, examples in parts)
    folds = [fixed_order((units := units_of(examples)).max() + 1)[units] % _FOLDS for _, examples in parts]
    if rows < LEAST_ROWS or not all(own.max() == _FOLDS - 1 for own in folds):
        warning = (
            f"{rows} dev rows are too few to calibrate on. Give it at least {LEAST_ROWS}, from several "
            "groups."
        )
        return Calibrated(Calibration(), {"rows": rows}, [warning])

    def chosen(masks: Iterator[np.ndarray]) -> list[Part]:
        return [take_rows(task, *part, mask) for part, mask in zip(parts, masks, strict=True)]

    # Each fold is judged under the calibration of the others.
    trials = [
        (_fit(task, chosen(own != fold for own in folds))[0], chosen(own == fold for own in folds))
        for fold in range(_FOLDS)
    ]
    calibration, warnings = _fit(task, parts)
    before, after = _judged(task, [(Calibration(), parts)]), _judged(task, trials)
    figures = {
        "rows": rows,
        "calibration_error": {"before": calibration_error(*before), "after": calibration_error(*after)},
        "score": {
            "before": _mean_score(task, [(Calibration(), own) for _, own in trials]),
            "after": _mean_score(task, trials),
        },
        "reliability": reliability(*after),
    }
    if precision is not None:
        least = _least_confidence(*_judged(task, [(calibration, parts)]), precision)
        if least is None:
            warnings.append(
                f"its dev rows do not show that any {_LEAST_SURE_ROWS} answers are right "
                f"{100 * precision:g}% of the time, so `predict` marks none. Ask for less, give it more dev "
                "rows, or train a better model."
            )
        else:
            calibration = replace(calibration, least_confidence=least)
            figures["sure"] = {"wanted": precision} | _sure(task, trials, precision)
    return Calibrated(calibration, figures, warnings)


def _fit(task: Task, parts: list[Part]) -> tuple[Calibration, list[str]]:
    warnings, calibration = [], Calibration()
    if (~_judged(task, [(calibration, parts)])[1]).sum() >= _LEAST_MISTAKES:
        calibration = Calibration(temperature=_temperature(task, parts))
    else:
        warnings.append(
            f"it makes under {_LEAST_MISTAKES} mistakes on its dev rows, too few to fit a temperature."
        )
    largest = max(parts, key=lambda part: len(part[1]))  # only MNLI has several, and it has no threshold
    calibration, lacking = task.kind.calibrated(calibration).fitted(*largest)
    if lacking:
        warnings.append(
            f"{lacking[:10]} keep the usual threshold: to fit one takes {LEAST_OF_EACH} dev rows with that "
            "label, and as many without."
        )
    return calibration, warnings


def _temperature(task: Task, parts: list[Part]) -> float:
    """The one that gives the lowest training loss."""
    kind = task.kind
    prepared = [(torch.from_numpy(kind.masked(logits)), pack_all(examples)) for logits, examples in parts]

    def loss(log_temperature: float) -> float:
        return sum(
            float(mean_loss(task.head, logits / np.exp(log_temperature), batch)) for logits, batch in prepared
        )

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), options={"xatol": 1e-3}).x))


Trial = tuple[Calibration, list[Part]]


def _judged(task: Task, trials: list[Trial]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's confidence, and whether it is right."""
    verdicts = [task.kind.calibrated(own).verdicts(*part) for own, parts in trials for part in parts]
    return np.concatenate([own.confidences for own in verdicts]), np.concatenate(
        [own.right for own in verdicts]
    )


def _mean_score(task: Task, trials: list[Trial]) -> float:
    def score(calibration: Calibration, parts: list[Part]) -> float:
        logits, examples = ({str(n): part[side] for n, part in enumerate(parts)} for side in (0, 1))
        return measure(replace(task, calibration=calibration), logits, examples)["score"]  # type: ignore[arg-type]

    return float(np.mean([score(*trial) for trial in trials]))


def _least_confidence(confidences: np.ndarray, right: np.ndarray, precision: float) -> float | None:
    """The lowest at which the share of right answers clears `precision` by its own standard error."""
    order = np.argsort(-confidences, kind="stable")
    counts, falling = np.arange(1, len(order) + 1), confidences[order]
    clears = right[order].cumsum() / counts - np.sqrt(precision * (1 - precision) / counts) >= precision
    is_a_cut = np.diff(falling, append=-1) < 0  # equal confidences fall on one side
    usable = np.flatnonzero(clears & is_a_cut & (counts >= _LEAST_SURE_ROWS))
    return float(falling[usable[-1]]) if len(usable) else None


def _sure(task: Task, trials: list[Trial], precision: float) -> dict[str, float | None]:
    """The share of rows that are marked as sure, and of those the share that is right."""
    judged, marked = [_judged(task, [trial]) for trial in trials], []
    for fold, (confidences, right) in enumerate(judged):
        others = (np.concatenate(side) for side in zip(*judged[:fold], *judged[fold + 1 :], strict=True))
        least = _least_confidence(next(others), next(others), precision)
        marked += right[confidences >= (np.inf if least is None else least)].tolist()
    rows = sum(len(right) for _, right in judged)
    return {"share": len(marked) / rows, "precision": float(np.mean(marked)) if marked else None}
