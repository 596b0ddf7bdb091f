"""`wcacl distill`: writes the experiment of a run's student, which then trains like any other."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wcacl_fast.config import Experiment, TaskConfig
from wcacl_fast.config.file import key_of, validated
from wcacl_fast.data.files import matching
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.new_rows import unlabelled_source
from wcacl_fast.workflows.finished_run import FinishedRun

log = logging.getLogger(__name__)


def student_experiment(
    path: Path, student: str | None, unlabelled: Sequence[Path], overrides: Sequence[str]
) -> Experiment:
    """It has the teacher's tasks, and leaves all that depends on the encoder to the recipe."""
    run = FinishedRun(path)
    readable = _readable_by_task(run, [file for pattern in unlabelled for file in matching(pattern)])
    tasks = [_task(run, run.records[name].config, readable.get(name)) for name in run.usual_names]
    if not student and "model.layers" in map(key_of, overrides):
        student = str(path)
    table = {
        "seed": run.experiment.seed,
        "model": {"encoder": student} if student else {},
        "train": {"teacher": str(path)},
        "task": tasks,
    }
    return validated(table, "the student's experiment", overrides)


def _task(run: FinishedRun, config: TaskConfig, unlabelled: list[str] | None) -> dict[str, Any]:
    prefix = None if config.prefix == run.base.prefix else config.prefix
    keys = {"prefix": prefix, "max_length": None, "windows": None, "overlap": None}
    return config.replace(**keys, unlabelled=tuple(unlabelled or ()) or config.unlabelled).model_dump(
        exclude_none=True
    )


def _readable_by_task(run: FinishedRun, files: Sequence[Path]) -> dict[str, list[str]]:
    """A file serves each task whose columns it has."""
    readable: dict[str, list[str]] = {}
    for file in files:
        errors = {}
        for task in run.tasks(run.usual_names):
            try:
                next(task.stream(unlabelled_source(task.config, file), run.sequencer), None)
                readable.setdefault(task.name, []).append(str(file))
            except InputError as error:
                errors[task.name] = error
        if len(errors) == len(run.usual_names):
            raise InputError(f"--unlabelled: {errors[run.usual_names[0]]}")
        for name, reason in errors.items():
            log.info("task %r does not learn from %s: %s", name, file.name, reason)
    if files and (without := [name for name in run.usual_names if name not in readable]):
        log.warning("No file of --unlabelled can be read by the task(s) %s.", ", ".join(map(repr, without)))
    return readable
