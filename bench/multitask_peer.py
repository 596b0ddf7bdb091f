"""One model for all tasks under `Trainer`, with what a careful user would add to it.

Tasks are mixed by the root of their size, tokens are averaged, and batches are grouped by length. Numbers
are standardised and classes balanced where the recipe does so.
"""

import time
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bench.peers import Example, StockModel, by_length, tuned_trainer
from bench.workload import Workload
from wcacl_fast.config import Experiment
from wcacl_fast.data.examples import Examples
from wcacl_fast.fitting.planning import make_plan
from wcacl_fast.scoring.evaluation import sampled
from wcacl_fast.scoring.measuring import measure
from wcacl_fast.tasks import Task
from wcacl_fast.training.ranks import single


class MeanPooled(StockModel):
    def of_all_tasks(self, inputs: dict[str, Tensor]) -> Tensor:
        states, mask = self.classifier.base_model(**inputs)[0], inputs["attention_mask"][..., None]
        return self.classifier.classifier((states * mask).sum(1) / mask.sum(1))


def scores(experiment: Experiment, rate: float) -> tuple[dict[str, float], float]:
    """Also gives the seconds that our own reading of the tasks took, which are not Trainer's."""
    started = time.perf_counter()
    plan, steps = make_plan(experiment, single()), experiment.train.steps
    reading, size = (
        time.perf_counter() - started,
        plan.settings.train.batch_size * plan.settings.train.accumulation,
    )
    config, precision = plan.base.encoder.config, plan.machine.best_precision
    workload = Workload(list(plan.tasks), config, experiment.model.encoder, precision)
    model, random = MeanPooled(workload), np.random.default_rng(experiment.seed)
    batches = by_length(workload, _mixed(workload.tasks, steps * size, random), size)
    shuffled = [batches[number] for number in random.permutation(len(batches))]
    settings = {"learning_rate": rate, "warmup_steps": steps // 10}
    tuned_trainer(workload, steps, lambda _: None, shuffled, model=model, **settings)
    model.eval().classifier.set_attn_implementation("sdpa")  # which is the faster one without dropout
    found, in_bf16 = {}, torch.autocast(model.unused.device.type, torch.bfloat16, precision == "bf16")
    for number, task in enumerate(plan.tasks):
        dev = sampled(task.dev, experiment.train.eval_rows)
        with in_bf16:
            logits = {split: _logits(model, number, task, rows, size) for split, rows in dev.items()}
        found[task.name] = measure(task, logits, dev)["score"]
    return found, reading


def _mixed(tasks: list[Task], count: int, random: np.random.Generator) -> list[Example]:
    """No row comes twice before all of its task, or of its balanced class, have come."""
    roots, pool = np.sqrt([len(task.train) for task in tasks]), []
    for number, (task, share) in enumerate(zip(tasks, roots / roots.sum(), strict=True)):
        labels = task.train.targets[:, 0] * (task.config.class_weights == "balanced")
        for label in (classes := np.unique(labels)):
            rows = random.permutation(np.flatnonzero(labels == label))
            pool += [(number, row) for row in np.resize(rows, int(share * count / len(classes)) + 1).tolist()]
    return [pool[place] for place in random.permutation(len(pool))[:count]]


@torch.no_grad()
def _logits(model: StockModel, number: int, task: Task, rows: Examples, size: int) -> np.ndarray:
    model.tasks[number] = replace(task, train=rows)  # which `collate` reads
    logits = np.zeros((len(rows), task.head.width), np.float32)
    for batch in np.array_split(np.argsort(rows.lengths), -(-len(rows) // size)):
        inputs = model.collate([(number, row) for row in batch])
        inputs = {key: x.to(model.unused.device) for key, x in inputs.items() if key != "labels"}
        logits[batch] = model.logits(**inputs)[:, : task.head.width].cpu()
    return logits
