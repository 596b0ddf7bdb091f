"""`wcacl calibrate`: temperatures and thresholds from the dev rows, stored beside the untouched weights."""

import logging
from typing import Any

from wcacl_fast.errors import InputError, TrainingError
from wcacl_fast.scoring.calibration import calibrations, has_probabilities
from wcacl_fast.workflows.evaluate import with_data, with_dev_rows
from wcacl_fast.workflows.finished_run import FinishedRun, Names
from wcacl_fast.workflows.report import write_report

log = logging.getLogger(__name__)


def calibrate(
    run: FinishedRun, names: Names = None, precision: float | None = None, data: Any = None
) -> dict[str, Any]:
    """Fits the named tasks afresh, on the dev rows or on all of `data`. The others keep what they have."""
    if precision is not None and not 0 < precision < 1:
        raise InputError(f"--precision is {precision}. Give the share that is to be right, such as 0.95.")
    tasks = with_dev_rows(run, names) if data is None else with_data(run, names, data)
    if not any(map(has_probabilities, tasks)):
        raise InputError(f"task {tasks[0].name!r} predicts numbers, and has no probabilities to calibrate.")
    rows = run.experiment.train.eval_rows if data is None else None
    fitted = calibrations(run.model, tasks, rows, precision)
    stored = run.folder.calibrations()
    for name, entry in fitted.items():
        for warning in entry["warnings"]:
            log.warning("task %r: %s", name, warning)
        if run.blend:  # the other blend has other logits, and goes uncalibrated
            entry["blend"] = run.blend
        if "calibration_error" in entry["figures"] or name not in stored:  # too few rows undo nothing
            stored[name] = entry
    _store(run, stored)
    return {"tasks": fitted}


def undo(run: FinishedRun, names: Names = None) -> dict[str, Any]:
    """Returns the calibrations that remain."""
    stored = run.folder.calibrations()
    undone = {task.name for task in run.tasks(names)} if names else set(stored)
    kept = {name: entry for name, entry in stored.items() if name not in undone}
    _store(run, kept)
    return {"tasks": kept}


def _store(run: FinishedRun, tasks: dict[str, Any]) -> None:
    try:
        run.save_calibrations(tasks)
    except TrainingError as error:
        raise InputError(
            f"{run.folder.path} cannot be written ({error.__cause__}). Calibrate a copy of it."
        ) from error
    write_report(run.folder.path)
