"""A finished run, loaded to evaluate, to predict or to export."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from math import isclose, nan
from pathlib import Path
from typing import Any

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.data.memory import is_path
from wcacl_fast.data.sources import FileSource
from wcacl_fast.engine import hardware
from wcacl_fast.engine.evaluation import evaluate
from wcacl_fast.engine.predictor import Predictor
from wcacl_fast.engine.ranks import single
from wcacl_fast.engine.run.folder import Results, RunFolder
from wcacl_fast.engine.start import max_length_of
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.model.loading import load_pretrained
from wcacl_fast.model.precision import lowered
from wcacl_fast.model.pretrained import Pretrained
from wcacl_fast.tasks import (
    Task,
    Trained,
    head_name,
    leaks_of_held_out,
    load_for_evaluation,
    load_tasks,
)
from wcacl_fast.tasks.appraisal import APPRAISAL
from wcacl_fast.tasks.locations import sources_of
from wcacl_fast.tasks.prediction import load_in_step, portions, require_no_text

log = logging.getLogger(__name__)

Answer = dict[str, Any]
Names = str | Sequence[str] | None  # of tasks. None stands for the only one

_SECONDS_BETWEEN_NEWS = 30


class TrainedModel:
    def __init__(self, path: Path, overrides: Sequence[str] = ()) -> None:
        self.folder, self.overrides = RunFolder(path), overrides
        self.results = self.folder.results()
        if "tasks" not in self.results:
            raise InputError(f"{path} holds a comparison or a transfer, and no model. Name the run itself.")
        self.experiment = self.folder.experiment(tuple(overrides))
        self.configs = {task.name: task for task in self.experiment.tasks}
        self._trained: dict[str, Trained] = {}

    @cached_property
    def pretrained(self) -> Pretrained:
        return load_pretrained(str(self.folder.model))

    @cached_property
    def predictor(self) -> Predictor:
        return self.predictor_of(self.pretrained)

    def predictor_of(self, pretrained: Pretrained) -> Predictor:
        """In the precision that [predict] asks for."""
        ranks, precision = single(), self.experiment.predict.precision
        if hardware.emulates(precision, ranks.device):
            faster = hardware.best_precision(ranks.device)
            log.warning(
                'This hardware only emulates %s: predict.precision = "%s" is faster.', precision, faster
            )
        network = lowered(pretrained.network(), precision, pretrained.tokenizer, ranks.device)
        return Predictor.of(network, self.experiment.train, ranks)

    def own_files(self) -> list[Path]:
        """The files and folders that make up the run, and those that it learnt from."""
        folder = self.folder
        entries = [folder.model, folder.checkpoints, folder.metrics, folder.experiment_file]
        entries += [folder.results_file, folder.path / "run.json", folder.path / "report.html"]
        sources = [source for config in self.configs.values() for source in sources_of(config, None).values()]
        return entries + [source.path for source in sources if isinstance(source, FileSource)]

    def task(self, name: str | None) -> Trained:
        """The only task needs no name."""
        path, configs = self.folder.path, self.configs
        if name is None and len(configs) > 1:
            raise InputError(f"{path} has several tasks: name one with --task. {suggest('', configs)}")
        if name is not None and name not in configs:
            raise InputError(f"{path} has no task {name!r}. {suggest(name, configs)}")
        name = name or next(iter(configs))
        if name not in self._trained:
            self._trained[name] = self._with_its_head(configs[name])
        return self._trained[name]

    def _with_its_head(self, config: TaskConfig) -> Trained:
        path, heads = self.folder.path, self.pretrained.known_heads
        if (head := head_name(config, heads)) not in heads:
            raise InputError(
                f"{path} has no head {head!r}. Keep the `name` and `kind` that it was trained with."
            )
        max_length = max_length_of(config, self.experiment, self.pretrained.encoder.max_length)
        return Trained(config, self.pretrained.tokenizer, max_length, heads[head])

    def tasks(self, names: Names) -> list[Trained]:
        if isinstance(names, str) or not names:
            return [self.task(names if isinstance(names, str) else None)]
        return [self.task(name) for name in dict.fromkeys(names)]

    def evaluate(self, task: str | None = None, data: Any = None) -> Results:
        """On the run's own dev rows, or for one task on all rows of a file or of data in memory."""
        if data is None:
            tasks = self._with_own_dev_rows(self.tasks(task or list(self.configs)))
        elif is_path(data):
            tasks = [load_for_evaluation(self.task(task), path=str(data))]
        else:
            own = self.task(task)
            own = replace(own, config=own.config.replace(test=None))
            tasks = [load_for_evaluation(own, in_memory={"dev": data})]
        scores = evaluate(self.logits, tasks, self.experiment.train.eval_rows if data is None else None)
        trained = self.results["tasks"]
        scores["tasks"] = {
            name: _updated(trained.get(name, {}), new, data is None) for name, new in scores["tasks"].items()
        }
        if data is None and "best_step" in self.results["train"]:
            scores["chosen_on"] = "dev"
        return {"format": self.results["format"], **scores, "train": self.results["train"]}

    def predict(self, names: Names, data: Any) -> Iterator[Answer]:
        """An answer per row. For a list of names, it holds each task's under its name."""
        tasks = self.tasks(names)
        require_no_text(data)
        rows, keys = self._rows(tasks, data), [task.config.name for task in tasks]
        if isinstance(names, str) or not names:
            return (answer for (answer,) in rows)
        return (dict(zip(keys, answers, strict=True)) for answers in rows)

    def logits(self, examples: Examples, head: Head) -> np.ndarray:
        return self.predictor.logits(examples, head)

    def answers(self, tasks: Sequence[Trained], chunks: Sequence[Examples]) -> list[list[Answer]]:
        """Each task's, to its own reading of the same rows."""
        logits = self.predictor.shared_logits(chunks, [task.head for task in tasks])
        return [
            task.kind.predictions(own, chunk, task.head)
            for task, own, chunk in zip(tasks, logits, chunks, strict=True)
        ]

    def _with_own_dev_rows(self, trained: Sequence[Trained]) -> list[Task]:
        remembered = self.folder.held_out()
        tasks = [load_for_evaluation(own, held_out=remembered.get(own.config.name)) for own in trained]
        if guessed := [task for task in tasks if task.held_out is not None and task.name not in remembered]:
            self._warn_of_guessed_splits(guessed)
        return tasks

    def _warn_of_guessed_splits(self, guessed: Sequence[Task]) -> None:
        """The run has no record of their held-out rows, so their files were divided again."""
        for task in guessed:
            if task.fingerprint != self.folder.fingerprint(task.name):
                log.warning(
                    "task %r: this run did not record which rows it held out, and its data or settings have "
                    "changed. It may have trained on the rows that are scored. Give other rows with --data.",
                    task.name,
                )
        everyone = self.tasks(list(self.configs))
        configs, lengths = [own.config for own in everyone], [own.max_length for own in everyone]
        tokenizer, heads = self.pretrained.tokenizer, self.pretrained.known_heads
        with suppress(InputError):  # another task's training file may be gone
            guessed = load_tasks(configs, tokenizer, lengths, heads, as_in_format_1=True)
        for warning in leaks_of_held_out(guessed):
            log.warning("%s", warning)

    def _rows(self, tasks: Sequence[Trained], data: Any) -> Iterator[tuple[Answer, ...]]:
        done, told, cut = 0, time.monotonic(), Counter[str]()
        for chunks in (each for sources in portions(tasks, data) for each in load_in_step(tasks, sources)):
            yield from zip(*self.answers(tasks, chunks), strict=True)
            done += chunks[0].n_rows
            for task, chunk in zip(tasks, chunks, strict=True):
                cut[task.config.name] += chunk.n_truncated
            if time.monotonic() - told > _SECONDS_BETWEEN_NEWS:
                told = time.monotonic()
                log.info("Answered %s rows", f"{done:,}")
        for name, rows in (+cut).items():
            log.warning("task %r: %s rows were cut to fit its `max_length`.", name, f"{rows:,} of {done:,}")


def _updated(stored: Results, new: Results, is_on_own_rows: bool) -> Results:
    """A task's results with a new score. Intervals and baselines hold only for their own."""
    same = is_on_own_rows and all(
        isclose(stored.get(key, nan), new[key], abs_tol=0.01) for key in ("score", "examples")
    )
    return {key: value for key, value in stored.items() if same or key not in APPRAISAL} | new
