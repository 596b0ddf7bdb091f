"""Clipping, skipping and scaling a step, all decided on the device, so that the host never waits."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from wcacl_fast.ops.optimizer import squared_norm

_FIRST_LOSS_SCALE = 2.0**16
_LOSS_SCALE_WINDOW = 1000  # steps without an overflow, after which the scale doubles
_COUNTERS = ("steps", "skipped", "loss_scale", "since_overflow")


class Controls:
    """With `partitioned`, each rank holds another part of the gradient."""

    def __init__(
        self, device: torch.device, max_grad_norm: float, scales_loss: bool, partitioned: bool = False
    ) -> None:
        self._max_grad_norm, self._scales_loss, self._partitioned = max_grad_norm, scales_loss, partitioned
        first_scale = _FIRST_LOSS_SCALE if scales_loss else 1.0
        self._counters = torch.tensor([0, 0, first_scale, 0], dtype=torch.float64, device=device)
        self.steps, self.skipped, self.loss_scale, self._since_overflow = self._counters
        self._values = torch.zeros(3, device=device)

    def of_step(self, lr: float, gradients: Iterable[Tensor]) -> Tensor:
        """Counts a step, and returns what `optimizer_step` takes as its controls."""
        squares = torch.stack([squared_norm(gradient) for gradient in gradients]).sum()
        if self._partitioned:
            dist.all_reduce(squares)
        norm = squares.sqrt() / self.loss_scale
        clip = (self._max_grad_norm / (norm + 1e-6)).clamp(max=1) if self._max_grad_norm else 1
        finite = norm.isfinite()
        self.steps += finite
        self.skipped.add_(1).mul_(~finite)
        self._values[0].fill_(lr)
        self._values[1] = self.steps
        self._values[2] = torch.where(finite, clip / self.loss_scale, torch.nan)  # NaN: only clear
        if self._scales_loss:
            self._since_overflow.add_(1).mul_(finite)
            grows = self._since_overflow % _LOSS_SCALE_WINDOW == 0
            self.loss_scale.mul_(torch.where(finite, 1.0 + grows, 0.5)).clamp_(min=1)
        return self._values

    def clipped(self, gradient: Tensor) -> Tensor:
        """A part of the last step's gradient, as the optimiser takes it: zeros, if the step is skipped."""
        factor = self._values[2]
        return torch.where(factor.isfinite(), gradient.float() * factor, 0)

    def state_dict(self) -> dict[str, Any]:
        return dict(zip(_COUNTERS, self._counters.tolist(), strict=True))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._counters.copy_(torch.tensor([state[name] for name in _COUNTERS], dtype=torch.float64))
