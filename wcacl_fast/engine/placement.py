"""Where a run is computed: on which ranks, and by which back end."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

from wcacl_fast import hardware
from wcacl_fast.config import Experiment, TrainConfig
from wcacl_fast.engine.extensions import NO_EXTENSIONS, Extensions
from wcacl_fast.errors import InputError, TrainingError
from wcacl_fast.model.network import Network
from wcacl_fast.plan import card
from wcacl_fast.tasks import Task
from wcacl_fast.training.backends.base import Backend
from wcacl_fast.training.backends.deepspeed.settings import DeepSpeedSettings
from wcacl_fast.training.backends.graphs import GraphedBackend
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.course import Course
from wcacl_fast.training.loop import Loop
from wcacl_fast.training.meta import MamlLoop, MetaLoop
from wcacl_fast.training.multitask import MultiTaskLoop
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.strategy import strategy_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    ranks: Ranks
    machine: hardware.Machine
    deepspeed: DeepSpeedSettings | None = None
    extensions: Extensions = NO_EXTENSIONS

    def __str__(self) -> str:
        if self.deepspeed is None:
            return str(self.ranks.device)
        return f"{self.ranks.size} rank(s) on {self.ranks.device.type} at ZeRO stage {self.deepspeed.stage}"

    @property
    def identity(self) -> dict[str, Any]:
        """What changes the result and is not in the experiment."""
        return self.deepspeed.identity if self.deepspeed else {}

    def loop(self, experiment: Experiment, tasks: Sequence[Task], network: Network) -> Loop:
        longest = max(int(task.train.lengths.max()) for task in tasks)
        stage = self.deepspeed.stage if self.deepspeed else 0
        tokens, reason = card.max_tokens(self.machine, network, experiment.train, longest, stage)
        if self.machine.on_gpu:
            log.info("train.max_tokens = %d: %s", tokens, reason)
        loop = self._loop(experiment, tasks, network)
        loop.feeder.max_tokens = tokens  # not in the experiment, which is stored and may resume elsewhere
        return loop

    def _loop(self, experiment: Experiment, tasks: Sequence[Task], network: Network) -> Loop:
        strategy = strategy_for(experiment, tasks, self.extensions.strategy)
        if (
            experiment.meta and experiment.meta.algorithm == "maml"
        ):  # it takes raw gradients, and steps itself
            train = experiment.train.replace(optimizer="sgd", max_grad_norm=0.0)
            raw = replace(self, deepspeed=self.deepspeed and self.deepspeed.without_clipping())
            return MamlLoop(experiment, tasks, raw._backend(train, tasks, network), strategy)
        backend = self._backend(experiment.train, tasks, network)
        if experiment.meta:
            if self.deepspeed and self.deepspeed.schedule(1):
                log.warning("%s: `scheduler` has no effect under [meta].", self.deepspeed.path)
            return MetaLoop(experiment, tasks, backend, strategy)
        steps = Course.of(experiment.train, tasks).scheduled_steps
        schedule = self.deepspeed.schedule(steps) if self.deepspeed else None
        return MultiTaskLoop(experiment, tasks, backend, schedule, strategy)

    def require_resources(self, train: TrainConfig, packed: bool) -> None:
        """Only before training, so that an experiment for GPUs can be checked on a login node."""
        on_gpu = self.ranks.device.type == "cuda"
        if train.cuda_graphs and (not on_gpu or self.deepspeed or not packed):
            raise InputError(
                "train.cuda_graphs needs a GPU, an encoder that runs without padding, and no --ds_config. "
                "Set it to false."
            )
        if train.tensorboard and not find_spec("tensorboard"):
            raise InputError("train.tensorboard needs TensorBoard. Run `pip install tensorboard`.")
        if train.precision == "fp16" and not on_gpu:
            raise InputError('train.precision is "fp16", which needs a GPU. Set it to "auto".')
        if self.machine.emulates(train.precision):
            log.warning(
                'This hardware only emulates %s: train.precision = "auto" would be faster.', train.precision
            )

    @contextmanager
    def naming_the_limit_on_memory(self, train: TrainConfig) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not hardware.is_out_of_memory(error):
                raise
            device = self.ranks.device
            raise TrainingError(
                f"{device} ran out of memory. Lower train.max_tokens, or set "
                "train.activation_checkpointing; then continue with --resume."
            ) from error

    def _backend(self, train: TrainConfig, tasks: Sequence[Task], network: Network) -> Backend:
        if train.activation_checkpointing:
            network.encoder.recompute_activations()
        if self.deepspeed:
            from wcacl_fast.training.backends.deepspeed.backend import ZeroBackend

            return ZeroBackend(network, train, self.ranks, self.deepspeed)
        if train.cuda_graphs:
            longest = max(int(task.train.lengths.max()) for task in tasks)
            targets = max(task.train.targets.shape[1] for task in tasks)
            return GraphedBackend(network, train, self.ranks, longest, targets)
        return PlainBackend(network, train, self.ranks)
