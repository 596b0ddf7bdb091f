"""A short trial of the speed, which gives a timed run its first number of steps."""

from time import perf_counter

import numpy as np

from wcacl_fast.sampling.one_batch import OneBatch
from wcacl_fast.training.loop import Loop

TRIAL_STEPS = 10_000  # at most
_WARM_UP_STEPS = 3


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
