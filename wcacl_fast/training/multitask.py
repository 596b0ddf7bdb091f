"""Multi-task training: the strategy queues batches, and each step takes the next few."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wcacl_fast.config import Experiment, TrainConfig
from wcacl_fast.sampling import Strategy
from wcacl_fast.tasks import Task
from wcacl_fast.training.backends.base import Backend
from wcacl_fast.training.loop import Loop

Rates = Callable[[int], float]  # the number of a step, from 0 -> its learning rate


def linear_rates(train: TrainConfig, steps: int) -> Rates:
    """Up, then down. Neither the first step nor the last is wasted on a rate of zero."""
    rising = round(train.warmup * steps)
    return lambda step: (
        train.lr * ((step + 1) / rising if step < rising else (steps - step) / (steps - rising))
    )


class MultiTaskLoop(Loop):
    def __init__(
        self,
        experiment: Experiment,
        tasks: Sequence[Task],
        backend: Backend,
        strategy: Strategy,
        rates: Rates | None = None,
    ) -> None:
        super().__init__(experiment, tasks, backend, strategy)
        self._rates = rates or linear_rates(experiment.train, self.schedule.scheduled_steps)
        self.pending: deque[int] = deque()  # chosen, and not yet trained

    def _take_step(self) -> None:
        accumulation = self.experiment.train.accumulation
        while len(self.pending) < accumulation:
            self.pending.extend(self._round()[1])
        self._train([self.pending.popleft() for _ in range(accumulation)], self._rate(self.step))

    def _rate(self, step: int) -> float:
        return self._rates(self.schedule.position(step))

    def _progress(self) -> tuple[dict[str, Any], np.ndarray]:
        return {"lr": self._rate(max(self.step - 1, 0))}, self.strategy.policy

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"pending": list(self.pending)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.pending = deque(state["pending"])
