"""Train, evaluate, predict and export from Python. Results are what the command line prints as JSON."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from wcacl_fast.config import (
    Experiment,
    GlueConfig,
    MetaConfig,
    ModelConfig,
    PredictConfig,
    SamplerConfig,
    TaskConfig,
    TrainConfig,
    file,
)
from wcacl_fast.errors import InputError, Interrupted, TrainingError, suggest
from wcacl_fast.model.objectives import Loss
from wcacl_fast.plan.extensions import Extensions
from wcacl_fast.run import folder
from wcacl_fast.sampling.custom import TaskProgress, Weigh
from wcacl_fast.tasks import IN_MEMORY
from wcacl_fast.tasks.task import Metric
from wcacl_fast.terms import listed
from wcacl_fast.training.ranks import join
from wcacl_fast.workflows import audit as auditing
from wcacl_fast.workflows import calibrate as calibration
from wcacl_fast.workflows import suggest as suggestion
from wcacl_fast.workflows import train as training
from wcacl_fast.workflows.distill import student_experiment
from wcacl_fast.workflows.evaluate import Asked, evaluate
from wcacl_fast.workflows.export import export
from wcacl_fast.workflows.finished_run import FinishedRun, Names
from wcacl_fast.workflows.predict import write_predictions
from wcacl_fast.workflows.report import write_report
from wcacl_fast.workflows.row_files import flattened

__all__ = [
    "IN_MEMORY",
    "Experiment",
    "GlueConfig",
    "InputError",
    "Interrupted",
    "MetaConfig",
    "ModelConfig",
    "PredictConfig",
    "Run",
    "SamplerConfig",
    "TaskConfig",
    "TaskProgress",
    "TrainConfig",
    "TrainingError",
    "audit",
    "load_experiment",
    "load_run",
    "train",
]

_Path = str | PathLike[str]
_OPENING = threading.Lock()


class Run:
    """A finished run. Get one from `train` or `load_run`. Its model is loaded at first use."""

    def __init__(
        self, path: Path, results: dict[str, Any], overrides: Sequence[str] = (), blend: str | None = None
    ) -> None:
        self.path, self.results = path, results
        self._overrides, self._blend = overrides, blend
        self._opened: FinishedRun | None = None
        self._folder = path.absolute()  # the current folder may change before the model is loaded

    def __getstate__(self) -> dict[str, Any]:
        """A pickle names the run's folder, and holds no weights."""
        return vars(self) | {"path": self._folder, "_opened": None}

    def evaluate(
        self,
        task: Names = None,
        data: Any = None,
        *,
        errors: _Path | None = None,
        copy: str | Sequence[str] = (),
        metrics: Mapping[str, Metric] | None = None,
        against: "Run | _Path | None" = None,
        changes: _Path | None = None,
        by: str | None = None,
        require: str | Sequence[str] = (),
    ) -> dict[str, Any]:
        """On the run's dev rows, or on labelled `data`, in any form that `predict` takes.

        `errors` names a file for the wrong rows, with the columns in `copy`. `metrics` is as for `train`.
        The others are the flags of `wcacl evaluate`. With `require`, the result's `passed` is the verdict.
        """
        _require_names(task)
        Extensions(metrics=metrics or {}).require_fitting(list(self._model.records))
        wrong, changed = (None if path is None else Path(path) for path in (errors, changes))
        other = against if isinstance(against, Run | None) else load_run(against)
        asked = Asked(wrong, changed, listed(copy), other._model if other else None, by, listed(require))
        return evaluate(self._model, task, _kept(data), metrics, asked)

    def predict(
        self, data: Any, task: Names = None, *, copy: str | Sequence[str] = (), top: int | None = None
    ) -> Iterator[dict[str, Any]]:
        """An answer for each row, in order; for a list of tasks, by name. Several threads may call it at
        once.

        `data` is the path of a file; a list or a generator of texts, of tuples or of dicts; a DataFrame; or a
        `datasets.Dataset`. The columns in `copy` are copied into the answers. With `top`, `probabilities` has
        only so many classes, the likeliest first.
        """
        return self._model.predict(task, data, listed(copy), top)

    def predict_frame(
        self, data: Any, task: Names = None, *, copy: str | Sequence[str] = (), top: int | None = None
    ) -> Any:
        """The answers as a DataFrame with the columns of `predict --out A.csv`, and any index of `data`."""
        import pandas

        rows = list(map(flattened, self.predict(data, task, copy=copy, top=top)))
        has_its_rows = hasattr(data, "iloc") and len(data) == len(rows)  # not if a row is one word
        return pandas.DataFrame(rows, index=data.index if has_its_rows else None)

    def write_predictions(
        self,
        data: Any,
        out: _Path,
        task: Names = None,
        *,
        format: str | None = None,
        copy: str | Sequence[str] = (),
        top: int | None = None,
    ) -> None:
        """As `wcacl predict --out`. `format` is by default the one that the name says."""
        write_predictions(self._model, task, data, Path(out), format, listed(copy), top)

    def suggest(
        self,
        data: Any,
        rows: int,
        task: str | None = None,
        *,
        out: _Path | None = None,
        copy: str | Sequence[str] = (),
    ) -> list[dict[str, Any]]:
        """As `wcacl suggest`: so many `rows` of the data, in any form that `predict` takes, to label next."""
        return suggestion.suggest(
            self._model, task, data, rows, None if out is None else Path(out), listed(copy)
        )

    def calibrate(
        self, task: Names = None, data: Any = None, *, precision: float | None = None, undo: bool = False
    ) -> dict[str, Any]:
        """As `wcacl calibrate`: on the dev rows, or on labelled `data` that the run has not trained on."""
        _require_names(task)
        if undo:
            stored = calibration.undo(self._model, task)
        else:
            stored = calibration.calibrate(self._model, task, precision, _kept(data))
        self.results = self._model.results  # other thresholds give other scores
        return stored

    def export(
        self,
        out: _Path,
        task: Names = None,
        *,
        format: str = "transformers",
        quantize: str | None = None,
        max_loss: float | None = None,
        data: Any = None,
    ) -> dict[str, Any]:
        """As `wcacl export`. The other format is "onnx", for which `quantize` may be "int8".

        `data` is what `train` was given, since a run does not store it and int8 is checked on its rows.
        """
        run = self._model
        names = (
            list(run.records)
            if isinstance(data, Mapping)
            else [each.name for each in run.tasks(task or run.usual_names)]
        )
        return export(run, task, Path(out), format, quantize, max_loss, _by_task_and_split(data, names))

    def distill(
        self,
        out: _Path,
        *,
        student: _Path | None = None,
        unlabelled: _Path | Sequence[_Path] = (),
        overrides: Sequence[str] = (),
        data: Any = None,
        ds_config: _Path | None = None,
        resume: bool = False,
    ) -> "Run":
        """As `wcacl distill`, with `overrides` for `--set`. Under a launcher, every rank calls it.

        `data` is as for `train`: rows that this run got from memory, and any `unlabelled` ones.
        """
        files = [unlabelled] if isinstance(unlabelled, str | PathLike) else unlabelled
        experiment = student_experiment(
            self.path, None if student is None else str(student), list(map(Path, files)), overrides
        )
        return train(experiment, out, data=data, ds_config=ds_config, resume=resume)

    def write_report(self, *, texts: bool = False) -> Path:
        """As `wcacl report`. With `texts`, the page shows the texts of the mistakes."""
        return write_report(self._folder, texts)

    @property
    def _model(self) -> FinishedRun:
        with _OPENING:
            self._opened = self._opened or FinishedRun(self._folder, self._overrides, self._blend)
        return self._opened


