"""Plays a strategy's rounds on real batches, and holds those that wait in its queues."""

from typing import Any

import numpy as np

from wcacl_fast.errors import TrainingError
from wcacl_fast.integrations.scoring import Scorer, usable
from wcacl_fast.integrations.streams import Source
from wcacl_fast.sampling import Strategy

_PATIENCE = 20  # rounds in a row with a non-finite score: in fp16 a single one can be a mere overflow


class Rounds:
    """A batch's id is its number within its task, times the number of tasks, plus its task."""

    def __init__(self, strategy: Strategy, names: list[str], sources: list[Source], score: Scorer) -> None:
        self._strategy, self._names, self._sources, self._score = strategy, names, sources, score
        self.drawn = [0] * len(names)
        self.held: dict[int, Any] = {}  # by id: read, and neither trained nor dropped yet

    def play(self) -> list[int]:
        """The ids of the batches to train next."""
        if self._strategy.needs == "proposals":
            return self._play_scored()
        # Unscored proposals are mere tickets. Only the chosen ones become batches, so no data is skipped.
        task, tickets = self._strategy.choose(np.zeros_like(self._strategy.propose()))
        return [self._draw(task) for _ in tickets]

    def hold(self, id_: int) -> tuple[int, Any]:
        """Its task and its batch, which stays until `release`."""
        self.held[id_] = self._batch(id_)
        return id_ % len(self._names), self.held[id_]

    def release(self, id_: int) -> tuple[int, Any]:
        return id_ % len(self._names), self.held.pop(id_)

    def new_epoch(self) -> None:
        self._strategy.new_epoch()
        self._free_dropped()

    def restore(self, drawn: list[int], held: list[int]) -> None:
        self.drawn, self.held = drawn, {id_: self._batch(id_) for id_ in held}

    def measure_initial_losses(self) -> None:
        """For `reuse`, where a guess below the real losses would starve every task not trained yet."""
        first_batches = [self.hold(task)[1] for task in range(len(self._names))]
        losses = self._score(zip(self._names, first_batches, strict=True)).tolist()
        state = self._strategy.state_dict()
        averages = [
            loss if usable(name, loss) else guess
            for name, loss, guess in zip(self._names, losses, state["average_losses"], strict=True)
        ]
        self._strategy.load_state_dict(state | {"average_losses": averages})

    def _play_scored(self) -> list[int]:
        for _ in range(_PATIENCE):
            tasks = self._strategy.propose().tolist()
            names = [self._names[task] for task in tasks]
            batches = {id_: self._batch(id_) for id_ in map(self._draw, tasks)}
            losses = self._score(zip(names, batches.values(), strict=True)).tolist()
            unusable = [pair for pair in zip(names, losses, strict=True) if not usable(*pair)]
            if not unusable:
                _, chosen = self._strategy.choose(list(batches), losses)
                self.held |= batches
                self._free_dropped()
                return chosen.tolist()
            self._strategy.skip()
        name, loss = unusable[0]
        raise TrainingError(
            f"The loss of task {name!r} is {loss}, and {_PATIENCE} rounds in a row have had such a loss. "
            "Lower the learning rate, or check the task's data."
        )

    def _draw(self, task: int) -> int:
        self.drawn[task] += 1
        return (self.drawn[task] - 1) * len(self._names) + task

    def _batch(self, id_: int) -> Any:
        if id_ in self.held:  # a generator cannot give it again
            return self.held[id_]
        number, task = divmod(id_, len(self._names))
        return self._sources[task].read(number)

    def _free_dropped(self) -> None:
        if self._strategy.needs == "proposals":
            for id_ in self._strategy.dropped.tolist():
                del self.held[id_]
