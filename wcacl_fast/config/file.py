"""Reading and writing an experiment as TOML, with `--set` overrides."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import tomli_w
from pydantic import ValidationError

from wcacl_fast.config.experiment import Experiment
from wcacl_fast.config.section import Section
from wcacl_fast.config.tasks import TaskConfig
from wcacl_fast.errors import InputError, suggest

DEMO = Path(__file__).parents[1] / "demo" / "experiment.toml"

Table = dict[str, Any]


def load_experiment(path: Path, overrides: Sequence[str] = ()) -> Experiment:
    """Paths in the file are relative to it; those in `overrides`, to the current folder."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of an experiment file.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}. Correct that place.") from error
    _anchor_paths(table, path.parent)
    return validated(table, str(path), overrides)


def overridden(experiment: Experiment, overrides: Sequence[str] = ()) -> Experiment:
    """It also makes the experiment's paths absolute."""
    return validated(experiment.model_dump(exclude_unset=True), "the experiment", overrides)


def key_of(override: str) -> str:
    return override.partition("=")[0].strip()


def task_of(override: str) -> str | None:
    """Finds the NAME in task.NAME.KEY=VALUE."""
    section, _, name = _table_and_key(override)[0].partition(".")
    return name if section == "task" else None


def keys_set_by(overrides: Sequence[str], experiment: Experiment, task: str) -> set[str]:
    """Lists the keys that they name in the table which the task comes from, be that [glue]."""
    tables, listed = {f"task.{task}"}, [each.name for each in experiment.task]
    if task in listed:
        tables.add(f"task.{listed.index(task)}")
    elif any(each.name == task for each in experiment.tasks):
        tables.add("glue")
    return {key for table, key in map(_table_and_key, overrides) if table in tables}


def _table_and_key(override: str) -> tuple[str, str]:
    table, _, key = key_of(override).rpartition(".")
    return table, key


def overridden_task(task: TaskConfig, overrides: Sequence[str]) -> TaskConfig:
    """Serves a task that is in no experiment. Overrides of anything else are passed over."""
    of_task = [override for override in overrides if task_of(override) == task.name]
    return overridden(Experiment(task=[task]), of_task).task[0] if of_task else task


def validated(table: Table, path: str, overrides: Sequence[str] = ()) -> Experiment:
    if "model.encoder" in map(key_of, overrides) and isinstance(model := table.get("model"), dict):
        model.pop("revision", None)  # which is of the encoder that gives way
    for override in overrides:
        _apply(table, override)
    _anchor_paths(table, Path())
    try:
        return Experiment.model_validate(table)
    except ValidationError as error:
        raise InputError(_explain(error.errors()[0], table, path, overrides)) from None


def to_toml(experiment: Experiment, without: Iterable[str] = ()) -> str:
    """`without` names keys of [train] to leave out."""
    return tomli_w.dumps(experiment.model_dump(exclude_none=True, exclude={"train": set(without)}))


def flatten(experiment: Experiment) -> Table:
    """Every setting under its dotted key, with GLUE's tasks spelled out."""
    table = experiment.model_dump(exclude={"glue", "task"})
    table["task"] = {task.name: task.model_dump() for task in experiment.tasks}
    return dict(leaves(table))


def leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _tasks(table: Table) -> list[Table]:
    tasks = table.get("task")
    return [task for task in tasks if isinstance(task, dict)] if isinstance(tasks, list) else []


def _anchor_paths(table: Table, base: Path) -> None:
    def anchor(section: object, key: str, may_be_hub_name: bool = False) -> None:
        def anchored(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(anchored, value))
            if not (isinstance(value, str) and value):
                return value
            path = base / Path(value).expanduser()
            is_a_path = not may_be_hub_name or path.exists() or value.startswith((".", "~"))
            return str(path.resolve()) if is_a_path else value

        if isinstance(section, dict) and key in section:
            section[key] = anchored(section[key])

    anchor(table.get("model"), "encoder", may_be_hub_name=True)
    anchor(table.get("train"), "teacher")
    anchor(table.get("glue"), "path")
    anchor(table.get("sampler"), "log")
    for task in _tasks(table):
        anchor(task, "dataset", may_be_hub_name=True)
        anchor(task, "unlabelled")
        for key in ("path",) if "dataset" in task else ("path", "train", "dev", "test"):
            anchor(task, key)


def _apply(table: Table, override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise InputError(f"--set {override}: write it as KEY=VALUE, such as train.lr=1e-4.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        value = text
    *sections, last = key.split(".")
    if sections[:1] == ["task"]:
        tasks, name = _tasks(table), ".".join(sections[1:])
        named = {str(task.get("name")): task for task in tasks}
        task = named.get(name, tasks[int(name)] if name.isdecimal() and int(name) < len(tasks) else None)
        if task is None:
            raise InputError(
                f"--set {key}: write task.NAME.KEY, for a [[task]] table. {suggest(name, named)}"
            )
        table, sections = task, []
    for section in sections:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise InputError(f"--set {key}: {section} is a value, not a table. Set {section} itself.")
    table[last] = value


def _explain(error: Mapping[str, Any], table: Table, path: str, overrides: Sequence[str]) -> str:
    location = list(error["loc"])
    if (
        location[:1] == ["task"]
        and len(location) > 1
        and isinstance(task := table["task"][location[1]], dict)
    ):
        location[1] = task.get("name") or location[1]
    key = ".".join(map(str, location))
    was_set = key and any(override.strip().startswith(key) for override in overrides)
    place = f"--set {key}" if was_set else f"{path}: {key}".removesuffix(": ")
    match error["type"]:
        case "extra_forbidden":
            return f"{place}: unknown key. {_nearest_key(error['loc'])}"
        case "missing":
            return f"{place} is missing. Add it."
        case "value_error":
            return (
                f"{place}: {str(error['ctx']['error']).rstrip('.')}{'' if error['msg'][-1] == '?' else '.'}"
            )
        case "model_type":
            return f"{place} should be a table. Write [{key}] above its keys."
        case "list_type" if key == "task":
            return f"{place} should be a list of tables. Write [[task]], with double brackets."
        case _:
            return f"{place} is {error['input']!r}, but {error['msg'].partition(' ')[2]}."


def _sections(section: type[Section]) -> dict[str, type[Section]]:
    return {
        name: candidate
        for name, field in section.model_fields.items()
        for candidate in (field.annotation, *get_args(field.annotation))
        if isinstance(candidate, type) and issubclass(candidate, Section)
    }


def _nearest_key(location: Sequence[str | int]) -> str:
    *parents, unknown = (part for part in location if isinstance(part, str))
    sections = _sections(Experiment)
    if homes := [name for name, section in sections.items() if unknown in section.model_fields]:
        return f"Did you mean {f'{homes[0]}.{unknown}'!r}?"
    return suggest(unknown, (sections[parents[0]] if parents else Experiment).model_fields)
