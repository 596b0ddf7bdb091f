"""Fitting a task's calibration on its dev rows, and cross-validating what that is worth."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import isotonic_regression, minimize_scalar

from wcacl_fast.batching.packing import pack_all
from wcacl_fast.data.examples import fixed_order
from wcacl_fast.data.identity import Identities, units_of
from wcacl_fast.data.lineage import keys_as_text
from wcacl_fast.inference.model import Model
from wcacl_fast.kinds.calibration import NEVER_SURE, Calibration
from wcacl_fast.kinds.classes import is_gist
from wcacl_fast.kinds.thresholds import LEAST_OF_EACH
from wcacl_fast.model.objectives import mean_loss
from wcacl_fast.scoring.diagnosis import calibration_error, reliability
from wcacl_fast.scoring.evaluation import logits_of, rows_that_fit, sampled
from wcacl_fast.scoring.familiarity import Familiarity, familiarity
from wcacl_fast.scoring.measuring import Outputs
from wcacl_fast.tasks.task import Task

_FOLDS = 5
_MOST_LOGITS = 2**24  # for more, a sample of the rows has to do
_LEAST_MISTAKES = 5  # without any, the best temperature is 0
_TEMPERATURES = 0.05, 50.0
_LEAST_SURE_ROWS = 30
_ROWS_A_POINT, _LEAST_POINTS, _MOST_POINTS = 25, 3, 15  # of a map of confidence
_UNMAPPED_SHARE = 0.01  # keeps a map rising where it would be flat, so that it changes no order of rows

Judged = tuple[np.ndarray, np.ndarray]  # each row's confidence, and whether it is right
Folds = Mapping[str, np.ndarray]  # each row's, by split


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
    precisions: Mapping[str, float | None],
    known: Sequence[Outputs] = (),
) -> dict[str, dict[str, Any]]:
    """Fits each task's, in the form that a run stores. `known` outputs are not computed again.

    `precisions` has that of `calibrate` for any task.
    """
    whole = {each.task.name: each for each in known if not any(map(is_gist, each.logits.values()))}
    fitted = {}
    for task in filter(has_probabilities, tasks):
        precision = precisions.get(task.name)
        if task.seen & task.dev.keys():
            reason = "the model has trained on all its dev rows, so they cannot calibrate it."
            fitted[task.name] = as_entry(uncalibrated(0, precision, reason), precision)
            continue
        if not (outputs := whole.get(task.name)):
            most = min(rows_that_fit(task, examples, _MOST_LOGITS) for examples in task.dev.values())
            splits = sampled(task.dev, min(rows or most, most))
            outputs = Outputs(task, {name: logits_of(model, task, splits[name]) for name in splits}, splits)
        familiar = familiarity(model, task, outputs.splits) if precision else None
        fitted[task.name] = as_entry(calibrate(outputs, precision, familiar), precision)
    return fitted


def as_entry(calibrated: Calibrated, precision: float | None) -> dict[str, Any]:
    calibration, figures, warnings = calibrated
    return asdict(calibration) | {"precision": precision, "figures": figures, "warnings": warnings}


def uncalibrated(rows: int, precision: float | None, reason: str) -> Calibrated:
    """Where a precision is asked, answers still say whether they are sure, and none is."""
    calibration = Calibration(least_confidence=None if precision is None else NEVER_SURE)
    return Calibrated(
        calibration, {"rows": rows}, [reason + " No answer is marked as sure." * bool(precision)]
    )


def calibrate(
    outputs: Outputs, precision: float | None = None, familiar: Familiarity | None = None
) -> Calibrated:
    """`precision` is the share of right answers that those marked as sure are to have."""
    outputs, kind = outputs.under(Calibration()), outputs.task.kind
    units = {name: units_of(rows) for name, rows in outputs.splits.items()}
    folds = {name: fixed_order(units[name].max() + 1)[units[name]] % _FOLDS for name in units}
    rows = sum(map(len, folds.values()))
    if rows < kind.least_rows_to_calibrate or any(of_rows.max() < _FOLDS - 1 for of_rows in folds.values()):
        remedy = f"Give it at least {kind.least_rows_to_calibrate}, from several groups."
        return uncalibrated(rows, precision, f"{rows} dev rows are too few to calibrate on. {remedy}")

    tempered, mapped = [], []  # each fold, under what was fitted on the others
    for inside, others in _parted(outputs, folds):
        trial, _ = _fit(others)
        confidences, right = _judged(inside.under(trial))
        with_map = _with_map(others.under(trial))
        tempered.append((confidences, right))
        mapped.append((with_map.mapped(confidences), right))
    calibration, warnings = _fit(outputs)
    trials = tempered
    if _is_clearly_better(_pooled(mapped), _pooled(tempered)):
        calibration, trials = _with_map(outputs.under(calibration)), mapped
    if calibration.has_thresholds:
        calibration = replace(calibration, folds=_thresholds_by_fold(outputs, folds, calibration.temperature))

    served, after = outputs.under(calibration), _pooled(trials)
    errors = {"before": calibration_error(*_judged(outputs)), "after": calibration_error(*after)}
    figures = {
        "rows": rows,
        "calibration_error": errors,
        "score": {"before": outputs.measure()["score"], "after": served.measure()["score"]},
        "reliability": reliability(*after),
    }
    if precision is not None:
        calibration = replace(calibration, least_confidence=_least_confidence(*_judged(served), precision))
        if calibration.least_confidence == NEVER_SURE:
            warnings.append(
                f"its dev rows do not show that any {_LEAST_SURE_ROWS} answers are right "
                f"{100 * precision:g}% of the time, so `predict` marks none as sure. Ask for less, give it "
                "more dev rows, or train a better model."
            )
        else:
            figures["sure"] = {"wanted": precision} | _sure(trials, _chances(familiar, folds), precision)
            if familiar:
                centres = familiar.centres.as_text()
                calibration = replace(calibration, centres=centres, most_distance=familiar.most_distance)
    return Calibrated(calibration, figures, warnings)


def _parted(outputs: Outputs, folds: Folds) -> Iterator[tuple[Outputs, Outputs]]:
    """Yields each fold's rows, and the others."""
    for fold in range(_FOLDS):
        inside = {name: folds[name] == fold for name in folds}
        yield outputs.only(inside), outputs.only({name: ~inside[name] for name in inside})


