"""The tasks of the run that an experiment starts from. Its run inherits those that it does not list."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from wcacl_fast.config import Experiment
from wcacl_fast.errors import InputError
from wcacl_fast.model.storage import MODEL_FOLDER
from wcacl_fast.run.folder import Run
from wcacl_fast.run.record import TaskRecord
from wcacl_fast.scoring.evaluation import Logits, evaluate
from wcacl_fast.tasks import Task, Trained, load_for_evaluation

log = logging.getLogger(__name__)

_NOTABLE_LOSS = 1.0  # points of a score


def source_of(encoder: str) -> Run:
    """A run's `model` folder may be named itself."""
    path = Path(encoder)
    return Run(path.parent if path.name == MODEL_FOLDER else path)


def tasks_of(encoder: str) -> list[TaskRecord]:
    """None if the model is all that was kept of the run, or is only the base of its experts."""
    source = source_of(encoder)
    if not (source.finished and source.experiment_file.is_file()) or source.experiment().experts:
        return []
    return source.task_records()


def warn_of_lost_tasks(encoder: str, heads: Sequence[str]) -> None:
    """For a saved model whose tasks are not known. `heads` are those that the experiment does not name."""
    if (source := source_of(encoder)).experiment_file.is_file() and source.experiment().experts:
        log.warning(
            "%s blends several models, and this run starts from their base alone. To start from an expert, "
            "and keep its tasks, name its folder in experts/.",
            source.path,
        )
    elif heads:
        log.warning(
            "%s has the heads %s, but lacks the files of its run, so this run will not answer their tasks. "
            "To keep them, name the run's whole folder as the encoder.",
            *(encoder, heads),
        )


def not_listed(earlier: Sequence[TaskRecord], experiment: Experiment) -> list[TaskRecord]:
    names = {task.name for task in experiment.tasks}
    return [record for record in earlier if record.config.name not in names]


class Forgetting:
    """Scores inherited tasks before and after training, as far as their dev rows can still be read."""

    def __init__(self, tasks: Sequence[tuple[Trained, TaskRecord]], rows: int | None, frozen: bool) -> None:
        self._remedy = "give the new task its own name as `head`" if frozen else "set model.frozen = true"
        self._rows, self._tasks = rows, list[Task]()
        self.exposed = {trained.name for trained, _ in tasks}
        for trained, record in tasks:
            try:
                self._tasks.append(load_for_evaluation(trained, held_out=record.held_out))
            except InputError as error:
                log.warning(
                    "Training may harm the earlier task %r, and that cannot be measured: %s "
                    "To keep it as it is, %s.",
                    *(trained.name, error, self._remedy),
                )

    def scores(self, before: Callable[[], Logits], after: Logits) -> dict[str, Any]:
        if not self._tasks:
            return {}
        then, now = (evaluate(logits, self._tasks, self._rows)["tasks"] for logits in (before(), after))
        scores = {name: {"before": then[name]["score"], "after": now[name]["score"]} for name in now}
        for name, own in scores.items():
            if own["after"] < own["before"] - _NOTABLE_LOSS:
                log.warning(
                    "The earlier task %r fell from %.1f to %.1f. List it again, or %s.",
                    *(name, own["before"], own["after"], self._remedy),
                )
        return scores
