"""The rows of a comparison, and how each is run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, get_args

from wcacl_fast.config import Experiment, SamplerConfig, TransferConfig
from wcacl_fast.config.file import overridden
from wcacl_fast.engine.preparation import prepare
from wcacl_fast.engine.prepared import Prepared
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.run.folder import Results
from wcacl_fast.scoring.evaluation import summarise
from wcacl_fast.tasks import head_name
from wcacl_fast.training.course import count_steps
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.strategy import strategy_for
from wcacl_fast.workflows.parts import fit_part, folder_name
from wcacl_fast.workflows.transfer import require_heads, transfer

_SINGLE_TASK = "single-task"
_STRATEGIES = (*get_args(SamplerConfig.model_fields["strategy"].annotation), _SINGLE_TASK)
_PROBE = 0.1  # of a run's time, spent on measuring its speed

Outcome = dict[str, Any]  # one seed's scores, with `steps`, `seconds`, `runs` and perhaps `transfer`


@dataclass(frozen=True)
class Variant:
    name: str
    experiment: Experiment
    model_per_task: bool = False

    def with_steps(self, steps: int) -> "Variant":
        key = "meta" if self.experiment.meta else "train"
        return replace(self, experiment=overridden(self.experiment, [f"{key}.steps={steps}"]))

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
    if repeated := [
        key for key, count in Counter(own[0].partition("=")[0] for own in choices).items() if count > 1
    ]:
        raise InputError(f"--vary names {repeated[0]} twice. Give all its values in one, parted by commas.")
    variants = [
        _variant(experiment, strategy, own) for strategy in named or [""] for own in product(*choices)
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


def require_runnable(variants: Sequence[Variant], prepared: Prepared, targets: Experiment | None) -> None:
    """Finds now what would otherwise stop the comparison after hours."""
    for variant in variants:
        if variant.model_per_task and variant.experiment.meta:
            raise InputError(f"--strategies: {_SINGLE_TASK} has no meaning under [meta]. Leave it out.")
        if not variant.needs_a_log:
            strategy_for(variant.experiment, prepared.tasks)
    if targets:
        _require_transferable(prepared, targets, any(variant.model_per_task for variant in variants))


def _require_transferable(prepared: Prepared, targets: Experiment, model_per_task: bool) -> None:
    tasks, heads = prepared.targets(targets)
    require_heads(tasks, heads, targets.transfer or TransferConfig())
    lenders = Counter(task.head.name for task in prepared.tasks)
    for task in tasks:
        if model_per_task and lenders[task.head.name] != 1:
            raise InputError(
                f"--transfer: {task.name!r} does not borrow the head of exactly one task, so {_SINGLE_TASK} "
                f"has no model to start it from. Give it a `head`, or leave it or {_SINGLE_TASK} out."
            )


def count_steps_in(seconds: float, variant: Variant, ds_config: Path | None, ranks: Ranks) -> int:
    experiment = _logging(variant.experiment) if variant.needs_a_log else variant.experiment
    return prepare(experiment, ranks, ds_config).steps_in(seconds, _PROBE * seconds)


def run_variant(
    variant: Variant, seed: int, out: Path, ds_config: Path | None, targets: Experiment | None, ranks: Ranks
) -> Outcome:
    experiment, home = variant.experiment.replace(seed=seed), out / folder_name(variant.name) / f"seed-{seed}"
    if variant.needs_a_log:
        logged = home.with_name(f"{home.name}-log").resolve()
        fit_part(prepare(_logging(experiment), ranks, ds_config, out=out, is_part=True), logged)
        experiment = experiment.replace(sampler=experiment.sampler.replace(log=str(logged)))
    prepared = prepare(experiment, ranks, ds_config, out=out, is_part=True)
    runs = _fit_each_task(prepared, home) if variant.model_per_task else {home: fit_part(prepared, home)}
    outcome: Outcome = _merged(list(runs.values())) | {"runs": [str(run.relative_to(out)) for run in runs]}
    if targets:
        outcome["transfer"] = {}
        for run, results in runs.items():
            served = _served_by(results, prepared, targets) if variant.model_per_task else targets
            if served.tasks:
                transferred = transfer(served, run / "transfer", ranks, ds_config, resume=True, run=run)
                for fraction, scores in transferred["settings"].items():
                    outcome["transfer"].setdefault(fraction, {}).update(scores["tasks"])
    return outcome


def _served_by(run: Results, prepared: Prepared, targets: Experiment) -> Experiment:
    """The targets that use a head which this run has trained."""
    heads = {task.name: task.head.name for task in prepared.tasks}
    own = {heads[name] for name in run["tasks"]}
    tasks = [task for task in targets.tasks if head_name(task, set(heads.values())) in own]
    return targets.replace(glue=None, task=tasks)


def _logging(experiment: Experiment) -> Experiment:
    """The run whose losses `counterfactual` is fitted to. Its scores are not needed."""
    train = experiment.train.replace(log_every=1, eval_every=0, eval_rows=16, keep_best=None, patience=None)
    return experiment.replace(train=train, sampler=SamplerConfig(strategy="uniform"))


def _fit_each_task(prepared: Prepared, home: Path) -> dict[Path, Results]:
    """The steps are shared out by size, so each model makes as many passes as under `proportional`."""
    experiment, runs = prepared.experiment, {}
    steps, rows = (
        count_steps(experiment.train, prepared.tasks),
        sum(len(task.train) for task in prepared.tasks),
    )
    for task in prepared.tasks:
        train = experiment.train.replace(
            steps=steps and max(round(steps * len(task.train) / rows), 1),
            keep_best=experiment.train.keep_best and "average",
        )
        alone = experiment.replace(train=train, glue=None, task=[task.config])
        run = home / folder_name(task.name)
        runs[run] = fit_part(prepared.variant(alone, [task]), run)
    return runs


def _merged(runs: Sequence[Results]) -> Outcome:
    totals = {key: sum(run["train"][key] for run in runs) for key in ("steps", "seconds")}
    tasks = {
        name: task | {"share": task["share"] * run["train"]["steps"] / (totals["steps"] or 1)}
        for run in runs
        for name, task in run["tasks"].items()
    }
    return summarise(tasks) | totals
