"""ZeRO where it has to take each layer's gradient as it comes, and clips by itself. Every pass is collective.

That is so at stage 3, with offload, with gradients summed in fp32, and under an optimiser of `torch.optim`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from wcacl_fast.batching.packing import Batch, pack
from wcacl_fast.config import TrainConfig
from wcacl_fast.hardware import DTYPES
from wcacl_fast.model.network import Network
from wcacl_fast.model.parameters import Treatment
from wcacl_fast.ops import dispatch
from wcacl_fast.training.backends.base import Backend, rule_of
from wcacl_fast.training.backends.deepspeed import internals
from wcacl_fast.training.backends.deepspeed.flat_layers import flatten_layers
from wcacl_fast.training.backends.deepspeed.optimizer import FusedOptimizer
from wcacl_fast.training.backends.deepspeed.order import FixedOrder, OrderGuard
from wcacl_fast.training.backends.deepspeed.settings import DeepSpeedSettings
from wcacl_fast.training.backends.deepspeed.zero import Zero
from wcacl_fast.training.backends.flat import Layout
from wcacl_fast.training.ranks import Ranks


class LayeredZero(Backend):
    passes_are_collective = True

    def __init__(
        self, network: Network, train: TrainConfig, ranks: Ranks, settings: DeepSpeedSettings
    ) -> None:
        super().__init__(network, train, ranks, DTYPES[settings.floats])
        exact = {name: network.get_parameter(name).detach() for name in self.treatments}
        layouts = flatten_layers(
            network,
            self.treatments.get if settings.optimizer else lambda _: None,  # only ours knows segments
            regathers=settings.stage == 3 and not train.activation_checkpointing,  # which saves no weight
        )
        make_optimizer = partial(_optimizer, layouts, self.treatments, train, settings)
        self.zero = Zero(network, make_optimizer, layouts, self.treatments, settings, ranks)
        self.forward, self.partitioned = self.zero.engine, settings.stage > 0
        internals.skip_steps_that_are_not_finite(self.zero.engine)
        self.steps, self.skipped = 0, 0
        self._order, self._guard = FixedOrder(network), OrderGuard(network, ranks)

        # A step of no weight makes the optimiser create its state, and stage 3 record the order in which to
        # prefetch. A first pass without gradients would spoil that record for good.
        fresh, compiles = self.state_dict(), dispatch.takes_gpu_paths(self.device)
        with self._as_startup():
            dispatch.prepare(self.device, self.dtype)
            self.learn(self._typical_pass(train) if compiles else pack([]), key=0)
            self.step(lr=0.0)
        self.load_state_dict(fresh)

        moments = list(self.zero.moments().values())
        self.moments, self.shards = tuple(moments[0]), self.zero.shards()
        self._flat_moments = [moment for by_name in moments for moment in by_name.values()]
        self.reset_optimizer()
        self.scatter(exact.__getitem__)  # DeepSpeed made its masters from the rounded weights

    def _learn(self, batch: Batch, key: int) -> Tensor:
        batch, engine = batch.to(self.device), self.zero.engine
        with self._order.recording():
            [losses] = engine(batch, self._seed(key))
        # DeepSpeed averages over the ranks, and the weights already make a mean over all of them.
        loss = losses @ batch.weights * self.ranks.size
        engine.backward(self._order.imposed_on(loss), scale_wrt_gas=False)
        self._guard.end_pass()
        return losses.detach()

    def step(self, lr: float) -> None:
        applied = self.zero.step(lr)
        self.steps, self.skipped = self.steps + applied, 0 if applied else self.skipped + 1

    def subtract_gradient(self, totals: Sequence[Tensor]) -> None:
        def take(*_: object) -> None:
            for shard, total, gradient in zip(self.shards, totals, self.zero.gradients(), strict=True):
                if gradient is not None:
                    total.sub_(gradient, alpha=self.treatments[shard.name].rate)

        with self.zero.optimizer.register_step_pre_hook(take):
            self.step(lr=0.0)

    def skipped_in_a_row(self) -> int:
        return self.skipped

    def publish(self) -> None:
        internals.publish(self.zero.engine)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "skipped": self.skipped} | internals.loss_scale_state(self.zero.engine)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_steps(int(state["steps"]))
        self.skipped = int(state["skipped"])
        internals.load_loss_scale_state(self.zero.engine, state)

    def _set_steps(self, steps: int) -> None:
        self.steps = steps
        for state in self.zero.optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"] * 0 + steps  # a number in ours, a tensor in PyTorch's


def _optimizer(
    layouts: Mapping[Tensor, Layout],
    treatments: Mapping[str, Treatment],
    train: TrainConfig,
    settings: DeepSpeedSettings,
) -> torch.optim.Optimizer:
    if settings.optimizer is None:
        return FusedOptimizer(list(layouts), rule_of(train))
    members: dict[Treatment, list[Tensor]] = {}
    for parameter, layout in layouts.items():
        members.setdefault(treatments[next(iter(layout.shapes))], []).append(parameter)
    groups = [{"params": parameters, **treatment._asdict()} for treatment, parameters in members.items()]
    kind = getattr(torch.optim, settings.optimizer["type"])
    shared = {"lr": train.lr, "betas": tuple(train.betas), "eps": train.eps}
    accepted = {key: value for key, value in shared.items() if key in signature(kind).parameters}
    return kind(groups, **accepted, **settings.optimizer["params"])
