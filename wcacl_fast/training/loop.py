"""What the multi-task loop and the meta-loop share: drawing batches, training on them, and keeping count."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from wcacl_fast.batching.order import BatchOrder
from wcacl_fast.batching.packing import Item
from wcacl_fast.config import Experiment
from wcacl_fast.errors import TrainingError
from wcacl_fast.hardware import TOKENS_A_PASS
from wcacl_fast.inference.network import NetworkModel, Poll
from wcacl_fast.sampling import Strategy
from wcacl_fast.sampling.driver import Driver
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.sharing import shared_rows
from wcacl_fast.training.backends.base import Backend
from wcacl_fast.training.feeder import Feeder, Losses
from wcacl_fast.training.schedule import Schedule

_FP16_PATIENCE = 20  # non-finite losses of a task in a row: in fp16 a single one can be a mere overflow
_MAX_SKIPPED_STEPS = 50
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # the fractions of its multiples never repeat, and spread evenly


@dataclass
class Tally:
    """One task's counts."""

    trained: int = 0  # batches
    examples: int = 0
    tokens: int = 0
    scored_tokens: int = 0
    non_finite_in_a_row: int = 0
    recent_batches: int = 0  # since the last report
    recent_loss: float = 0.0


class Loop(ABC):
    """Every rank runs the same loop and takes the same decisions."""

    def __init__(
        self, experiment: Experiment, tasks: Sequence[Task], backend: Backend, strategy: Strategy
    ) -> None:
        self.experiment, self.tasks, self.backend = experiment, tasks, backend
        self.feeder = Feeder(backend, experiment.train.max_tokens or TOKENS_A_PASS[backend.device.type])
        self.strategy = strategy
        self.driver = Driver(self.strategy, len(tasks))
        self.schedule = Schedule.of(experiment, tasks)
        self.step = 0
        self.updates = 0  # optimiser steps, which key dropout
        self.tallies = [Tally() for _ in tasks]
        self._heads = [backend.network.heads.index(task.head.name) for task in tasks]
        self._orders = [
            BatchOrder(experiment.seed, number, len(task.train), experiment.train.batch_size)
            for number, task in enumerate(tasks)
        ]
        self._shared = shared_rows(tasks) if experiment.train.share_rows else {}
        self._unread: list[tuple[list[int], Losses]] = []  # (the batches' tasks, their training losses)

    @property
    def steps(self) -> int:
        return self.schedule.steps

    def model(self, poll: Poll | None = None) -> NetworkModel:
        """Gives the network as it stands, computed by the back end in the precision that it trains in."""
        return NetworkModel(self.feeder, poll, self.backend.infer)

    @abstractmethod
    def _take_step(self) -> None: ...

    @abstractmethod
    def _progress(self) -> tuple[dict[str, Any], np.ndarray]:
        """Where the schedules stand, and the chance of each task."""

    def advance(self) -> None:
        if self.step and self.ends_epoch():
            self.settle()
            for _ in range(self._epoch(self.step) - self._epoch(self.step - 1)):
                self.strategy.new_epoch()
        self._take_step()
        self.step += 1

    def ends_epoch(self) -> bool:
        """Whether the step just taken was an epoch's last."""
        return self._epoch(self.step) > self._epoch(self.step - 1)

    def _epoch(self, step: int) -> int:
        return self.schedule.position(step) * self.experiment.train.epochs // self.schedule.scheduled_steps

    def settle(self) -> None:
        """Waits for the training losses, and stops a run that has diverged."""
        self._read()
        if (skipped := self.backend.skipped_in_a_row()) >= _MAX_SKIPPED_STEPS:
            raise TrainingError(
                f"step {self.step}: the gradient has not been finite for {skipped} steps. Lower train.lr, or "
                "use a wider train.precision. The last checkpoint is kept."
            )

    def report(self) -> dict[str, Any]:
        """A line of `metrics.jsonl`. Losses are means since the line before; `batches` is a total."""
        self.settle()
        schedules, policy = self._progress()
        tasks = {
            task.name: {
                "loss": _mean_loss([tally]),
                "policy": chance,
                "batches": tally.trained,
                "queue": queue,
            }
            for task, tally, chance, queue in zip(
                self.tasks, self.tallies, policy.tolist(), self.strategy.queue_lengths.tolist(), strict=True
            )
        }
        epoch, loss = self._epoch(max(self.step - 1, 0)) + 1, _mean_loss(self.tallies)
        line = {"step": self.step, "loss": loss, "epoch": epoch, **schedules, "tasks": tasks}
        for tally in self.tallies:
            tally.recent_batches, tally.recent_loss = 0, 0.0
        return line

    def total(self, count: str) -> int:
        return sum(getattr(tally, count) for tally in self.tallies)

    def state_dict(self) -> dict[str, Any]:
        self.settle()
        pairs = zip(self.driver.drawn, self.tallies, strict=True)
        tallies = [{"drawn": drawn} | asdict(tally) for drawn, tally in pairs]
        return {
            "step": self.step,
            "plans": self.schedule.plans,
            "updates": self.updates,
            "tallies": tallies,
            "strategy": self.strategy.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.updates = state["step"], state["updates"]
        if self.schedule.budget:  # any other run's plans follow from its settings
            self.schedule.plans = list(state["plans"])
        tallies = [dict(tally) for tally in state["tallies"]]
        self.driver.drawn = [tally.pop("drawn") for tally in tallies]
        self.tallies = [Tally(**tally) for tally in tallies]
        self.strategy.load_state_dict(state["strategy"])

    def _round(self) -> tuple[int, list[int]]:
        """The strategy's next task, and the batches that it has queued for it."""
        if self.strategy.observes:
            self._read()
        while (chosen := self.driver.play(self._judge)) is None:
            pass  # `_is_finite` ends a run whose losses stay unusable
        return chosen

    def _judge(self, ids: list[int]) -> list[float] | None:
        tasks, batches = self._batches(ids)
        for task, items in zip(tasks, batches, strict=True):
            self.tallies[task].scored_tokens += sum(item.tokens_read() for item in items)
        losses = self._read(self.feeder.score(batches))
        finite = [self._is_finite(task, loss) for task, loss in zip(tasks, losses, strict=True)]
        return losses if all(finite) else None

    def _train(self, ids: Sequence[int], lr: float) -> None:
        """One optimiser step. Its losses stay on the device until something needs them."""
        tasks, batches = self._batches(ids)
        before = self.feeder.score(batches) if self.strategy.needs == "trained" else None
        self._learn(tasks, batches)
        self.backend.step(lr)
        if before is not None:
            self._observe_gains(tasks, batches, before)

    def _learn(self, tasks: list[int], batches: list[list[Item]]) -> None:
        """Leaves the batches' gradient with the back end."""
        batches = [self._with_other_labels(*pair) for pair in zip(tasks, batches, strict=True)]
        self._unread.append((tasks, self.feeder.learn(batches, self.experiment.seed, self.updates)))
        self.updates += 1
        for task, items in zip(tasks, batches, strict=True):
            self.tallies[task].trained += 1
            self.tallies[task].examples += len(items)
            self.tallies[task].tokens += sum(item.tokens_read() for item in items)

    def _with_other_labels(self, task: int, items: list[Item]) -> list[Item]:
        """Those of the tasks that share its rows, for which they count as examples too."""
        if (shared := self._shared.get(task)) is None:
            return items
        labelled = []
        for item in items:
            others = []
            for other, number in shared.others(task, item.number):
                others.append(Item(self.tasks[other].train, number, item.length, self._heads[other]))
                self.tallies[other].examples += 1
            labelled.append(item._replace(others=tuple(others)))
        return labelled

    def _observe_gains(self, tasks: list[int], batches: list[list[Item]], before: Losses) -> None:
        """Tells the strategy each batch's loss before and after the step that has just trained it."""
        losses = self._read(before, self.feeder.score(batches))
        for task, items, loss, after in zip(tasks, batches, losses, losses[len(tasks) :], strict=False):
            self.tallies[task].scored_tokens += 2 * sum(item.tokens_read() for item in items)
            if math.isfinite(loss + after):
                self.strategy.observe(task, loss, after)

    def _batches(self, ids: Sequence[int]) -> tuple[list[int], list[list[Item]]]:
        """Their tasks, and their sequences."""
        return [self.driver.locate(id_)[0] for id_ in ids], [self._items(id_) for id_ in ids]

    def _items(self, id_: int) -> list[Item]:
        task, number = self.driver.locate(id_)
        examples, rows = self.tasks[task].train, self._orders[task][number]
        pairs = zip(rows.tolist(), examples.lengths[rows].tolist(), strict=True)
        draw = number * _GOLDEN_RATIO % 1
        return [Item(examples, row, length, self._heads[task], draw=draw) for row, length in pairs]

    def _read(self, *scores: Losses) -> list[float]:
        """Takes in all unread training losses and returns those of `scores`, in one wait for the device."""
        if not (self._unread or scores):
            return []
        values = self.feeder.fetch([*(losses for _, losses in self._unread), *scores]).tolist()
        trained = [task for tasks, _ in self._unread for task in tasks]
        self._unread.clear()
        for task, loss in zip(trained, values, strict=False):
            if self._is_finite(task, loss):
                self.tallies[task].recent_batches += 1
                self.tallies[task].recent_loss += loss
                if self.strategy.needs != "trained":
                    self.strategy.observe(task, loss)
        return values[len(trained) :]

    def _is_finite(self, task: int, loss: float) -> bool:
        tally = self.tallies[task]
        tally.non_finite_in_a_row = 0 if math.isfinite(loss) else tally.non_finite_in_a_row + 1
        is_fp16 = self.experiment.train.precision == "fp16"
        if tally.non_finite_in_a_row > (_FP16_PATIENCE if is_fp16 else 0):
            error = TrainingError(
                f"step {self.step}: the loss of task {self.tasks[task].name!r} is {loss}. Lower train.lr, or "
                "rescale the task's targets if they are huge. "
                + 'An encoder may also overflow fp16: set train.precision = "fp32". ' * is_fp16
                + "The last checkpoint is kept."
            )
            error.reported_by_another_rank = not self.backend.ranks.leads
            raise error
        return not tally.non_finite_in_a_row


def _mean_loss(tallies: Sequence[Tally]) -> float | None:
    batches = sum(tally.recent_batches for tally in tallies)
    return sum(tally.recent_loss for tally in tallies) / batches if batches else None
