"""One toy problem under each of the three Python hosts. Every run returns what it has trained on."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils.data import IterableDataset

from wcacl_fast.integrations import CurriculumLoader

NOISE = {"easy": 0.6, "middling": 0.8, "hard": 1.3}
ROWS, BATCH_SIZE, STEPS, SAVE_AT, RATE = 32, 4, 40, 7, 0.02

STRATEGIES = {
    "fresh": {"capacity": 4},
    "reuse": {"capacity": 4, "scoring": "reuse"},
    "exp3s": {"strategy": "exp3s", "eta": 0.5},
}


def examples(task):
    """An example's `row` is 100 times its task's number, plus its own."""
    number = list(NOISE).index(task)
    generator = torch.Generator().manual_seed(number)
    x, noise = torch.randn(2, ROWS, 1, generator=generator)
    return [
        {"x": x[row], "y": 0.5 * x[row] + NOISE[task] * noise[row], "row": 100 * number + row}
        for row in range(ROWS)
    ]


class Streamed(IterableDataset):
    def __init__(self, task):
        self.examples = examples(task)

    def __iter__(self):
        return iter(self.examples)


def tasks(streamed=False):
    return {task: Streamed(task) if streamed else examples(task) for task in NOISE}


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(1))
        self.trained, self.scored = [], []

    def forward(self, x, y, row):
        assert self.training == torch.is_grad_enabled()
        (self.trained if self.training else self.scored).append(row.tolist())
        return {"loss": (self.slope * x - y).square().mean()}

    def loss(self, task, batch):
        return self(**batch)["loss"]


@dataclass
class Run:
    model: Line
    loader: CurriculumLoader
    logs: list

    @property
    def rows(self):
        return self.model.trained

    @property
    def tasks(self):
        return [rows[0] // 100 for rows in self.rows]


def plain(data, folder, options, accumulation=1, resume=False):
    model, path = Line(), Path(folder, "plain.pt")
    loader = CurriculumLoader(data, model.loss, model, batch_size=BATCH_SIZE, **options)
    parallel = torch.distributed.is_initialized()
    batches = 0
    if resume:
        batches, weights, state = torch.load(path, weights_only=True)
        model.load_state_dict(weights)
        loader.load_state_dict(state)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if parallel else model
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    while True:
        for _, batch in loader:
            loss = wrapped(**batch)["loss"]
            (loss / accumulation).backward()
            batches += 1
            if stepped := batches % accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
            loader.observe(loss, stepped)
            if batches == SAVE_AT * accumulation and not (parallel and torch.distributed.get_rank()):
                torch.save((batches, model.state_dict(), loader.state_dict()), path)
            if batches == STEPS * accumulation:
                return Run(model, loader, [])


def trainer(data, folder, options, accumulation=1, resume=False, save_at=SAVE_AT):
    from transformers import TrainingArguments

    from wcacl_fast.integrations.transformers import CurriculumTrainer

    model = Line()
    arguments = TrainingArguments(
        str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH_SIZE,
        gradient_accumulation_steps=accumulation,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=save_at,
        logging_steps=10,
        seed=0,
        use_cpu=True,
        disable_tqdm=True,
    )
    host = CurriculumTrainer(model, arguments, train_dataset=data, curriculum=options)
    host.train(str(Path(folder, f"checkpoint-{save_at}")) if resume else None)
    return Run(model, host.curriculum, host.state.log_history)


def lightning(data, folder, options, accumulation=1, resume=False, save_at=SAVE_AT, early=False, **settings):
    """`save_at=None` saves after each epoch, as Lightning does by default, and `resume` may name the step.

    With `val_check_interval`, that is after each validation.
    """
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    from wcacl_fast.integrations.lightning import CurriculumCallback

    model, logs = Line(), []

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, task_and_batch):
            loss = self.model.loss(*task_and_batch)
            self.log("loss", loss)
            return loss

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            if early:  # as for a schedule. Lightning then opens the loader before it restores its loops
                assert self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), lr=RATE)

    class Logger(CSVLogger):
        def log_metrics(self, metrics, step=None):
            logs.append({"step": step, **metrics})

    loader = CurriculumLoader(data, model.loss, batch_size=BATCH_SIZE, **options)
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=save_at, save_top_k=-1)
    host = Trainer(
        accelerator="cpu",
        accumulate_grad_batches=accumulation,
        callbacks=[saver, CurriculumCallback(loader)],
        logger=Logger(folder),
        log_every_n_steps=10,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_steps": STEPS, "limit_val_batches": 0} | settings,
    )
    checkpoint = Path(folder, f"step={save_at or resume}.ckpt") if resume else None
    host.fit(Module(), loader, [torch.zeros(1)], ckpt_path=checkpoint, weights_only=True)
    return Run(model, loader, logs)


HOSTS = {"plain": plain, "lightning": lightning, "trainer": trainer}
