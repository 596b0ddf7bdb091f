"""A user's `ds.json`, merged with the experiment into one account of the run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from wcacl_fast.config import Experiment, TrainConfig
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.hardware import Machine
from wcacl_fast.model.precision import INTEGER_PRODUCTS
from wcacl_fast.training.backends.deepspeed.file import ACCUMULATION, MICRO, TOTAL, DsFile, Table
from wcacl_fast.training.backends.deepspeed.schedule import scheduled_rates
from wcacl_fast.training.ranks import Ranks

_BUCKET = 4_000_000  # elements. DeepSpeed's default holds a whole encoder, so that nothing could overlap

# Elementwise, and with a state that starts at zero: any shard of them can be saved, moved and reset.
# Each with the `train.optimizer` that it is a variant of.
_OPTIMIZERS = {
    "Adam": "adamw",
    "AdamW": "adamw",
    "Adamax": "adamax",
    "SGD": "sgd",
    "Adadelta": None,
    "Adagrad": None,
    "RAdam": None,
    "RMSprop": None,
}
_SHARED_PARAMETERS = ("lr", "betas", "eps", "weight_decay")  # named alike in [train]
_CHOICES_OF_KERNEL = ("torch_adam", "fused", "foreach", "fp32_optimizer_states")


@dataclass(frozen=True)
class DeepSpeedSettings:
    path: Path
    table: Table  # the file's keys that are DeepSpeed's to read, with no "auto" left
    optimizer: Table | None  # the block, if the fused optimiser does not compute it
    scheduler: Table | None
    train: TrainConfig

    @property
    def stage(self) -> int:
        return self.table["zero_optimization"]["stage"]

    @property
    def is_layered(self) -> bool:
        """Whether ZeRO has to take each layer's gradient as it comes, and not the whole once a step."""
        zero = self.table["zero_optimization"]
        offloads = zero.get("cpu_offload") or (zero.get("offload_optimizer") or {}).get("device") == "cpu"
        sums = self.table.get("data_types", {}).get("grad_accum_dtype") or self.floats
        return self.stage == 3 or offloads or sums != self.floats or self.optimizer is not None

    @property
    def config(self) -> Table:
        """For `deepspeed.initialize`."""
        table, zero = self.table, self.table["zero_optimization"]
        if self.is_layered:
            return table | {"zero_optimization": zero | {"compute_grad_norm": True}}
        # Each of these would wait for the device. One all-reduce is all that there is to overlap or scatter.
        lean = {"compute_grad_norm": self.stage == 0, "overlap_comm": False}
        return table | {
            "gradient_clipping": 0.0,
            "bf16": table["bf16"] | {"check_grad_overflow": False},
            "zero_optimization": {"reduce_scatter": False} | zero | lean,
        }

    def without_clipping(self) -> "DeepSpeedSettings":
        """And with the fused optimiser."""
        return replace(self, table=self.table | {"gradient_clipping": 0.0}, optimizer=None)

    @property
    def floats(self) -> str:
        """What weights and activations are kept in."""
        return next((name for name in ("bf16", "fp16") if self.table[name]["enabled"]), "fp32")

    @property
    def identity(self) -> Table:
        """What changes the result and is not in the experiment."""
        blocks = {"optimizer": self.optimizer, "scheduler": self.scheduler}
        return {name: block for name, block in blocks.items() if block}

    def schedule(self, steps: int) -> Callable[[int], float] | None:
        if self.scheduler is None:
            return None
        return scheduled_rates(self.path, self.scheduler, self.train, steps).__getitem__


def read_ds_config(
    path: Path, experiment: Experiment, ranks: Ranks, usual_precision: str | None = None
) -> tuple[Experiment, DeepSpeedSettings]:
    """The file's explicit values go into the experiment, which fills in whatever is absent or "auto".

    `usual_precision` is taken if neither names one. By default it is the best of this rank's device.
    """
    merge = _Merge(DsFile(path), experiment.train)
    merge.batch(ranks.size)
    merge.take("gradient_clipping", "max_grad_norm")
    merge.precision(usual_precision or Machine.of(ranks.device).best_precision)
    optimizer, scheduler = merge.optimizer(), merge.scheduler()
    settings = DeepSpeedSettings(path, merge.for_deepspeed(), optimizer, scheduler, merge.train)
    return experiment.replace(train=merge.train), settings


