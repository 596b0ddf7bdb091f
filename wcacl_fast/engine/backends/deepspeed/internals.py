"""Where each ZeRO stage keeps the fp32 master weights, and how they reach the weights that compute.

DeepSpeed's own accessors gather, do nothing at stage 0, or fail on sizes that the ranks do not divide. So
this is the one file that reads its optimisers' attributes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Place(NamedTuple):
    """`size` elements of `parameter`, from `offset` on, lie in `master` from `start` on."""

    parameter: Tensor
    offset: int
    master: Tensor
    start: int
    size: int


def places(engine: Any, rank: int) -> Iterator[Place]:
    """A place's size is zero or less if the rank holds none of that parameter."""
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 0:
        for parameter, master in _copies(engine):
            yield Place(parameter, 0, master, 0, parameter.numel())
    elif stage < 3:  # a group is one flat buffer, cut into equal parts
        for group, master in zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True):
            for parameter in group:
                start = parameter.storage_offset() - rank * master.numel()
                offset, end = max(-start, 0), min(start + parameter.numel(), master.numel())
                yield Place(parameter, offset, master, start + offset, end - start - offset)
    else:  # each parameter is padded, and cut into equal parts
        for group, master in zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat, strict=True):
            start = 0
            for parameter in group:
                part = parameter.partition_numel()
                yield Place(
                    parameter, rank * part, master, start, min(part, parameter.ds_numel - rank * part)
                )
                start += part


@torch.no_grad()
def publish(engine: Any) -> None:
    zero, stage = engine.optimizer, engine.zero_optimization_stage()
    if stage == 0:
        for parameter, master in _copies(engine):
            parameter.copy_(master)
    elif stage < 3:
        zero.update_lp_params()
    else:
        zero.empty_partition_cache()  # small parameters stay gathered between passes
        for parts, master in zip(
            zero.fp16_partitioned_groups_flat, zero.fp32_partitioned_groups_flat, strict=True
        ):
            parts.copy_(master)
        zero.invalidate_secondary_tensor()


def inner_optimizer(engine: Any) -> torch.optim.Optimizer:
    """Not `engine.basic_optimizer`: ZeRO replaces an Adagrad with one of its own making."""
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def dynamic_scaler(engine: Any) -> Any:
    """What adapts fp16's loss scale, or None."""
    return engine.optimizer.loss_scaler if engine.fp16_enabled() and engine.dynamic_loss_scale() else None


def _copies(engine: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Stage 0's parameters with their masters. In fp32 they are their own."""
    masters = [group["params"] for group in inner_optimizer(engine).param_groups]
    for pair in zip(getattr(engine.optimizer, "fp16_groups", masters), masters, strict=True):
        yield from zip(*pair, strict=True)
