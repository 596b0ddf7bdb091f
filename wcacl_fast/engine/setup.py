"""From an experiment to all that a run needs. A mistake in the input shows here, before any step."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from wcacl_fast.config import Experiment, TaskConfig
from wcacl_fast.engine import hardware
from wcacl_fast.engine.backends.base import Backend
from wcacl_fast.engine.backends.deepspeed.settings import DeepSpeedSettings, read_ds_config
from wcacl_fast.engine.backends.graphs import GraphedBackend
from wcacl_fast.engine.backends.plain import PlainBackend
from wcacl_fast.engine.loop import Loop
from wcacl_fast.engine.meta import MetaLoop
from wcacl_fast.engine.multitask import MultiTaskLoop, count_steps
from wcacl_fast.engine.ranks import Ranks
from wcacl_fast.engine.ranks.variables import naming_lost_variables
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS, Kind
from wcacl_fast.model.network import Network
from wcacl_fast.model.pretrained import Pretrained, load_pretrained
from wcacl_fast.tasks import Task, load_task, resolved

log = logging.getLogger(__name__)

InMemory = Mapping[str, Mapping[str, Any]]  # a task's name -> a split's name -> a `datasets.Dataset`

_META_DEFAULTS = {"log_every": 1, "checkpoint_every": 10}  # a meta-step is a dozen steps


@dataclass(frozen=True)
class Setup:
    experiment: Experiment  # with every default filled in
    pretrained: Pretrained
    tasks: Sequence[Task]
    ranks: Ranks
    deepspeed: DeepSpeedSettings | None = None

    def afresh(self, **changes: Any) -> "Setup":
        """For one more run from the same starting point: training consumes `pretrained`."""
        model = self.experiment.model
        with self.ranks.together():
            pretrained = load_pretrained(model.encoder, model.dropout)
        return replace(self, pretrained=pretrained, **changes)

    def network(self) -> Network:
        everywhere = self.experiment.model.dropout
        dropouts = {
            task.head.name: (task.config.dropout or 0.0) if everywhere is None else everywhere
            for task in self.tasks
        }
        return self.pretrained.network([task.head for task in self.tasks], dropouts, self.experiment.seed)

    def loop(self, network: Network) -> Loop:
        backend = self._backend(network)
        if self.experiment.meta:
            if self.deepspeed and self.deepspeed.schedule(1):
                log.warning("%s: `scheduler` has no effect under [meta].", self.deepspeed.path)
            return MetaLoop(self.experiment, self.tasks, backend)
        steps = count_steps(self.experiment.train, self.tasks)
        schedule = self.deepspeed.schedule(steps) if self.deepspeed else None
        return MultiTaskLoop(self.experiment, self.tasks, backend, schedule)

    def _backend(self, network: Network) -> Backend:
        train = self.experiment.train
        if train.activation_checkpointing:
            network.encoder.recompute_activations()
        if self.deepspeed:
            from wcacl_fast.engine.backends.deepspeed.backend import ZeroBackend

            return ZeroBackend(network, train, self.ranks, self.deepspeed)
        if train.cuda_graphs:
            longest = max(int(task.train.lengths.max()) for task in self.tasks)
            targets = max(task.train.targets.shape[1] for task in self.tasks)
            return GraphedBackend(network, train, self.ranks, longest, targets)
        return PlainBackend(network, train, self.ranks)


def prepare(
    experiment: Experiment, ranks: Ranks, ds_config: Path | None = None, in_memory: InMemory | None = None
) -> Setup:
    deepspeed = None
    if ds_config:
        with ranks.together():
            experiment, deepspeed = read_ds_config(ds_config, experiment, ranks)
    for turn in (ranks.leads, not ranks.leads):  # one rank downloads and fills the cache for all
        with ranks.together(), naming_lost_variables():
            if turn:
                pretrained = load_pretrained(experiment.model.encoder, experiment.model.dropout)
                tasks = _load_tasks(experiment, pretrained, in_memory or {})
    _require_same_data(tasks, ranks)
    return Setup(_filled_in(experiment, pretrained, tasks, ranks), pretrained, tasks, ranks, deepspeed)


def require_resources(setup: Setup) -> None:
    """Apart from `prepare`, so that an experiment for GPUs can be checked on a login node."""
    train, on_gpu = setup.experiment.train, setup.ranks.device.type == "cuda"
    if train.cuda_graphs and (not on_gpu or setup.deepspeed or setup.pretrained.encoder.pads):
        raise InputError(
            "train.cuda_graphs needs a GPU, a packed encoder (BERT, DistilBERT or RoBERTa) and no "
            "--ds_config. Set it to false."
        )
    if train.tensorboard and not find_spec("tensorboard"):
        raise InputError("train.tensorboard needs TensorBoard. Run `pip install tensorboard`.")
    if train.precision == "fp16" and not on_gpu:
        raise InputError('train.precision is "fp16", which needs a GPU. Set it to "auto".')
    if train.precision == "bf16" and not hardware.has_bf16(setup.ranks.device):
        log.warning('This hardware only emulates bf16: train.precision = "auto" would be faster.')


def max_length_of(task: TaskConfig, experiment: Experiment, positions: int) -> int:
    asked = task.max_length or experiment.model.max_length
    if asked and asked > positions:
        key = f"task.{task.name}.max_length" if task.max_length else "model.max_length"
        raise InputError(
            f"{key} is {asked}, but {experiment.model.encoder} has {positions} positions. "
            f"Set it to {positions} or less."
        )
    return asked or min(KINDS[resolved(task).kind].default_max_length, positions)


def _require_same_data(tasks: Sequence[Task], ranks: Ranks) -> None:
    """Nodes may hold copies of their own. Ranks that then draw different batches hang, or go wrong."""
    own = {task.name: task.fingerprint for task in tasks}
    first = ranks.everyones(own)[0]
    with ranks.together():
        if differing := [name for name in first | own if first.get(name) != own.get(name)]:
            raise InputError(
                f"task {differing[0]!r} has other data than on rank 0. Give every node the same files."
            )


def _load_tasks(experiment: Experiment, pretrained: Pretrained, in_memory: InMemory) -> list[Task]:
    configs, heads, tasks = experiment.tasks, dict(pretrained.known_heads), []
    lengths = [max_length_of(config, experiment, pretrained.encoder.max_length) for config in configs]
    for config, max_length in zip(configs, lengths, strict=True):
        tasks.append(load_task(config, pretrained.tokenizer, max_length, heads, in_memory.get(config.name)))
        heads[tasks[-1].head.name] = tasks[-1].head
    return tasks


def _filled_in(
    experiment: Experiment, pretrained: Pretrained, tasks: Sequence[Task], ranks: Ranks
) -> Experiment:
    model, train = experiment.model, experiment.train
    if model.max_length is None:
        model = model.replace(max_length=min(Kind.default_max_length, pretrained.encoder.max_length))
    if train.precision == "auto":
        train = train.replace(precision=hardware.best_precision(ranks.device))
    if experiment.meta:
        unset: Mapping[str, int] = {
            key: value for key, value in _META_DEFAULTS.items() if key not in train.model_fields_set
        }
        train = train.replace(**unset)
        if train.steps:
            log.warning("train.steps has no effect under [meta], which takes meta.steps meta-steps.")
    own = tasks[len(tasks) - len(experiment.task) :]  # GLUE's come first
    return experiment.replace(model=model, train=train, task=[task.config for task in own])
