"""From a time to a number of steps: a trial gives the first plan, and a `Pacer` corrects it."""

from time import perf_counter

import numpy as np

from wcacl_fast.engine.loop import Loop
from wcacl_fast.sampling.one_batch import OneBatch

TRIAL_STEPS = 10_000  # at most
_WARM_UP_STEPS = 3
_LOOKS_AT_THE_CLOCK = 50  # in a run; each waits for the device and the other ranks
_LEAST_EVIDENCE, _SLACK = 0.1, 0.02  # of the budget


class Pacer:
    """The speed drifts with the machine's load, and with the tasks that the strategy comes to prefer."""

    def __init__(self, loop: Loop, seconds: float) -> None:
        self._loop, self._budget = loop, seconds
        self._marks: list[tuple[int, float]] = []  # (step, seconds spent), of this process alone

    def is_due(self) -> bool:
        loop = self._loop
        return loop.step < loop.steps and loop.step % max(loop.steps // _LOOKS_AT_THE_CLOCK, 1) == 0

    def revise(self, spent: float) -> None:
        """Plans anew if the run would miss its time. All ranks go by the first one's clock."""
        loop, marks = self._loop, self._marks
        spent = loop.backend.ranks.everyones(spent)[0]
        marks.append((loop.step, spent))
        if spent - marks[0][1] < _LEAST_EVIDENCE * self._budget:
            return
        step_then, spent_then = marks[(len(marks) - 1) // 2]
        per_step, left = (spent - spent_then) / (loop.step - step_then), self._budget - spent
        steps = loop.step + max(round(left / per_step), 1)
        if abs(steps - loop.steps) * per_step > _SLACK * self._budget:
            loop.course.plans.append([loop.step, steps])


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
