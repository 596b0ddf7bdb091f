"""`wcacl calibrate`: temperatures and thresholds from the dev rows, stored beside the untouched weights."""

import logging
from dataclasses import replace
from typing import Any

from wcacl_fast.errors import InputError, TrainingError
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.run.folder import Results
from wcacl_fast.scoring.appraisal import appraised, without_appraisal
from wcacl_fast.scoring.calibration import calibrations, has_probabilities
from wcacl_fast.scoring.diagnosis import Diagnosis
from wcacl_fast.scoring.evaluation import outputs_of, summarise
from wcacl_fast.scoring.familiarity import has_distances
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.cross_validation import with_every_row
from wcacl_fast.tasks.loading import load_as_trained
from wcacl_fast.workflows.evaluate import with_data, with_dev_rows
from wcacl_fast.workflows.finished_run import FinishedRun, Names
from wcacl_fast.workflows.report import write_report

log = logging.getLogger(__name__)


def calibrate(
    run: FinishedRun, names: Names = None, precision: float | None = None, data: Any = None
) -> dict[str, Any]:
    """Fits the named tasks afresh, on the dev rows or on all of `data`. The others keep what they have.

    Without a `precision`, a task keeps any that was asked of it before.
    """
    if precision is not None and not 0 < precision < 1:
        raise InputError(f"--precision is {precision}. Give the share that is to be right, such as 0.95.")
    tasks = with_dev_rows(run, names) if data is None else with_data(run, names, data)
    if not any(map(has_probabilities, tasks)):
        raise InputError(f"task {tasks[0].name!r} predicts numbers, and has no probabilities to calibrate.")
    for task in filter(has_probabilities, tasks):
        left = 0 if task.seen & task.dev.keys() else sum(rows.n_rows for rows in task.dev.values())
        if data is not None and task.notices and left < task.kind.least_rows_to_calibrate:
            raise InputError(
                f"task {task.name!r}: only {left:,} of these rows are new to the model, and it takes "
                f"{task.kind.least_rows_to_calibrate} to calibrate. Give rows that it has not trained on."
            )
    rows = run.experiment.train.eval_rows if data is None else None
    stored = run.folder.calibrations()
    precisions = {task.name: precision or stored.get(task.name, {}).get("precision") for task in tasks}
    tasks = [_with_training_rows(run, task) if precisions[task.name] else task for task in tasks]
    fitted = calibrations(run.model, tasks, rows, precisions)
    for name, entry in fitted.items():
        for warning in entry["warnings"]:
            log.warning("task %r: %s", name, warning)
        if run.blend:  # the other blend has other logits, and goes uncalibrated
            entry["blend"] = run.blend
        if "calibration_error" in entry["figures"] or name not in stored:  # too few rows undo nothing
            stored[name] = run.to_store(name, entry)
    _store(run, stored)
    return {"tasks": fitted}


def _with_training_rows(run: FinishedRun, task: Task) -> Task:
    """They tell which rows are unfamiliar. If they are gone, or were in memory, the task gets none."""
    if not has_distances(task) or run.experts:
        return task
    try:
        trained = load_as_trained(run.task(task.name), run.sequencer)
    except InputError:
        return task
    is_whole = task.name in run.folder.out_of_fold()
    return replace(task, train=(with_every_row(trained) if is_whole else trained).train)


def undo(run: FinishedRun, names: Names = None) -> dict[str, Any]:
    """Returns the calibrations that remain."""
    stored = run.folder.calibrations()
    undone = {task.name for task in run.tasks(names)} if names else set(stored)
    kept = {name: entry for name, entry in stored.items() if name not in undone}
    _store(run, kept)
    return {"tasks": kept}


def _store(run: FinishedRun, tasks: dict[str, Any]) -> None:
    """Other thresholds give other answers, so the run's scores and mistakes are replaced along with them."""
    stored, results, diagnoses = run.folder.calibrations(), run.folder.results(), run.folder.diagnoses()
    as_trained, changed = FinishedRun(run.folder.path) if run.overrides or run.experts else run, False
    for name in list(results["tasks"]):
        then, now = (as_trained.calibration_in(entries, name) for entries in (stored, tasks))
        if (
            then != now
            and results["tasks"][name]["score"] is not None
            and (then.has_thresholds or now.has_thresholds)
        ):
            _score_again(as_trained, name, now, results, diagnoses)
            changed = True
    try:
        run.save_calibrations(tasks)
        if changed:
            run.folder.save_diagnoses(diagnoses)
            run.results = run.folder.finish(results)
    except TrainingError as error:
        raise InputError(
            f"{run.folder.path} cannot be written ({error.__cause__}). Calibrate a copy of it."
        ) from error
    write_report(run.folder.path)


def _score_again(
    run: FinishedRun, name: str, calibration: Calibration, results: Results, diagnoses: dict[str, Any]
) -> None:
    """Changes the task's entries in `results` and `diagnoses`, or marks its score as out of date."""
    try:
        if name in run.folder.extensions().get("metrics", {}):
            raise InputError("a run does not store your own metric.")
        task = replace(with_dev_rows(run, name)[0], calibration=calibration)
        dev = outputs_of(run.model, task, run.experiment.train.eval_rows)
        diagnoses[name] = Diagnosis(dev).as_json()
    except InputError as error:
        warning = f"task {name!r}: its thresholds have changed since this score was taken."
        log.warning("%s It cannot be taken again: %s", warning, error)
        entry = results["tasks"][name]
        entry["warnings"] = list(dict.fromkeys([*entry.get("warnings", ()), warning]))
        return
    tested = [(results["test"], outputs_of(run.model, replace(task, dev=task.test)))] if task.test else []
    for scores, outputs in (results, dev), *tested:
        old = scores["tasks"][name]
        new = without_appraisal(old) | appraised(outputs, old.get("baselines", {}))
        scores |= summarise(scores["tasks"] | {name: new})
