"""Reptile and MAML. Each rank updates its own shards of the fp32 weights, with no gather."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from wcacl_fast.batching.packing import Item
from wcacl_fast.config import Experiment, MetaConfig
from wcacl_fast.ops.optimizer import squared_norm
from wcacl_fast.ops.reptile import accumulate_and_restore, outer_update, snapshot
from wcacl_fast.sampling import Strategy
from wcacl_fast.tasks import Task
from wcacl_fast.training.backends.base import Backend
from wcacl_fast.training.loop import Loop
from wcacl_fast.training.maml import Vector, meta_gradient


def inner_steps(meta: MetaConfig, step: int) -> int:
    """K in a meta-step, counted from 0."""
    return max(min(int(meta.inner_steps * _power(meta.inner_growth, step)), meta.max_inner_steps), 1)


def _power(base: float, step: int) -> float:
    """Stops growing long before it overflows."""
    return base**step if step * math.log(base) < 100 else math.exp(100)


class MetaLoop(Loop):
    def __init__(
        self, experiment: Experiment, tasks: Sequence[Task], backend: Backend, strategy: Strategy
    ) -> None:
        assert experiment.meta
        super().__init__(experiment, tasks, backend, strategy)
        self.meta = experiment.meta
        self._focus = [task.name for task in tasks].index(self.meta.focus) if self.meta.focus else 0
        self._first_chance = float(self.strategy.policy[self._focus]) if self.meta.focus else 0.0
        self._anchors = [torch.empty_like(shard.weights) for shard in backend.shards]
        self._deltas = [torch.empty_like(shard.weights) for shard in backend.shards]

    def _take_step(self) -> None:
        meta, chosen = self.meta, self._choose_tasks()
        self._on_shards(snapshot)
        for task, queued in chosen:
            self._add_delta(task, queued)
            self.backend.publish()
        rate = self._beta(self.step) / (len(chosen) if meta.reduce == "mean" else 1)
        self._on_shards(lambda weights, anchor, delta: outer_update(weights, anchor, delta, rate))
        self.backend.publish()

    def _add_delta(self, task: int, queued: list[int]) -> None:
        """Adds where this task would take the weights, and puts them back."""
        self._adapt(task, queued)
        if self.meta.algorithm == "reptile":
            self._on_shards(accumulate_and_restore)
        else:
            fresh = [self._items(id_) for id_ in self._next_batches(task, queued)]
            self._learn([task] * len(fresh), fresh)
            self.backend.subtract_gradient(self._deltas)
            self._on_shards(lambda weights, anchor, _: weights.copy_(anchor))

    def _choose_tasks(self) -> list[tuple[int, list[int]]]:
        """Each with the batches that the strategy has queued for it. All are chosen at the same weights."""
        draws = np.random.default_rng([self.experiment.seed, self.step]).random(self.meta.tasks_per_step)
        return [(self._focus, []) if draw < self._pull(self.step) else self._round() for draw in draws]

    def _pull(self, step: int) -> float:
        """Multiplying one task's chance and normalising is the same as taking it outright this often."""
        gain = self._first_chance * (_power(self.meta.focus_rate, step) - 1)
        return gain / (1 + gain)

    def _adapt(self, task: int, queued: list[int]) -> None:
        self.backend.reset_optimizer()
        for _ in range(inner_steps(self.meta, self.step)):
            self._train(self._next_batches(task, queued), self.experiment.train.lr)

    def _next_batches(self, task: int, queued: list[int]) -> list[int]:
        count = self.experiment.train.accumulation
        return [queued.pop(0) if queued else self.driver.draw(task) for _ in range(count)]

    def _on_shards(self, kernel: Callable[..., object]) -> None:
        for shard, anchor, delta in zip(self.backend.shards, self._anchors, self._deltas, strict=True):
            kernel(shard.weights, anchor, delta)

    def _beta(self, step: int) -> float:
        return self.meta.beta * self.meta.decay**step

    def _progress(self) -> tuple[dict[str, Any], np.ndarray]:
        step = max(self.step - 1, 0)
        chances = self.strategy.policy * (1 - self._pull(step))
        chances[self._focus] += self._pull(step)
        return {"beta": self._beta(step), "inner_steps": inner_steps(self.meta, step)}, chances


class MamlLoop(MetaLoop):
    """Its back end must not clip. Only the last gradient of each task is clipped, here."""

    def _add_delta(self, task: int, queued: list[int]) -> None:
        train, weights = self.experiment.train, [shard.weights for shard in self.backend.shards]
        # Each step's batches, and the number that keys its dropout.
        taken: list[tuple[list[list[Item]], int]] = []

        def gradient(k: int) -> Vector:
            self.backend.publish()
            if k < len(taken):  # a replay, which counts for nothing
                self.feeder.learn(taken[k][0], self.experiment.seed, taken[k][1])
            else:
                batches = [self._items(id_) for id_ in self._next_batches(task, queued)]
                taken.append((batches, self.updates))
                self._learn([task] * len(batches), batches)
            negated = [torch.zeros_like(shard) for shard in weights]
            self.backend.subtract_gradient(negated)
            return [shard.neg_() for shard in negated]

        with _without_tf32():
            steps = inner_steps(self.meta, self.step)
            result = meta_gradient(weights, gradient, self._norm, steps, train.lr, self.meta.radius)
        clip = min(train.max_grad_norm / (self._norm(result) + 1e-6), 1.0) if train.max_grad_norm else 1.0
        for delta, shard in zip(self._deltas, result, strict=True):
            delta.sub_(shard, alpha=clip)

    def _norm(self, vector: Vector) -> float:
        here = np.array([float(sum(map(squared_norm, vector)))])
        return math.sqrt((self.backend.ranks.total(here) if self.backend.partitioned else here)[0])


@contextmanager
def _without_tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
