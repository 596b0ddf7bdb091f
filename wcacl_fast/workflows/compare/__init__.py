"""`wcacl compare`: strategies or settings, each with several seeds, in one table."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from wcacl_fast.config import Experiment
from wcacl_fast.errors import InputError
from wcacl_fast.fitting import make_plan
from wcacl_fast.plan.rules import with_values_of
from wcacl_fast.run import migrate
from wcacl_fast.run.folder import Results, Run, on_first_rank
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.workflows.compare.summary import summarise
from wcacl_fast.workflows.compare.variants import require_runnable, run_variant, variants_of
from wcacl_fast.workflows.jobs import run_jobs
from wcacl_fast.workflows.parts import claimed, finish


@dataclass(frozen=True)
class Comparison:
    strategies: str | None = None  # such as "uniform,worst-case:phi=1"
    vary: Sequence[str] = ()  # each such as "sampler.phi=0,0.5,1"
    seeds: int = 3
    seconds: float | None = None  # of training per run, in place of equal steps
    transfer: Experiment | None = None
    jobs: int = 1


def compare(
    experiment: Experiment, out: Path, ranks: Ranks, ds_config: Path | None, resume: bool, asked: Comparison
) -> Results:
    """With `resume`, a finished comparison may gain strategies and seeds."""
    run, targets = Run(out), asked.transfer
    if (begun := run.decisions(ranks)).settings:  # what it gains has the recipe of the rest
        experiment = with_values_of(begun.settings, ["train.recipe"], experiment)
    if targets:
        targets = with_values_of(_first_transfer(out, ranks) or experiment, ["train.recipe"], targets)
    with ranks.together():
        if asked.jobs > 1 and ranks.size > 1:
            raise InputError("--jobs runs one process per job. Start it without a launcher, or leave it out.")
        variants = variants_of(experiment, asked.strategies, asked.vary)
    plan = make_plan(experiment, ranks, ds_config, begun)
    with ranks.together():
        require_runnable(variants, plan, targets)
    with claimed(run, plan, ranks, resume, command="compare", seconds=asked.seconds):
        if asked.seconds:
            fixed = on_first_rank(ranks, lambda: migrate.fixed_steps(out))
            variants = [variant.within(asked.seconds, fixed.get(variant.name)) for variant in variants]
        jobs = {
            f"{variant.name}, seed {seed}": partial(run_variant, variant, seed, out, ds_config, targets)
            for seed in range(experiment.seed, experiment.seed + asked.seeds)
            for variant in variants
        }
        outcomes = run_jobs(jobs, asked.jobs, ranks, ds_config is not None)
        by_variant = {
            variant.name: outcomes[place :: len(variants)] for place, variant in enumerate(variants)
        }
        return finish(run, ranks, summarise(by_variant))


def _first_transfer(out: Path, ranks: Ranks) -> Experiment | None:
    """Finds the settings of a transfer that the comparison has begun, since one table averages all."""
    found = on_first_rank(ranks, lambda: min(map(str, out.glob("*/seed-*/**/transfer")), default=None))
    return Run(Path(found)).decisions(ranks).settings if found else None
