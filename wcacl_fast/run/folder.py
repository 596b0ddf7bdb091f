"""The Run: a folder that one process claims at a time, never overwrites, and resumes only as it was begun."""

import fcntl
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError

from wcacl_fast.config import Experiment
from wcacl_fast.config.file import load_experiment, to_toml
from wcacl_fast.data.lineage import Start, TaskRecord, configs_from_json, keys_from_text
from wcacl_fast.errors import InputError, TrainingError
from wcacl_fast.files import atomically, write_text
from wcacl_fast.hardware.ranks import Ranks
from wcacl_fast.model.network import Network
from wcacl_fast.model.storage import MODEL_FOLDER, save_model
from wcacl_fast.plan.plan import Conventions, Decisions, Plan
from wcacl_fast.plan.reading import described
from wcacl_fast.plan.rules import with_values_of
from wcacl_fast.run import migrate
from wcacl_fast.run.record import GIVEN, Record, changes, decisions_in, record_of
from wcacl_fast.run.rows import read_logits, read_rows, write_logits, write_rows
from wcacl_fast.tasks.out_of_fold import OutOfFold

T = TypeVar("T")
Results = dict[str, Any]

# Written out beside a block of ds.json that takes their place, these defaults would contradict it.
_LEFT_TO_DS_CONFIG = {"optimizer", "warmup"}


def on_first_rank(ranks: Ranks, action: Callable[[], T]) -> T:
    """One rank reads or writes for all. Each gets the result, as JSON, or the failure."""
    with ranks.together():
        result = action() if ranks.leads else None
    return ranks.everyones(result)[0]


def source_of(encoder: str) -> "Run":
    """`model.encoder` may name a run, or that run's `model` folder."""
    path = Path(encoder)
    return Run(path.parent if path.name == MODEL_FOLDER else path)


