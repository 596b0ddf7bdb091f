"""Train, evaluate, predict and export from Python. Results are what the command line prints as JSON."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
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
from wcacl_fast.engine.ranks import join
from wcacl_fast.engine.run.folder import RunFolder
from wcacl_fast.errors import InputError, Interrupted, TrainingError, suggest
from wcacl_fast.tasks import IN_MEMORY
from wcacl_fast.workflows import train as training
from wcacl_fast.workflows.export import export
from wcacl_fast.workflows.loading import open_run
from wcacl_fast.workflows.predict import write_predictions
from wcacl_fast.workflows.trained_model import Names, TrainedModel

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
    "TrainConfig",
    "TrainingError",
    "load_experiment",
    "load_run",
    "train",
]

_Path = str | PathLike[str]


class Run:
    """A finished run. Get one from `train` or `load_run`. Its model is loaded at first use."""

    def __init__(
        self, path: Path, results: dict[str, Any], overrides: Sequence[str] = (), blend: str | None = None
    ) -> None:
        self.path, self.results = path, results
        self._overrides, self._blend = overrides, blend

    def evaluate(self, task: str | None = None, data: Any = None) -> dict[str, Any]:
        """On the run's dev rows, or for one task on `data`: a labelled file or `datasets.Dataset`."""
        return self._model.evaluate(task, data)

    def predict(self, data: Any, task: Names = None) -> Iterator[dict[str, Any]]:
        """An answer per row of a file or a `datasets.Dataset`, in order; for a list of tasks, by name."""
        return self._model.predict(task, data)

    def write_predictions(self, data: Any, out: _Path, task: Names = None, *, format: str = "jsonl") -> None:
        """As `wcacl predict --out`. The other formats are "squad" and "glue"."""
        write_predictions(self._model, task, data, Path(out), format)

    def export(self, out: _Path, task: Names = None, *, format: str = "transformers") -> None:
        """As `wcacl export`. The other format is "onnx"."""
        export(self._model, task, Path(out), format)

    @cached_property
    def _model(self) -> TrainedModel:
        return open_run(self.path, self._overrides, self._blend)


def load_experiment(path: _Path, overrides: Sequence[str] = ()) -> Experiment:
    """`overrides` are written as for `--set`, such as "train.lr=1e-4"."""
    return file.load_experiment(Path(path), overrides)


def load_run(path: _Path, overrides: Sequence[str] = (), *, blend: str | None = None) -> Run:
    """`overrides` are written as for `--set`. `blend`, for a run of experts, is "soft" or "hard"."""
    return Run(Path(path), RunFolder(Path(path)).results(), overrides, blend)


def train(
    experiment: Experiment,
    out: _Path,
    *,
    data: Mapping[str, Mapping[str, Any]] | None = None,
    ds_config: _Path | None = None,
    resume: bool = False,
) -> Run:
    """As `wcacl train`. Under a launcher, every rank calls it.

    `data` holds `datasets.Dataset`s by task and split (`train`, `dev`, `test`), for tasks whose `train` is
    `IN_MEMORY`. Progress goes to the logger "wcacl_fast".
    """
    names = [task.name for task in experiment.tasks]
    for name, splits in (data or {}).items():
        if name not in names:
            raise InputError(f"data: the experiment has no task {name!r}. {suggest(name, names)}")
        if not isinstance(splits, Mapping):
            raise InputError(f'data[{name!r}] should name its splits: write {{"train": dataset}}.')
    data = {name: {split: _kept(rows) for split, rows in own.items()} for name, own in (data or {}).items()}
    tasks = [task.replace(**dict.fromkeys(data.get(task.name, ()), IN_MEMORY)) for task in experiment.task]
    experiment = file.overridden(experiment.replace(task=tasks))
    with _as_a_guest(), join(deepspeed=ds_config is not None) as ranks:
        deepspeed = None if ds_config is None else Path(ds_config)
        return Run(Path(out), training.train(experiment, Path(out), ranks, deepspeed, resume, data))


def _kept(rows: Any) -> Any:
    """Training reads its data more than once."""
    return list(rows) if isinstance(rows, Iterator) else rows


@contextmanager
def _as_a_guest() -> Iterator[None]:
    """Training seeds PyTorch's generators, and ranks share out the threads. The caller gets both back."""
    threads, gpus = (
        torch.get_num_threads(),
        [torch.cuda.current_device()] if torch.cuda.is_initialized() else [],
    )
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        torch.set_num_threads(threads)
