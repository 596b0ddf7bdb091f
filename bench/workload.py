"""The work that every contender does: GLUE's tasks in equal shares, as the curriculum trains them.

Over a few steps, the curriculum's mix of tasks and its ratio of scored to trained batches vary widely, and
they decide the speed. So the choices follow a script with its long-run averages: a round scores three batches
of each task, and two of each are then trained, in four steps. That is 1.5 batches scored per batch trained.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoTokenizer, BertConfig, PretrainedConfig, PreTrainedModel

from bench.harness import use_our_malloc_settings
from wcacl_fast.batching.order import BatchOrder
from wcacl_fast.config import Experiment, TaskConfig
from wcacl_fast.data.examples import Examples, Head, offsets_of
from wcacl_fast.engine import hardware
from wcacl_fast.engine.backends.graphs import GraphedBackend
from wcacl_fast.engine.backends.plain import PlainBackend
from wcacl_fast.engine.multitask import MultiTaskLoop
from wcacl_fast.engine.ranks import single
from wcacl_fast.model.encoders import PACKED
from wcacl_fast.model.loading import load_pretrained
from wcacl_fast.model.pretrained import Pretrained
from wcacl_fast.sampling.driver import Driver, Judge
from wcacl_fast.tasks import Task, load_task, resolved

BATCH_SIZE, ACCUMULATION, MAX_LENGTH = 8, 4, 512
SCORED, TRAINED, STEPS_PER_ROUND = 3, 2, 4  # the first two count batches per task and round
# Outputs; and the mean and the deviation of the length in BERT's tokens.
GLUE_LIKE = {
    "CoLA": (2, 11, 4),
    "SST-2": (2, 13, 9),
    "MRPC": (2, 53, 14),
    "STS-B": (1, 28, 14),
    "QQP": (2, 31, 13),
    "MNLI": (3, 40, 19),
    "QNLI": (2, 50, 19),
    "RTE": (2, 70, 43),
}

Rows = tuple[int, np.ndarray]  # a task's number, and rows of its training examples


@dataclass(frozen=True)
class Workload:
    tasks: list[Task]
    config: PretrainedConfig
    encoder: str | None  # None: random weights
    precision: str

    def steps(self, count: int) -> Iterator[tuple[list[Rows], list[Rows]]]:
        """For each step, the batches scored before it and those that it trains."""
        orders = [BatchOrder(0, task, len(each.train), BATCH_SIZE) for task, each in enumerate(self.tasks)]
        for step in range(count):
            round_, place = divmod(step, STEPS_PER_ROUND)
            scored, trained = (
                [(task, order[round_ * SCORED + n]) for task, order in enumerate(orders) for n in range(each)]
                for each in (SCORED, TRAINED)
            )
            yield [] if place else scored, trained[place * ACCUMULATION : (place + 1) * ACCUMULATION]

    def tokens(self, batches: list[Rows]) -> int:
        return sum(int(self.tasks[task].train.lengths[rows].sum()) for task, rows in batches)

    def forward_flops(self, batches: list[Rows]) -> int:
        """Of the layers' matrix products. The last needs only keys and values of all but first tokens."""
        lengths = np.array([n for task, rows in batches for n in self.tasks[task].train.lengths[rows]])
        hidden, tokens = self.config.hidden_size, lengths.sum()
        keys_and_values, rest = 2 * hidden**2, 2 * hidden * (hidden + self.config.intermediate_size)
        whole = tokens * (keys_and_values + rest) + 2 * hidden * (lengths**2).sum()
        last = tokens * keys_and_values + len(lengths) * rest + 2 * hidden * tokens
        return 2 * int((self.config.num_hidden_layers - 1) * whole + last)

    def stock_encoder(self) -> PreTrainedModel:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        return AutoModel.from_pretrained(self.encoder) if self.encoder else AutoModel.from_config(self.config)

    def loop(self, steps: int, scoring: str, graphs: bool = False) -> MultiTaskLoop:
        """The engine's own loop, with the paper's recipe."""
        use_our_malloc_settings()
        experiment = Experiment(
            task=[task.config for task in self.tasks],
            train={"steps": steps, "epochs": 1, "precision": self.precision},
            sampler={"scoring": scoring},
        )
        dropouts = {task.name: task.config.dropout for task in self.tasks}
        network = self._pretrained().network([task.head for task in self.tasks], dropouts)
        arguments = network, experiment.train, single()
        backend = GraphedBackend(*arguments, MAX_LENGTH, targets=1) if graphs else PlainBackend(*arguments)
        loop = MultiTaskLoop(experiment, self.tasks, backend)
        loop.driver = _ScriptedDriver(loop.strategy, len(self.tasks))
        return loop

    def _pretrained(self) -> Pretrained:
        if self.encoder:
            return load_pretrained(self.encoder)
        encoder = PACKED[self.config.model_type](self.config, self.stock_encoder().state_dict())
        return Pretrained(None, encoder, encoder.stock_classifier.pooler)


class _ScriptedDriver(Driver):
    """Plays every round with the same batches, and has them scored only if the strategy needs that."""

    def play(self, judge: Judge) -> tuple[int, list[int]]:
        ids = [[self.draw(task) for _ in range(SCORED)] for task in range(len(self.drawn))]
        if self.strategy.needs == "proposals":
            judge([id_ for own in ids for id_ in own])
        return 0, [id_ for own in ids for id_ in own[:TRAINED]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("glue", nargs="?", help="the folder that holds CoLA and the rest (default: the hub)")
    parser.add_argument("--synthetic", action="store_true", help="random weights and text: no downloads")
    parser.add_argument("--encoder", default="google-bert/bert-base-uncased", help="a BERT of any size")
    parser.add_argument("--precision", choices=list(hardware.DTYPES), help="default: the hardware's best")


def from_arguments(arguments: argparse.Namespace) -> Workload:
    precision = arguments.precision or hardware.best_precision(hardware.default_device())
    if arguments.synthetic:
        return synthetic(BertConfig(), precision)
    tokenizer = AutoTokenizer.from_pretrained(arguments.encoder)
    configs = Experiment(glue={"path": arguments.glue}).tasks
    tasks = [load_task(config, tokenizer, MAX_LENGTH, {}) for config in configs]
    return Workload(tasks, AutoConfig.from_pretrained(arguments.encoder), arguments.encoder, precision)


def synthetic(config: PretrainedConfig, precision: str, rows: int = 4000) -> Workload:
    random, tasks = np.random.default_rng(0), []
    for name, (outputs, mean, deviation) in GLUE_LIKE.items():
        lengths = random.gamma((mean / deviation) ** 2, deviation**2 / mean, rows).round()
        offsets = offsets_of(lengths.clip(3, MAX_LENGTH).astype(np.int64))
        examples = Examples(
            tokens=random.integers(1, config.vocab_size, offsets[-1], dtype=np.int32),
            segments=random.integers(2, size=offsets[-1], dtype=np.uint8),
            offsets=offsets,
            targets=random.integers(max(outputs, 2), size=(rows, 1)).astype(np.float32),
            rows=np.arange(rows),
        )
        task = resolved(TaskConfig(name=name, preset=name.lower()))
        head = Head(name, task.kind, tuple(map(str, range(outputs))))
        tasks.append(Task(task, head, examples, dev={}, fingerprint=""))
    return Workload(tasks, config, None, precision)
