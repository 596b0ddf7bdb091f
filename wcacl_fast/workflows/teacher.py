"""Opens the run that `train.teacher` names."""

from dataclasses import replace
from pathlib import Path

from wcacl_fast.config import Experiment
from wcacl_fast.data.files import file_digest
from wcacl_fast.errors import InputError
from wcacl_fast.inference.model import Model
from wcacl_fast.plan.teacher import Teacher
from wcacl_fast.workflows.finished_run import FinishedRun


def teacher_of(experiment: Experiment) -> Teacher | None:
    if not experiment.train.teacher:
        return None
    run = FinishedRun(path := Path(experiment.train.teacher))
    digest = file_digest(run.folder.results_file)

    def load() -> Model:
        again = FinishedRun(path)
        if file_digest(again.folder.results_file) != digest:
            raise InputError(
                f"train.teacher: {path} has changed while it was in use. Start the student again."
            )
        return again.model

    return Teacher(
        replace(run.base, earlier=run.history),
        {name: run.task(name) for name in run.records},
        run.results,
        digest,
        load,
    )
