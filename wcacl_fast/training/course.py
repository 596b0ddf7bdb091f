"""How many steps a run takes, and how far along its schedules each of them is."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import pairwise

from wcacl_fast.config import TrainConfig
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.sharing import distinct_shares


class Course:
    """The schedules are laid out for the first plan. A later one stretches or squeezes what is left."""

    def __init__(self, plans: Iterable[Sequence[int]]) -> None:
        self.plans = [list(plan) for plan in plans]  # [the step from which it holds, the steps in all]

    @classmethod
    def of(cls, train: TrainConfig, tasks: Sequence[Task]) -> "Course":
        return cls(plans_in_force(train) or [[0, count_steps(train, tasks)]])

    @property
    def steps(self) -> int:
        return self.plans[-1][1]

    @property
    def scheduled_steps(self) -> int:
        return self.plans[0][1]

    def position(self, step: int) -> int:
        """On the schedules, after that many steps. The last step ends them, and no earlier one does."""
        left = Fraction(self.scheduled_steps)
        for (start, steps), (end, _) in pairwise([*self.plans, [step, 0]]):
            if start < step:
                left *= Fraction(steps - min(end, step), steps - start)
        return self.scheduled_steps - (max(math.floor(left), 1) if left else 0)


def is_timed(train: TrainConfig) -> bool:
    """Whether the clock decides the steps."""
    return train.minutes is not None and train.steps is None


def plans_in_force(train: TrainConfig) -> list[list[int]] | None:
    """Not those of a run that took other `steps` than are asked for now."""
    return train.plans if train.plans and (is_timed(train) or train.plans[-1][1] == train.steps) else None


def count_steps(train: TrainConfig, tasks: Sequence[Task]) -> int:
    if train.steps is not None:
        return train.steps
    shares = zip(tasks, distinct_shares(tasks, train.share_rows), strict=True)
    batches = sum(math.ceil(len(task.train) * share / train.batch_size) for task, share in shares)
    return -(-train.epochs * batches // train.accumulation)
