"""What the workflows share that are made of several runs."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from wcacl_fast.fitting import fit_into
from wcacl_fast.fitting.stages import naming_the_limit_on_memory
from wcacl_fast.plan.exclusions import require_fit_for_several_runs
from wcacl_fast.plan.plan import Plan
from wcacl_fast.run.folder import Results, Run, on_first_rank
from wcacl_fast.run.parts import Parts
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.workflows.report import write_report


@contextmanager
def claimed(run: Run, plan: Plan, ranks: Ranks, resume: bool, **inputs: Any) -> Iterator[Results | None]:
    """Yields the folder's results if it is finished. An unfinished one is continued even without `resume`."""
    with ranks.together():
        require_fit_for_several_runs(plan)
    resume = resume or not on_first_rank(ranks, lambda: run.finished)
    with run.claimed(plan, ranks, resume, **inputs) as results, naming_the_limit_on_memory(ranks):
        yield results


def fit_part(out: Path, plan: Plan, ranks: Ranks) -> Results:
    """Once finished it needs no checkpoints, and dozens of parts would fill a disk with them."""
    results = fit_into(run := Run(out), plan, ranks, resume=True)
    on_first_rank(ranks, lambda: shutil.rmtree(run.checkpoints, ignore_errors=True))
    ensure_report(run, ranks)
    return results


def finish(run: Run, ranks: Ranks, results: Mapping[str, Any]) -> Results:
    stored = on_first_rank(ranks, lambda: run.finish(results))
    Parts(run, ranks).drop()
    ensure_report(run, ranks, afresh=True)
    return stored


def ensure_report(run: Run, ranks: Ranks, afresh: bool = False) -> None:
    with ranks.together(), run.writing():
        if ranks.leads and (afresh or not run.report_file.exists()):
            write_report(run.path)


def mean_and_std(values: Sequence[float], key: str, std_key: str = "std") -> dict[str, float | None]:
    return {key: fmean(values), std_key: stdev(values) if len(values) > 1 else None}
