"""The sampler under Lightning."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from wcacl_fast.errors import InputError
from wcacl_fast.integrations import ranks
from wcacl_fast.integrations.loader import CurriculumLoader
from wcacl_fast.integrations.scoring import Loss

__all__ = ["CurriculumCallback"]

_GRADIENTS = "wcacl_fast.gradients.1"  # a key of Lightning's checkpoint, with the version of its format


class CurriculumCallback(Callback):
    """Tells `loader` the losses, logs its shares and saves its state. Give `Trainer.fit` the same loader."""

    def __init__(self, loader: CurriculumLoader) -> None:
        self._loader, self._step = loader, 0
        self._loss, self._batches_per_epoch = loader._scorer.loss, loader._batches_per_epoch
        self._accumulating, self._gradients = False, dict[str, torch.Tensor]()

    def state_dict(self) -> dict[str, Any]:
        """Lightning saves the loader too, but restores it only within an epoch, and if it is not yet open."""
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loader.load_state_dict(state_dict)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Lightning resumes in the middle of an accumulation, but without what had been accumulated."""
        if self._accumulating and "optimizer_states" in checkpoint and _has_whole_gradients(trainer):
            checkpoint[_GRADIENTS] = {
                name: ranks.mean(parameter.grad)  # the step would average them over the ranks too
                for name, parameter in pl_module.named_parameters()
                if parameter.grad is not None
            }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._gradients = checkpoint.get(_GRADIENTS, {})

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._loader._batches_per_epoch = self._batches_per_epoch  # without the limit of an earlier fit
        self._loader._prefetch = 1  # Lightning looks one batch ahead in a loader that has no length
        self._loader._scorer.model = pl_module
        if self._loss is not None:
            self._loader._scorer.loss = partial(_score, self._loss, trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.train_dataloader is not self._loader:
            raise InputError("Pass the callback's CurriculumLoader to Trainer.fit() as the only loader.")
        if math.isfinite(trainer.num_training_batches):  # follows limit_train_batches
            self._loader._batches_per_epoch = int(trainer.num_training_batches)
        self._step, self._accumulating = trainer.global_step, bool(self._gradients)
        while self._gradients:
            name, gradient = self._gradients.popitem()
            parameter = pl_module.get_parameter(name)
            parameter.grad = gradient.to(parameter)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is None:
            loss = torch.tensor(math.nan, device=pl_module.device)
        elif pl_module.automatic_optimization:
            loss = loss * trainer.accumulate_grad_batches  # Lightning has divided by it
        stepped, self._step = trainer.global_step > self._step, trainer.global_step
        self._accumulating = not stepped
        self._loader.observe(loss, stepped)
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]  # Trainer sets it, undeclared
        if stepped and interval and self._step % interval == 0:
            shares = {f"share/{task}": share for task, share in self._loader.shares.items()}
            for logger in trainer.loggers:
                logger.log_metrics(shares, step=self._step - 1)  # Lightning numbers its steps from 0


def _has_whole_gradients(trainer: Trainer) -> bool:
    """DeepSpeed and FSDP shard them."""
    strategy = trainer.strategy
    return (
        isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
        and not strategy.handles_gradient_accumulation
    )


def _score(loss: Loss, trainer: Trainer, task: str, batch: Any) -> torch.Tensor:
    """With the hooks, the device and the precision that a training step has."""
    precision, module = trainer.precision_plugin, trainer.lightning_module
    pair = module._on_before_batch_transfer(precision.convert_input((task, batch)))
    task, batch = trainer.strategy.batch_to_device(pair)
    with precision.train_step_context():
        return loss(task, batch)
