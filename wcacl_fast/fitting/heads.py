"""`train.fit_heads`: new siamese and aligned heads start as the best linear model on the encoder as it is.

Such a head is a small convex problem, which needs one forward pass over the rows. A short run's steps leave
it far from solved. Fitting a head before fine-tuning follows Kumar et al. (2022).
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.batching.packing import pack_all
from wcacl_fast.data.examples import Examples, Head, fixed_order
from wcacl_fast.data.identity import units_of
from wcacl_fast.inference.network import NetworkModel
from wcacl_fast.model.heads import HEAD_TYPES
from wcacl_fast.model.heads.base import HeadWeights
from wcacl_fast.model.heads.pooling import Weights
from wcacl_fast.model.heads.siamese import SiameseHeads
from wcacl_fast.model.network import Network, OwnWeights
from wcacl_fast.model.objectives import mean_loss
from wcacl_fast.model.precision import lowered, train_in
from wcacl_fast.plan.plan import Plan
from wcacl_fast.plan.reading import heads_to_solve
from wcacl_fast.tasks import Task
from wcacl_fast.training.ranks import Ranks

log = logging.getLogger(__name__)

_MOST_ROWS = 2500
_OF_THE_MINUTES = 0.5  # at most, on a slow machine
_FOLDS, _ITERATIONS = 3, 40
_PENALTIES = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)  # on the squared weights, beside the sum of the losses
_BIAS_SCALE = 3.0  # the bias is penalised less, and yet stays finite for a class that has no rows


class SolvedHeads(NamedTuple):
    weights: Mapping[Head, Weights] = {}
    seconds: float = 0.0


def solve_heads(plan: Plan, ranks: Ranks) -> SolvedHeads:
    """Every rank makes this call, and gets the same result."""
    train = plan.settings.train
    if not (train.fit_heads and (tasks := heads_to_solve(plan.tasks, plan.base))):
        return SolvedHeads()
    with ranks.together():
        network = _answering_with_features(replace(plan, tasks=tasks).network(), tasks)
        train_in(train.precision, network.encoder)
    network = lowered(network, train.precision, plan.base.tokenizer, ranks.device)
    model, weights = NetworkModel.of(network, ranks, train.max_tokens), {}
    started = perf_counter()
    for task, examples in zip(tasks, _affordable_rows(tasks, plan), strict=True):
        log.info("Fitting the head of %r on %s rows", task.name, f"{examples.n_rows:,}")
        feature_head = network.heads.heads[network.heads.index(str(task.config.head_type))]
        features = torch.from_numpy(model.head_logits(examples, feature_head))
        scales = _scales(feature_head.name, network)
        layer = torch.zeros(len(task.head.labels), len(scales) + 1)
        with ranks.together():
            if ranks.leads:  # other CPUs might round differently
                layer[:] = best_layer(features, scales, examples, task.head)
        ranks.total(layer.numpy())
        weights[task.head] = {"weight": layer[:, :-1], "bias": layer[:, -1]}
    return SolvedHeads(weights, ranks.everyones(perf_counter() - started)[0])


def _affordable_rows(tasks: Sequence[Task], plan: Plan) -> list[Examples]:
    """It goes by an estimate and not by the clock, so that an experiment always gives the same heads."""
    seed = plan.settings.seed
    samples = [task.train.sample_rows(_MOST_ROWS, seed) for task in tasks]
    if not (minutes := plan.settings.train.minutes):
        return samples
    needed = plan.base.flops_per_token * sum(len(examples.tokens) for examples in samples)
    part = _OF_THE_MINUTES * minutes / 60 * plan.machine.flops_in_an_hour / needed
    return [sample.sample_rows(math.ceil(part * sample.n_rows), seed) for sample in samples]


def best_layer(features: Tensor, scales: Tensor, examples: Examples, head: Head) -> Tensor:
    """[labels, features + 1], with the bias last. The penalty is cross-validated on these rows."""
    centre = features.double().mean(0)
    inputs = torch.cat([(features - centre) * scales, centre.new_full((len(features), 1), _BIAS_SCALE)], 1)
    units = units_of(examples)
    units = fixed_order(units.max() + 1)[units]

    def problem(chosen: np.ndarray) -> _Problem:
        return _Problem(inputs[chosen], examples.take_rows(np.flatnonzero(chosen)), head)

    folds = [units % _FOLDS == fold for fold in range(_FOLDS) if units.max() >= _FOLDS - 1]
    pairs = [(problem(~held_out), problem(held_out)) for held_out in folds]
    best, least = _PENALTIES[0], torch.inf
    for penalty in _PENALTIES:  # each starts from the answer to the one before
        loss = sum(held_out.loss(trained.solve(penalty)).item() for trained, held_out in pairs)
        if loss >= least:
            break
        best, least = penalty, loss
    whole = problem(units >= 0)
    for penalty in _PENALTIES[: _PENALTIES.index(best) + 1]:
        layer = whole.solve(penalty)
    weight = layer[:, :-1] * scales
    return torch.column_stack([weight, _BIAS_SCALE * layer[:, -1] - weight @ centre]).float()


class _Problem:
    """A matrix on fixed inputs, under the loss that training has."""

    def __init__(self, inputs: Tensor, examples: Examples, head: Head) -> None:
        self._inputs, self._batch, self._head = inputs, pack_all(examples), head
        self._layer = inputs.new_zeros(head.width, inputs.shape[1], requires_grad=True)

    def loss(self, layer: Tensor) -> Tensor:
        """Summed over the rows, and over labels that are answered each by itself."""
        answers = len(self._inputs) * (len(layer) if self._head.kind == "multilabel" else 1)
        return mean_loss(self._head, self._inputs @ layer.T, self._batch) * answers

    @torch.enable_grad()
    def solve(self, penalty: float) -> Tensor:
        layer = self._layer
        optimizer = torch.optim.LBFGS([layer], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            value = self.loss(layer) + penalty * layer.square().sum()
            value.backward()
            return value.detach()

        optimizer.step(objective)
        return layer.detach()


def _scales(head_type: str, network: Network) -> Tensor:
    of_type = HEAD_TYPES[head_type]
    assert issubclass(of_type, SiameseHeads)
    return of_type.scales_for_a_penalty(network.feature_width)


def _answering_with_features(network: Network, tasks: Sequence[Task]) -> Network:
    """Its encoder under a head of each of these tasks' types, whose matrix is the identity.

    Each is named after its type. New adapters would change little.
    """
    heads = {}
    for head_type in sorted({str(task.config.head_type) for task in tasks}):
        width = len(_scales(head_type, network))
        identity = HeadWeights(head_type, {"weight": torch.eye(width), "bias": torch.zeros(width)})
        heads[Head(head_type, "classification", tuple(map(str, range(width))))] = OwnWeights(identity)
    return Network(network.encoder, network.heads.pooler, heads, {})
