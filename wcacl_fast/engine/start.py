"""An experiment's starting point, and its tasks and its network as that starting point shapes them."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from wcacl_fast.config import Experiment, ModelConfig, TaskConfig, TrainConfig
from wcacl_fast.data.examples import Head
from wcacl_fast.engine.run.folder import RunFolder
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS, Kind
from wcacl_fast.model.loading import load_pretrained
from wcacl_fast.model.network import Network
from wcacl_fast.model.parameters import freeze, require_layers
from wcacl_fast.model.precision import require_int8
from wcacl_fast.model.storage import MODEL_FOLDER
from wcacl_fast.tasks import (
    InMemory,
    Task,
    leaks_of_held_out,
    load_tasks,
    resolved,
    warn_of_forgotten_prefixes,
)

log = logging.getLogger(__name__)


class Start:
    def __init__(self, model: ModelConfig, seed: int, as_in_format_1: bool = False) -> None:
        self._model, self._seed, self.as_in_format_1 = model, seed, as_in_format_1
        self._pretrained = pretrained = load_pretrained(
            model.encoder,
            model.dropout,
            pooling=model.pooling if "pooling" in model.model_fields_set else None,
            random_seed=None if model.pretrained else seed,
            as_in_format_1=as_in_format_1,
        )
        self.tokenizer, self.known_heads = pretrained.tokenizer, pretrained.known_heads
        encoder = pretrained.encoder
        self.has_layers = encoder.layer_list() is not None
        self.packed, self.config, self.positions = encoder.packed, encoder.config, encoder.max_length

    def again(self) -> "Start":
        """With weights of its own, since a network trains those of its start."""
        return Start(self._model, self._seed, self.as_in_format_1)

    def filled_in(self, model: ModelConfig) -> ModelConfig:
        longest = min(Kind.default_max_length, self.positions)
        return model.replace(max_length=model.max_length or longest, pooling=self._pretrained.design.pooling)

    def checksum(self) -> int:
        """Random weights follow from the seed, though not to the last bit on every CPU."""
        return self._pretrained.checksum() if self._model.pretrained else 0

    def require_trainable(self, train: TrainConfig) -> None:
        self._pretrained.require_faithful()
        require_layers(self._pretrained.encoder, train)
        if train.precision == "int8":
            require_int8(self._pretrained.encoder, "train.precision")

    def has_trained(self, tasks: Sequence[Task]) -> bool:
        return all(self._pretrained.has_trained(task.head) for task in tasks)

    def load_tasks(
        self, experiment: Experiment, heads: Mapping[str, Head], in_memory: InMemory | None = None
    ) -> list[Task]:
        """A task may borrow one of `heads`, or that of a task before it."""
        configs = experiment.tasks
        lengths = [max_length_of(each, experiment, self.positions) for each in configs]
        tasks = load_tasks(configs, self.tokenizer, lengths, heads, in_memory, self.as_in_format_1)
        for task in tasks:
            self._pretrained.type_for(task.head, task.config.head_type)  # refuses one that cannot be
        for warning in leaks_of_held_out(tasks):
            log.warning("%s", warning)
        warn_of_forgotten_prefixes([task.config for task in tasks], self._earlier_tasks())
        return tasks

    def _earlier_tasks(self) -> list[TaskConfig]:
        """A run's `model` folder may be named itself, or be all that was kept of the run."""
        path = Path(self._model.encoder)
        source = RunFolder(path.parent if path.name == MODEL_FOLDER else path)
        is_whole = self._pretrained.is_a_run and source.finished and source.experiment_file.is_file()
        return source.experiment().tasks if is_whole else []

    def network(self, experiment: Experiment, tasks: Sequence[Task]) -> Network:
        everywhere = experiment.model.dropout
        dropouts = {
            task.head.name: (task.config.dropout or 0.0) if everywhere is None else everywhere
            for task in tasks
        }
        types = {task.head.name: task.config.head_type for task in tasks if task.config.head_type}
        network = self._pretrained.network([task.head for task in tasks], dropouts, experiment.seed, types)
        return freeze(network, experiment.train)


def max_length_of(task: TaskConfig, experiment: Experiment, positions: int) -> int:
    asked = task.max_length or experiment.model.max_length
    if asked and asked > positions:
        key = f"task.{task.name}.max_length" if task.max_length else "model.max_length"
        raise InputError(
            f"{key} is {asked}, but {experiment.model.encoder} has {positions} positions. "
            f"Set it to {positions} or less."
        )
    return asked or min(KINDS[resolved(task).kind].default_max_length, positions)
