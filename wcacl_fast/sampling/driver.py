"""Plays a strategy's rounds, for the engine and for other trainers alike, and numbers the batches."""

from collections.abc import Callable, Sequence

import numpy as np

from wcacl_fast.sampling.strategy import Strategy

Judge = Callable[[list[int]], Sequence[float] | None]  # batches' ids -> their losses, or None if unusable


class Driver:
    """A batch's id is its number within its task, times the number of tasks, plus its task.

    The strategy has to have observed all trained batches before a round, or else its choice would depend on
    when losses happen to be read.
    """

    def __init__(self, strategy: Strategy, n_tasks: int) -> None:
        self.strategy = strategy
        self.drawn = [0] * n_tasks  # each task's batches, and so the number of its next one

    def draw(self, task: int) -> int:
        self.drawn[task] += 1
        return (self.drawn[task] - 1) * len(self.drawn) + task

    def locate(self, id_: int) -> tuple[int, int]:
        """A batch's task, and its number within that."""
        number, task = divmod(id_, len(self.drawn))
        return task, number

    def play(self, judge: Judge) -> tuple[int, list[int]] | None:
        """The chosen task and the ids of the batches to train, or None if the round had to be skipped."""
        proposals = self.strategy.propose()
        if self.strategy.needs != "proposals":
            # Unscored proposals are mere tickets. Only the chosen become batches, so no data is skipped.
            task, tickets = self.strategy.choose(np.zeros_like(proposals))
            return task, [self.draw(task) for _ in tickets]
        ids = [self.draw(task) for task in proposals.tolist()]
        if (losses := judge(ids)) is None:
            self.strategy.skip()
            return None
        task, chosen = self.strategy.choose(ids, losses)
        return task, chosen.tolist()
