"""The same training on stock `transformers`: as the paper did it, and as fast as `Trainer` does it."""

import tempfile
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.trainer_pt_utils import get_length_grouped_indices

from bench.harness import use_our_malloc_settings
from bench.workload import ACCUMULATION, BATCH_SIZE, STEPS_PER_ROUND, Rows, Workload
from wcacl_fast.engine import hardware

StepDone = Callable[[int], None]  # takes the real tokens that the step trained on
Example = tuple[int, int]  # a task's number and a row

_TRAINER_BATCH = BATCH_SIZE * ACCUMULATION
_BATCHES_PER_GROUP = 50  # Trainer sorts this many batches at a time


class StockModel(nn.Module):
    """BERT's pooled output, dropout, and a linear head for each task."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.tasks, self.encoder = workload.tasks, workload.stock_encoder()
        if not torch.cuda.is_available():
            self.encoder.set_attn_implementation("eager")  # with dropout, a CPU's SDPA is slower
        use_our_malloc_settings()
        outputs = torch.tensor([len(task.head.labels) for task in self.tasks])
        self.register_buffer("unused", torch.arange(outputs.max()) >= outputs[:, None])
        self.dropout, self.heads = (
            nn.Dropout(0.1),
            nn.Linear(workload.config.hidden_size, self.unused.numel()),
        )

    def forward(self, tasks: Tensor, labels: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
        logits = self.heads(self.dropout(self.encoder(**inputs).pooler_output)).float()
        own = logits.unflatten(1, self.unused.shape)[torch.arange(len(tasks), device=tasks.device), tasks]
        unused = self.unused[tasks]
        regresses = unused[:, 1]
        classes = F.cross_entropy(own.masked_fill(unused, -1e9), labels.long() * ~regresses, reduction="none")
        return {"loss": torch.where(regresses, (own[:, 0] - labels).square(), classes).mean()}

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """Padded to the batch's longest sequence."""
        sources = [(self.tasks[task].train, row) for task, row in examples]

        def padded(field: str) -> Tensor:
            rows = [getattr(each, field)[each.offsets[row] : each.offsets[row + 1]] for each, row in sources]
            return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True)

        tokens = padded("tokens")
        return {
            "input_ids": tokens,
            "token_type_ids": padded("segments"),
            "attention_mask": (tokens != 0).long(),
            "tasks": torch.tensor([task for task, _ in examples]),
            "labels": torch.tensor([each.targets[row, 0] for each, row in sources]),
        }


def paper_recipe(workload: Workload, steps: int, step_done: StepDone, bf16: bool = False) -> None:
    """Adamax with clipping, and one padded pass for every batch that is scored or trained."""
    device = hardware.default_device()
    model = StockModel(workload).to(device)
    optimizer = torch.optim.Adamax(model.parameters(), lr=5e-5, eps=1e-6)

    def loss(batch: Rows) -> Tensor:
        inputs = model.collate([(batch[0], row) for row in batch[1]])
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            return model(**{name: value.to(device) for name, value in inputs.items()})["loss"]

    for step, (scored, trained) in enumerate(workload.steps(steps)):
        model.eval()
        with torch.no_grad():
            for batch in scored if step else scored[-1:]:  # the first step is never timed: it only warms up
                loss(batch).item()
        model.train()
        for batch in trained:
            (loss(batch) / ACCUMULATION).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step_done(workload.tokens(trained))


def tuned_trainer(workload: Workload, steps: int, step_done: StepDone) -> None:
    """No curriculum, batches of 32 grouped by length, fused AdamW, and our precision."""
    model, batches = StockModel(workload), _grouped_batches(workload, steps)

    class Report(transformers.TrainerCallback):
        def on_step_end(
            self, args: object, state: transformers.TrainerState, *_: object, **__: object
        ) -> None:
            step_done(workload.tokens([(task, [row]) for task, row in batches[state.global_step - 1]]))

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=_TRAINER_BATCH,
            train_sampling_strategy="sequential",  # they are grouped already
            optim="adamw_torch_fused",
            weight_decay=0.01,
            bf16=workload.precision == "bf16",
            fp16=workload.precision == "fp16",
            use_cpu=not torch.cuda.is_available(),
            logging_nan_inf_filter=False,  # it waits for the GPU at every step
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            remove_unused_columns=False,
            disable_tqdm=True,
        )
        examples = [example for batch in batches for example in batch]
        trainer = transformers.Trainer(model, arguments, model.collate, examples, callbacks=[Report])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def _grouped_batches(workload: Workload, steps: int) -> list[list[Example]]:
    """Trainer's own grouping, in an order where every four batches span a group from long to short.

    Its first steps would otherwise be the longest of all, and a data set of a few steps would group badly.
    """
    groups = -(-steps // _BATCHES_PER_GROUP)
    trained = (batch for _, batches in workload.steps(groups * _BATCHES_PER_GROUP) for batch in batches)
    pool = [(task, row) for task, rows in trained for row in rows.tolist()]
    lengths = [workload.tasks[task].train.lengths[row] for task, row in pool]
    generator = torch.Generator().manual_seed(0)
    order = get_length_grouped_indices(lengths, _TRAINER_BATCH, _BATCHES_PER_GROUP, generator)

    def batch(step: int) -> list[Example]:
        round_, quarter = divmod(step, STEPS_PER_ROUND)
        quantile = (quarter + (0.5 + round_ * 0.618) % 1) / STEPS_PER_ROUND  # golden steps spread evenly
        first = int((step // _BATCHES_PER_GROUP + quantile) * _BATCHES_PER_GROUP) * _TRAINER_BATCH
        return [pool[order[index % len(order)]] for index in range(first, first + _TRAINER_BATCH)]

    return [batch(step) for step in range(steps)]
