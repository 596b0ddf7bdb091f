"""A run's folder: claimed by one process at a time, never overwritten, and resumed only as it was begun."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError
from transformers import PreTrainedTokenizerBase

from wcacl_fast.config import Experiment
from wcacl_fast.config.file import flatten, leaves, load_experiment, to_toml
from wcacl_fast.errors import InputError, TrainingError
from wcacl_fast.files import atomically, read_versioned, write_text, write_versioned
from wcacl_fast.model.network import Network
from wcacl_fast.model.storage import MODEL_FOLDER, save_model
from wcacl_fast.run.record import TaskRecord, as_read_in, decoded, encoded
from wcacl_fast.training.ranks import Ranks

Results = dict[str, Any]

GIVEN = "given from Python"

RESULTS_FORMAT = 1
_CALIBRATION_FORMAT = _DIAGNOSIS_FORMAT = 1
# A run of format 1 has other weights for some families, and other dev rows: see `as_in_format_1`. Before
# format 3, "[SEP]" in a text was that token, and a run inherited no tasks. Before format 4, the recipe knew
# neither int16 nor aligned heads, and `minutes` fixed the steps at the start.
RECORD_FORMAT = 4

# They decide how a run is computed and watched, not what it computes, so a resumed run may change them.
_FREE_KEYS = (
    "max_tokens",
    "activation_checkpointing",
    "cuda_graphs",
    "checkpoint_every",
    "log_every",
    "tensorboard",
    "calibrate",
)
# Written out beside a block of ds.json that takes their place, these defaults would contradict it.
_LEFT_TO_DS_CONFIG = {"optimizer", "warmup"}
_PATH_KEYS = ("path", "train", "dev", "test", "class_names")  # what they lead to is compared instead


class Memory(NamedTuple):
    """What a run records as it begins, besides its experiment."""

    held_out: Mapping[str, np.ndarray]  # by task, the keys of the rows that it holds out of its training file
    inherited: Sequence[TaskRecord]


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / MODEL_FOLDER
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.experiment_file = path / "experiment.toml"
        self.results_file = path / "results.json"  # written last: it marks the run as finished
        self.calibration_file = path / "calibration.json"
        self.diagnosis_file = path / "diagnosis.json"
        self._record = path / "run.json"  # written first: what a resumed run has to match
        self._lock_file = path / ".lock"

    @property
    def finished(self) -> bool:
        return self.results_file.is_file()

    @property
    def begun(self) -> bool:
        return self._record.exists()

    @property
    def format(self) -> int | None:
        """That of the release that began the run."""
        return self._recorded().get("format")

    def settings(self) -> dict[str, Any] | None:
        """The experiment as it was begun, as JSON."""
        return self._recorded().get("experiment")

    def inherited(self) -> list[TaskRecord]:
        """The tasks of earlier runs that its model still serves, though its experiment does not list them."""
        return list(map(TaskRecord.from_json, self._recorded().get("inherited", ())))

    def task_records(self, experiment: Experiment | None = None) -> list[TaskRecord]:
        """Of its own tasks, as its experiment or this one has them, and then of those that it inherited."""
        record, experiment = self._recorded(), experiment or self.experiment()
        keys, data = record.get("held_out", {}), record.get("inputs", {}).get("data", {})
        own = [
            TaskRecord(
                as_read_in(self.format, task).replace(
                    max_length=task.max_length or experiment.model.max_length
                ),
                decoded(keys.get(task.name)),
                data.get(f"task {task.name!r}"),
            )
            for task in experiment.tasks
        ]
        return own + self.inherited()

    def _recorded(self) -> dict[str, Any]:
        return read_versioned(self._record, RECORD_FORMAT) if self.begun else {}

    def entries(self) -> list[Path]:
        """The files and folders that make up the run."""
        return [self.path / "report.html", *(own for own in vars(self).values() if own != self.path)]

    def results(self) -> Results:
        if not self.finished:
            begun = "finish it with --resume" if self.begun else "give the --out folder of a run"
            raise InputError(f"{self.path} holds no finished run: {begun}.")
        return read_versioned(self.results_file, RESULTS_FORMAT)

    def experiment(self, overrides: tuple[str, ...] = ()) -> Experiment:
        return load_experiment(self.experiment_file, overrides)

    def require_available(self, resume: bool) -> None:
        if self.begun:
            if not resume:
                raise InputError(
                    f"{self.path} already holds a run. Give another --out, or continue it with --resume."
                )
            return
        for entry in (self.experiment_file, self.results_file, self.metrics, self.model, self.checkpoints):
            if entry.exists():
                raise InputError(
                    f"{entry} would be overwritten, and is not part of a run. Give another --out."
                )

    @contextmanager
    def claimed(
        self, ranks: Ranks, resume: bool, experiment: Experiment, inputs: Mapping[str, Any], memory: Memory
    ) -> Iterator[bool]:
        """Begins or reopens the run, and yields whether it is finished. `inputs` must not change either."""
        with ExitStack() as held:
            with ranks.together():
                if ranks.leads:
                    self._lock(held)
                    self.require_available(resume)
                    self._begin(experiment, inputs, memory)
            try:
                yield ranks.everyones(self.finished)[0]
            except InputError:
                if ranks.leads:
                    self._give_up_if_unused()
                raise

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"{self.path} cannot be written ({error}). Make room, and continue with --resume."
            ) from error

    def log(self, line: Mapping[str, Any]) -> None:
        with self.writing(), self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, ensure_ascii=False) + "\n")

    def logged_bytes(self) -> int:
        """Makes sure that they are on the disk, since a checkpoint will refer to them."""
        with self.writing(), self.metrics.open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()

    def rewind_log(self, size: int) -> None:
        with self.writing(), self.metrics.open("ab") as file:
            file.truncate(min(size, file.tell()))

    def save_model(self, network: Network, tokenizer: PreTrainedTokenizerBase) -> None:
        with self.writing(), atomically(self.model) as draft:
            try:
                save_model(network, tokenizer, draft)
            except SafetensorError as error:
                raise OSError(error) from error

    def write_experiment(self, experiment: Experiment) -> None:
        has_ds_config = self._recorded()["inputs"]["ds_config"]
        overruled = _LEFT_TO_DS_CONFIG - experiment.train.model_fields_set if has_ds_config else ()
        with self.writing():
            write_text(self.experiment_file, to_toml(experiment, overruled))

    def finish(self, results: Results) -> None:
        with self.writing():
            write_versioned(self.results_file, RESULTS_FORMAT, results)

    def calibrations(self) -> dict[str, dict[str, Any]]:
        return _by_task(self.calibration_file, _CALIBRATION_FORMAT)

    def save_calibrations(self, tasks: Mapping[str, Any]) -> None:
        self._save_by_task(self.calibration_file, _CALIBRATION_FORMAT, tasks)

    def diagnoses(self) -> dict[str, dict[str, Any]]:
        return _by_task(self.diagnosis_file, _DIAGNOSIS_FORMAT)

    def save_diagnoses(self, tasks: Mapping[str, Any]) -> None:
        self._save_by_task(self.diagnosis_file, _DIAGNOSIS_FORMAT, tasks)

    def _save_by_task(self, path: Path, version: int, tasks: Mapping[str, Any]) -> None:
        with self.writing():
            if tasks:
                write_versioned(path, version, {"tasks": tasks})
            else:
                path.unlink(missing_ok=True)

    def extensions(self) -> dict[str, Any]:
        """The names of the user's own functions that it was trained with."""
        return self._recorded().get("inputs", {}).get(GIVEN, {})

    def drop_checkpoints(self) -> None:
        shutil.rmtree(self.checkpoints, ignore_errors=True)

    def _lock(self, held: ExitStack) -> None:
        """The system releases the lock however the process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            fcntl.flock(held.enter_context(self._lock_file.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"{self.path} is in use by another process. Wait for it to end, or give another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be written ({error.strerror}). Give another --out."
            ) from error

    def _begin(self, experiment: Experiment, inputs: Mapping[str, Any], memory: Memory) -> None:
        with self.writing():
            if self.begun:
                self._require_same(experiment, inputs)
            else:
                record = {
                    "experiment": experiment.model_dump(exclude_none=True),
                    "inputs": inputs,
                    "held_out": {name: encoded(keys) for name, keys in memory.held_out.items()},
                    "inherited": [task.as_json() for task in memory.inherited],
                }
                write_versioned(self._record, RECORD_FORMAT, record)
        if not self.finished:
            self.write_experiment(experiment)

    def _give_up_if_unused(self) -> None:
        """So that the corrected command can have the same --out."""
        claim = {self._lock_file, self._record, self.experiment_file}
        if set(self.path.iterdir()) == claim:
            for file in claim:
                file.unlink()
            with suppress(OSError):  # the current folder, or a link
                self.path.rmdir()

    def _require_same(self, experiment: Experiment, inputs: Mapping[str, Any]) -> None:
        record = self._recorded()
        then = _binding_settings(Experiment.model_validate(record["experiment"]), record["inputs"])
        now = _binding_settings(experiment, json.loads(json.dumps(inputs)))
        then.setdefault("weights", now["weights"])  # a record need not have their checksum
        changes = [
            _change(key, then.get(key), now.get(key)) for key in then | now if then.get(key) != now.get(key)
        ]
        if changes:
            shown = "; ".join(changes[:1] if changes[0].startswith("tasks ") else changes[:4])
            raise InputError(f"{self.path} cannot be resumed: {shown}. Undo that, or give another --out.")


def _by_task(path: Path, version: int) -> dict[str, dict[str, Any]]:
    return read_versioned(path, version)["tasks"] if path.exists() else {}


def _change(key: str, then: Any, now: Any) -> str:
    if key == "weights":
        return "model.encoder: its weights have changed"
    if key.startswith("data."):
        return f"{key.removeprefix('data.')}: its data has changed"
    return f"{key} was {then!r} and is now {now!r}"


def _binding_settings(experiment: Experiment, inputs: Mapping[str, Any]) -> dict[str, Any]:
    free = {"predict.precision", *(f"train.{key}" for key in _FREE_KEYS)}
    free |= {f"task.{task.name}.{key}" for task in experiment.tasks for key in _PATH_KEYS}
    settings = {key: value for key, value in flatten(experiment).items() if key not in free}
    return {"tasks": [task.name for task in experiment.tasks]} | settings | dict(leaves(inputs))