def load_experiment(path: _Path, overrides: Sequence[str] = ()) -> Experiment:
    """`overrides` are written as for `--set`, such as "train.lr=1e-4"."""
    return file.load_experiment(Path(path), overrides)


def load_run(path: _Path, overrides: Sequence[str] = (), *, blend: str | None = None) -> Run:
    """`overrides` are written as for `--set`. `blend`, for a run of experts, is "soft" or "hard"."""
    return Run(Path(path), folder.Run(Path(path)).results(), overrides, blend)


def train(
    experiment: Experiment,
    out: _Path,
    *,
    data: Any = None,
    ds_config: _Path | None = None,
    resume: bool = False,
    strategy: Weigh | None = None,
    metrics: Mapping[str, Metric] | None = None,
    losses: Mapping[str, Loss] | None = None,
) -> Run:
    """As `wcacl train`. Under a launcher, every rank calls it.

    `data` holds rows by task and split (`train`, `dev`, `test`, `unlabelled`), for tasks whose `train` is
    `IN_MEMORY`, in any form that `Run.predict` takes but a path. For the only task, it may be just the
    training rows.
    `strategy`, and `metrics` and `losses` by task, are your own functions in place of ours: see
    docs/python.md. Progress goes to the logger "wcacl_fast".
    """
    experiment, data = _with_data(experiment, data)
    with _as_a_guest(), join(deepspeed=ds_config is not None) as ranks:
        deepspeed = None if ds_config is None else Path(ds_config)
        extensions = Extensions(strategy, metrics or {}, losses or {})
        results = training.train(experiment, Path(out), ranks, deepspeed, resume, data, extensions)
        return Run(Path(out), results)


