"""`wcacl evaluate`: a saved model's scores and mistakes, and whether it is good enough."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import isclose
from pathlib import Path
from typing import Any

import numpy as np

from wcacl_fast.data.identity import Identities
from wcacl_fast.data.locations import sources_of
from wcacl_fast.data.memory import is_path
from wcacl_fast.data.sources import HubSource
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.plan.reading import keeps_files, trained_task
from wcacl_fast.run.folder import Results
from wcacl_fast.scoring.appraisal import appraised, class_warnings, without_appraisal
from wcacl_fast.scoring.diagnosis import Diagnosis
from wcacl_fast.scoring.difference import changed_answers, counted, difference
from wcacl_fast.scoring.evaluation import outputs_of, reported, sampled, summarise
from wcacl_fast.scoring.measuring import Outputs
from wcacl_fast.scoring.requirements import Requirement, verdicts
from wcacl_fast.scoring.subsets import by_value, sure_answers, values_of
from wcacl_fast.scoring.unknown_classes import Widened, with_any_classes
from wcacl_fast.tasks import InMemory, Task, leaks_of_held_out, load_for_evaluation, load_tasks
from wcacl_fast.tasks.files import has_dev
from wcacl_fast.tasks.loading import load_training_file
from wcacl_fast.tasks.task import Metric
from wcacl_fast.workflows.against import on_common_rows
from wcacl_fast.workflows.finished_run import FinishedRun, Names
from wcacl_fast.workflows.row_files import rows_to

log = logging.getLogger(__name__)

_ENOUGH = 0.9  # of the training rows. A baseline that is fitted on fewer would be too easy to beat


@dataclass(frozen=True)
class Asked:
    """What is wanted besides the scores. Each has the flag of its name."""

    errors: Path | None = None
    changes: Path | None = None
    copy: Sequence[str] = ()
    against: FinishedRun | None = None
    by: str | None = None
    require: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.copy and not (self.errors or self.changes):
            raise InputError("--copy puts columns into the file of mistakes. Name that with --errors FILE.")
        if self.changes and not self.against:
            raise InputError(
                "--changes lists the answers that differ from another run's. Add --against RUN0."
            )
        if self.changes and self.errors and self.changes.resolve() == self.errors.resolve():
            raise InputError(f"--changes and --errors are both {self.errors}. Give each its own file.")


def evaluate(
    run: FinishedRun,
    names: Names = None,
    data: Any = None,
    metrics: Mapping[str, Metric] | None = None,
    asked: Asked = Asked(),
) -> Results:
    """Scores the run's dev rows, or all of `data`."""
    requirements, other = list(map(Requirement.parse, asked.require)), asked.against
    needed = (
        [*run.needed_files(), *(other.needed_files() if other else ())]
        if asked.errors or asked.changes
        else []
    )
    needed += [Path(data)] if is_path(data) else []
    with (
        rows_to(asked.errors, "--errors", needed) as wrong,
        rows_to(asked.changes, "--changes", needed) as changed,
    ):
        tasks, theirs = _to_score(run, names, data, metrics or {}), dict[str, Task]()
        if other:
            tasks, theirs = on_common_rows(run, tasks, other, partial(_load, other, data), data is None)
        rows = run.experiment.train.eval_rows if data is None and not other else None
        scores, mistakes, changes = {}, list[Results](), list[Results]()
        for task in tasks:
            values = values_of(task, sampled(task.dev, rows), asked.by) if asked.by else None
            ours = _outputs(run, task, rows)
            before = _outputs(other, theirs[task.name]) if other and task.name in theirs else None
            scores[task.name] = entry = _entry(run, ours, is_on_dev_rows=data is None and not other)
            if data is not None and task.calibration.least_confidence is not None:
                entry["sure"] = sure_answers(run.model, run.task(task.name), ours)
            if other and before:
                changes += (found := changed_answers(ours, before, asked.copy if asked.changes else ()))
                entry["against"] = {"run": str(other.folder.path)} | difference(ours, before) | counted(found)
            if values and task.has_score:
                entry["by"] = {asked.by: by_value(values, ours, before)}
            if asked.errors:
                mistakes += [{"task": task.name} | row for row in Diagnosis(ours).mistakes(copy=asked.copy)]
        results = {"format": run.results["format"], **summarise(scores), "train": run.results["train"]}
        if requirements:
            results["requirements"] = judged = verdicts(requirements, tasks, results)
            results["passed"] = all(verdict["met"] for verdict in judged)
        wrong(sorted(mistakes, key=lambda row: -(row["confidence"] or 0)))  # numbers have none, and come last
        changed(changes)
    precision = run.experiment.predict.precision
    if precision not in ("auto", "fp32") and any(task.cross_validated for task in tasks):
        log.warning("A cross-validated score is stored, and says nothing of %s. Give --data.", precision)
    return results | ({"chosen_on": "dev"} if data is None and "best_step" in run.results["train"] else {})


def answered(run: FinishedRun, names: Names) -> list[Outputs]:
    """Gives each task's outputs on the run's dev rows."""
    return [_outputs(run, task, run.experiment.train.eval_rows) for task in _to_score(run, names, None, {})]