class Run:
    """Methods that take `ranks` are collective. The others are for the first rank alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / MODEL_FOLDER
        self.checkpoints = path / "checkpoints"
        self.parts = path / "parts"  # of a workflow, until that is finished
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.experiment_file = path / "experiment.toml"
        self.results_file = path / "results.json"  # written last: it marks the run as finished
        self.calibration_file = path / "calibration.json"
        self.diagnosis_file = path / "diagnosis.json"
        self.report_file = path / "report.html"
        self._record_file = path / "run.json"  # written first: what a resumed run has to match
        self._tasks_file = path / "tasks.json"  # written with the model: how each task is read and answered
        self._rows_file = path / "rows.safetensors"
        self._logits_file = path / "out_of_fold.safetensors"
        self._lock_file = path / ".lock"

    @property
    def finished(self) -> bool:
        return self.results_file.is_file()

    @property
    def begun(self) -> bool:
        return self._record_file.exists()

    def entries(self) -> list[Path]:
        """Lists the files and folders that make up the run."""
        return [entry for entry in vars(self).values() if entry != self.path]

    def decisions(self, ranks: Ranks) -> Decisions:
        return decisions_in(on_first_rank(ranks, self._record))

    def experiment(self, overrides: tuple[str, ...] = ()) -> Experiment:
        """The earliest runs name their recipe only in their record, once that is migrated."""
        experiment = load_experiment(self.experiment_file, overrides)
        begun = decisions_in(self._record()).settings
        return with_values_of(begun, ["train.recipe"], experiment) if begun else experiment

    def results(self) -> Results:
        if not self.finished:
            remedy = "finish it with --resume" if self.begun else "give the --out folder of a run"
            raise InputError(f"{self.path} holds no finished run: {remedy}.")
        return migrate.read(self.results_file)

    def task_records(self) -> list[TaskRecord]:
        """Lists the tasks that its model answers: its own, and then those of earlier runs."""
        if not self._tasks_file.exists():
            return self.planned_tasks(self.experiment())
        content = migrate.read(self._tasks_file)
        try:
            return list(map(TaskRecord.from_json, content["tasks"]))
        except (KeyError, TypeError, ValueError) as error:
            cause = " ".join(str(error).split()[:20])
            raise InputError(
                f"{self._tasks_file} has a faulty task ({cause}). Restore it from a copy."
            ) from error

    def planned_tasks(self, experiment: Experiment) -> list[TaskRecord]:
        """Lists them as this experiment has them, without what only the model can say."""
        record = self._record()
        keys, data = record.get("held_out", {}), record.get("inputs", {}).get("data", {})
        conventions = decisions_in(record).conventions
        listed = [
            TaskRecord(
                conventions.applied_to(task).replace(
                    max_length=task.max_length or experiment.model.max_length
                ),
                keys_from_text(keys.get(task.name)),
                data.get(f"task {task.name!r}"),
                configs_from_json(record.get("replayed", {}).get(task.name, ())),
            )
            for task in experiment.tasks
        ]
        return listed + self.inherited()

    def inherited(self) -> list[TaskRecord]:
        """Its model still serves these tasks of earlier runs, though its experiment does not list them."""
        return list(map(TaskRecord.from_json, self._record().get("inherited", ())))

    def with_rows(self, records: Sequence[TaskRecord]) -> list[TaskRecord]:
        """Adds what it has recorded of their rows, which answering does not need."""
        known = read_rows(self._rows_file) if self._rows_file.exists() else {}
        return [record._replace(rows=known.get(record.config.name)) for record in records]

    def out_of_fold(self) -> dict[str, OutOfFold]:
        """Gives the logits of each task that was cross-validated, by it or by a run that it inherits from."""
        return read_logits(self._logits_file) if self._logits_file.exists() else {}

    def origin(self) -> Start | None:
        """Says where an update may start again."""
        return Start(**origin) if (origin := self._record().get("origin")) else None

    def conventions(self) -> Conventions:
        return decisions_in(self._record()).conventions

    def extensions(self) -> dict[str, Any]:
        """Names the user's own functions that it was trained with."""
        return self._record().get("inputs", {}).get(GIVEN, {})

    def calibrations(self) -> dict[str, dict[str, Any]]:
        return migrate.read_calibrations(self.calibration_file) if self.calibration_file.exists() else {}

    def diagnoses(self) -> dict[str, dict[str, Any]]:
        return _by_task(self.diagnosis_file)

    def require_available(self, resume: bool) -> None:
        if self.begun:
            if not resume:
                raise InputError(
                    f"{self.path} already holds a run. Give another --out, or continue it with --resume."
                )
            return
        folders = self.model, self.checkpoints, self.parts
        for entry in (self.experiment_file, self.results_file, self._tasks_file, self.metrics, *folders):
            if entry.exists():
                raise InputError(
                    f"{entry} would be overwritten, and is not part of a run. Give another --out."
                )

    @contextmanager
    def claimed(self, plan: Plan, ranks: Ranks, resume: bool, **inputs: Any) -> Iterator[Results | None]:
        """Begins or reopens the run, and yields any results. `inputs` bind it as the plan does."""
        with ExitStack() as held:

            def claim() -> Results | None:
                self._lock(held)
                self.require_available(resume)
                self._begin(plan.settings, record_of(plan, **inputs))
                if self.finished:
                    return self.results()
                self.save_rows(plan)
                return None

            results = on_first_rank(ranks, claim)
            try:
                yield results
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
        if self.metrics.exists():
            with self.writing():
                os.truncate(self.metrics, min(size, self.metrics.stat().st_size))

    def save_model(self, network: Network, plan: Plan) -> None:
        with self.writing(), atomically(self.model) as draft:
            try:
                save_model(network, plan.base.tokenizer, draft)
            except SafetensorError as error:
                raise OSError(error) from error
        saved = replace(plan.base, heads=network.split(), classifier=None, former=None)
        tasks = (described(task, plan.settings, saved) for task in self.planned_tasks(plan.settings))
        with self.writing():
            migrate.write(self._tasks_file, {"tasks": [task.as_json() for task in tasks]})

    def save_experiment(self, settings: Experiment) -> None:
        has_ds_config = self._record()["inputs"]["ds_config"]
        overruled = _LEFT_TO_DS_CONFIG - settings.train.model_fields_set if has_ds_config else ()
        with self.writing():
            write_text(self.experiment_file, to_toml(settings, overruled))

    def save_rows(self, plan: Plan) -> None:
        """Records the rows that the plan and its ancestors train on, so that no later score uses them."""
        with self.writing():
            write_rows(self._rows_file, plan)

    def save_decisions(self, plan: Plan) -> None:
        """Records a choice that was made after it began, so that it is resumed and repeated with that."""
        decided = {"experiment": plan.settings.model_dump(exclude_none=True), "reasons": dict(plan.reasons)}
        with self.writing():
            migrate.write(self._record_file, self._record() | decided)
        self.save_experiment(plan.settings)

    def save_out_of_fold(self, tasks: Mapping[str, OutOfFold]) -> None:
        with self.writing():
            if tasks:
                write_logits(self._logits_file, tasks)

    def save_calibrations(self, tasks: Mapping[str, Any]) -> None:
        self._save_by_task(self.calibration_file, tasks)

    def save_diagnoses(self, tasks: Mapping[str, Any]) -> None:
        self._save_by_task(self.diagnosis_file, tasks)

    def finish(self, results: Mapping[str, Any]) -> Results:
        with self.writing():
            return migrate.write(self.results_file, results)

    def _record(self) -> Record:
        return migrate.read_record(self._record_file) if self.begun else {}

    def _save_by_task(self, path: Path, tasks: Mapping[str, Any]) -> None:
        with self.writing():
            if tasks:
                migrate.write(path, {"tasks": tasks})
            else:
                path.unlink(missing_ok=True)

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

    def _begin(self, settings: Experiment, record: Record) -> None:
        if not (stored := self._record()):
            with self.writing():
                migrate.write(self._record_file, record)
        else:
            begun = Experiment.model_validate(stored["experiment"])
            if self.finished and begun.train.is_timed and not settings.train.is_timed:
                begun = self.experiment()  # which has the steps that it took
            if changed := list(changes((begun, settings), (stored["inputs"], record["inputs"]))):
                shown = "; ".join(changed[:1] if changed[0].startswith("tasks ") else changed[:4])
                raise InputError(f"{self.path} cannot be resumed: {shown}. Undo that, or give another --out.")
        if not self.finished:
            self.save_experiment(settings)

    def _give_up_if_unused(self) -> None:
        """The corrected command can then have the same --out."""
        claim = {self._lock_file, self._record_file, self._rows_file, self.experiment_file}
        if set(self.path.iterdir()) == claim:
            for file in claim:
                file.unlink()
            with suppress(OSError):  # the current folder, or a link
                self.path.rmdir()


def _by_task(path: Path) -> dict[str, dict[str, Any]]:
    return migrate.read(path)["tasks"] if path.exists() else {}