def audit(
    experiment: Experiment,
    out: _Path | None = None,
    task: Names = None,
    *,
    data: Any = None,
    copy: str | Sequence[str] = (),
    all_rows: bool = False,
    fine_tune: bool = False,
    ds_config: _Path | None = None,
) -> list[dict[str, Any]]:
    """As `wcacl audit`: the training rows whose labels are likely wrong, the most doubtful first.

    `data` is as for `train`. Under a launcher, every rank calls it.
    """
    experiment, data = _with_data(experiment, data)
    asked = auditing.Asked(listed(task or ()), listed(copy), all_rows, fine_tune)
    path, deepspeed = (None if each is None else Path(each) for each in (out, ds_config))
    with _as_a_guest(), join(deepspeed=ds_config is not None) as ranks:
        return auditing.audit(experiment, path, ranks, asked, deepspeed, data).rows


def _with_data(experiment: Experiment, data: Any) -> tuple[Experiment, dict[str, dict[str, Any]]]:
    data = _by_task_and_split(data, [task.name for task in experiment.tasks])
    tasks = [task.replace(**dict.fromkeys(data.get(task.name, ()), IN_MEMORY)) for task in experiment.task]
    return file.overridden(experiment.replace(task=tasks)), data


def _by_task_and_split(data: Any, names: Sequence[str]) -> dict[str, dict[str, Any]]:
    if not isinstance(data, Mapping | None):
        if len(names) > 1:
            raise InputError(
                f'data does not say which task it is for: write {{"{names[0]}": {{"train": rows}}}}.'
            )
        data = {names[0]: {"train": data}}
    for name, splits in (data or {}).items():
        if name not in names:
            raise InputError(f"data: the experiment has no task {name!r}. {suggest(name, names)}")
        if not isinstance(splits, Mapping):
            raise InputError(f'data[{name!r}] should name its splits: write {{"train": dataset}}.')
    return {name: {split: _kept(rows) for split, rows in data[name].items()} for name in data or ()}


def _require_names(task: Any) -> None:
    """`predict` takes the data first, so it is easily given first here too."""
    if hasattr(task, "shape") or (isinstance(task, list) and not all(isinstance(name, str) for name in task)):
        raise InputError("The first argument names the task. Give the rows as data=rows.")


def _kept(rows: Any) -> Any:
    """Labelled data is read more than once."""
    return list(rows) if isinstance(rows, Iterator) else rows


@contextmanager
def _as_a_guest() -> Iterator[None]:
    """Training seeds PyTorch's generators, and ranks share out the threads. The caller gets both back."""
    threads = torch.get_num_threads()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        torch.set_num_threads(threads)
