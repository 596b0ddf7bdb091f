"""What the workflows share that are made of several runs."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from wcacl_fast.engine import training
from wcacl_fast.engine.ranks import Ranks
from wcacl_fast.engine.run.folder import RESULTS_FORMAT, Results, RunFolder
from wcacl_fast.engine.setup import Setup
from wcacl_fast.workflows.report import write_report


def claimed(
    setup: Setup, folder: RunFolder, resume: bool, command: str, **inputs: Any
) -> AbstractContextManager[bool]:
    """Yields whether the folder is finished. An unfinished one is continued even without `resume`."""
    resume = resume or not setup.ranks.everyones(folder.finished)[0]
    return training.claimed(setup, folder, resume, training.inputs_of(setup, command) | inputs)


def fit_part(setup: Setup, out: Path) -> Results:
    """Once finished it needs no checkpoints, and dozens of parts would fill a disk with them."""
    results = training.fit(setup, out, resume=True)
    with setup.ranks.together():
        if setup.ranks.leads:
            RunFolder(out).drop_checkpoints()
    ensure_report(RunFolder(out), setup.ranks)
    return results


def finish(folder: RunFolder, ranks: Ranks, results: Mapping[str, Any]) -> Results:
    with ranks.together():
        if ranks.leads:
            folder.finish(dict(results))
            with folder.writing():
                write_report(folder.path)
    return {"format": RESULTS_FORMAT, **results}


def ensure_report(folder: RunFolder, ranks: Ranks) -> None:
    with ranks.together(), folder.writing():
        if ranks.leads and not (folder.path / "report.html").exists():
            write_report(folder.path)


def folder_name(name: str) -> str:
    """Distinct names stay distinct, and none can point outside its parent."""
    return re.sub(r"[^\w=:.-]|^\.", lambda match: f"%{ord(match[0]):02X}", name).replace(":", "+")


def mean_and_std(values: Sequence[float], key: str, std_key: str = "std") -> dict[str, float | None]:
    return {key: fmean(values), std_key: stdev(values) if len(values) > 1 else None}
