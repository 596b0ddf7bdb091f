"""Training for a few steps in such a way that two back ends must end at the same weights."""

from collections.abc import Mapping

from torch import Tensor

from wcacl_fast.config import TrainConfig
from wcacl_fast.training.backends.base import Backend

RATE = 0.02
_LOSS_SCALE = 128.0  # for fp16


def comparable(precision: str) -> TrainConfig:
    """SGD, since a rule that normalises would turn the rounding of a zero gradient into whole steps."""
    return TrainConfig().replace(precision=precision, optimizer="sgd", max_grad_norm=0.0)


def without_skipped_steps(backend: Backend) -> Backend:
    if (state := backend.state_dict())["loss_scale"] > _LOSS_SCALE:
        backend.load_state_dict(state | {"loss_scale": _LOSS_SCALE})
    return backend


def distance(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> float:
    return sum(float((ours[name] - theirs[name]).square().sum()) for name in theirs) ** 0.5
