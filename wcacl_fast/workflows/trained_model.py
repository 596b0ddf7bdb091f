"""A finished run, loaded to evaluate, to predict or to export."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from wcacl_fast import hardware
from wcacl_fast.config.file import overridden_task, task_of
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.data.locations import sources_of
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.data.sources import FileSource, Source
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.inference.network import Predictor
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.model.base import Base
from wcacl_fast.model.loading import load_base
from wcacl_fast.model.precision import lowered
from wcacl_fast.plan.reading import trained_task
from wcacl_fast.run.folder import Run
from wcacl_fast.tasks import head_name
from wcacl_fast.tasks.prediction import copied_columns, load_in_step, portions, require_no_text
from wcacl_fast.training.ranks import single

log = logging.getLogger(__name__)

Answer = dict[str, Any]
Names = str | Sequence[str] | None  # of tasks. None stands for the only one

_SECONDS_BETWEEN_NEWS = 30
LOADING = threading.RLock()  # `transformers` changes settings of the whole process while it loads


class TrainedModel:
    """Several threads may use one at once."""

    def __init__(self, path: Path, overrides: Sequence[str] = ()) -> None:
        self.folder, self.overrides = Run(path), overrides
        self.results = self.folder.results()
        if "tasks" not in self.results:
            raise InputError(f"{path} holds a comparison or a transfer, and no model. Name the run itself.")
        inherited = {record.config.name: record for record in self.folder.inherited()}
        self.experiment = self.folder.experiment(
            tuple(own for own in overrides if task_of(own) not in inherited)
        )
        self.records = {record.config.name: record for record in self.folder.task_records(self.experiment)}
        for name, record in inherited.items():
            self.records[name] = record._replace(config=overridden_task(record.config, overrides))
        self.configs = {name: record.config for name, record in self.records.items()}
        self.own_names = [task.name for task in self.experiment.tasks]
        # What a command takes when it is given no name. Only a frozen run vouches for the tasks it inherited.
        self.usual_names = list(self.records) if self.experiment.model.frozen else self.own_names
        self._trained: dict[str, TaskSpec] = {}

    @property
    def pretrained(self) -> Base:
        with LOADING:
            return self._pretrained

    @property
    def predictor(self) -> Predictor:
        with LOADING:
            return self._predictor

    @cached_property
    def sequencer(self) -> Sequencer:
        return Sequencer.of(self.pretrained.tokenizer)

    @cached_property
    def _pretrained(self) -> Base:
        return load_base(str(self.folder.model))

    @cached_property
    def _predictor(self) -> Predictor:
        return self.predictor_of(self.pretrained)

    def predictor_of(self, pretrained: Base) -> Predictor:
        """In the precision that [predict] asks for."""
        ranks, precision = single(), self.experiment.predict.precision
        if hardware.Machine.of(ranks.device).emulates(precision):
            faster = hardware.Machine.of(ranks.device).best_precision
            log.warning(
                'This hardware only emulates %s: predict.precision = "%s" is faster.', precision, faster
            )
        network = lowered(pretrained.network(), precision, pretrained.tokenizer, ranks.device)
        return Predictor.of(network, self.experiment.train, ranks)

    def own_files(self) -> list[Path]:
        """The files and folders that make up the run, and those that it learnt from."""
        sources = [source for config in self.configs.values() for source in sources_of(config, None).values()]
        return self.folder.entries() + [source.path for source in sources if isinstance(source, FileSource)]

    def task(self, name: str | None) -> TaskSpec:
        """The experiment's only task needs no name."""
        path, configs = self.folder.path, self.configs
        if name is None and len(self.own_names) > 1:
            raise InputError(f"{path} has several tasks: name one with --task. {suggest('', configs)}")
        if name is not None and name not in configs:
            raise InputError(f"{path} has no task {name!r}. {suggest(name, configs)}")
        name = name or self.own_names[0]
        if (trained := self._trained.get(name)) is None:
            trained = self._trained[name] = self._with_its_head(name)
        return trained

    def tasks(self, names: Names) -> list[TaskSpec]:
        if isinstance(names, str) or not names:
            return [self.task(names if isinstance(names, str) else None)]
        return [self.task(name) for name in dict.fromkeys(names)]

    def save_calibrations(self, tasks: dict[str, Any]) -> None:
        try:
            self.folder.save_calibrations(tasks)
        finally:
            self._trained = {}

    def predict(self, names: Names, data: Any, copy: Sequence[str] = ()) -> Iterator[Answer]:
        """An answer per row. For a list of names, it holds each task's under its name."""
        tasks = self.tasks(names)
        require_no_text(data)
        return self._rows(tasks, data, copy, by_name=bool(names) and not isinstance(names, str))

    def logits(self, examples: Examples, head: Head) -> np.ndarray:
        return self.predictor.logits(examples, head)

    def answers(self, tasks: Sequence[TaskSpec], chunks: Sequence[Examples]) -> list[list[Answer]]:
        """Each task's, to its own reading of the same rows."""
        logits = self.predictor.shared_logits(chunks, [task.head for task in tasks])
        return [task.answers(own, chunk) for task, own, chunk in zip(tasks, logits, chunks, strict=True)]

    def _with_its_head(self, name: str) -> TaskSpec:
        config, heads = self.configs[name], self.pretrained.known_heads
        if (head := head_name(config, heads)) not in heads:
            raise InputError(
                f"{self.folder.path} has no head {head!r}. Keep the `name` and `kind` that it was trained "
                "with."
            )
        return replace(
            trained_task(self.records[name], self.experiment, self.pretrained),
            calibration=self._calibration(name),
        )

    def _calibration(self, name: str) -> Calibration:
        stored = self.folder.calibrations().get(name, {})
        return Calibration(
            **{key.name: stored[key.name] for key in fields(Calibration) if key.name in stored}
        )

    def _rows(
        self, tasks: Sequence[TaskSpec], data: Any, copy: Sequence[str], by_name: bool
    ) -> Iterator[Answer]:
        tally, names = _Tally(names=[task.name for task in tasks]), [task.name for task in tasks]
        for sources in portions(tasks, data):
            rows = (
                dict(zip(names, own, strict=True)) if by_name else own[0]
                for chunks in load_in_step(tasks, sources, self.sequencer)
                for own in zip(*self.answers(tasks, tally.counted(chunks)), strict=True)
            )
            yield from _with_copies(rows, tasks[0], sources[0], copy) if copy else rows
        tally.report()


def _with_copies(
    rows: Iterator[Answer], task: TaskSpec, source: Source, copy: Sequence[str]
) -> Iterator[Answer]:
    for copies, row in zip(copied_columns(task, source, copy), rows, strict=True):
        if clash := next((name for name in copies if name in row and name != "id"), None):
            raise InputError(
                f"the column {clash!r} cannot be copied, since answers have a key of that name. Rename it."
            )
        yield copies | row | copies  # first in order, and in place of a question's own id


class _Tally:
    """Tells of progress, and in the end of the rows that were cut."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._rows, self._told, self._cut = names, 0, time.monotonic(), Counter[str]()

    def counted(self, chunks: Sequence[Examples]) -> Sequence[Examples]:
        if time.monotonic() - self._told > _SECONDS_BETWEEN_NEWS:
            self._told = time.monotonic()
            log.info("Answered %s rows", f"{self._rows:,}")
        self._rows += chunks[0].n_rows
        for name, chunk in zip(self._names, chunks, strict=True):
            self._cut[name] += chunk.n_truncated
        return chunks

    def report(self) -> None:
        for name, rows in (+self._cut).items():
            log.warning(
                "task %r: %s rows were cut to fit its `max_length`.", name, f"{rows:,} of {self._rows:,}"
            )
