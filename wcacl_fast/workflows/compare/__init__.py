"""`wcacl compare`: strategies or settings, each with several seeds, in one table."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from wcacl_fast.config import Experiment
from wcacl_fast.engine.preparation import prepare
from wcacl_fast.errors import InputError
from wcacl_fast.files import read_versioned, write_versioned
from wcacl_fast.run.folder import Results, Run
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.workflows.compare.summary import summarise
from wcacl_fast.workflows.compare.variants import (
    Variant,
    count_steps_in,
    require_runnable,
    run_variant,
    variants_of,
)
from wcacl_fast.workflows.jobs import Job, run_jobs
from wcacl_fast.workflows.parts import claimed, finish

_STEPS_FORMAT = 1


@dataclass(frozen=True)
class Plan:
    strategies: str | None = None  # such as "uniform,worst-case:phi=1"
    vary: Sequence[str] = ()  # each such as "sampler.phi=0,0.5,1"
    seeds: int = 3
    seconds: float | None = None  # of training per run, in place of equal steps
    transfer: Experiment | None = None
    jobs: int = 1


def compare(
    experiment: Experiment, out: Path, ranks: Ranks, ds_config: Path | None, resume: bool, plan: Plan
) -> Results:
    """With `resume`, a finished comparison may gain strategies and seeds."""
    with ranks.together():
        if plan.jobs > 1 and ranks.size > 1:
            raise InputError("--jobs runs one process per job. Start it without a launcher, or leave it out.")
        variants = variants_of(experiment, plan.strategies, plan.vary)
    prepared, folder = prepare(experiment, ranks, ds_config, out=out), Run(out)
    with ranks.together():
        require_runnable(variants, prepared, plan.transfer)
    with claimed(prepared, folder, resume, "compare", seconds=plan.seconds):
        if plan.seconds:
            variants = _fitted_into(plan, variants, folder, ranks, ds_config)
        jobs: dict[str, Job] = {
            f"{variant.name}, seed {seed}": partial(run_variant, variant, seed, out, ds_config, plan.transfer)
            for seed in range(experiment.seed, experiment.seed + plan.seeds)
            for variant in variants
        }
        outcomes = list(run_jobs(jobs, plan.jobs, ranks, ds_config is not None).values())
        by_variant = {
            variant.name: outcomes[place :: len(variants)] for place, variant in enumerate(variants)
        }
        return finish(folder, ranks, summarise(by_variant))


def _fitted_into(
    plan: Plan, variants: list[Variant], folder: Run, ranks: Ranks, ds_config: Path | None
) -> list[Variant]:
    """Schedules need the number of steps in advance, so each variant is timed first, once."""
    path = folder.path / "steps.json"
    with ranks.together():
        known = read_versioned(path, _STEPS_FORMAT)["steps"] if ranks.leads and path.exists() else {}
    steps = ranks.everyones(known)[0]
    probes: dict[str, Job] = {
        variant.name: partial(count_steps_in, plan.seconds or 0, variant, ds_config)
        for variant in variants
        if variant.name not in steps
    }
    if probes:
        steps |= run_jobs(probes, plan.jobs, ranks, ds_config is not None)
    with ranks.together(), folder.writing():
        if ranks.leads:
            write_versioned(path, _STEPS_FORMAT, {"steps": steps})
    return [variant.with_steps(steps[variant.name]) for variant in variants]
