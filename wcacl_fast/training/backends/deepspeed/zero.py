"""A DeepSpeed engine, and where in its fp32 masters each of the network's parameters lies."""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from typing import Any

import torch
from torch import Tensor, nn

from wcacl_fast.errors import InputError
from wcacl_fast.model.parameters import Treatment
from wcacl_fast.process import keep_freed_memory
from wcacl_fast.training.backends.base import WEIGHTS, Shard
from wcacl_fast.training.backends.deepspeed import internals
from wcacl_fast.training.backends.deepspeed.optimizer import FusedOptimizer
from wcacl_fast.training.backends.deepspeed.settings import DeepSpeedSettings
from wcacl_fast.training.backends.flat import Layout, Piece, segments_of
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.ranks.faults import cause_of, network_fault


class Zero:
    """`layouts` say which of the network's parameters each trained parameter of `module` holds."""

    def __init__(
        self,
        module: nn.Module,
        make_optimizer: Callable[[], torch.optim.Optimizer],
        layouts: Mapping[Tensor, Layout],
        treatments: Mapping[str, Treatment],
        settings: DeepSpeedSettings,
        ranks: Ranks,
    ) -> None:
        self.engine = _initialize(module, make_optimizer, settings, ranks)
        weakref.finalize(self, _release, self.engine)
        self.optimizer = internals.inner_optimizer(self.engine)
        internals.keep_going_at_the_least_loss_scale(self.engine)
        self._pieces: dict[Tensor, list[Piece]] = {}  # by master
        for parameter, offset, master, start, size in internals.places(self.engine, ranks.rank):
            self._pieces.setdefault(master, []).extend(layouts[parameter].pieces(offset, size, start))
        if isinstance(self.optimizer, FusedOptimizer):
            for master, pieces in self._pieces.items():
                self.optimizer.segments[master] = segments_of(pieces, treatments, master.device)
        if ranks.device.type == "cpu":  # each step copies the whole gradient into new buffers
            keep_freed_memory(of_any_size=True)

    def step(self, lr: float) -> bool:
        """Whether DeepSpeed let the optimiser take it."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["rate"]
        self.engine.step()
        return self.engine.was_step_applied()

    def moments(self) -> dict[Tensor, dict[str, Tensor]]:
        """Each master's, by name. An optimiser makes them in its first step."""
        states = {master: self.optimizer.state[master] for master in self._pieces}
        return {
            master: {name: value for name, value in state.items() if name != "step" and value is not None}
            for master, state in states.items()
        }

    def shards(self) -> list[Shard]:
        return [
            Shard.of(piece, {WEIGHTS: master} | moments)
            for master, moments in self.moments().items()
            for piece in self._pieces[master]
        ]

    def gradients(self) -> Iterator[Tensor | None]:
        """For a hook on the optimiser's step: each shard's gradient, if this call is the one that takes it.

        ZeRO calls the optimiser once for each master. With offload, the others have a gradient too.
        """
        due = {master for group in self.optimizer.param_groups for master in group["params"]}
        for master, pieces in self._pieces.items():
            gradient = master.grad if master in due else None
            yield from (None if gradient is None else piece.within(gradient) for piece in pieces)


def _initialize(
    module: nn.Module,
    make_optimizer: Callable[[], torch.optim.Optimizer],
    settings: DeepSpeedSettings,
    ranks: Ranks,
) -> Any:
    deepspeed = internals.import_deepspeed()
    refusals = AssertionError, TypeError, ValueError, NotImplementedError, deepspeed.DeepSpeedConfigError
    try:
        with redirect_stdout(sys.stderr):
            return deepspeed.initialize(model=module, optimizer=make_optimizer(), config=settings.config)[0]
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
