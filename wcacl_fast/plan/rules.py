"""What a rule of the recipe is told, and how its choice enters the settings."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from wcacl_fast.config import Experiment, GlueConfig
from wcacl_fast.hardware import Machine
from wcacl_fast.model.base import Base
from wcacl_fast.plan.choice import Choice
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.language import Survey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Facts:
    """What is known before anything is loaded."""

    settings: Experiment  # the user's keys, and the choices of the rules before this one
    reasons: Mapping[str, str]  # of those choices, by key
    machine: Machine
    to_ship: bool  # whether the aim is the best model, and not a study of training
    # Measured only if the encoder is open:
    surveys: Mapping[str, Survey]  # by task. Presets have one only under `train.minutes`
    probes: Mapping[str, float | None]  # by encoder: the share of the loss that a solved head removes


@dataclass(frozen=True)
class BaseFacts(Facts):
    base: Base


@dataclass(frozen=True)
class DataFacts(BaseFacts):
    tasks: Sequence[Task]
    ds_config_has_optimizer: bool


Known = TypeVar("Known", bound=Facts)
Rule = TypeVar("Rule", bound=Callable[..., Choice | None])


class Stage(Generic[Known]):
    """Rules that need the same facts. They are asked in the order in which they are written."""

    def __init__(self) -> None:
        self.rules: dict[str, Callable[..., Choice | None]] = {}

    def rule(self, key: str) -> Callable[[Rule], Rule]:
        """The rule gets the facts, and for a key such as "task.prefix" also one task's settings."""

        def register(rule: Rule) -> Rule:
            self.rules[key] = rule
            return rule

        return register

    def decide(self, facts: Known) -> Known:
        """A rule is asked only about a key that is open, and may return None to leave its default."""
        for key, rule in self.rules.items() if facts.settings.train.recipe == "auto" else ():
            settings = facts.settings
            if key.startswith("task."):
                choices = {name: rule(facts, task) for name, task in _open_tasks(settings, key).items()}
                chosen = {name: choice for name, choice in choices.items() if choice}
                settings = _with_task_values(settings, key, {name: chosen[name].value for name in chosen})
                choice, scope = next(iter(chosen.values()), None), f" for {', '.join(chosen)}"
            else:
                choice, scope = rule(facts) if is_open(settings, key) else None, ""
                settings = _with_value(settings, key, choice.value) if choice else settings
            if choice:
                log.info(
                    "recipe: %s = %r%s: %s", key.removeprefix("task."), choice.value, scope, choice.reason
                )
                facts = replace(facts, settings=settings, reasons={**facts.reasons, key: choice.reason})
        return facts


def is_open(settings: Experiment, key: str) -> bool:
    table, name = key.split(".")
    section = getattr(settings, table)
    return section is not None and (name not in section.model_fields_set or getattr(section, name) is None)


def with_values_of(other: Experiment, keys: Iterable[str], settings: Experiment) -> Experiment:
    """Fills those of the keys that are open from the other experiment."""
    for key in keys:
        table, name = key.split(".")
        if table == "task":
            known = {task.name: getattr(task, name) for task in other.tasks}
            values = {task: known[task] for task in _open_tasks(settings, key) if known.get(task) is not None}
            settings = _with_task_values(settings, key, values)
        elif is_open(settings, key) and getattr(other, table):
            value, default = (getattr(getattr(each, table), name) for each in (other, settings))
            if value != default:  # which stays unset, since ds.json may overrule it but not a key that is set
                settings = _with_value(settings, key, value)
    return settings


def _with_value(settings: Experiment, key: str, value: Any) -> Experiment:
    table, name = key.split(".")
    return settings.replace(**{table: getattr(settings, table).replace(**{name: value})})


def _open_tasks(settings: Experiment, key: str) -> dict[str, Any]:
    """The tasks of [glue] have only the keys that it has."""
    name = key.removeprefix("task.")
    tasks = settings.tasks if name in GlueConfig.model_fields else settings.task
    return {task.name: task for task in tasks if getattr(task, name) is None}


def _with_task_values(settings: Experiment, key: str, values: Mapping[str, Any]) -> Experiment:
    """[glue] has the key once, for those of its tasks that it suits."""
    name, glue = key.removeprefix("task."), settings.glue
    tasks = [
        task.replace(**{name: values[task.name]}) if task.name in values else task for task in settings.task
    ]
    if glue and (of_glue := [values[task] for task in glue.tasks if task in values]):
        settings = settings.replace(glue=glue.replace(**{name: of_glue[0]}))
    return settings.replace(task=tasks)
