"""One device, with no DeepSpeed: flat buffers, a fused optimiser, and no decision that waits for the GPU."""

import time
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from wcacl_fast.batching.packing import Batch, Shape, pack
from wcacl_fast.config import TrainConfig
from wcacl_fast.hardware import DTYPES, floats_of
from wcacl_fast.model.network import Network
from wcacl_fast.model.parameters import Treatment, parameter_groups
from wcacl_fast.ops import dispatch
from wcacl_fast.ops.in_place import gradients_in_place
from wcacl_fast.ops.optimizer import optimizer_step, squared_norm
from wcacl_fast.training.backends.base import WEIGHTS, Backend, Shard, rule_of
from wcacl_fast.training.ranks import Ranks

_ALIGNMENT = 64  # elements: every parameter starts on a cache line, and as tensor cores like it
_FIRST_LOSS_SCALE = 2.0**16
_LOSS_SCALE_WINDOW = 1000  # steps without an overflow, after which the scale doubles
_TYPICAL_PASS = Shape(tokens=1200, sequences=150, max_length=8)  # torch.compile tunes to the first it sees


class _Group:
    """Parameters that share a treatment and a dtype, moved into flat buffers."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        treatment: Treatment,
        dtype: torch.dtype,
        moments: tuple[str, ...],
        device: torch.device,
    ) -> None:
        starts = [0, *accumulate(-(-p.numel() // _ALIGNMENT) * _ALIGNMENT for p in parameters.values())]
        state = {name: torch.zeros(starts[-1], device=device) for name in (WEIGHTS, *moments)}
        self.weight_decay = treatment.weight_decay
        self.factors = torch.tensor([treatment.rate, 1, 1], device=device)  # of the optimiser's controls
        self.weights, *self.moments = state.values()
        self.grad = torch.zeros_like(self.weights, dtype=dtype)
        self.copy = None if dtype == torch.float32 else torch.zeros_like(self.grad)
        self.shards = []
        for (name, parameter), start in zip(parameters.items(), starts, strict=False):
            place = slice(start, start + parameter.numel())
            self.weights[place] = parameter.detach().view(-1)
            parameter.data = (self.weights if self.copy is None else self.copy)[place].view(parameter.shape)
            parameter.grad = self.grad[place].view(parameter.shape)
            self.shards.append(Shard(name, 0, {which: flat[place] for which, flat in state.items()}))


class PlainBackend(Backend):
    def __init__(self, network: Network, train: TrainConfig, ranks: Ranks) -> None:
        super().__init__(network, train, ranks)
        dtype = DTYPES[floats_of(train.precision, self.device)]
        self.rule, self.max_grad_norm = rule_of(train), train.max_grad_norm
        self.moments, self.scales_loss = self.rule.moments, dtype == torch.float16

        tables = {id(table) for table in network.encoder.tables()}
        dtypes = {p: torch.float32 if id(p) in tables else dtype for p in network.parameters()}
        members: dict[tuple[Treatment, torch.dtype], dict[str, nn.Parameter]] = {}
        for treatment, parameters in parameter_groups(network, train).items():
            for name, parameter in parameters.items():
                members.setdefault((treatment, dtypes[parameter]), {})[name] = parameter
        self.groups = [_Group(members[key], *key, self.moments, self.device) for key in members]
        self.shards = [shard for group in self.groups for shard in group.shards]
        self._gradient_is_zero = True
        for parameter, own_dtype in dtypes.items():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(self.device, own_dtype)
        network.to(self.device)  # its buffers
        self.publish()

        first_scale = _FIRST_LOSS_SCALE if self.scales_loss else 1.0
        self.counters = torch.tensor([0, 0, first_scale, 0], dtype=torch.float64, device=self.device)
        self.steps, self.skipped, self.loss_scale, self.since_overflow = self.counters
        self.controls = torch.zeros(3, device=self.device)

        started = time.perf_counter()
        dispatch.prepare(self.device, dtype)
        if dispatch.takes_gpu_paths(self.device):
            self._compile()
        self.startup_seconds = time.perf_counter() - started

    def _compile(self) -> None:
        """Passes of zero weight, so that torch.compile's work is counted as start-up, and not as a step."""
        batch = pack([], lambda _: _TYPICAL_PASS)
        self.learn(batch, key=0)
        self.score(batch)
        self._gradient_is_zero = True

    def learn(self, batch: Batch, key: int) -> Tensor:
        self._seed(key)
        was_zero, self._gradient_is_zero = self._gradient_is_zero, False
        return self._learn(batch.to(self.device), was_zero)

    def _learn(self, batch: Batch, gradient_is_zero: bool = False) -> Tensor:
        with gradients_in_place(gradient_is_zero):
            [losses] = self.network(batch, self.key)
        losses.backward(batch.weights * self.loss_scale)
        return losses.detach()

    def step(self, lr: float) -> None:
        self._set_controls(lr)
        for group in self.groups:
            state = group.weights, group.grad, group.moments, self.controls * group.factors
            optimizer_step(self.rule, *state, group.weight_decay, group.copy, clear_grad=True)
        self._gradient_is_zero = True

    def subtract_gradient(self, totals: Sequence[Tensor]) -> None:
        self._set_controls(lr=0.0)
        parameters = dict(self.network.named_parameters())
        factors = [self.controls[2] * group.factors[0] for group in self.groups for _ in group.shards]
        for shard, total, factor in zip(self.shards, totals, factors, strict=True):
            grad = parameters[shard.name].grad
            assert grad is not None
            total -= torch.where(factor.isfinite(), grad.view(-1).float() * factor, 0)
            grad.zero_()
        self._gradient_is_zero = True

    def _set_controls(self, lr: float) -> None:
        """Counts the step, and works out the factor that unscales and clips its gradient."""
        norm = torch.stack([squared_norm(group.grad) for group in self.groups]).sum().sqrt() / self.loss_scale
        clip = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1) if self.max_grad_norm else 1
        finite = norm.isfinite()
        self.steps += finite
        self.skipped.add_(1).mul_(~finite)
        self.controls[0].fill_(lr)
        self.controls[1] = self.steps
        self.controls[2] = torch.where(finite, clip / self.loss_scale, torch.nan)  # NaN: only clear
        if self.scales_loss:
            self.since_overflow.add_(1).mul_(finite)
            grows = self.since_overflow % _LOSS_SCALE_WINDOW == 0
            self.loss_scale.mul_(torch.where(finite, 1.0 + grows, 0.5)).clamp_(min=1)

    def skipped_in_a_row(self) -> int:
        return int(self.skipped)

    def publish(self) -> None:
        for group in self.groups:
            if group.copy is not None:
                group.copy.copy_(group.weights)

    def reset_optimizer(self) -> None:
        self.steps.zero_()
        for group in self.groups:
            for moment in group.moments:
                moment.zero_()

    _COUNTERS = ("steps", "skipped", "loss_scale", "since_overflow")

    def state_dict(self) -> dict[str, Any]:
        return dict(zip(self._COUNTERS, self.counters.tolist(), strict=True))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counters.copy_(torch.tensor([state[name] for name in self._COUNTERS], dtype=torch.float64))
