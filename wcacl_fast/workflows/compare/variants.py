"""The rows of a comparison, and how each is run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, get_args

from wcacl_fast.config import Experiment, SamplerConfig, TrainConfig, TransferConfig
from wcacl_fast.config.file import overridden
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.fitting import make_plan
from wcacl_fast.plan.plan import Plan
from wcacl_fast.plan.reading import read_tasks
from wcacl_fast.run.folder import Results, Run
from wcacl_fast.run.parts import folder_name
from wcacl_fast.scoring.evaluation import summarise
from wcacl_fast.tasks import head_name
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.schedule import count_steps
from wcacl_fast.training.strategy import strategy_for
from wcacl_fast.workflows.parts import fit_part
from wcacl_fast.workflows.transfer import require_heads, transfer

_SINGLE_TASK = "single-task"
_STRATEGIES = (*get_args(SamplerConfig.model_fields["strategy"].annotation), _SINGLE_TASK)

Outcome = dict[str, Any]  # one seed's scores, with `steps`, `seconds`, `runs` and perhaps `transfer`


@dataclass(frozen=True)
class Variant:
    name: str
    experiment: Experiment
    model_per_task: bool = False

    def within(self, seconds: float, fixed_steps: int | None) -> "Variant":
        """Its runs keep their own time, unless the comparison has already fixed their steps."""
        experiment, table = self.experiment, "meta" if self.experiment.meta else "train"
        if fixed_steps:
            return replace(self, experiment=overridden(experiment, [f"{table}.steps={fixed_steps}"]))
        train = experiment.train.replace(minutes=seconds / 60, steps=None)
        return replace(self, experiment=experiment.replace(train=train))

    @property
    def needs_a_log(self) -> bool:
        return self.experiment.sampler.strategy == "counterfactual" and not self.experiment.sampler.log


def variants_of(experiment: Experiment, strategies: str | None, vary: Sequence[str]) -> list[Variant]:
    """Every strategy with every combination of values. A strategy may carry settings, as in
    `worst-case:phi=1`."""
    named = [strategy.strip() for strategy in (strategies or "").split(",") if strategy.strip()]
    if not (named or vary):
        raise InputError("There is nothing to compare. Add --strategies A,B or --vary KEY=1,2.")
    choices = [_settings(each) for each in vary]
    keys = Counter(values[0].partition("=")[0] for values in choices)
    if repeated := [key for key, count in keys.items() if count > 1]:
        raise InputError(f"--vary names {repeated[0]} twice. Give all its values in one, parted by commas.")
    variants = [
        _variant(experiment, strategy, varied) for strategy in named or [""] for varied in product(*choices)
    ]
    if repeated := [name for name, count in Counter(v.name for v in variants).items() if count > 1]:
        raise InputError(f"{repeated[0]!r} is named twice. Name it once.")
    return variants


def _settings(vary: str) -> list[str]:
    key, equals, values = vary.partition("=")
    if not (equals and values):
        raise InputError(f"--vary {vary}: write it as KEY=VALUE,VALUE, such as sampler.phi=0,0.5,1.")
    return [f"{key.strip()}={value.strip()}" for value in values.split(",")]


def _variant(experiment: Experiment, described: str, varied: Sequence[str]) -> Variant:
    strategy, *settings = described.split(":")
    overrides = [
        setting if "." in setting.partition("=")[0] else f"sampler.{setting}" for setting in settings
    ]
    if strategy:
        if strategy not in _STRATEGIES:
            raise InputError(
                f"--strategies: there is no strategy {strategy!r}. {suggest(strategy, _STRATEGIES)}"
            )
        key = "meta.distribution" if experiment.meta else "sampler.strategy"
        overrides.insert(0, f'{key}="{"uniform" if strategy == _SINGLE_TASK else strategy}"')
    name = ":".join(filter(None, (described, *varied)))
    return Variant(name, overridden(experiment, [*overrides, *varied]), strategy == _SINGLE_TASK)


def require_runnable(variants: Sequence[Variant], plan: Plan, targets: Experiment | None) -> None:
    """Finds now what would otherwise stop the comparison after hours."""
    for variant in variants:
        if variant.model_per_task and variant.experiment.meta:
            raise InputError(f"--strategies: {_SINGLE_TASK} has no meaning under [meta]. Leave it out.")
        if not variant.needs_a_log:
            strategy_for(variant.experiment, plan.tasks)
    if targets:
        _require_transferable(plan, targets, any(variant.model_per_task for variant in variants))


def _require_transferable(plan: Plan, targets: Experiment, model_per_task: bool) -> None:
    heads = plan.base.known_heads | {task.head.name: task.head for task in plan.tasks}  # of a finished run
    tasks = read_tasks(targets, plan.base, plan.conventions, heads)
    require_heads(tasks, heads, targets.transfer or TransferConfig())
    lenders = Counter(task.head.name for task in plan.tasks)
    for task in tasks:
        if model_per_task and lenders[task.head.name] != 1:
            raise InputError(
                f"--transfer: {task.name!r} does not borrow the head of exactly one task, so {_SINGLE_TASK} "
                f"has no model to start it from. Give it a `head`, or leave it or {_SINGLE_TASK} out."
            )


def run_variant(
    variant: Variant, seed: int, out: Path, ds_config: Path | None, targets: Experiment | None, ranks: Ranks
) -> Outcome:
    def planned(experiment: Experiment, home: Path, first: Path) -> Plan:
        """A new seed keeps what was decided for the first, and all divide rows as the comparison does."""
        begun = Run(home).decisions(ranks)
        begun = begun if begun.settings else Run(first).decisions(ranks)
        conventions = Run(out).decisions(ranks).conventions
        return make_plan(experiment, ranks, ds_config, begun._replace(conventions=conventions))

    experiment, row = variant.experiment.replace(seed=seed), out / folder_name(variant.name)
    home, first = row / f"seed-{seed}", row / f"seed-{variant.experiment.seed}"
    if variant.needs_a_log:
        logged = Path(f"{home}-log").resolve()
        fit_part(logged, planned(_logging(experiment), logged, Path(f"{first}-log")), ranks)
        experiment = experiment.replace(sampler=experiment.sampler.replace(log=str(logged)))
    if variant.model_per_task:  # none of its runs has the plan of all tasks, but the comparison may
        plan = planned(experiment, home, out if variant.name == _SINGLE_TASK else first)
        runs = _fit_each_task(plan, home, ranks, experiment.train)
    else:
        plan = planned(experiment, home, first)
        runs = {home: fit_part(home, plan, ranks)}
    outcome: Outcome = _merged(list(runs.values())) | {"runs": [str(run.relative_to(out)) for run in runs]}
    if targets:
        outcome["transfer"] = {}
        for run, results in runs.items():
            served = _served_by(results, plan, targets) if variant.model_per_task else targets
            if served.tasks:
                transferred = transfer(served, run / "transfer", ranks, ds_config, resume=True, run=run)
                for fraction, scores in transferred["settings"].items():
                    outcome["transfer"].setdefault(fraction, {}).update(scores["tasks"])
    return outcome


def _served_by(run: Results, plan: Plan, targets: Experiment) -> Experiment:
    """Keeps the targets that use a head which this run has trained."""
    heads = {task.name: task.head.name for task in plan.tasks}
    trained = {heads[name] for name in run["tasks"]}
    tasks = [task for task in targets.tasks if head_name(task, set(heads.values())) in trained]
    return targets.replace(glue=None, task=tasks)


def _logging(experiment: Experiment) -> Experiment:
    """Describes the run whose losses `counterfactual` is fitted to. Its scores are not needed."""
    train = experiment.train.replace(log_every=1, eval_every=0, eval_rows=16, keep_best=None, patience=None)
    return experiment.replace(train=train, sampler=SamplerConfig(strategy="uniform"))


def _fit_each_task(plan: Plan, home: Path, ranks: Ranks, asked: TrainConfig) -> dict[Path, Results]:
    """Steps or time are shared out by size, so each model makes as many passes as under `proportional`."""
    settings, runs = plan.settings, {}
    steps, rows = count_steps(settings.train, plan.tasks), sum(len(task.train) for task in plan.tasks)
    for task in plan.tasks:
        train = settings.train.replace(keep_best=settings.train.keep_best and "average")
        if asked.minutes and asked.is_timed:
            train = train.replace(minutes=asked.minutes * len(task.train) / rows, steps=None)
        else:
            train = train.replace(steps=steps and max(round(steps * len(task.train) / rows), 1))
        alone = settings.replace(train=train, glue=None, task=[task.config])
        out = home / folder_name(task.name)
        runs[out] = fit_part(out, replace(plan, settings=alone, tasks=[task]), ranks)
    return runs


def _merged(runs: Sequence[Results]) -> Outcome:
    totals = {key: sum(run["train"][key] for run in runs) for key in ("steps", "seconds")}
    tasks = {
        name: task | {"share": task["share"] * run["train"]["steps"] / (totals["steps"] or 1)}
        for run in runs
        for name, task in run["tasks"].items()
    }
    return summarise(tasks) | totals
