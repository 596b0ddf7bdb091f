"""Plays a strategy's rounds on real batches, and holds those that wait in its queues."""

from typing import Any

from wcacl_fast.errors import TrainingError
from wcacl_fast.integrations.scoring import Scorer, usable
from wcacl_fast.integrations.streams import Source
from wcacl_fast.sampling.driver import Driver

_PATIENCE = 20  # rounds in a row with a non-finite score: in fp16 a single one can be a mere overflow


class Rounds:
    def __init__(self, driver: Driver, names: list[str], sources: list[Source], score: Scorer) -> None:
        self._driver, self._names, self._sources, self._score = driver, names, sources, score
        self.held: dict[int, Any] = {}  # by id: read, and neither trained nor dropped yet
        self._unusable: tuple[str, float] = "", 0.0  # the task and the loss that last spoilt a round

    def play(self) -> list[int]:
        """The ids of the batches to train next."""
        for _ in range(_PATIENCE):
            if chosen := self._driver.play(self._judge):
                self._free_dropped()
                return chosen[1]
        name, loss = self._unusable
        raise TrainingError(
            f"The loss of task {name!r} is {loss}, and {_PATIENCE} rounds in a row have had such a loss. "
            "Lower the learning rate, or check the task's data."
        )

    def hold(self, id_: int) -> tuple[int, Any]:
        """Its task and its batch, which stays until `release`."""
        self.held[id_] = self._batch(id_)
        return self._driver.locate(id_)[0], self.held[id_]

    def release(self, id_: int) -> tuple[int, Any]:
        return self._driver.locate(id_)[0], self.held.pop(id_)

    def new_epoch(self) -> None:
        self._driver.strategy.new_epoch()
        self._free_dropped()

    def restore(self, held: list[int]) -> None:
        self.held = {id_: self._batch(id_) for id_ in held}

    def measure_initial_losses(self) -> None:
        """For `reuse`, where a guess below the real losses would starve every task not trained yet."""
        first_batches = [self.hold(task)[1] for task in range(len(self._names))]
        losses = self._score(zip(self._names, first_batches, strict=True)).tolist()
        state = self._driver.strategy.state_dict()
        averages = [
            loss if usable(name, loss) else guess
            for name, loss, guess in zip(self._names, losses, state["average_losses"], strict=True)
        ]
        self._driver.strategy.load_state_dict(state | {"average_losses": averages})

    def _judge(self, ids: list[int]) -> list[float] | None:
        names = [self._names[self._driver.locate(id_)[0]] for id_ in ids]
        batches = {id_: self._batch(id_) for id_ in ids}
        losses = self._score(zip(names, batches.values(), strict=True)).tolist()
        if unusable := [pair for pair in zip(names, losses, strict=True) if not usable(*pair)]:
            self._unusable = unusable[0]
            return None
        self.held |= batches
        return losses

    def _batch(self, id_: int) -> Any:
        if id_ in self.held:  # a generator cannot give it again
            return self.held[id_]
        task, number = self._driver.locate(id_)
        return self._sources[task].read(number)

    def _free_dropped(self) -> None:
        if self._driver.strategy.needs == "proposals":
            for id_ in self._driver.strategy.dropped.tolist():
                del self.held[id_]
