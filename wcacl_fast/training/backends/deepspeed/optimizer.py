"""Our optimiser's kernel, as the `torch.optim.Optimizer` that DeepSpeed expects."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from wcacl_fast.ops.optimizer import Rule, Segments, optimizer_step
from wcacl_fast.training.backends.controls import Controls


class FusedOptimizer(torch.optim.Optimizer):
    """It is elementwise, so ZeRO may hand it any shard. `segments` gives each weight its rate and decay.

    With `controls`, it clips and skips by itself, and has to get a rank's whole shard as one parameter.
    """

    def __init__(self, params: Iterable[Tensor], rule: Rule, controls: Controls | None = None) -> None:
        super().__init__(params, {"lr": 0.0, "rate": 1.0})
        self.rule, self.controls = rule, controls
        self.segments: dict[Tensor, Segments] = {}

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        for group in self.param_groups:
            for master in group["params"]:
                # Stage 0 takes a step of its own before the segments can be known.
                if master.grad is not None and master in self.segments:
                    self._update(master, master.grad.reshape(-1), group["lr"])

    def _update(self, master: Tensor, gradient: Tensor, lr: float) -> None:
        state = self.state[master]
        if not state:
            state.update(step=0, **{name: torch.zeros_like(master) for name in self.rule.moments})
        if self.controls:
            controls = self.controls.of_step(lr, [gradient])
        else:
            state["step"] += 1
            controls = torch.tensor([lr, state["step"], 1.0]).to(master.device, non_blocking=True)
        moments = [state[name].view(-1) for name in self.rule.moments]
        optimizer_step(
            self.rule, master.detach().view(-1), gradient, moments, controls, self.segments[master]
        )