def _fit(outputs: Outputs) -> tuple[Calibration, list[str]]:
    warnings, calibration = [], Calibration()
    if (~outputs.verdicts().right).sum() >= _LEAST_MISTAKES:
        calibration = Calibration(temperature=_temperature(outputs))
    else:
        warnings.append(
            f"it makes under {_LEAST_MISTAKES} mistakes on its dev rows, too few to fit a temperature."
        )
    calibration, lacking = _with_thresholds(outputs.under(calibration))
    if lacking:
        warnings.append(
            f"{lacking[:10]} keep the usual threshold: to fit one takes {LEAST_OF_EACH} dev rows with that "
            "label, and as many without."
        )
    return calibration, warnings


def _with_thresholds(outputs: Outputs) -> tuple[Calibration, list[str]]:
    task, logits, splits = outputs
    largest = max(splits, key=lambda name: len(splits[name]))  # only MNLI has several, and no threshold
    return task.kind.fitted(logits[largest], splits[largest])


def _thresholds_by_fold(outputs: Outputs, folds: Folds, temperature: float) -> list[dict[str, Any]]:
    """Rows are known by their text, so that they are scored fairly in whatever file they come again."""
    entries = []
    for inside, others in _parted(outputs.under(Calibration(temperature)), folds):
        inputs = np.concatenate([Identities.of(rows).inputs for rows in inside.splits.values()])
        entries.append(_with_thresholds(others)[0].decisions | {"rows": keys_as_text(np.unique(inputs))})
    return entries


