"""`train.fit_heads`: new heads start as the best linear model on the encoder as it is.

Such a head is a small convex problem, which needs one forward pass over the rows. A short run's steps leave
it far from solved. Fitting a head before fine-tuning follows Kumar et al. (2022).
"""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wcacl_fast import clock
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.fitting.frozen import FrozenEncoder, sample_to_solve
from wcacl_fast.fitting.ngrams import fit_ngrams
from wcacl_fast.fitting.self_teaching import Neighbourhoods
from wcacl_fast.model.heads.pooling import Weights
from wcacl_fast.model.network import Network
from wcacl_fast.model.ngrams import Ngrams
from wcacl_fast.plan.plan import Plan
from wcacl_fast.plan.reading import heads_to_solve, suits_ngrams
from wcacl_fast.run.parts import Keep, computed
from wcacl_fast.tasks import Task
from wcacl_fast.terms import COMPARING_HEADS
from wcacl_fast.training.ranks import Ranks

log = logging.getLogger(__name__)

_MOST_ROWS, _MOST_ROWS_WITHOUT_STEPS = 2500, 20_000
_OF_THE_MINUTES = 0.5  # at most, on a slow machine
_USUAL_DROPOUT = 0.1


class Solution(NamedTuple):
    layer: Weights
    start: Weights  # what the network gets: that layer, or one that is scaled down for training
    ngrams: Ngrams | None

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> "Solution":
        parts = list(map(torch.from_numpy, arrays))
        layer, start = ({"weight": weight, "bias": bias} for weight, bias in (parts[:2], parts[2:4]))
        return cls(layer, start, Ngrams(*parts[4:]) if parts[4:] else None)

    def logits(self, features: Tensor, examples: Examples) -> np.ndarray:
        logits = torch.addmm(self.layer["bias"], features, self.layer["weight"].T).numpy()
        return self.ngrams.blended_with(logits, examples) if self.ngrams else logits


class SolvedHeads(NamedTuple):
    solutions: Mapping[Head, Solution] = {}
    seconds: float = 0.0

    def put_into(self, network: Network) -> Network:
        for head, (_, start, ngrams) in self.solutions.items():
            network.heads.assign(head, start)
            network.ngrams[head] = ngrams
        return network


def frozen_encoder(plan: Plan, ranks: Ranks) -> FrozenEncoder:
    train = plan.settings.train
    return FrozenEncoder(plan.base, train.precision, ranks, plan.settings.seed, train.max_tokens)


def solve_heads(
    plan: Plan,
    ranks: Ranks,
    frozen: FrozenEncoder | None = None,
    keep: Keep = computed,
    level: int = logging.INFO,
) -> SolvedHeads:
    """Every rank makes this call, and gets the same result. It logs at that `level`."""
    if not (plan.settings.train.fit_heads and (tasks := heads_to_solve(plan.tasks, plan.base))):
        return SolvedHeads()
    frozen, started = frozen or frozen_encoder(plan, ranks), clock.now()
    solved = partial(_solved, plan, ranks, frozen, level)
    solutions = {
        task.head: Solution.of(keep(f"head {task.name}", partial(solved, task, sample)))
        for task, sample in zip(tasks, _affordable_rows(tasks, plan), strict=True)
    }
    return SolvedHeads(solutions, ranks.everyones(clock.now() - started)[0])


def _solved(
    plan: Plan, ranks: Ranks, frozen: FrozenEncoder, level: int, task: Task, sample: Examples
) -> list[np.ndarray]:
    log.log(level, "Fitting the head of %r on %s rows", task.name, f"{sample.n_rows:,}")
    train, features = plan.settings.train, frozen.features(task, sample)
    classes = frozen.described_classes(task)
    unlabelled = frozen.features(task, task.unlabelled.rows) if train.self_teach and task.unlabelled else None

    def solve() -> list[np.ndarray]:
        fit, ngrams = frozen.fit(task, sample, features, classes), None
        if unlabelled is not None:
            outcome = (
                "teach it too" if fit.learn_from(Neighbourhoods(unlabelled)) else "add nothing out of fold"
            )
            log.log(level, "%s unlabelled rows %s", f"{len(unlabelled):,}", outcome)
        if train.ngrams and suits_ngrams(task):
            ngrams = fit_ngrams(task, sample, fit.out_of_fold, trains=train.steps != 0)
            outcome = "are blended in" if ngrams else "add nothing out of fold, and are left out"
            log.log(level, "N-grams %s", outcome)
        layer = start = fit.layer()
        if train.steps != 0 and task.config.head_type not in COMPARING_HEADS:
            start = _fit_to_train(*layer, features, task.head, plan.settings.model.dropout)
        return [part.numpy() for part in (*layer, *start, *(ngrams or ()))]

    return ranks.from_the_first(solve)  # other CPUs might round differently


def _fit_to_train(
    weight: Tensor, bias: Tensor, features: Tensor, head: Head, dropout: float | None
) -> tuple[Tensor, Tensor]:
    """Scales a head down if dropout would move its logits more than the texts do.

    Some features, such as RoBERTa's first token, are nearly the same for all texts. A head that reads the
    small differences has huge weights, and training would never recover from their noise.
    """
    logits = torch.addmm(bias, features, weight.T)
    rate = 2 * (_USUAL_DROPOUT if dropout is None else dropout)  # in the last layer, and before the head
    signal = logits.var(0, correction=0).sum()
    noise = rate * (weight.square() @ features.square().mean(0)).sum()
    if noise <= signal:
        return weight, bias
    factor = (signal / noise) ** 2
    # Classes keep their order, and so their answers. Numbers and rare labels keep their means.
    mean = logits.mean(0) if head.kind in ("regression", "multilabel") else 0
    return factor * weight, factor * bias + (1 - factor) * mean


def _affordable_rows(tasks: Sequence[Task], plan: Plan) -> list[Examples]:
    """It goes by an estimate and not by the clock, so that an experiment always gives the same heads."""
    seed, train = plan.settings.seed, plan.settings.train
    most = _MOST_ROWS_WITHOUT_STEPS if train.steps == 0 else _MOST_ROWS
    samples = [
        sample_to_solve(task, most, len(task.train.tokens) / task.train.n_rows, seed) for task in tasks
    ]
    if not train.minutes:
        return samples
    needed = plan.base.flops_per_token * sum(len(examples.tokens) for examples in samples)
    part = _OF_THE_MINUTES * train.minutes / 60 * plan.machine.flops_in_an_hour / needed
    return [sample.sample_rows(math.ceil(part * sample.n_rows), seed) for sample in samples]
