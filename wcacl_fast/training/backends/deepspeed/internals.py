"""Every use of a member that DeepSpeed does not document. Each has its test in `test_internals.py`.

Most are about where a ZeRO stage keeps the fp32 master weights, and how they reach the weights that compute:
DeepSpeed's own accessors gather, do nothing at stage 0, or fail on sizes that the ranks do not divide.
"""

import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from wcacl_fast.ops.optimizer import squared_norm

# Warnings about what is done here on purpose, and which no user could act on.
_NOISE = ("accelerator to CPU", "untested optimizer", "before it has started", "unknown inputs or outputs")


@cache
def import_deepspeed() -> Any:
    """Only here, and only when it is needed: it takes seconds, and is an optional dependency."""
    logging.getLogger("DeepSpeed").addFilter(_is_news)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    with redirect_stdout(sys.stderr):  # its logger keeps the stream that it finds, and stdout is for results
        import deepspeed

        # It would compile this for a minute, and leave files behind in /dev/shm. Reading the list probes
        # every op, which on a GPU only prints warnings.
        if deepspeed.get_accelerator().device_name() == "cpu":
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def _is_news(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage() for words in _NOISE)


def schedulers() -> dict[str, Any]:
    """DeepSpeed's own, by name."""
    module = import_deepspeed().runtime.lr_schedules
    return {name: getattr(module, name) for name in module.VALID_LR_SCHEDULES}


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
        # Gathers run on a stream of their own, which neither waits for the copies nor is waited for.
        wait_for_all_streams = import_deepspeed().get_accelerator().synchronize
        zero.empty_partition_cache()  # small parameters stay gathered between passes
        wait_for_all_streams()
        for parts, master in zip(
            zero.fp16_partitioned_groups_flat, zero.fp32_partitioned_groups_flat, strict=True
        ):
            parts.copy_(master)
        zero.invalidate_secondary_tensor()
        wait_for_all_streams()


def inner_optimizer(engine: Any) -> torch.optim.Optimizer:
    """Not `engine.basic_optimizer`: ZeRO replaces an Adagrad with one of its own making."""
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def skip_steps_that_are_not_finite(engine: Any) -> None:
    """At every stage but 0 in fp32 DeepSpeed does so itself."""
    if inner_optimizer(engine) is engine.optimizer:
        engine.optimizer.register_step_pre_hook(_skip_unless_finite)


def keep_going_at_the_least_loss_scale(engine: Any) -> None:
    """The loop stops such a run, and names the task."""
    if scaler := _dynamic_scaler(engine):
        scaler.raise_error_at_min_scale = False


def _skip_unless_finite(optimizer: Any, *_: object) -> None:
    """An optimiser passes over parameters that have no gradient. The engine then reads `overflow`."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norms = [squared_norm(p.grad.view(-1)) for p in parameters if p.grad is not None]
    optimizer.overflow = not torch.stack(norms).sum().isfinite()
    if optimizer.overflow:
        optimizer.zero_grad()


def loss_scale(engine: Any) -> float:
    """What ZeRO will divide the next gradient by."""
    return engine.optimizer.loss_scaler.cur_scale if engine.fp16_enabled() else 1.0


def loss_scale_state(engine: Any) -> dict[str, Any]:
    if (scaler := _dynamic_scaler(engine)) is None:
        return {"loss_scale": 1.0, "since_overflow": 0}
    return {
        "loss_scale": scaler.cur_scale,
        "since_overflow": scaler.cur_iter - scaler.last_overflow_iter - 1,
        "hysteresis": scaler.cur_hysteresis,
    }


def load_loss_scale_state(engine: Any, state: Mapping[str, Any]) -> None:
    if scaler := _dynamic_scaler(engine):
        scaler.cur_scale = state["loss_scale"]
        scaler.cur_hysteresis = state.get("hysteresis", scaler.delayed_shift)
        scaler.cur_iter, scaler.last_overflow_iter = int(state["since_overflow"]), -1


def _dynamic_scaler(engine: Any) -> Any:
    """What adapts fp16's loss scale, or None."""
    return engine.optimizer.loss_scaler if engine.fp16_enabled() and engine.dynamic_loss_scale() else None


def _copies(engine: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Stage 0's parameters with their masters. In fp32 they are their own."""
    masters = [group["params"] for group in inner_optimizer(engine).param_groups]
    for pair in zip(getattr(engine.optimizer, "fp16_groups", masters), masters, strict=True):
        yield from zip(*pair, strict=True)
