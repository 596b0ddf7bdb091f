"""The sampler under `transformers.Trainer`."""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.utils.versions import require_version

from wcacl_fast.errors import InputError
from wcacl_fast.integrations.loader import CurriculumLoader

__all__ = ["CurriculumTrainer"]

require_version("transformers>=5.27", "CurriculumTrainer needs it. Run: pip install --upgrade transformers")

log = logging.getLogger(__name__)

_STATE_FILE = "curriculum.json"


class CurriculumTrainer(Trainer):
    """A `Trainer` whose `train_dataset` is a dictionary with a data set, or a `DataLoader`, per task.

    `curriculum` holds the keywords of `CurriculumLoader`, such as `{"scoring": "reuse"}`. Once training has
    begun, that loader is the attribute `curriculum`.
    """

    curriculum: CurriculumLoader

    def __init__(self, *args: Any, curriculum: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._curriculum_options = dict(curriculum or {})
        self._divides_by_items: bool | None = None
        self._feedback = _Feedback()
        self.add_callback(self._feedback)

    def get_train_dataloader(self) -> "_Batches":
        args, accumulation = self.args, self.args.gradient_accumulation_steps
        if self.get_total_train_batch_size(args) != self._train_batch_size * accumulation * args.world_size:
            raise InputError("CurriculumTrainer needs data-parallel ranks: use no other kind of parallelism.")
        if args.dataloader_num_workers:
            log.warning("dataloader_num_workers is for evaluation alone. Give tasks as DataLoaders instead.")
        data, collate = self._training_data()
        options: dict[str, Any] = {
            "batch_size": self._train_batch_size,
            "collate": collate,
            "prefetch": accumulation - 1,  # Trainer takes all batches of a step before it trains any
            "seed": args.seed if args.data_seed is None else args.data_seed,
        }
        options |= self._curriculum_options
        self.curriculum = CurriculumLoader(data, self._score, self.model, **options)
        self._feedback.loader = self.curriculum
        return _Batches(self.curriculum)

    def get_resumed_dataloader(self, dataloader: "_Batches", num_batches: int) -> "_Batches":
        return dataloader  # its state has already put it in the right place

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, _Batches):
            return len(dataloader) * self._train_batch_size * self.args.world_size
        return super().num_examples(dataloader)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        scale = self._scale_to_mean(inputs, num_items_in_batch)
        loss = super().training_step(model, inputs, num_items_in_batch)
        self._feedback.loss = loss * scale
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= {f"share/{task}": share for task, share in self.curriculum.shares.items()}
        super().log(logs, start_time)

    def _training_data(self) -> tuple[Any, Any]:
        """By task, and what makes a batch of a data set's rows."""
        return self.train_dataset, self._get_collator_with_removed_columns(self.data_collator, "training")

    def _scale_to_mean(self, batch: Any, items: Any) -> Any:
        """From a batch's part of its step's loss to its own mean. `items` counts the step's labels."""
        scaled = self.loss_is_scaled_for_ga
        if scaled is None:
            scaled = items is not None or self.compute_loss_func is not None
        scale = 1 if scaled else self.current_gradient_accumulation_steps
        if items is None or self.current_gradient_accumulation_steps == 1:
            return scale
        if self._divides_by_items is None:  # only a trial tells: BERT takes the count, and ignores it
            self.model.eval()  # until training_step
            with torch.no_grad():
                once, twice = (self._batch_loss(batch, factor * items) for factor in (1, 2))
            self._divides_by_items = not torch.isclose(once, twice, rtol=0.1, atol=0)
        in_batch = self._get_num_items_in_batch([batch], self.args.device)  # a collective, so on every rank
        return scale * (items / in_batch).mean() if self._divides_by_items else scale

    def _score(self, task: str, batch: Any) -> torch.Tensor:
        return self._batch_loss(batch, self._get_num_items_in_batch([batch], self.args.device))

    def _batch_loss(self, batch: Any, items: Any) -> torch.Tensor:
        inputs = self._prepare_inputs(batch)
        with self.compute_loss_context_manager():
            return self.compute_loss(self.model_wrapped, inputs, num_items_in_batch=items).mean()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            Path(output_dir, _STATE_FILE).write_text(json.dumps(self.curriculum.state_dict()))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        path = Path(checkpoint, _STATE_FILE)
        try:
            state = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(
                f"{path} is missing or damaged. Resume from a full checkpoint of a CurriculumTrainer, or "
                "load this one's model with from_pretrained() and start a new run."
            ) from error
        self.curriculum.load_state_dict(state)


class _Batches:
    """The batches without their tasks, and without end: Trainer counts off each epoch itself."""

    def __init__(self, loader: CurriculumLoader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self._loader._take()[1]


class _Feedback(TrainerCallback):
    loader: CurriculumLoader
    loss: torch.Tensor

    def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
        self.loader.observe(self.loss, stepped=False)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.loader.observe(self.loss)
