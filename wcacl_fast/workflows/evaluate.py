"""`wcacl evaluate`: a saved model's scores, and its mistakes."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from math import isclose, nan
from pathlib import Path
from typing import Any

from wcacl_fast.data.locations import sources_of
from wcacl_fast.data.memory import is_path
from wcacl_fast.data.sources import HubSource
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.run.folder import Results
from wcacl_fast.scoring.appraisal import APPRAISAL
from wcacl_fast.scoring.diagnosis import Diagnosis
from wcacl_fast.scoring.evaluation import measured, outputs_of
from wcacl_fast.scoring.measuring import Outputs
from wcacl_fast.tasks import Task, leaks_of_held_out, load_for_evaluation, load_tasks
from wcacl_fast.tasks.leaks import rows_trained_on
from wcacl_fast.tasks.loading import load_with_training_rows
from wcacl_fast.tasks.task import Metric
from wcacl_fast.workflows.destinations import file_at
from wcacl_fast.workflows.finished_run import FinishedRun, Names
from wcacl_fast.workflows.row_files import format_of, write_rows

log = logging.getLogger(__name__)


def evaluate(
    run: FinishedRun,
    names: Names = None,
    data: Any = None,
    errors: Path | None = None,
    metrics: Mapping[str, Metric] | None = None,
) -> Results:
    """Scores the run's dev rows, or all of `data`. The file `errors` gets the wrong ones."""
    with ExitStack() as stack:
        if errors:
            inputs = [Path(data)] if is_path(data) else []
            format = format_of(errors, "--errors")
            draft = stack.enter_context(file_at(errors, inputs + run.needed_files(), "--errors"))
        if data is None:  # thresholds were fitted on the dev rows, and would flatter their scores
            tasks = list(map(_without_thresholds, with_dev_rows(run, names)))
            rows = run.experiment.train.eval_rows
        else:
            tasks, rows = with_data(run, names, data), None
        outputs = [outputs_of(run.model, _with_metric(run, task, metrics or {}), rows) for task in tasks]
        if errors:
            write_rows(_mistakes(outputs), draft, format)
    trained = run.results["tasks"]
    scores = measured(outputs)
    scores["tasks"] = {
        name: _updated(trained.get(name, {}), new, data is None) for name, new in scores["tasks"].items()
    }
    if data is None and "best_step" in run.results["train"]:
        scores["chosen_on"] = "dev"
    return {"format": run.results["format"], **scores, "train": run.results["train"]}


def with_dev_rows(run: FinishedRun, names: Names) -> list[Task]:
    """Unless it is asked for by name, an inherited task whose rows are gone is left out."""
    tasks = []
    for trained in run.tasks(names or run.usual_names):
        try:
            tasks.append(load_for_evaluation(trained, run.sequencer))
        except InputError as error:
            if names or trained.name in run.listed_names:
                raise
            log.warning("The earlier task %r is left out: %s", trained.name, error)
    if guessed := [task for task in tasks if task.holds_out and task.held_out is None]:
        _warn_of_guessed_splits(run, guessed)
    return tasks


def with_data(run: FinishedRun, names: Names, data: Any) -> list[Task]:
    if is_path(data):
        tasks = [load_for_evaluation(spec, run.sequencer, path=str(data)) for spec in run.tasks(names)]
    else:
        untested = (replace(spec, config=spec.config.replace(test=None)) for spec in run.tasks(names))
        tasks = [load_for_evaluation(spec, run.sequencer, in_memory={"dev": data}) for spec in untested]
    for task in tasks:
        _warn_of_training_rows(run, task)
    return tasks


def _warn_of_training_rows(run: FinishedRun, task: Task) -> None:
    """The warning is not worth a download."""
    with suppress(InputError):  # the training file may be gone
        if isinstance(sources_of(task.config, None).get("train"), HubSource):
            return
        trained = load_with_training_rows(run.task(task.name), run.sequencer)
        if seen := rows_trained_on(trained, task.dev["dev"]):
            log.warning(
                "task %r: %s of these rows are in its training file, so the run may look better than it is. "
                "Give rows that it has not seen.",
                *(task.name, f"{seen:,}"),
            )


def _without_thresholds(task: Task) -> Task:
    return replace(task, calibration=Calibration(task.calibration.temperature))


def _with_metric(run: FinishedRun, task: Task, metrics: Mapping[str, Metric]) -> Task:
    if task.name not in metrics and (name := run.folder.extensions().get("metrics", {}).get(task.name)):
        log.warning(
            "task %r was scored by your own %s, which a run does not store. This score is the usual one; for "
            "yours, call Run.evaluate(metrics=...).",
            *(task.name, name),
        )
    return replace(task, custom_metric=metrics.get(task.name))


def _mistakes(outputs: Sequence[Outputs]) -> list[dict[str, Any]]:
    """Numbers have no confidence. They come last, task by task."""
    rows = [{"task": each.task.name} | row for each in outputs for row in Diagnosis(each).mistakes()]
    return sorted(rows, key=lambda row: -(row["confidence"] or 0))


def _warn_of_guessed_splits(run: FinishedRun, guessed: Sequence[Task]) -> None:
    """The run has no record of their held-out rows, so their files were divided again."""
    for task in guessed:
        if task.fingerprint != run.records[task.name].fingerprint:
            log.warning(
                "task %r: this run did not record which rows it held out, and its data or settings have "
                "changed. It may have trained on the rows that are scored. Give other rows with --data.",
                task.name,
            )
    configs = [task.config for task in run.tasks(run.listed_names)]
    with suppress(InputError):  # another task's training file may be gone
        guessed = load_tasks(configs, run.sequencer, run.base.known_heads, alone=True)
    for warning in leaks_of_held_out(guessed):
        log.warning("%s", warning)


def _updated(stored: Results, new: Results, is_on_dev_rows: bool) -> Results:
    """Puts a new score into a task's results. An interval and baselines hold only for the old one."""
    same = is_on_dev_rows and all(
        isclose(stored.get(key, nan), new[key], abs_tol=0.01) for key in ("score", "examples")
    )
    return {key: value for key, value in stored.items() if same or key not in APPRAISAL} | new
