"""Any number of ranks, under DeepSpeed's ZeRO stages 0 to 3."""

import sys
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from wcacl_fast.batching.packing import Batch, pack
from wcacl_fast.config import TrainConfig
from wcacl_fast.errors import InputError
from wcacl_fast.hardware import DTYPES
from wcacl_fast.hardware.process import keep_freed_memory
from wcacl_fast.model.network import Network
from wcacl_fast.model.parameters import parameter_groups
from wcacl_fast.ops import dispatch
from wcacl_fast.ops.optimizer import FusedOptimizer
from wcacl_fast.training.backends.base import WEIGHTS, Backend, Shard, rule_of
from wcacl_fast.training.backends.deepspeed import internals
from wcacl_fast.training.backends.deepspeed.internals import import_deepspeed
from wcacl_fast.training.backends.deepspeed.order import FixedOrder, OrderGuard
from wcacl_fast.training.backends.deepspeed.settings import DeepSpeedSettings
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.ranks.faults import cause_of, network_fault


class ZeroBackend(Backend):
    def __init__(
        self, network: Network, train: TrainConfig, ranks: Ranks, settings: DeepSpeedSettings
    ) -> None:
        super().__init__(network, train, ranks)
        names = {id(parameter): name for name, parameter in network.named_parameters()}
        exact = {name: parameter.detach() for name, parameter in network.named_parameters()}
        self.engine = self.forward = _initialize(network, train, ranks, settings)
        weakref.finalize(self, _release, self.engine)
        self.optimizer = internals.inner_optimizer(self.engine)
        self.partitioned = settings.stage > 0
        internals.skip_steps_that_are_not_finite(self.engine)
        self.steps, self.skipped = 0, 0
        self._order, self._guard = FixedOrder(network), OrderGuard(network, ranks)

        started = time.perf_counter()
        dispatch.prepare(self.device, DTYPES[settings.floats])
        self.startup_seconds = time.perf_counter() - started

        # An empty step makes the optimiser create its state, and stage 3 record the order in which to
        # prefetch. A first pass without gradients would spoil that record for good.
        fresh = self.state_dict()
        self.learn(pack([]), key=0)
        self.step(lr=0.0)
        self.load_state_dict(fresh)

        self._find_shards(names)
        self.reset_optimizer()
        self.scatter(exact.__getitem__)  # DeepSpeed made its masters from the rounded weights
        if self.device.type == "cpu":  # each step copies the whole gradient into new buffers, three times
            keep_freed_memory(of_any_size=True)

    def _find_shards(self, names: Mapping[int, str]) -> None:
        self.shards, self._places = [], []
        for parameter, offset, master, start, size in internals.places(self.engine, self.ranks.rank):
            state = self.optimizer.state[master]
            self.moments = tuple(name for name in state if name != "step" and state[name] is not None)
            if size > 0:
                flats = {WEIGHTS: master} | {name: state[name] for name in self.moments}
                views = {name: flat.detach().view(-1)[start : start + size] for name, flat in flats.items()}
                self.shards.append(Shard(names[id(parameter)], offset, views))
                self._places.append((master, slice(start, start + size)))

    def learn(self, batch: Batch, key: int) -> Tensor:
        batch = batch.to(self.device)
        with self._order.recording():
            [losses] = self.engine(batch, self._seed(key))
        # DeepSpeed averages over the ranks, and the weights already make a mean over all of them.
        loss = losses @ batch.weights * self.ranks.size
        self.engine.backward(self._order.imposed_on(loss), scale_wrt_gas=False)
        self._guard.end_pass()
        return losses.detach()

    def step(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["rate"]
        self.engine.step()
        applied = self.engine.was_step_applied()
        self.steps, self.skipped = self.steps + applied, 0 if applied else self.skipped + 1

    def subtract_gradient(self, totals: Sequence[Tensor]) -> None:
        def take(*_: object) -> None:
            """ZeRO calls the optimiser once per group. With offload, the others have a gradient too."""
            rates = {
                id(own): group["rate"] for group in self.optimizer.param_groups for own in group["params"]
            }
            for total, (master, place) in zip(totals, self._places, strict=True):
                if id(master) in rates and master.grad is not None:
                    total.sub_(master.grad.view(-1)[place], alpha=rates[id(master)])

        with self.optimizer.register_step_pre_hook(take):
            self.step(lr=0.0)

    def skipped_in_a_row(self) -> int:
        return self.skipped

    def publish(self) -> None:
        internals.publish(self.engine)

    def reset_optimizer(self) -> None:
        self._set_steps(0)
        for shard in self.shards:
            for name in self.moments:
                shard.tensors[name].zero_()

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "skipped": self.skipped} | internals.loss_scale_state(self.engine)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_steps(int(state["steps"]))
        self.skipped = int(state["skipped"])
        internals.load_loss_scale_state(self.engine, state)

    def _set_steps(self, steps: int) -> None:
        self.steps = steps
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"] = state["step"] * 0 + steps  # a number in ours, a tensor in PyTorch's


def _initialize(network: Network, train: TrainConfig, ranks: Ranks, settings: DeepSpeedSettings) -> Any:
    deepspeed = import_deepspeed()
    refusals = AssertionError, TypeError, ValueError, NotImplementedError, deepspeed.DeepSpeedConfigError
    try:
        with redirect_stdout(sys.stderr):
            optimizer = _optimizer(network, train, settings)
            return deepspeed.initialize(model=network, optimizer=optimizer, config=settings.config)[0]
    except refusals as error:
        if network_fault(error):
            raise
        refusal = InputError(
            f"{settings.path}: DeepSpeed refuses it: {cause_of(error)}. Change that setting."
        )
        refusal.reported_by_another_rank = not ranks.leads
        raise refusal from error


def _release(engine: Any) -> None:
    """Its hooks hide an engine from the garbage collector, and a workflow makes one engine per run."""
    if torch.distributed.is_initialized():  # otherwise the process is ending
        engine.destroy()


def _optimizer(network: Network, train: TrainConfig, settings: DeepSpeedSettings) -> torch.optim.Optimizer:
    groups = [
        {"params": list(parameters.values()), **treatment._asdict()}
        for treatment, parameters in parameter_groups(network, train).items()
    ]
    if settings.optimizer is None:
        return FusedOptimizer(groups, rule_of(train), train.lr)
    kind = getattr(torch.optim, settings.optimizer["type"])
    shared = {"lr": train.lr, "betas": tuple(train.betas), "eps": train.eps}
    accepted = {key: value for key, value in shared.items() if key in signature(kind).parameters}
    return kind(groups, **accepted, **settings.optimizer["params"])
