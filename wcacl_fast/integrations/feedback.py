"""Carries the losses of trained batches back to a strategy."""

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from wcacl_fast.integrations import ranks
from wcacl_fast.integrations.scoring import Scorer, usable
from wcacl_fast.sampling.driver import Driver

log = logging.getLogger(__name__)


class _Accumulated(NamedTuple):
    """A batch whose gradient awaits the optimiser's step, after which it is scored again."""

    id_: int
    task: int
    batch: Any
    before: torch.Tensor


class Feedback:
    """Losses stay on their device until `deliver`, so that the host seldom waits for a GPU."""

    def __init__(self, driver: Driver, names: list[str], score: Scorer) -> None:
        self._driver, self._names, self._score = driver, names, score
        self._undelivered: list[tuple[int, torch.Tensor]] = []  # a task, and what `Strategy.observe` takes
        self._before = torch.empty(0)  # the score of the batch that is trained next
        self._in_step: list[_Accumulated] = []
        self._warned = False

    def before_training(self, task: int, batch: Any) -> None:
        """For the batch that is trained next. One that is further ahead would be scored on older weights."""
        if self._driver.strategy.needs == "trained":
            self._before = self._score([(self._names[task], batch)])[0]

    def after_training(self, id_: int, task: int, batch: Any, loss: torch.Tensor, stepped: bool) -> None:
        if self._driver.strategy.needs == "trained":
            self._in_step.append(_Accumulated(id_, task, batch, self._before))
            if stepped:
                self._finish_step()
        elif self._driver.strategy.observes:
            self._undelivered.append((task, ranks.mean(loss)))

    def deliver(self) -> None:
        """Call it before the strategy is consulted or saved."""
        undelivered, self._undelivered = self._undelivered, []
        for task, tensor in undelivered:
            name, losses = self._names[task], tensor.tolist()
            if all(usable(name, loss) for loss in losses):
                self._driver.strategy.observe(task, *losses)
            elif not self._warned:
                self._warned = True
                log.warning("Task %r had a missing or non-finite loss. Such losses are ignored.", name)

    def in_step(self) -> list[list[Any]]:
        """The id and the score of each batch since the last step. A non-finite score would teach nothing."""
        return [[id_, float(before)] for id_, _, _, before in self._in_step if before.isfinite()]

    def restore(self, in_step: Iterable[tuple[int, int, Any, float]]) -> None:
        self._undelivered.clear()
        self._in_step = [
            _Accumulated(id_, task, batch, torch.tensor(before)) for id_, task, batch, before in in_step
        ]

    def _finish_step(self) -> None:
        afters = self._score((self._names[task], batch) for _, task, batch, _ in self._in_step)
        for (_, task, _, before), after in zip(self._in_step, afters, strict=True):
            self._undelivered.append((task, torch.stack([before.to(after), after])))
        self._in_step.clear()
