"""The same training on stock `transformers`: as the paper did it, and as fast as `Trainer` does it."""

import tempfile
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.trainer_pt_utils import get_length_grouped_indices

from bench.harness import use_our_malloc_settings
from bench.workload import BATCHES_PER_GROUP, DOCUMENTS, Rows, Workload
from wcacl_fast import hardware

StepDone = Callable[[int], None]  # takes the real tokens that the step trained on
Example = tuple[int, int]  # a task's number and a row

_GROUPS = 10  # that stand for a long run


class StockModel(nn.Module):
    """The family's own sequence classifier, whose last layer has outputs for every task."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.tasks, config = workload.tasks, workload.config
        outputs = torch.tensor([len(task.head.labels) for task in self.tasks])
        self.register_buffer("unused", torch.arange(outputs.max()) >= outputs[:, None])
        self.classifier = workload.stock_model(
            transformers.AutoModelForSequenceClassification, num_labels=self.unused.numel()
        )
        dropout = getattr(config, "attention_probs_dropout_prob", 0) or getattr(
            config, "attention_dropout", 0
        )
        if dropout and not torch.cuda.is_available():
            self.classifier.set_attn_implementation("eager")  # with dropout, a CPU's SDPA is slower
        use_our_malloc_settings()

    def forward(self, tasks: Tensor, labels: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
        for each in inputs.values():
            torch._dynamo.maybe_mark_dynamic(each, 1)  # so that a compiled model takes every length at once
        own, unused = self.logits(tasks, **inputs), self.unused[tasks]
        regresses = unused[:, 1]
        classes = F.cross_entropy(own.masked_fill(unused, -1e9), labels.long() * ~regresses, reduction="none")
        return {"loss": torch.where(regresses, (own[:, 0] - labels).square(), classes).mean()}

    def logits(self, tasks: Tensor, **inputs: Tensor) -> Tensor:
        """Each row's own task's, filled up to the widest."""
        of_all = self.of_all_tasks(inputs).float().unflatten(1, self.unused.shape)
        return of_all[torch.arange(len(tasks), device=tasks.device), tasks]

    def of_all_tasks(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.classifier(**inputs).logits

    def collate(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """Padded to the batch's longest sequence."""
        config, sources = self.classifier.config, [(self.tasks[task].train, row) for task, row in examples]

        def padded(field: str, filler: int) -> Tensor:
            rows = [getattr(each, field)[each.offsets[row] : each.offsets[row + 1]] for each, row in sources]
            return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, filler)

        lengths = torch.tensor([each.lengths[row] for each, row in sources])
        inputs = {
            "input_ids": padded("tokens", config.pad_token_id),
            "attention_mask": (torch.arange(lengths.max()) < lengths[:, None]).long(),
        }
        if getattr(config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = padded("segments", 0)
        return inputs | {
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
            (loss(batch) / len(trained)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step_done(workload.tokens(trained))


def tuned_trainer(
    workload: Workload,
    steps: int,
    step_done: StepDone,
    batches: list[list[Example]],
    backend: str | None = None,
    model: StockModel | None = None,
    **settings: Any,
) -> None:
    """No curriculum, one batch a step, fused AdamW, and our precision. A `backend` compiles the whole model.

    The batches are padded beforehand, as a loader's workers would do it beside the training.
    """
    model, keys = model or StockModel(workload), [tuple(batch) for batch in batches]
    padded = {key: model.collate(key) for key in set(keys)}
    tokens = [int(padded[key]["attention_mask"].sum()) for key in keys]
    if backend:
        model.classifier.compile(backend=backend)

    class Report(transformers.TrainerCallback):
        def on_step_end(
            self, args: object, state: transformers.TrainerState, *_: object, **__: object
        ) -> None:
            step_done(tokens[state.global_step - 1])

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=1,  # of those batches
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
            **settings,
        )
        data = [padded[key] for key in keys]
        trainer = transformers.Trainer(model, arguments, lambda one: dict(one[0]), data, callbacks=[Report])
        trainer.model_accepts_loss_kwargs = False  # or it hands the encoder a count of labels
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def grouped_batches(workload: Workload, periods: Sequence[int]) -> list[list[Example]]:
    """Batches of a long run of Trainer that match what the others train in each period of so many steps.

    The few examples of a period would group badly among themselves. So they are sorted and cut into batches,
    and each of those gives way to the long run's batch that is nearest to it in tokens.
    """
    steps = _examples_by_step(workload, sum(periods))
    if workload.script == DOCUMENTS:
        return steps  # they are grouped already
    candidates, size, remaining, batches = long_run(workload), len(steps[0]), iter(steps), []
    tokens = np.array([sum(_lengths(workload, batch)) for batch in candidates])
    for period in periods:
        lengths = sorted(n for step in islice(remaining, period) for n in _lengths(workload, step))
        wanted = [sum(lengths[step * size : (step + 1) * size]) for step in range(period)]
        batches += [candidates[abs(tokens - each).argmin()] for each in wanted]
    return batches


def long_run(workload: Workload) -> list[list[Example]]:
    """Batches as Trainer's own sampler groups them by length."""
    steps = _examples_by_step(workload, _GROUPS * BATCHES_PER_GROUP)
    return by_length(workload, [example for step in steps for example in step], len(steps[0]))


def by_length(workload: Workload, pool: list[Example], size: int) -> list[list[Example]]:
    generator = torch.Generator().manual_seed(0)
    order = get_length_grouped_indices(_lengths(workload, pool), size, BATCHES_PER_GROUP, generator)
    firsts = range(0, len(order) - size + 1, size)
    return [[pool[index] for index in order[first : first + size]] for first in firsts]


def padding(workload: Workload, batches: list[list[Example]]) -> float:
    """Tokens of padding for each real one."""
    lengths = [_lengths(workload, batch) for batch in batches]
    return sum(len(each) * max(each) for each in lengths) / sum(map(sum, lengths)) - 1


def _examples_by_step(workload: Workload, steps: int) -> list[list[Example]]:
    return [
        [(task, row) for task, rows in trained for row in rows.tolist()]
        for _, trained in workload.steps(steps)
    ]


def _lengths(workload: Workload, examples: list[Example]) -> list[int]:
    return [int(workload.tasks[task].train.lengths[row]) for task, row in examples]
