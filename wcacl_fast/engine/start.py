"""An experiment's starting point, and its tasks and its network as that starting point shapes them."""

import logging
from collections.abc import Mapping, Sequence

from wcacl_fast.config import Experiment, ModelConfig, TaskConfig
from wcacl_fast.data.examples import Head
from wcacl_fast.data.tokeniser import Tokeniser, keep_text_as_text
from wcacl_fast.engine.earlier import Forgetting, not_listed, tasks_of, warn_of_lost_tasks
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS, Kind
from wcacl_fast.model.adapters import ADAPTER_TYPES
from wcacl_fast.model.adapters.base import AdapterDesign
from wcacl_fast.model.base import Base
from wcacl_fast.model.heads import LINEAR
from wcacl_fast.model.loading import load_base
from wcacl_fast.model.network import Network
from wcacl_fast.model.parameters import freeze, require_layers
from wcacl_fast.model.precision import INTEGER_PRODUCTS, require_integers
from wcacl_fast.run.folder import RECORD_FORMAT
from wcacl_fast.run.record import TaskRecord, as_read_in
from wcacl_fast.tasks import (
    InMemory,
    Task,
    Trained,
    head_name,
    leaks_from_earlier,
    leaks_of_held_out,
    load_tasks,
    resolved,
    warn_of_forgotten_prefixes,
)

log = logging.getLogger(__name__)


