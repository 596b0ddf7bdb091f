"""A strategy that is a user's function from the tasks' progress to their weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wcacl_fast.errors import InputError
from wcacl_fast.sampling import checks
from wcacl_fast.sampling.one_batch import OneBatch

_RATE = 0.1  # of the moving average of the losses


class TaskProgress(NamedTuple):
    """What a strategy of your own is told of a task."""

    rows: int
    """Its training examples."""
    batches: int
    """Trained so far."""
    loss: float
    """A moving average of its training loss, which starts at `prior_loss`."""
    prior_loss: float
    """The loss of the best answer that ignores the text."""


Weigh = Callable[[dict[str, TaskProgress]], Mapping[str, float]]


class Custom(OneBatch):
    """All state is kept here, so a function without any of its own resumes exactly."""

    name = "custom"
    observes = True

    def __init__(
        self, weigh: Weigh, tasks: dict[str, TaskProgress], seed: int, task_weights: Sequence[float]
    ) -> None:
        super().__init__(len(tasks), seed, task_weights)
        self._weigh, self._tasks = weigh, tasks
        self._ask()

    def observe(self, task: int, loss: float, after: float | None = None) -> None:
        name, last = list(self._tasks.items())[task]
        average = last.loss + _RATE * (loss - last.loss)
        self._tasks[name] = last._replace(batches=last.batches + 1, loss=average)
        self._ask()

    def _ask(self) -> None:
        weights = self._weigh(dict(self._tasks))
        if not isinstance(weights, Mapping) or weights.keys() != self._tasks.keys():
            raise InputError(
                f"strategy returned {weights!r}. Return a weight for each of {list(self._tasks)}."
            )
        masses = np.array([weights[name] for name in self._tasks])
        self._favour(checks.masses("the weights that strategy returns", masses, len(masses)))

    def _save(self) -> dict[str, Any]:
        return {"tasks": {name: list(progress) for name, progress in self._tasks.items()}}

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._tasks = {name: TaskProgress(*state["tasks"][name]) for name in self._tasks}
        self._ask()
