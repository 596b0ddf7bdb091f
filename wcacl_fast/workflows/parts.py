"""What the workflows share that are made of several runs."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from wcacl_fast.engine.prepared import Prepared
from wcacl_fast.run.folder import RESULTS_FORMAT, Results, Run
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.workflows.report import write_report


def claimed(
    prepared: Prepared, folder: Run, resume: bool, command: str, **inputs: Any
) -> AbstractContextManager[bool]:
    """Yields whether the folder is finished. An unfinished one is continued even without `resume`."""
    resume = resume or not prepared.ranks.everyones(folder.finished)[0]
    return prepared.claimed(folder, resume, command, **inputs)


def fit_part(prepared: Prepared, out: Path) -> Results:
    """Once finished it needs no checkpoints, and dozens of parts would fill a disk with them."""
    results = prepared.fit(out, resume=True)
    with prepared.ranks.together():
        if prepared.ranks.leads:
            Run(out).drop_checkpoints()
    ensure_report(Run(out), prepared.ranks)
    return results


def finish(folder: Run, ranks: Ranks, results: Mapping[str, Any]) -> Results:
    with ranks.together():
        if ranks.leads:
            folder.finish(dict(results))
            with folder.writing():
                write_report(folder.path)
    return {"format": RESULTS_FORMAT, **results}


def ensure_report(folder: Run, ranks: Ranks) -> None:
    with ranks.together(), folder.writing():
        if ranks.leads and not (folder.path / "report.html").exists():
            write_report(folder.path)


def folder_name(name: str) -> str:
    """Distinct names stay distinct, and none can point outside its parent."""
    return re.sub(r"[^\w=:.-]|^\.", lambda match: f"%{ord(match[0]):02X}", name).replace(":", "+")


def mean_and_std(values: Sequence[float], key: str, std_key: str = "std") -> dict[str, float | None]:
    return {key: fmean(values), std_key: stdev(values) if len(values) > 1 else None}
