"""From a time to a number of steps: a trial gives the first plan, and a `Pacer` corrects it."""

from time import perf_counter

import numpy as np

from wcacl_fast.sampling.one_batch import OneBatch
from wcacl_fast.training.loop import Loop

TRIAL_STEPS = 10_000  # at most
_WARM_UP_STEPS = 3
# Parts of the budget. A look at the clock waits for the device and the other ranks, so looks are few.
_BETWEEN_LOOKS, _RECENT = 0.02, 0.1
_LEAST_STEPS_SEEN = 5
_SLACK = 0.1  # of the time left


class Pacer:
    """The speed drifts with the machine's load, and with the tasks that the strategy comes to prefer.

    A resumed run may be on another machine, so its first looks at the clock come soon after each other.
    """

    def __init__(self, loop: Loop, seconds: float) -> None:
        self._loop, self._budget = loop, seconds
        self._looks: list[tuple[int, float]] = []  # (step, seconds spent), of this process alone
        self._next_look = 0

    def is_due(self) -> bool:
        return self._next_look <= self._loop.step < self._loop.steps

    def revise(self, spent: float) -> None:
        """Plans anew if the run would miss its time. All ranks go by the first one's clock."""
        loop, looks, budget = self._loop, self._looks, self._budget
        spent = loop.backend.ranks.everyones(spent)[0]
        looks.append((loop.step, spent))
        seen = loop.step - looks[0][0]
        if seen < _LEAST_STEPS_SEEN:
            return
        long_ago = (look for look in reversed(looks) if spent - look[1] >= _RECENT * budget)
        step_then, spent_then = next(long_ago, looks[0])
        per_step, left = (spent - spent_then) / (loop.step - step_then), budget - spent
        steps = loop.step + max(round(left / per_step), 1)
        if abs(steps - loop.steps) * per_step > max(_SLACK * left, _BETWEEN_LOOKS * budget):
            loop.course.plans.append([loop.step, steps])
        self._next_look = loop.step + min(seen, round(_BETWEEN_LOOKS * budget / per_step))


def seconds_per_step(loop: Loop, trial_seconds: float) -> float:
    """Times a loop of `TRIAL_STEPS` that is then thrown away. Every rank gets the same figure."""
    ranks = loop.backend.ranks
    for _ in range(_WARM_UP_STEPS):
        loop.advance()
    loop.settle()
    clock, tokens = [perf_counter()], [loop.total("tokens")]
    while len(clock) == 1 or not (
        loop.step == loop.steps or ranks.most(clock[-1] - clock[0] > trial_seconds)
    ):
        loop.advance()
        clock.append(perf_counter())
        tokens.append(loop.total("tokens"))
    loop.settle()
    clock[-1] = perf_counter()
    return ranks.everyones(_typical(np.diff(clock), np.diff(tokens), _usual_tokens(loop)))[0]


def _typical(seconds: np.ndarray, tokens: np.ndarray, usual: float | None) -> float:
    """A few steps may have met only short texts, or only long ones."""
    if usual is None:
        return float(seconds.mean())
    per_token = seconds.sum() / tokens.sum()
    if len(tokens) > 2 and np.ptp(tokens):  # a part of a step's time is the same for any length
        per_token = np.clip(np.polyfit(tokens, seconds, 1)[0], 0, per_token)
    return float(seconds.mean() + per_token * (usual - tokens.mean()))


def _usual_tokens(loop: Loop) -> float | None:
    """In a step, if the strategy's chances are those of being trained."""
    if loop.experiment.meta or not isinstance(loop.strategy, OneBatch):
        return None
    train = loop.experiment.train
    per_batch = [len(task.train.tokens) / -(-len(task.train) // train.batch_size) for task in loop.tasks]
    return train.accumulation * float(np.dot(loop.strategy.policy, per_batch))
