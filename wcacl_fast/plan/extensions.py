"""A user's own strategy, metrics and losses. A run records only their names, so opening it runs no code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from wcacl_fast.errors import InputError, suggest
from wcacl_fast.model.objectives import Loss
from wcacl_fast.sampling.custom import Weigh
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.task import Metric, name_of


@dataclass(frozen=True)
class Extensions:
    strategy: Weigh | None = None
    metrics: Mapping[str, Metric] = field(default_factory=dict)  # by task
    losses: Mapping[str, Loss] = field(default_factory=dict)

    def require_fitting(self, names: Sequence[str]) -> None:
        for argument, functions in self._by_task().items():
            if not isinstance(functions, Mapping):
                raise InputError(
                    f"{argument} should give each function its task: write {{{names[0]!r}: function}}."
                )
            for name, function in functions.items():
                if name not in names:
                    raise InputError(f"{argument}: there is no task {name!r}. {suggest(name, names)}")
                if not callable(function):
                    raise InputError(f"{argument}[{name!r}] is {function!r}. Give a function.")
        if self.strategy is not None and not callable(self.strategy):
            raise InputError("strategy should be a function. Name one of ours in the experiment's [sampler].")

    def attached_to(self, tasks: Sequence[Task]) -> list[Task]:
        return [
            replace(task, custom_metric=self.metrics.get(task.name), custom_loss=self.losses.get(task.name))
            for task in tasks
        ]

    def names(self) -> dict[str, Any]:
        """A resumed run has to be given the same."""
        named = {
            key: {task: name_of(function) for task, function in functions.items()}
            for key, functions in self._by_task().items()
            if functions
        }
        return named | ({"strategy": name_of(self.strategy)} if self.strategy else {})

    def _by_task(self) -> dict[str, Mapping[str, Callable[..., Any]]]:
        return {"metrics": self.metrics, "losses": self.losses}


NO_EXTENSIONS = Extensions()
