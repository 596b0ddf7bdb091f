"""An ONNX export, opened to answer rows."""

import logging
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from wcacl_fast.errors import InputError, suggest
from wcacl_fast.inference.answers import answers, with_top
from wcacl_fast.inference.model import Answer
from wcacl_fast.inference.onnx import OnnxModel
from wcacl_fast.inference.unlabelled import require_no_text
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.serving.metadata import Metadata
from wcacl_fast.terms import listed

log = logging.getLogger(__name__)

Names = str | Sequence[str] | None  # of tasks. None stands for the only one


def load(path: str | PathLike[str], *, threads: int | None = None) -> "Export":
    """Opens a file of `wcacl export --format onnx`. By default it computes on all cores of the process."""
    return Export(Path(path), threads)


class Export:
    """Get one from `load`. Several threads may use it at once."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        self.path, self.model = path, OnnxModel(path, threads)
        metadata = Metadata(self.model.metadata, path)
        self.sequencer = metadata.sequencer(self.model.takes_types)
        self._tasks, self._as_pairs = metadata.tasks(), metadata.possible_pairs()
        self.names = list(self._tasks)
        if self._as_pairs:
            log.warning(
                "%s is of an earlier release, and does not say which tasks read two texts. Give those a "
                "pair in each row, or export the run again.",
                path,
            )

    def predict(
        self, rows: Any, task: Names = None, *, copy: str | Sequence[str] = (), top: int | None = None
    ) -> list[Answer]:
        """Gives the answers of `Run.predict`, and takes the same arguments."""
        return list(self.stream(task, rows, listed(copy), top))

    def stream(
        self, names: Names, rows: Any, copy: Sequence[str] = (), top: int | None = None
    ) -> Iterator[Answer]:
        tasks, by_name = self.suited_to(rows, self.tasks(names)), bool(names) and not isinstance(names, str)
        require_no_text(rows)
        return answers(self.model, with_top(tasks, top), self.sequencer, rows, copy, by_name)

    def suited_to(self, rows: Any, tasks: list[TaskSpec]) -> list[TaskSpec]:
        """Where an export names no columns, only the rows say whether its tasks read pairs."""
        if self._as_pairs and _opens_with_a_pair(rows):
            return [self._as_pairs.get(each.name, each) for each in tasks]
        return tasks

    def task(self, name: str | None) -> TaskSpec:
        """The only task needs no name."""
        if name is None and len(self.names) > 1:
            raise InputError(f"{self.path} has several tasks: name one. {suggest('', self.names)}")
        if name is not None and name not in self._tasks:
            raise InputError(f"{self.path} has no task {name!r}. {suggest(name, self.names)}")
        return self._tasks[name or self.names[0]]

    def tasks(self, names: Names) -> list[TaskSpec]:
        if isinstance(names, str) or not names:
            return [self.task(names if isinstance(names, str) else None)]
        return [self.task(name) for name in dict.fromkeys(names)]


def _opens_with_a_pair(rows: Any) -> bool:
    first = rows[0] if isinstance(rows, list | tuple) and rows else None
    return isinstance(first, list | tuple) and len(first) == 2
