"""How many steps a run takes, by count or by the clock, and how far along its rates each of them is."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import pairwise

from wcacl_fast.config import Experiment, TrainConfig
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.sharing import distinct_shares

# Parts of the budget. A look at the clock waits for the device and the other ranks, so looks are few.
_BETWEEN_LOOKS, _RECENT = 0.02, 0.1
_LEAST_STEPS_SEEN = 5
_SLACK = 0.1  # of the time left


class Schedule:
    """Rates and epochs are laid out for the first of `plans`. A later one stretches or squeezes the rest.

    With a budget in seconds it adds plans, since the speed drifts with the machine's load and with the tasks
    that the strategy comes to prefer.
    """

    def __init__(self, plans: Iterable[Sequence[int]], budget: float | None = None) -> None:
        self.plans = [list(plan) for plan in plans]  # [the step from which it holds, the steps in all]
        self.budget = budget
        self._looks: list[tuple[int, float]] = []  # (step, seconds spent), of this process alone
        self._next_look = 0

    @classmethod
    def of(cls, settings: Experiment, tasks: Sequence[Task]) -> "Schedule":
        """A timed run needs its first plan in `train.plans`. One that repeats it has other plans ignored."""
        train, meta = settings.train, settings.meta
        if train.is_timed:
            assert train.minutes and train.plans
            return cls(train.plans, 60 * train.minutes)
        if train.plans and train.plans[-1][1] == train.steps:
            return cls(train.plans)
        return cls([[0, meta.steps if meta and train.steps != 0 else count_steps(train, tasks)]])

    @property
    def steps(self) -> int:
        return self.plans[-1][1]

    @property
    def scheduled_steps(self) -> int:
        return self.plans[0][1]

    def position(self, step: int) -> int:
        """Places a step among the scheduled ones. The last step ends them, and no earlier one does."""
        left = Fraction(self.scheduled_steps)
        for (start, steps), (end, _) in pairwise([*self.plans, [step, 0]]):
            if start < step:
                left *= Fraction(steps - min(end, step), steps - start)
        return self.scheduled_steps - (max(math.floor(left), 1) if left else 0)

    def wants_the_time(self, step: int) -> bool:
        """A resumed run may be on another machine, so its first looks come soon after each other."""
        return self.budget is not None and self._next_look <= step < self.steps

    def revise(self, step: int, spent: float, in_all: float | None = None) -> None:
        """Plans anew if the run would miss its time. Steps have `spent` a part of the seconds `in_all`."""
        looks, budget = self._looks, self.budget
        assert budget
        looks.append((step, spent))
        if (seen := step - looks[0][0]) < _LEAST_STEPS_SEEN:
            return
        long_ago = (look for look in reversed(looks) if spent - look[1] >= _RECENT * budget)
        step_then, spent_then = next(long_ago, looks[0])
        per_step, left = (spent - spent_then) / (step - step_then), budget - (in_all or spent)
        steps = step + max(round(left / per_step), 1)
        if abs(steps - self.steps) * per_step > max(_SLACK * left, _BETWEEN_LOOKS * budget):
            self.plans.append([step, steps])
        self._next_look = step + min(seen, round(_BETWEEN_LOOKS * budget / per_step))


def count_steps(train: TrainConfig, tasks: Sequence[Task]) -> int:
    if train.steps is not None:
        return train.steps
    shares = zip(tasks, distinct_shares(tasks, train.share_rows), strict=True)
    batches = sum(math.ceil(len(task.train) * share / train.batch_size) for task, share in shares)
    return -(-train.epochs * batches // train.accumulation)
