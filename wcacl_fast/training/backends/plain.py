"""One device, with no DeepSpeed: flat buffers, a fused optimiser, and no decision that waits for the GPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcacl_fast.config import TrainConfig
from wcacl_fast.hardware import DTYPES, floats_of
from wcacl_fast.model.network import Network
from wcacl_fast.ops.optimizer import Segments, optimizer_step
from wcacl_fast.training.backends.base import WEIGHTS, Shard, rule_of
from wcacl_fast.training.backends.controls import Controls
from wcacl_fast.training.backends.flat import Layout, segments_of
from wcacl_fast.training.backends.whole import WholeBackend
from wcacl_fast.training.ranks import Ranks


class _Buffers(NamedTuple):
    """Of all trained parameters that compute in one dtype."""

    weights: Tensor
    gradient: Tensor
    moments: list[Tensor]
    segments: Segments
    copy: Tensor | None  # of the weights, in 16 bits


class PlainBackend(WholeBackend):
    def __init__(self, network: Network, train: TrainConfig, ranks: Ranks) -> None:
        super().__init__(network, train, ranks, DTYPES[floats_of(train.precision, ranks.device)])
        self.rule = rule_of(train)
        self.controls = Controls(self.device, train.max_grad_norm, scales_loss=self.dtype == torch.float16)
        self.moments, self.loss_scale = self.rule.moments, self.controls.loss_scale

        dtypes, by_dtype = self._dtypes(), dict[torch.dtype, dict[str, Tensor]]()
        for name in self.treatments:
            by_dtype.setdefault(dtypes[name], {})[name] = network.get_parameter(name)
        self._buffers = [self._buffers_of(*pair) for pair in by_dtype.items()]
        self._get_ready(train)

    def _buffers_of(self, dtype: torch.dtype, parameters: dict[str, Tensor]) -> _Buffers:
        layout = Layout(parameters)
        weights, pieces = layout.flattened(parameters, self.device), list(layout.pieces(0, layout.size))
        moments = {name: torch.zeros_like(weights) for name in self.moments}
        self._flat_moments += moments.values()
        self.shards += [Shard.of(piece, {WEIGHTS: weights} | moments) for piece in pieces]
        copy = None if dtype == torch.float32 else weights.to(dtype)
        gradient = self._lay_out(layout, weights if copy is None else copy)
        segments = segments_of(pieces, self.treatments, self.device)
        return _Buffers(weights, gradient, list(moments.values()), segments, copy)

    def step(self, lr: float) -> None:
        controls = self.controls.of_step(lr, self._sums)
        for weights, gradient, moments, segments, copy in self._buffers:
            optimizer_step(self.rule, weights, gradient, moments, controls, segments, copy, clear_grad=True)
        self._sums_are_zero = True

    def subtract_gradient(self, totals: Sequence[Tensor]) -> None:
        self.controls.of_step(0.0, self._sums)
        for shard, total in zip(self.shards, totals, strict=True):
            gradient = self.network.get_parameter(shard.name).grad
            assert gradient is not None
            total.sub_(self.controls.clipped(gradient.view(-1)), alpha=self.treatments[shard.name].rate)
        self._clear_sums()

    def publish(self) -> None:
        for buffers in self._buffers:
            if buffers.copy is not None:
                buffers.copy.copy_(buffers.weights)

    def state_dict(self) -> dict[str, Any]:
        return self.controls.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.controls.load_state_dict(state)
