"""The work that every contender does: GLUE's tasks in equal shares, as the curriculum trains them.

Over a few steps, the curriculum's mix of tasks and its ratio of scored to trained batches vary widely, and
they decide the speed. So the choices follow a script with its long-run averages: a round scores three batches
of each task, and two of each are then trained, in four steps. That is 1.5 batches scored per batch trained.

The other work is long documents, a pair in each step.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import AutoModel, PretrainedConfig, PreTrainedModel

from bench.harness import use_our_malloc_settings
from wcacl_fast.batching.order import BatchOrder
from wcacl_fast.config import Experiment, TaskConfig
from wcacl_fast.data.examples import Examples, Head, offsets_of
from wcacl_fast.model.base import Base
from wcacl_fast.model.encoders import PACKED
from wcacl_fast.model.loading import load_base
from wcacl_fast.sampling.driver import Driver, Judge
from wcacl_fast.sampling.strategy import Strategy
from wcacl_fast.tasks import Task, resolved
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.multitask import MultiTaskLoop
from wcacl_fast.training.ranks import single
from wcacl_fast.training.strategy import strategy_for

BATCH_SIZE, MAX_LENGTH, STEPS_PER_ROUND = 8, 512, 4  # of the GLUE mix
SHORTEST_DOCUMENT, LONGEST_DOCUMENT = 200, 4000
BATCHES_PER_GROUP = 50  # Trainer sorts this many batches at a time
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


class Script(NamedTuple):
    batch_size: int
    accumulation: int  # batches in a step
    scored: int  # batches of each task in a round
    trained: int


GLUE_MIX, DOCUMENTS = Script(BATCH_SIZE, 4, scored=3, trained=2), Script(2, 1, scored=1, trained=1)


@dataclass(frozen=True)
class Workload:
    tasks: list[Task]
    config: PretrainedConfig
    encoder: str | None  # None: random weights
    precision: str
    script: Script = GLUE_MIX

    @property
    def steps_per_round(self) -> int:
        return len(self.tasks) * self.script.trained // self.script.accumulation

    @property
    def widened_size(self) -> int:
        """Outputs of a layer's first feed-forward product. GeGLU has a gate for each value."""
        return self.config.intermediate_size * (2 if self.config.model_type == "modernbert" else 1)

    def steps(self, count: int) -> Iterator[tuple[list[Rows], list[Rows]]]:
        """For each step, the batches scored before it and those that it trains."""
        size, accumulation, drawn, chosen = self.script
        orders = [BatchOrder(0, task, len(each.train), size) for task, each in enumerate(self.tasks)]
        for step in range(count):
            round_, place = divmod(step, self.steps_per_round)
            scored, trained = (
                [(task, order[round_ * drawn + n]) for task, order in enumerate(orders) for n in range(each)]
                for each in (drawn, chosen)
            )
            yield [] if place else scored, trained[place * accumulation : (place + 1) * accumulation]

    def tokens(self, batches: list[Rows]) -> int:
        return sum(int(self.tasks[task].train.lengths[rows].sum()) for task, rows in batches)

    def forward_flops(self, batches: list[Rows]) -> float:
        """Of the layers' matrix products. NaN for DeBERTa, whose work on positions depends on the passes."""
        config, hidden = self.config, self.config.hidden_size
        if getattr(config, "relative_attention", False):
            return np.nan
        lengths = np.array([n for task, rows in batches for n in self.tasks[task].train.lengths[rows]], float)
        keys_and_values = 2 * hidden**2 * lengths.sum()
        per_query = hidden * (2 * hidden + self.widened_size + config.intermediate_size)
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        reads_first_tokens = getattr(config, "classifier_pooling", "cls") == "cls"
        total = 0.0
        for layer, kind in enumerate(kinds, 1):
            reach = np.minimum(lengths - 1, config.sliding_window if kind == "sliding_attention" else np.inf)
            if layer == len(kinds) and reads_first_tokens:
                queries, pairs = len(lengths), reach + 1
            else:
                queries, pairs = lengths.sum(), lengths * (2 * reach + 1) - reach * (reach + 1)
            total += keys_and_values + queries * per_query + 2 * hidden * pairs.sum()
        return 2 * total

    def stock_model(self, auto_class: Any, **settings: object) -> PreTrainedModel:
        """`settings` replace those of the configuration."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        config = copy.deepcopy(self.config)
        config.update(settings)
        if self.encoder:
            return auto_class.from_pretrained(
                self.encoder,
                config=config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                use_kernels=False,
            )
        return auto_class.from_config(config, dtype=torch.float32)

    def loop(self, steps: int, scoring: str, graphs: bool = False, backward: str = "exact") -> MultiTaskLoop:
        """The engine's own loop, with the paper's recipe."""
        use_our_malloc_settings()
        experiment = Experiment(
            task=[task.config for task in self.tasks],
            train={
                "steps": steps,
                "epochs": 1,
                "precision": self.precision,
                "cuda_graphs": graphs,
                "backward": backward,
                "batch_size": self.script.batch_size,
                "accumulation": self.script.accumulation,
            },
            sampler={"scoring": scoring},
        )
        dropouts = {task.name: task.config.dropout for task in self.tasks}
        network = self.pretrained().network([task.head for task in self.tasks], dropouts)
        backend = PlainBackend(network, experiment.train, single())
        loop = MultiTaskLoop(experiment, self.tasks, backend, strategy_for(experiment, self.tasks))
        loop.driver = _ScriptedDriver(loop.strategy, len(self.tasks), self.script)
        return loop

    def pretrained(self) -> Base:
        if self.encoder:
            return load_base(self.encoder)
        encoder = PACKED[self.config.model_type](self.config, self.stock_model(AutoModel).state_dict())
        return Base(None, encoder, encoder.stock_classifier.pooler)


class _ScriptedDriver(Driver):
    """Plays every round with the same batches, and has them scored only if the strategy needs that."""

    def __init__(self, strategy: Strategy, n_tasks: int, script: Script) -> None:
        super().__init__(strategy, n_tasks)
        self.script = script

    def play(self, judge: Judge) -> tuple[int, list[int]]:
        ids = [[self.draw(task) for _ in range(self.script.scored)] for task in range(len(self.drawn))]
        if self.strategy.needs == "proposals":
            judge([id_ for own in ids for id_ in own])
        return 0, [id_ for own in ids for id_ in own[: self.script.trained]]


def lengths_like_glue(task: str, rows: int, random: np.random.Generator) -> np.ndarray:
    _, mean, deviation = GLUE_LIKE[task]
    lengths = random.gamma((mean / deviation) ** 2, deviation**2 / mean, rows)
    return lengths.round().clip(3, MAX_LENGTH).astype(int)


def synthetic(config: PretrainedConfig, precision: str, rows: int = 4000) -> Workload:
    random, tasks = np.random.default_rng(0), []
    for name, (outputs, _, _) in GLUE_LIKE.items():
        lengths = lengths_like_glue(name, rows, random)
        task = TaskConfig(name=name, preset=name.lower())
        tasks.append(_random_task(task, outputs, lengths, config.vocab_size, random))
    return Workload(tasks, config, None, precision)


def documents(config: PretrainedConfig, encoder: str | None, precision: str, pairs: int) -> Workload:
    """Random tokens, in pairs whose lengths are evenly spaced. Each pair is a task, so a round trains all.

    The two of a pair differ in length as neighbours do, on average, in one of Trainer's sorted groups. So
    every contender takes the same steps, and Trainer pads as little as it would in a long run.
    """
    if pairs < 2 or config.max_position_embeddings < LONGEST_DOCUMENT:
        raise SystemExit(f"Documents need --pairs 2 or more, and an encoder of {LONGEST_DOCUMENT} positions.")
    random, tasks = np.random.default_rng(0), []
    gap = round((LONGEST_DOCUMENT - SHORTEST_DOCUMENT) / (2 * BATCHES_PER_GROUP + 1))
    for shorter in np.linspace(SHORTEST_DOCUMENT, LONGEST_DOCUMENT - gap, pairs).round():
        task = TaskConfig(name=f"documents-{shorter:.0f}", preset="sst-2")
        tasks.append(_random_task(task, 2, np.array([shorter, shorter + gap]), config.vocab_size, random))
    return Workload(tasks, config, encoder, precision, DOCUMENTS)


def _random_task(
    config: TaskConfig, outputs: int, lengths: np.ndarray, vocabulary: int, random: np.random.Generator
) -> Task:
    offsets, config = offsets_of(lengths.astype(np.int64)), resolved(config)
    examples = Examples(
        tokens=random.integers(2, vocabulary, offsets[-1], dtype=np.int32),  # MPNet gives id 1 no position
        segments=random.integers(2, size=offsets[-1], dtype=np.uint8),
        offsets=offsets,
        targets=random.integers(max(outputs, 2), size=(len(lengths), 1)).astype(np.float32),
        rows=np.arange(len(lengths)),
    )
    head = Head(config.name, config.kind, tuple(map(str, range(outputs))))
    return Task(config, head, train=examples, dev={})