def _with_map(outputs: Outputs) -> Calibration:
    """Adds a map to their calibration, by isotonic regression over groups of rows of equal size."""
    (confidences, right), chance = _judged(outputs), outputs.task.kind.chance
    groups = min(len(right) // _ROWS_A_POINT, _MOST_POINTS)
    if groups < _LEAST_POINTS:
        return outputs.task.calibration
    if of_two_classes := chance == 0.5:  # a threshold may choose the less likely one
        right, confidences = right ^ (confidences < chance), np.maximum(confidences, 1 - confidences)
    tempered, shares, rows = np.transpose(reliability(confidences, right, groups))
    # One more row, as right as the model claims, keeps a group without mistakes short of certainty.
    shares = isotonic_regression((shares * rows + tempered) / (rows + 1), weights=rows).x.clip(chance, 1)
    inner = np.column_stack([tempered, shares + _UNMAPPED_SHARE * (tempered - shares)])
    points = np.array([[chance, chance], *inner[(chance < tempered) & (tempered < 1)], [1, 1]])
    if of_two_classes:
        points = np.concatenate([1 - points[:0:-1], points])
    return replace(outputs.task.calibration, confidence_map=points.tolist())


def _is_clearly_better(ours: Judged, other: Judged) -> bool:
    """Says whether the squared error of the same rows' confidences is lower by over its standard error."""
    gains = np.subtract(*other) ** 2 - np.subtract(*ours) ** 2
    return bool(gains.mean() > gains.std() / len(gains) ** 0.5)


def _temperature(outputs: Outputs) -> float:
    """Finds the one that gives the lowest training loss."""
    task, logits, splits = outputs
    parts = [(torch.from_numpy(task.kind.masked(logits[name])), pack_all(splits[name])) for name in splits]

    def loss(log_temperature: float) -> float:
        return sum(
            float(mean_loss(task.head, part / np.exp(log_temperature), batch)) for part, batch in parts
        )

    return float(np.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), options={"xatol": 1e-3}).x))


def _judged(outputs: Outputs) -> Judged:
    _, right, confidences = outputs.verdicts()
    return confidences, right


def _pooled(parts: Sequence[Judged]) -> Judged:
    confidences, right = zip(*parts, strict=True)
    return np.concatenate(confidences), np.concatenate(right)


def _least_confidence(confidences: np.ndarray, right: np.ndarray, precision: float) -> float:
    """Finds the lowest at which the share of right answers clears `precision` by its own standard error."""
    order = np.argsort(-confidences, kind="stable")
    counts, falling = np.arange(1, len(order) + 1), confidences[order]
    clears = right[order].cumsum() / counts - np.sqrt(precision * (1 - precision) / counts) >= precision
    is_a_cut = np.diff(falling, append=-1) < 0  # equal confidences fall on one side
    usable = np.flatnonzero(clears & is_a_cut & (counts >= _LEAST_SURE_ROWS))
    return float(falling[usable[-1]]) if len(usable) else NEVER_SURE


def _chances(familiar: Familiarity | None, folds: Folds) -> list[np.ndarray]:
    """Gives for each fold's rows the chances that they are familiar."""
    of_rows = np.concatenate(list(folds.values()))
    chances = np.concatenate(list(map(familiar.chances, folds))) if familiar else np.ones(len(of_rows))
    return [chances[of_rows == fold] for fold in range(_FOLDS)]


def _sure(trials: list[Judged], familiar: list[np.ndarray], precision: float) -> dict[str, float | None]:
    """Gives the share of rows that are marked as sure, and of those the share that is right."""
    by_fold = []
    for fold, (confidences, _) in enumerate(trials):
        least = _least_confidence(*_pooled(trials[:fold] + trials[fold + 1 :]), precision)
        by_fold.append(familiar[fold] * (confidences >= least))
    marked, right = np.concatenate(by_fold), _pooled(trials)[1]
    share_right = float(np.average(right, weights=marked)) if marked.any() else None
    return {"share": float(marked.mean()), "precision": share_right}
