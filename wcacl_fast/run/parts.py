"""The finished parts of a workflow, kept in its run until that is finished, so that resuming repeats none."""

import json
import re
import shutil
from collections.abc import Callable
from typing import Any
from zipfile import BadZipFile

import numpy as np

from wcacl_fast.files import atomically
from wcacl_fast.hardware.ranks import Ranks
from wcacl_fast.run import migrate
from wcacl_fast.run.folder import Run, on_first_rank

Arrays = list[np.ndarray]
Keep = Callable[[str, Callable[[], Arrays]], Arrays]  # `Parts.arrays`, or without a run `computed`


def computed(name: str, compute: Callable[[], Arrays]) -> Arrays:
    return compute()


class Parts:
    """Every rank makes the same calls. A part that one of them cannot read is computed again."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self._run, self._ranks, self._folder = run, ranks, run.parts

    def arrays(self, name: str, compute: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
        path, ranks = self._folder / f"{folder_name(name)}.npz", self._ranks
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
                self._folder.mkdir(exist_ok=True)
                with atomically(path) as draft, draft.open("wb") as out:
                    np.savez(out, *arrays)
        return arrays

    def value(self, name: str, compute: Callable[[], Any]) -> Any:
        """Keeps anything that is JSON."""
        if earlier := on_first_rank(self._ranks, lambda: migrate.finished_parts(self._run.path).get(name)):
            return earlier
        return json.loads(self.arrays(name, lambda: [np.array(json.dumps(compute()))])[0].item())

    def drop(self) -> None:
        if self._ranks.leads:
            shutil.rmtree(self._folder, ignore_errors=True)


def folder_name(name: str) -> str:
    """Distinct names stay distinct, and none can point outside its folder."""
    return re.sub(r"[^\w=:.-]|^\.", lambda match: f"%{ord(match[0]):02X}", name).replace(":", "+")
