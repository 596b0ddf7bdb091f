"""A finished run, opened to evaluate, to predict or to export."""

import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from wcacl_fast.config import ModelConfig, TaskConfig
from wcacl_fast.config.file import keys_set_by, overridden_task, task_of
from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.data.locations import paths_of
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.hardware.ranks import single
from wcacl_fast.inference.answers import answers, with_top
from wcacl_fast.inference.blend import Blend
from wcacl_fast.inference.model import Answer, Model
from wcacl_fast.inference.network import NetworkModel
from wcacl_fast.inference.precision import answering
from wcacl_fast.inference.unlabelled import require_no_text
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.settings import KINDS, resolved
from wcacl_fast.model.base import Base
from wcacl_fast.model.gate import Gate
from wcacl_fast.model.loading import load_base
from wcacl_fast.model.storage import load_heads, require_intact
from wcacl_fast.ops.blend import MODES
from wcacl_fast.plan.reading import described, spec_of, with_known_rows
from wcacl_fast.run.folder import Run
from wcacl_fast.run.parts import folder_name
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.apart import without_seen_rows
from wcacl_fast.workflows.relabelling import with_positive_renamed, with_thresholds_renamed

log = logging.getLogger(__name__)

Names = str | Sequence[str] | None  # of tasks. None stands for the only one

GATE_FILE = "gate.safetensors"
_LOADING = threading.RLock()  # `transformers` changes settings of the whole process while it loads


def expert_folder(name: str) -> Path:
    """Says where an expert's run lies within the run of all experts."""
    return Path("experts", folder_name(name))


