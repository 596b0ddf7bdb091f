"""Stages 0 to 2 at their fastest: ZeRO sees one flat parameter, and gets its gradient once a step.

The passes are the plain back end's, graphs included. So is the clipping, since DeepSpeed's would wait for the
device. With one gradient there is also no order that the ranks could disagree on.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from wcacl_fast.batching.packing import Batch
from wcacl_fast.config import TrainConfig
from wcacl_fast.hardware import DTYPES
from wcacl_fast.model.network import Network
from wcacl_fast.training.backends.base import rule_of
from wcacl_fast.training.backends.controls import Controls
from wcacl_fast.training.backends.deepspeed import internals
from wcacl_fast.training.backends.deepspeed.optimizer import FusedOptimizer
from wcacl_fast.training.backends.deepspeed.settings import DeepSpeedSettings
from wcacl_fast.training.backends.deepspeed.zero import Zero
from wcacl_fast.training.backends.flat import Layout
from wcacl_fast.training.backends.whole import WholeBackend
from wcacl_fast.training.ranks import Ranks


class _Computed(torch.autograd.Function):
    """A loss whose gradient is known already, and has its scale."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient.detach(), None, None  # autograd copies no tensor that nothing else refers to


class _Weights(nn.Module):
    """All that DeepSpeed sees of the network."""

    def __init__(self, flat: Tensor) -> None:
        super().__init__()
        self.flat = nn.Parameter(flat)

    def forward(self, loss: Tensor, gradient: Tensor) -> Tensor:
        return _Computed.apply(self.flat, loss, gradient)


class WholeZero(WholeBackend):
    def __init__(
        self, network: Network, train: TrainConfig, ranks: Ranks, settings: DeepSpeedSettings
    ) -> None:
        super().__init__(network, train, ranks, DTYPES[settings.floats])
        rule, self.partitioned = rule_of(train), settings.stage > 0
        self.controls = Controls(self.device, train.max_grad_norm, False, self.partitioned)
        exact = {name: network.get_parameter(name).detach() for name in self.treatments}
        layout = Layout(exact)
        module = _Weights(layout.flattened(exact, self.device))
        self.zero = Zero(
            module,
            lambda: FusedOptimizer([module.flat], rule, self.controls),
            {module.flat: layout},
            self.treatments,
            settings,
            ranks,
        )
        self._gradient = self._lay_out(layout, module.flat.detach())
        self._loss, self.loss_scale = (torch.zeros((), device=self.device) for _ in range(2))
        self._sums.append(self._loss)  # for DeepSpeed's monitors

        fresh = self.state_dict()
        self.step(lr=0.0)  # makes the optimiser's moments
        self.load_state_dict(fresh)
        [moments] = self.zero.moments().values()
        self.moments, self._flat_moments = tuple(moments), list(moments.values())
        self.shards = self.zero.shards()
        self.reset_optimizer()
        self.scatter(exact.__getitem__)  # DeepSpeed made its masters from the rounded weights
        self._get_ready(train)

    def _add_gradient(self, batch: Batch, sums_are_zero: bool = False) -> Tensor:
        losses = super()._add_gradient(batch, sums_are_zero)
        self._loss.add_(losses @ batch.weights, alpha=self.ranks.size)
        return losses

    def step(self, lr: float) -> None:
        engine = self.zero.engine
        engine.backward(engine(self._loss, self._gradient), scale_wrt_gas=False)
        if not self.zero.step(lr):  # in fp16, DeepSpeed finds an overflow first
            self.controls.skipped.add_(1)
        self._clear_sums()
        self._follow_the_loss_scale()

    def _follow_the_loss_scale(self) -> None:
        self.loss_scale.fill_(internals.loss_scale(self.zero.engine))

    def subtract_gradient(self, totals: Sequence[Tensor]) -> None:
        def take(*_: object) -> None:
            for shard, total, gradient in zip(self.shards, totals, self.zero.gradients(), strict=True):
                assert gradient is not None
                total.sub_(self.controls.clipped(gradient), alpha=self.treatments[shard.name].rate)

        with self.zero.optimizer.register_step_post_hook(take):
            self.step(lr=0.0)

    def publish(self) -> None:
        internals.publish(self.zero.engine)

    def state_dict(self) -> dict[str, Any]:
        return self.controls.state_dict() | internals.loss_scale_state(self.zero.engine)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # DeepSpeed unscales the gradient, but also averages the ranks' parts, which are to be summed.
        self.controls.load_state_dict(state | {"loss_scale": 1 / self.ranks.size})
        internals.load_loss_scale_state(self.zero.engine, state)
        self._follow_the_loss_scale()