class _Merge:
    def __init__(self, file: DsFile, train: TrainConfig) -> None:
        self.file, self.train = file, train
        self.setters = {
            field: f"the experiment sets train.{field} to {getattr(train, field)!r}"
            for field in train.model_fields_set
            if getattr(train, field) != "auto"
        }

    def take(self, key: str, field: str, value: Any = None, note: str = "") -> None:
        """If the file has `key`, then `train.field` becomes `value`, which by default is that of the key."""
        if self.file.get(key) is None:
            return
        value = self.file.get(key) if value is None else value
        try:
            value = getattr(TrainConfig.model_validate({field: value}), field)
        except ValidationError as error:
            raise self.file.error(key, f"it {error.errors()[0]['msg'].partition(' ')[2]}") from None
        if field in self.setters and value != getattr(self.train, field):
            raise self.conflict(key, field, note)
        self.setters[field] = f"it also sets {key} to {self.file.get(key)!r}"
        self.train = self.train.replace(**{field: value})

    def conflict(self, key: str, field: str, note: str = "") -> InputError:
        return InputError(
            f"{self.file.path} sets {key} to {self.file.get(key)!r}{note}, but {self.setters[field]}. "
            "Make them agree, or remove one of the two."
        )

    def batch(self, ranks: int) -> None:
        self.take(MICRO, "batch_size")
        batches = self.file.get(ACCUMULATION, 0) * ranks
        self.take(ACCUMULATION, "accumulation", batches, f", or {batches} batches a step on {ranks} rank(s)")
        if not (total := self.file.get(TOTAL)):
            return
        fixed, free = "batch_size", "accumulation"
        if "batch_size" not in self.setters and "accumulation" in self.setters:
            fixed, free = free, fixed
        quotient, remainder = divmod(total, getattr(self.train, fixed))
        if remainder:
            factor = f"train.{fixed}, which is {getattr(self.train, fixed)}"
            raise self.file.error(TOTAL, f"that is no multiple of {factor}. Change one of the two")
        self.take(TOTAL, free, quotient, f", which makes train.{free} {quotient}")

    def precision(self, usual: str) -> None:
        keys = {"bf16.enabled": "bf16", "bfloat16.enabled": "bf16", "fp16.enabled": "fp16"}
        in_integers = self.train.precision in INTEGER_PRODUCTS  # then the file chooses between bf16 and fp32
        for key, name in keys.items():
            if not isinstance(self.file.get(key, False), bool):
                raise self.file.error(key, 'it should be true, false or "auto"')
            if self.file.get(key) and not (in_integers and name == "bf16"):
                self.take(key, "precision", name)
        turned_off = {name: key for key, name in keys.items() if self.file.get(key) is False}
        if self.train.precision in turned_off:
            raise self.conflict(turned_off[self.train.precision], "precision")
        self.floats: str = self.train.precision
        if self.floats == "auto" or in_integers:
            is_ruled_out = usual in turned_off or (in_integers and usual == "fp16")
            self.floats = "fp32" if is_ruled_out else usual
        if in_integers and any(map(self.file.get, keys)):
            self.floats = "bf16"
        if not in_integers:
            self.train = self.train.replace(precision=self.floats)

    def optimizer(self) -> Table | None:
        written, options = self.file.get("optimizer.type"), dict(self.file.get("optimizer.params", {}))
        for field in _SHARED_PARAMETERS:
            self.take(f"optimizer.params.{field}", field)
        if written is None:
            return None
        name = next((name for name in _OPTIMIZERS if name.lower() == str(written).lower()), None)
        if name is None:
            choices = ", ".join(_OPTIMIZERS)
            raise self.file.error(
                "optimizer.type", f"that one cannot be sharded freely. Choose from: {choices}"
            )
        if rule := _OPTIMIZERS[name]:
            self.take("optimizer.type", "optimizer", rule)
        elif "optimizer" in self.setters:
            raise self.conflict("optimizer.type", "optimizer")
        if options.pop("adam_w_mode", True) and name == "Adam":
            name = "AdamW"
        if options.pop("bias_correction", True) is False:
            raise self.file.error(
                "optimizer.params.bias_correction", "the correction is always made. Remove the key"
            )
        defaults = signature(getattr(torch.optim, name)).parameters
        extras = {}
        for key in sorted(options.keys() - {*_SHARED_PARAMETERS, *_CHOICES_OF_KERNEL}):
            if key not in defaults:
                raise InputError(
                    f"{self.file.path}: optimizer.params.{key}: unknown key. {suggest(key, defaults)}"
                )
            if options[key] != defaults[key].default:
                extras[key] = options[key]
        return None if name.lower() == rule and not extras else {"type": name, "params": extras}

    def scheduler(self) -> Table | None:
        self.take("scheduler.params.warmup_max_lr", "lr")
        self.take("scheduler.params.cycle_max_lr", "lr")
        name = self.file.get("scheduler.type")
        return {"type": str(name), "params": self.file.get("scheduler.params", {})} if name else None

    def for_deepspeed(self) -> Table:
        """DeepSpeed sees passes of any size and number; batches, the optimiser and the rate are ours."""
        ours = (TOTAL, "optimizer", "scheduler", "bfloat16", "amp", "gradient_allreduce_op")
        config = {key: value for key, value in self.file.table.items() if key not in ours}
        zero = {"stage": 0, "reduce_bucket_size": _BUCKET} | self.file.get("zero_optimization", {})
        if zero["stage"] == 0 and self.floats == "fp16":
            zero["stage"] = 1  # stage 0 divides the gradient by the loss scale, and never scales the loss
        if zero["stage"] < 2:  # these reduce once, in the step, so there is nothing to overlap with
            zero["overlap_comm"] = False
            key = "data_types.grad_accum_dtype"
            if self.file.get(key, self.floats) != self.floats:
                raise self.file.error(key, f"the weights are {self.floats}. That needs stage 2 or 3")
        fp16 = {"enabled": self.floats == "fp16", "auto_cast": False}
        timers = {"timers": {"throughput": {"enabled": False}}}  # they wait for the device twice a step
        return (timers | config) | {
            MICRO: 1,
            ACCUMULATION: 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": self.train.max_grad_norm,
            "bf16": {"enabled": self.floats == "bf16"},
            "fp16": {"hysteresis": 1} | self.file.get("fp16", {}) | fp16,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }
