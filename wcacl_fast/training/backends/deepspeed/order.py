"""Makes gradients arrive in one order on every rank, and stops the run if they ever do not.

ZeRO fills its buckets with gradients as they arrive, and sums the buckets over the ranks without asking what
is in them. Left alone, that order follows the autograd graph, which differs between a compiled op and its
reference, and so with anything that one rank meets alone: a single row, a failed check, an absent head.

Autograd runs nodes in the reverse of the order in which they were made, and delivers a gradient only when all
nodes that lead to its parameter have run. So before a module computes anything, each of its parameters gets
one more node, which carries no value. Whatever the module then does, its gradients wait for those nodes, and
they still reach ZeRO module by module, in time to overlap with the rest of the backward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wcacl_fast.errors import TrainingError
from wcacl_fast.training.ranks import Ranks

_END = "nothing"  # arrives after the last gradient


class _Hold(torch.autograd.Function):
    """An empty tensor that depends on `views`, one of each of a module's parameters."""

    @staticmethod
    def forward(ctx: Any, parameters: list[nn.Parameter], used: set[int], *views: Tensor) -> Tensor:
        ctx.parameters, ctx.used = parameters, used
        ctx.shapes = [view.shape for view in views]  # stage 3 empties a parameter between its uses
        return views[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.parameters, ctx.shapes, strict=True)
        return None, None, *(None if id(p) in ctx.used else p.new_zeros(shape) for p, shape in pairs)


class FixedOrder:
    """Make it after `deepspeed.initialize`, so that stage 3 gathers a module's weights before it looks."""

    def __init__(self, network: nn.Module) -> None:
        self._holds: list[Tensor] = []
        self._used: set[int] = set()
        self._is_recording = False
        for module in network.modules():
            if parameters := [p for p in module.parameters(recurse=False) if p.requires_grad]:
                module.register_forward_pre_hook(partial(self._hold, parameters))

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around a forward pass that trains."""
        self._holds, self._used, self._is_recording = [], set(), True
        try:
            yield
        finally:
            self._is_recording = False

    def imposed_on(self, loss: Tensor) -> Tensor:
        """The same value as that pass's `loss`. Parameters that it does not depend on get zeros."""
        self._used.update(map(id, _leaves(loss)))
        holds, self._holds = self._holds, []
        return loss + torch.cat(holds).sum()

    def _hold(self, parameters: list[nn.Parameter], *_: object) -> None:
        if self._is_recording:
            self._holds.append(_Hold.apply(parameters, self._used, *(p.view_as(p) for p in parameters)))


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


class OrderGuard:
    """In their first pass, the ranks compare each gradient as it comes. Then each keeps to that order alone.

    A gradient that is out of turn raises before ZeRO sees it, so that nothing wrong is ever summed.
    """

    def __init__(self, network: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        self._agreed: list[str] = []
        self._turn = 0
        for name, parameter in network.named_parameters():
            if parameter.requires_grad and ranks.size > 1:
                parameter.register_hook(partial(self._arrive, name))

    def end_pass(self) -> None:
        """Collective, the first time only."""
        self._arrive(_END)
        self._turn = 0

    def _arrive(self, name: str, _: Tensor | None = None) -> None:
        if self._turn < len(self._agreed):
            self._require(self._ranks.rank, name, self._agreed[self._turn])
        else:
            names = self._ranks.everyones(name)
            for rank, theirs in enumerate(names):
                self._require(rank, theirs, names[0], is_known_to_all=True)
            self._agreed.append(name)
        self._turn += 1

    def _require(self, rank: int, came: str, due: str, is_known_to_all: bool = False) -> None:
        if came != due:
            error = TrainingError(
                f"the gradients of rank {rank} arrive in another order than the ranks agreed on: that of "
                f"{came} came when that of {due} was due. ZeRO would sum the wrong gradients, so the run "
                "stops; its last checkpoint is sound. Turn off any setting of the encoder that skips layers "
                "at random, such as `layerdrop`. If it has none, continue with WCACL_KERNELS=reference and "
                "--resume, and report this with the output of `wcacl doctor`."
            )
            error.reported_by_another_rank = is_known_to_all and not self._ranks.leads
            raise error
