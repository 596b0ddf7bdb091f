"""The Plan: every decision that binds a run's result, with its reason."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from wcacl_fast.config import Experiment, TaskConfig
from wcacl_fast.hardware import Machine
from wcacl_fast.model.adapters import ADAPTER_TYPES
from wcacl_fast.model.base import Base
from wcacl_fast.model.network import Network
from wcacl_fast.model.parameters import freeze, lowest_parameters
from wcacl_fast.plan.extensions import Extensions
from wcacl_fast.plan.teacher import Teacher
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.cross_validation import Fold

if TYPE_CHECKING:  # opening a finished run imports nothing that trains
    from wcacl_fast.training.backends.deepspeed.settings import DeepSpeedSettings


class Conventions(NamedTuple):
    """Decisions that no key sets. A new run has these defaults, and a stored one keeps what it had."""

    unpadded: Sequence[str] | None = None  # the only families that run without padding
    grows_table: bool = True  # whether tokens that the encoder lacks get embeddings
    reads_special_tokens: bool = False  # whether "[SEP]" in a text is that token
    numbers_classes: bool = False  # whether Parquet's classes are their numbers, unless a task says otherwise
    splits_alone: bool = False  # whether each task holds rows out with no regard to duplicates or to others
    keeps_earlier_dev: bool = True  # whether it holds out the rows that the run it starts from held out
    tidies: bool = True  # the default of a task's `tidy`
    keeps_trained_parts: bool = True  # whether it takes all of a model's layers, and copies a borrowed head
    chooses_positive: bool = True  # whether the training rows say which of two classes is the positive one
    guards_scores: bool = True  # whether near copies, and all rows that were trained on, stay out of scores

    def applied_to(self, task: TaskConfig) -> TaskConfig:
        task = task if self.tidies or task.tidy else task.replace(tidy=False)
        by_number = self.numbers_classes and task.class_names is None and not task.preset
        return task.replace(class_names=False) if by_number else task


class Decisions(NamedTuple):
    """The part of a plan that its run stores, and by which it is resumed. A new run has none."""

    settings: Experiment | None = None
    reasons: Mapping[str, str] = {}
    conventions: Conventions = Conventions()


@dataclass(frozen=True)
class Plan:
    """Fitting leaves it as it is, so one plan serves many fits, and `replace` gives it other rows."""

    settings: Experiment  # the user's experiment, with every key filled in
    reasons: Mapping[str, str]  # for each key that the recipe chose
    conventions: Conventions
    base: Base
    tasks: Sequence[Task]
    machine: Machine  # of this process. A resumed run keeps its settings on any other
    deepspeed: "DeepSpeedSettings | None"
    extensions: Extensions
    folds: Sequence[Fold] = ()  # of these tasks, if any is cross-validated
    teacher: Teacher | None = None
    started: float | None = None  # when `train.minutes` began, by `clock`. None: they count only training

    def with_train(self, **keys: Any) -> "Plan":
        return replace(self, settings=self.settings.replace(train=self.settings.train.replace(**keys)))

    def unknown_tokens(self) -> dict[str, float]:
        """Gives each task's share of training tokens that stand for whatever the tokeniser lacks."""
        unknown = self.base.tokenizer.unk_token_id
        return {task.name: float((task.train.tokens == unknown).mean()) for task in self.tasks}

    def network(self) -> Network:
        """Builds the network as training finds it, with weights of its own."""
        model, base, tasks = self.settings.model, self.base.copy(), self.tasks
        dropouts = {
            task.head.name: (task.config.dropout or 0.0) if model.dropout is None else model.dropout
            for task in tasks
        }
        types = {task.head.name: task.config.head_type for task in tasks if task.config.head_type}
        width = base.encoder.config.hidden_size
        adapter = ADAPTER_TYPES[model.adapter].design_for(model, width) if model.adapter else None
        heads = [task.head for task in tasks]
        network = base.network(heads, dropouts, self.settings.seed, types, adapter, model.frozen)
        for task in tasks:
            if task.custom_loss:
                network.heads.train_with(task.head, task.custom_loss)
        shared = [network.encoder, network.heads.pooler] if base.pooler else [network.encoder]
        lowest = lowest_parameters(network.encoder, model.frozen_layers)
        return freeze(network, self.settings.train, *shared * model.frozen, *lowest)
