"""The whole experiment file."""

from collections import Counter
from typing import Annotated, Self

from pydantic import Field, model_validator

from wcacl_fast.config.meta import ExpertsConfig, MetaConfig
from wcacl_fast.config.predict import PredictConfig
from wcacl_fast.config.sampler import SamplerConfig
from wcacl_fast.config.section import Section
from wcacl_fast.config.tasks import GLUE_TASKS, MOST_TASKS, GlueConfig, TaskConfig
from wcacl_fast.config.training import ModelConfig, TrainConfig
from wcacl_fast.config.transfer import TransferConfig
from wcacl_fast.errors import suggest


class Experiment(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the heads' first weights, the order of rows, the sampler's draws and dropout."""
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    sampler: SamplerConfig = SamplerConfig()
    predict: PredictConfig = PredictConfig()
    meta: MetaConfig | None = None
    experts: ExpertsConfig | None = None
    transfer: TransferConfig | None = None
    glue: GlueConfig | None = None
    task: list[TaskConfig] = []

    @property
    def tasks(self) -> list[TaskConfig]:
        """GLUE's tasks as presets, then the `[[task]]` tables."""
        if self.glue is None:
            return self.task
        return [*map(self.glue.task, self.glue.tasks), *self.task]

    @model_validator(mode="after")
    def _has_distinct_tasks(self) -> Self:
        for name in self.glue.tasks if self.glue else ():
            if name not in GLUE_TASKS:
                raise ValueError(f"glue.tasks: there is no task {name!r}. {suggest(name, GLUE_TASKS)}")
        names = [task.name for task in self.tasks]
        if not names:
            raise ValueError("there are no tasks: add a [glue] or a [[task]] table")
        if len(names) > MOST_TASKS:
            raise ValueError(f"there are {len(names):,} tasks, and the limit is {MOST_TASKS:,}: merge some")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"two tasks are named {repeated[0]!r}: give each a name of its own")
        return self

    @model_validator(mode="after")
    def _refers_to_its_own_tasks(self) -> Self:
        names = [task.name for task in self.tasks]
        if self.meta and self.meta.focus and self.meta.focus not in names:
            focus = self.meta.focus
            raise ValueError(f"meta.focus: there is no task {focus!r}. {suggest(focus, names)}")
        if (best := self.train.keep_best) and best not in (choices := ["average", "worst", *names]):
            raise ValueError(f"train.keep_best: there is no task {best!r}. {suggest(best, choices)}")
        return self
