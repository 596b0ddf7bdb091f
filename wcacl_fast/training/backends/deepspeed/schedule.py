"""The rates of a `scheduler` block, worked out beforehand so that no checkpoint has to hold a scheduler."""

import logging
import warnings
from inspect import signature
from pathlib import Path
from typing import Any

import torch

from wcacl_fast.config import TrainConfig
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.training.backends.deepspeed.file import Table
from wcacl_fast.training.backends.deepspeed.internals import schedulers

log = logging.getLogger(__name__)


def scheduled_rates(path: Path, block: Table, train: TrainConfig, steps: int) -> list[float]:
    kind, given = _scheduler_named(path, block["type"]), block["params"]
    rising = max(round(train.warmup * steps), 1)
    if given.get("warmup_num_steps", rising) != rising and "warmup" in train.model_fields_set:
        raise InputError(
            f"{path} sets scheduler.params.warmup_num_steps to {given['warmup_num_steps']}, but the "
            f"experiment sets train.warmup to {train.warmup}, or {rising} steps. Remove one of them."
        )
    filled = {
        "warmup_max_lr": train.lr,
        "cycle_max_lr": train.lr,
        "warmup_num_steps": rising,
        "total_num_steps": steps,
        "total_steps": steps,
        "cycle_momentum": False,
    }
    optimizer, rates = torch.optim.SGD([torch.zeros(())], train.lr), []
    try:
        accepted = {key: value for key, value in filled.items() if key in signature(kind).parameters}
        scheduler = kind(optimizer, **accepted | given)
        with warnings.catch_warnings(action="ignore"):  # that this optimiser never steps
            for _ in range(steps):
                rates.append(float(optimizer.param_groups[0]["lr"]))
                scheduler.step()
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: scheduler: {error}. Correct that block.") from error
    if given.get("total_num_steps", steps) < steps:
        log.warning("%s: the schedule ends after %d of %d steps.", path, given["total_num_steps"], steps)
    return rates


def _scheduler_named(path: Path, name: str) -> Any:
    """DeepSpeed's own, or else PyTorch's, as DeepSpeed looks them up."""
    known = schedulers()
    if kind := known.get(name) or getattr(torch.optim.lr_scheduler, name, None):
        return kind
    raise InputError(f"{path}: scheduler.type: there is no {name!r}. {suggest(name, known)}")