class FinishedRun:
    """Its weights are loaded at first use. Several threads may use one at once."""

    def __init__(self, path: Path, overrides: Sequence[str] = (), blend: str | None = None) -> None:
        if blend not in (None, *MODES):
            raise InputError(f"There is no blend {blend!r}. {suggest(str(blend), MODES)}")
        self.folder, self.overrides = Run(path), overrides
        self.results = self.folder.results()
        self.experts: list[str] = list(self.results["gate"]["accuracy"]) if "gate" in self.results else []
        if blend and not self.experts:
            raise InputError(f"{path} holds one model, and no experts to blend. Leave out --blend.")
        if "tasks" not in self.results:
            raise InputError(f"{path} holds a comparison or a transfer, and no model. Name the run itself.")
        self.blend = blend or ("soft" if self.experts else None)

        self._stored = {record.config.name: record for record in self.folder.task_records()}
        inherited = {record.config.name for record in self.folder.inherited()}
        self.experiment = self.folder.experiment(tuple(x for x in overrides if task_of(x) not in inherited))
        self.records = self._overridden(inherited) if overrides else self._stored
        self.listed_names = [name for name in self.records if name not in inherited]
        if self.experts:  # the gate knows no inherited task
            self.records = {name: self.records[name] for name in self.listed_names}
        # What a command takes when it is given no name. Only a frozen run vouches for the tasks it inherited.
        self.usual_names = list(self.records) if self.experiment.model.frozen else self.listed_names
        self._base: Base | None = None
        self._network: NetworkModel | None = None
        self._model: Model | None = None
        self._specs: dict[str, TaskSpec] = {}

    @property
    def base(self) -> Base:
        """What `model/` holds. In a run of experts, that is the encoder which the gate reads."""
        with _LOADING:
            self._base = self._base or self._load_base()
            return self._base

    @cached_property
    def sequencer(self) -> Sequencer:
        return Sequencer.of(self.base.tokenizer)

    @property
    def network(self) -> NetworkModel:
        """The `base` at work. It is the whole `model`, unless that is a blend."""
        with _LOADING:
            self._network = self._network or self._answering(self.base)
            return self._network

    @property
    def model(self) -> Model:
        with _LOADING:
            self._model = self._model or self._load_model()
            return self._model

    def predict(
        self, names: Names, data: Any, copy: Sequence[str] = (), top: int | None = None
    ) -> Iterator[Answer]:
        """Yields an answer for each row. For a list of names, it holds each task's under its name."""
        tasks, by_name = with_top(self.tasks(names), top), bool(names) and not isinstance(names, str)
        require_no_text(data)
        return answers(self.model, tasks, self.sequencer, data, copy, by_name)

    def task(self, name: str | None) -> TaskSpec:
        """The experiment's only task needs no name."""
        path, records = self.folder.path, self.records
        if name is None and len(self.listed_names) > 1:
            raise InputError(f"{path} has several tasks: name one with --task. {suggest('', records)}")
        if name is not None and name not in records:
            raise InputError(f"{path} has no task {name!r}. {suggest(name, records)}")
        name = name or self.listed_names[0]
        if (spec := self._specs.get(name)) is None:
            spec = self._specs[name] = self._spec(name)
        return spec

    def tasks(self, names: Names) -> list[TaskSpec]:
        if isinstance(names, str) or not names:
            return [self.task(names if isinstance(names, str) else None)]
        return [self.task(name) for name in dict.fromkeys(names)]

    def without_seen_rows(self, task: Task, keeps_files: bool = False) -> Task:
        """Leaves out the dev and test rows that this run or an earlier one has trained on, and says so."""
        task = without_seen_rows(task, self.history, self.sequencer, keeps_files)
        for notice in task.notices:
            log.warning("%s", notice)
        return task

    @cached_property
    def history(self) -> list[TaskRecord]:
        """Its tasks as they were trained, whatever is overridden, with the hashes of their rows."""
        records = self.folder.with_rows(list(self._stored.values()))
        return with_known_rows(records, self.experiment, self.base)

    def needed_files(self) -> list[Path]:
        """Lists the files and folders that make up the run, and those that it learnt from."""
        parts = [system["run"] for system in self.results.get("systems", {}).values() if "run" in system]
        return [
            *self.folder.entries(),
            *(self.folder.path / entry for entry in (GATE_FILE, *parts)),
            *paths_of(task.config for task in self.records.values()),
        ]

    def calibration_in(self, entries: dict[str, Any], name: str) -> Calibration:
        """One that was fitted on another blend does not hold."""
        entry = entries.get(name, {})
        return Calibration.from_json(entry if entry.get("blend") == self.blend else {})

    def save_calibrations(self, tasks: dict[str, Any]) -> None:
        try:
            self.folder.save_calibrations(tasks)
        finally:
            self._specs = {}

    def to_store(self, name: str, calibration: dict[str, Any]) -> dict[str, Any]:
        """Puts a task's calibration into the labels that it was trained with."""
        task = self.task(name)
        return with_thresholds_renamed(calibration, task.config, self._stored_config(name), task.head)

    def _overridden(self, inherited: set[str]) -> dict[str, TaskRecord]:
        """Gives the stored tasks with the keys that the overrides name, or that they change.

        One such as `glue.path` reaches a task only through the experiment, and `glue.tasks` drops some.
        """
        written = self.folder.experiment()
        before, after = (
            {task.config.name: task for task in self.folder.planned_tasks(experiment)}
            for experiment in (written, self.experiment)
        )
        records = {name: task for name, task in after.items() if name not in before} | self._stored
        for name in before.keys() - after.keys():
            records.pop(name, None)
        for name in self._stored.keys() & before.keys() & after.keys():
            task, then, now = records[name], before[name].config, after[name].config
            now = overridden_task(now, self.overrides) if name in inherited else now
            named = keys_set_by(self.overrides, self.experiment, name)
            keys = {key: value for key, value in now if key in named or value != getattr(then, key)}
            if "max_length" not in keys:
                keys |= _followed_length(task.config, written.model, self.experiment.model)
            if keys:
                records[name] = task._replace(config=task.config.replace(**keys), head=None)
        return records

    def _stored_config(self, name: str) -> TaskConfig:
        """Gives a task's settings without the overrides."""
        return self._stored.get(name, self.records[name]).config

    def _spec(self, name: str) -> TaskSpec:
        record = self.records[name]
        record = record if record.head else described(record, self.experiment, self.base)
        assert record.head
        stored, entries = self._stored_config(name), self.folder.calibrations()
        entry = with_thresholds_renamed(entries.get(name, {}), stored, record.config, record.head)
        config = with_positive_renamed(stored, record.config, record.head)
        record = record._replace(config=config.replace(descriptions=None))  # which only guided training
        return replace(spec_of(record), calibration=self.calibration_in({name: entry}, name))

    def _load_base(self) -> Base:
        base = load_base(str(self.folder.model))
        for name, record in self._stored.items():
            if record.head and record.head not in base.heads:
                raise InputError(
                    f"{self.folder.model} is not the model that task {name!r} was trained with: it lacks "
                    "that task's head. Restore the folder from a copy."
                )
        return base

    def _load_model(self) -> Model:
        network = self.network
        if not self.blend:
            return network
        gate = Gate.load(self.folder.path / GATE_FILE)
        experts = {name: cache(partial(self._load_expert, name)) for name in self.experts}
        return Blend(experts, lambda examples: gate(network.mean_states(examples)), self.blend)

    def _answering(self, base: Base) -> NetworkModel:
        precision = self.experiment.predict.precision
        if self.experts and precision == "auto":  # as in their table
            precision = "fp32"
        return answering(
            base.network(), base.tokenizer, precision, single(), self.experiment.train.max_tokens
        )

    def _load_expert(self, name: str) -> Model:
        """Experts on a frozen encoder share the base's, which is in the right precision already."""
        folder = Run(self.folder.path / expert_folder(name)).model
        with _LOADING:
            if not self.experiment.model.frozen:
                return self._answering(load_base(str(folder)))
            require_intact(folder)
            design, pooler, heads = load_heads(folder, self.base.encoder)
            network = replace(self.base, design=design, pooler=pooler, heads=heads).network()
            return NetworkModel.of(network, single(), self.experiment.train.max_tokens)


def _followed_length(task: TaskConfig, written: ModelConfig, given: ModelConfig) -> dict[str, Any]:
    """Passes a changed `model.max_length` on to a task whose stored length was the model's or its kind's."""
    if given.max_length == written.max_length:
        return {}
    if task.max_length in (written.max_length, KINDS[resolved(task).kind].default_max_length):
        return {"max_length": given.max_length}
    log.warning(
        "task %r keeps its own `max_length` of %s. To change that, give --set task.%s.max_length=%s.",
        *(task.name, task.max_length, task.name, given.max_length),
    )
    return {}
