"""`wcacl evaluate`: a saved model's scores, and its mistakes."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from math import isclose
from pathlib import Path
from typing import Any

from wcacl_fast.data.memory import is_path
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.plan.reading import keeps_files
from wcacl_fast.run.folder import Results
from wcacl_fast.scoring.appraisal import class_warnings, without_appraisal
from wcacl_fast.scoring.diagnosis import Diagnosis
from wcacl_fast.scoring.evaluation import outputs_of, reported
from wcacl_fast.scoring.measuring import Outputs
from wcacl_fast.scoring.unknown_classes import Widened, with_any_classes
from wcacl_fast.tasks import Task, leaks_of_held_out, load_for_evaluation, load_tasks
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
    copy: Sequence[str] = (),
) -> Results:
    """Scores the run's dev rows, or all of `data`. The file `errors` gets the wrong ones, with `copy`."""
    if copy and not errors:
        raise InputError("--copy puts columns into the file of mistakes. Name that with --errors FILE.")
    with ExitStack() as stack:
        if errors:
            inputs = [Path(data)] if is_path(data) else []
            format = format_of(errors, "--errors")
            draft = stack.enter_context(file_at(errors, inputs + run.needed_files(), "--errors"))
        outputs = answered(run, names, data, metrics)
        if errors:
            write_rows(_mistakes(outputs, copy), draft, format)
    trained = run.results["tasks"]
    scores = reported(outputs)
    for task in (each.task for each in outputs):
        new = scores["tasks"][task.name]
        for warning in (warnings := _warnings(task, new, data is None)):
            log.warning("%s", warning)
        scores["tasks"][task.name] = _updated(trained.get(task.name, {}), new, warnings, data is None)
    precision = run.experiment.predict.precision
    if precision not in ("auto", "fp32") and any(each.task.cross_validated for each in outputs):
        log.warning("A cross-validated score is stored, and says nothing of %s. Give --data.", precision)
    if data is None and "best_step" in run.results["train"]:
        scores["chosen_on"] = "dev"
    return {"format": run.results["format"], **scores, "train": run.results["train"]}


def answered(
    run: FinishedRun, names: Names, data: Any = None, metrics: Mapping[str, Metric] | None = None
) -> list[Outputs]:
    """Gives each task's outputs on the run's dev rows, or on all of `data`."""
    tasks = with_dev_rows(run, names) if data is None else with_data(run, names, data, to_score=True)
    rows = run.experiment.train.eval_rows if data is None else None
    model = Widened(run.model, run.base.known_heads)
    return [outputs_of(model, _with_metric(run, task, metrics or {}), rows) for task in tasks]


def with_dev_rows(run: FinishedRun, names: Names) -> list[Task]:
    """Unless it is asked for by name, an inherited task whose rows are gone is left out.

    The rows of a cross-validated task carry the logits that the run has stored.
    """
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
    if not run.folder.conventions().guards_scores:  # it keeps the scores that it had
        return tasks
    out_of_fold, keeps = run.folder.out_of_fold(), keeps_files(run.experiment)
    return [
        out_of_fold[task.name].attached_to(
            replace(run.without_seen_rows(replace(task, dev={}), keeps), dev=task.dev)
        )
        if task.name in out_of_fold and task.holds_out
        else run.without_seen_rows(task, keeps)
        for task in tasks
    ]


def with_data(run: FinishedRun, names: Names, data: Any, to_score: bool = False) -> list[Task]:
    """Rows that are only `to_score` may have any classes, and the paper's recipe scores all of them."""

    def load(spec: TaskSpec) -> Task:
        if is_path(data):
            return load_for_evaluation(spec, run.sequencer, path=str(data))
        untested = replace(spec, config=spec.config.replace(test=None))
        return load_for_evaluation(untested, run.sequencer, in_memory={"dev": data})

    tasks = [with_any_classes(spec, load) if to_score else load(spec) for spec in run.tasks(names)]
    return [run.without_seen_rows(task, to_score and keeps_files(run.experiment)) for task in tasks]


def _with_metric(run: FinishedRun, task: Task, metrics: Mapping[str, Metric]) -> Task:
    if task.name not in metrics and (name := run.folder.extensions().get("metrics", {}).get(task.name)):
        log.warning(
            "task %r was scored by your own %s, which a run does not store. This score is the usual one; for "
            "yours, call Run.evaluate(metrics=...).",
            *(task.name, name),
        )
    return replace(task, custom_metric=metrics.get(task.name))


def _mistakes(outputs: Sequence[Outputs], copy: Sequence[str]) -> list[dict[str, Any]]:
    """Numbers have no confidence. They come last, task by task."""
    rows = [{"task": each.task.name} | row for each in outputs for row in Diagnosis(each).mistakes(copy=copy)]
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


def _warnings(task: Task, measured: Results, is_on_dev_rows: bool) -> list[str]:
    warnings = class_warnings(task.name, measured)
    if is_on_dev_rows and task.calibration.has_thresholds and not task.calibration.folds:
        warnings.append(
            f"task {task.name!r}: an earlier release chose its thresholds, perhaps on these rows, which "
            "flatters the score. `wcacl calibrate` mends that."
        )
    return warnings


def _updated(stored: Results, new: Results, warnings: list[str], is_on_dev_rows: bool) -> Results:
    """Puts a new score into a task's results. An interval and baselines hold only for the old one."""
    pairs = [(stored.get(key), new[key]) for key in ("score", "examples")]
    if is_on_dev_rows and all(
        then == now if then is None or now is None else isclose(then, now, abs_tol=0.01)
        for then, now in pairs
    ):
        return stored | new
    stored = {key: value for key, value in stored.items() if key != "scored_on"}
    return without_appraisal(stored) | new | ({"warnings": warnings} if warnings else {})