class Start:
    def __init__(self, model: ModelConfig, seed: int, run_format: int = RECORD_FORMAT) -> None:
        """`run_format` is that of the run which is continued, if one is."""
        self._model, self._seed, self._run_format = model, seed, run_format
        self.as_in_format_1 = run_format == 1
        self._pretrained = pretrained = load_base(
            model.encoder,
            model.dropout,
            pooling=model.pooling if "pooling" in model.model_fields_set else None,
            random_seed=None if model.pretrained else seed,
            as_in_format_1=self.as_in_format_1,
            grows_table=run_format >= 3,
        )
        if run_format >= 3 and not pretrained.is_a_run:  # an earlier run's tasks go on reading as they did
            keep_text_as_text(pretrained.tokenizer)
        self.earlier = tasks_of(model.encoder) if pretrained.is_a_run else []
        self.tokenizer, self.known_heads = pretrained.tokenizer, pretrained.known_heads
        encoder = pretrained.encoder
        self.has_layers = encoder.layer_list() is not None
        self.packed, self.config, self.positions = encoder.packed, encoder.config, encoder.max_length

    @property
    def embeds_sentences(self) -> bool:
        """Whether it is known to be trained so that the means of two texts' states compare them."""
        is_ready = self._model.pretrained and Tokeniser.of(self.tokenizer).can_part_pairs
        return is_ready and self._pretrained.embeds_sentences

    @property
    def flops_per_token(self) -> int:
        """Of a forward pass's products, roughly. Training takes three times as many."""
        return 24 * self.config.num_hidden_layers * self.config.hidden_size**2

    def again(self) -> "Start":
        """With weights of its own, since a network trains those of its start."""
        return Start(self._model, self._seed, self._run_format)

    def filled_in(self, model: ModelConfig) -> ModelConfig:
        longest = min(Kind.default_max_length, self.positions)
        return model.replace(max_length=model.max_length or longest, pooling=self._pretrained.design.pooling)

    def checksum(self) -> int:
        """Random weights follow from the seed, though not to the last bit on every CPU."""
        return self._pretrained.checksum() if self._model.pretrained else 0

    def require_trainable(self, experiment: Experiment) -> None:
        train = experiment.train
        self._pretrained.require_faithful()
        self._adapter_design(experiment.model)
        if train.share_rows and self.has_adapters(experiment):
            raise InputError(
                "train.share_rows sends a row through the encoder once for several tasks, but with adapters "
                "each task has an encoder of its own. Remove one of the two."
            )
        if self._pretrained.is_a_run and not self.earlier:
            listed = {task.head or task.name for task in experiment.tasks}
            warn_of_lost_tasks(experiment.model.encoder, sorted(set(self.known_heads) - listed))
        require_layers(self._pretrained.encoder, train)
        if train.precision in INTEGER_PRODUCTS:
            require_integers(self._pretrained.encoder, "train.precision", train.precision)

    def has_trained(self, tasks: Sequence[Task]) -> bool:
        return all(self._pretrained.has_trained(task.head) for task in tasks)

    def load_tasks(
        self, experiment: Experiment, heads: Mapping[str, Head], in_memory: InMemory | None = None
    ) -> list[Task]:
        """A task may borrow one of `heads`, or that of a task before it."""
        configs = self._with_head_types(
            [as_read_in(self._run_format, task) for task in experiment.tasks], heads
        )
        lengths = [max_length_of(each, experiment, self.positions) for each in configs]
        earlier = self.earlier if self._run_format >= 4 else []
        tasks = load_tasks(configs, self.tokenizer, lengths, heads, in_memory, self.as_in_format_1, earlier)
        for task in tasks:
            self._pretrained.type_for(task.head, task.config.head_type)  # refuses one that cannot be
        for warning in (*leaks_of_held_out(tasks), *leaks_from_earlier(tasks, self.earlier)):
            log.warning("%s", warning)
        warn_of_forgotten_prefixes(
            [task.config for task in tasks], [record.config for record in self.earlier]
        )
        return tasks

    def _with_head_types(self, configs: Sequence[TaskConfig], heads: Mapping[str, Head]) -> list[TaskConfig]:
        types, typed = {name: self._pretrained.type_of(name) for name in heads}, []
        for config in configs:
            name = head_name(config, types)
            typed.append(config := _reading_for(config, types.get(name)))
            if types.setdefault(name, config.head_type) not in (config.head_type, None, LINEAR):
                raise InputError(
                    f"task {config.name!r}: its head {name!r} is {types[name]!r}. Remove `head_type`."
                )
        # A later task may be the one that names the type of a head which several share.
        named = {head_name(config, types): config.head_type for config in typed if config.head_type}
        return [_reading_for(config, named.get(head_name(config, types))) for config in typed]

    def inherited(self, experiment: Experiment) -> list[TaskRecord]:
        return not_listed(self.earlier, experiment)

    def heads_of(self, records: Sequence[TaskRecord]) -> set[str]:
        return {head_name(record.config, self.known_heads) for record in records}

    def with_own_qa_heads(self, experiment: Experiment) -> Experiment:
        """QA tasks share one head. A new one on a frozen run gets a copy, so that an inherited one keeps
        it."""
        hands_on = experiment.model.frozen and not (experiment.experts or experiment.transfer)
        if not (hands_on and "qa" in self.heads_of(self.inherited(experiment))):
            return experiment
        known = {record.config.name for record in self.earlier}
        tasks = [
            task.replace(head=task.name)
            if task.name not in known and not task.head and resolved(task).kind == "qa"
            else task
            for task in experiment.task
        ]
        return experiment.replace(task=tasks)

    def forgetting(self, experiment: Experiment, tasks: Sequence[Task]) -> Forgetting:
        """Of the inherited tasks whose answers training can change."""
        changing = {task.head.name for task in tasks}
        exposed = [
            (trained_task(record.config, experiment, self._pretrained), record)
            for record in self.inherited(experiment)
            if not experiment.model.frozen or self.heads_of([record]) <= changing
        ]
        return Forgetting(exposed, experiment.train.eval_rows, experiment.model.frozen)

    def network(self, experiment: Experiment, tasks: Sequence[Task]) -> Network:
        everywhere = experiment.model.dropout
        dropouts = {
            task.head.name: (task.config.dropout or 0.0) if everywhere is None else everywhere
            for task in tasks
        }
        types = {task.head.name: task.config.head_type for task in tasks if task.config.head_type}
        model, heads = experiment.model, [task.head for task in tasks]
        design = self._adapter_design(model)
        network = self._pretrained.network(heads, dropouts, experiment.seed, types, design, model.frozen)
        for task in tasks:
            if task.own_loss:
                network.heads.train_with(task.head, task.own_loss)
        shared = [network.encoder, network.heads.pooler] if self._pretrained.pooler else [network.encoder]
        return freeze(network, experiment.train, *shared * model.frozen)

    def as_it_is(self) -> Network:
        return self._pretrained.network()

    def has_adapters(self, experiment: Experiment) -> bool:
        return bool(experiment.model.adapter) or any(own.adapter for own in self._pretrained.heads.values())

    def _adapter_design(self, model: ModelConfig) -> AdapterDesign | None:
        if model.adapter and not self.packed:
            raise InputError(
                "model.adapter needs an encoder that runs without padding, and this "
                f"{self.config.model_type} model does not. Remove the key, or choose another encoder."
            )
        return (
            ADAPTER_TYPES[model.adapter].design_for(model, self.config.hidden_size) if model.adapter else None
        )


def trained_task(config: TaskConfig, experiment: Experiment, pretrained: Base) -> Trained:
    """A task of a saved model, whose head is there."""
    name = head_name(config, pretrained.known_heads)
    max_length = max_length_of(config, experiment, pretrained.encoder.max_length)
    config = _reading_for(config.replace(head_type=None), pretrained.type_of(name))
    return Trained(config, pretrained.tokenizer, max_length, pretrained.known_heads[name])


def _reading_for(config: TaskConfig, head_type: str | None) -> TaskConfig:
    """A type of head may want its input in another way, also from a task that only borrows it."""
    return config if config.head_type or head_type in (None, LINEAR) else config.replace(head_type=head_type)


def max_length_of(task: TaskConfig, experiment: Experiment, positions: int) -> int:
    asked = task.max_length or experiment.model.max_length
    if asked and asked > positions:
        key = f"task.{task.name}.max_length" if task.max_length else "model.max_length"
        raise InputError(
            f"{key} is {asked}, but {experiment.model.encoder} has {positions} positions. "
            f"Set it to {positions} or less."
        )
    return asked or min(KINDS[resolved(task).kind].default_max_length, positions)