def with_dev_rows(run: FinishedRun, names: Names, in_memory: InMemory | None = None) -> list[Task]:
    """Unless it is asked for by name, an inherited task whose rows are gone is left out.

    The rows of a cross-validated task carry the logits that the run has stored. A task that is `in_memory`
    takes the dev rows there, or else those of the training rows there that it has not trained on.
    """
    tasks, given = [], {name: rows.get("dev", rows.get("train")) for name, rows in (in_memory or {}).items()}
    for trained in run.tasks(names or run.usual_names):
        rows = given.get(trained.name)
        try:
            tasks.append(
                load_for_evaluation(trained, run.sequencer) if rows is None else _load(run, rows, trained)
            )
        except InputError as error:
            if names or trained.name in run.listed_names:
                raise
            log.warning("The earlier task %r is left out: %s", trained.name, error)
    if guessed := [task for task in tasks if task.holds_out and task.held_out is None]:
        _warn_of_guessed_splits(run, guessed)
    if not run.folder.conventions().guards_scores:  # it keeps the scores that it had
        return tasks
    out_of_fold, keeps = run.folder.out_of_fold(), keeps_files(run.experiment) and not given
    return [
        out_of_fold[task.name].attached_to(
            replace(run.without_seen_rows(replace(task, dev={}), keeps), dev=task.dev)
        )
        if task.name in out_of_fold
        and (task.holds_out or (task.name in given and out_of_fold[task.name].knows_any(task.dev["dev"])))
        else run.without_seen_rows(task, keeps)
        for task in tasks
    ]


def with_data(run: FinishedRun, names: Names, data: Any, to_score: bool = False) -> list[Task]:
    """Rows that are only `to_score` may have any classes, and the paper's recipe scores all of them."""
    load = partial(_load, run, data)
    tasks = [with_any_classes(spec, load) if to_score else load(spec) for spec in run.tasks(names)]
    return [run.without_seen_rows(task, to_score and keeps_files(run.experiment)) for task in tasks]


def _load(run: FinishedRun, data: Any, spec: TaskSpec) -> Task:
    """Reads all of `data`, or else every row of the file that the task's dev rows come from."""
    if is_path(data):
        return load_for_evaluation(spec, run.sequencer, path=str(data))
    spec = replace(spec, config=spec.config.replace(test=None))
    if data is None and not has_dev(sources_of(spec.config, None)):
        return load_training_file(spec, run.sequencer)
    return load_for_evaluation(spec, run.sequencer, in_memory=None if data is None else {"dev": data})


def _to_score(run: FinishedRun, names: Names, data: Any, metrics: Mapping[str, Metric]) -> list[Task]:
    tasks = with_dev_rows(run, names) if data is None else with_data(run, names, data, to_score=True)
    return [_with_metric(run, task, metrics) for task in tasks]


def _outputs(run: FinishedRun, task: Task, rows: int | None = None) -> Outputs:
    return outputs_of(Widened(run.model, run.base.known_heads), task, rows)


def _with_metric(run: FinishedRun, task: Task, metrics: Mapping[str, Metric]) -> Task:
    if task.name not in metrics and (name := run.folder.extensions().get("metrics", {}).get(task.name)):
        log.warning(
            "task %r was scored by your own %s, which a run does not store. This score is the usual one; for "
            "yours, call Run.evaluate(metrics=...).",
            *(task.name, name),
        )
    return replace(task, custom_metric=metrics.get(task.name))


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


def _entry(run: FinishedRun, outputs: Outputs, is_on_dev_rows: bool) -> Results:
    """Puts a new score into a task's results. The stored interval and baselines hold only for the old one."""
    task, stored = outputs.task, run.results["tasks"].get(outputs.task.name, {})
    new = reported([outputs])["tasks"][task.name]
    is_as_stored = is_on_dev_rows and all(
        then == now if then is None or now is None else isclose(then, now, abs_tol=0.01)
        for then, now in ((stored.get(key), new[key]) for key in ("score", "examples"))
    )
    warnings = class_warnings(task.name, new)
    if not (is_as_stored or task.seen & task.dev.keys()):
        new = appraised(outputs._replace(task=_with_trained_rows(run, task)))
        warnings = new["warnings"]
    if is_on_dev_rows and task.calibration.has_thresholds and not task.calibration.folds:
        warnings.append(
            f"task {task.name!r}: an earlier release chose its thresholds, perhaps on these rows, which "
            "flatters the score. `wcacl calibrate` mends that."
        )
    for warning in warnings:
        log.warning("%s", warning)
    if is_as_stored:
        return stored | new
    stored = {key: value for key, value in stored.items() if key != "scored_on"}
    return without_appraisal(stored) | new | ({"warnings": warnings} if warnings else {})


def _with_trained_rows(run: FinishedRun, task: Task) -> Task:
    """Gives it, for the baselines, the rows that the model learnt from, or none if they are not at hand."""
    record = next(record for record in run.history if record.config.name == task.name)
    spec = replace(trained_task(record, run.experiment, run.base), head=task.head)
    with suppress(InputError):
        source = sources_of(spec.config, None).get("train")
        if record.rows and source and not isinstance(source, HubSource):  # they are not worth a download
            rows, trained = load_training_file(spec, run.sequencer).dev["dev"], record.rows.trained
            rows = rows.take_rows(np.flatnonzero(trained.holds(Identities.by_letters(rows))))
            if rows.n_rows >= _ENOUGH * len(trained.inputs):
                return replace(
                    task, train=task.copies.marked(rows) if task.copies and task.holds_out else rows
                )
    return replace(task, train=task.train.sample_rows(0))
