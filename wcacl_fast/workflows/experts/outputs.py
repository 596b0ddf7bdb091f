"""What the models of an unfinished `experts` run have computed, kept so that resuming need not repeat it."""

import shutil
from collections.abc import Callable
from zipfile import BadZipFile

import numpy as np

from wcacl_fast.files import atomically
from wcacl_fast.run.folder import Run
from wcacl_fast.training.ranks import Ranks

_FOLDER = "outputs-1"  # with the version of its format. What cannot be read is computed again


class KeptOutputs:
    def __init__(self, folder: Run, ranks: Ranks) -> None:
        self._run, self._ranks, self._path = folder, ranks, folder.path / _FOLDER

    def get(self, name: str, compute: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
        """Collective."""
        path, ranks = self._path / f"{name.replace(' ', '-')}.npz", self._ranks
        try:
            with np.load(path) as file:
                arrays = [file[key] for key in file.files]
        except (OSError, ValueError, EOFError, BadZipFile):
            arrays = None
        if not ranks.most(arrays is None):
            return arrays or []
        arrays = compute()
        with ranks.together(), self._run.writing():
            if ranks.leads:
                self._path.mkdir(exist_ok=True)
                with atomically(path) as draft, draft.open("wb") as out:
                    np.savez(out, *arrays)
        return arrays

    def drop(self) -> None:
        if self._ranks.leads:
            shutil.rmtree(self._path, ignore_errors=True)
