"""A run of one task that is held in memory, so that it needs no folder and pickles whole."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from wcacl_fast.inference.model import Answer
from wcacl_fast.workflows.finished_run import FinishedRun


class PackedRun:
    """Its pickle holds the run's files, and no object of PyTorch. So later releases open it as any run."""

    def __init__(self, folder: Path) -> None:
        files = (path for path in folder.rglob("*") if path.is_file())
        self._files = {str(path.relative_to(folder)): path.read_bytes() for path in files}

    def __getstate__(self) -> dict[str, Any]:
        return {"_files": self._files}

    def unpack(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def predict(self, rows: Any) -> Iterator[Answer]:
        return self._opened.predict(None, rows)

    @cached_property
    def _opened(self) -> FinishedRun:
        with TemporaryDirectory() as folder:
            self.unpack(Path(folder))
            run = FinishedRun(Path(folder))
            run.predict(None, [])  # loads all that answers need, while the folder is there
        return run
