"""Builds an experiment's strategy, which knows tasks by number, from settings that know them by name."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from wcacl_fast.config import Experiment
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.sampling import Strategy, make_strategy, strategy_options
from wcacl_fast.sampling.custom import Custom, TaskProgress, Weigh
from wcacl_fast.tasks import Task


def strategy_for(experiment: Experiment, tasks: Sequence[Task], weigh: Weigh | None = None) -> Strategy:
    """`weigh`, a user's function, takes the place of the one that the experiment names."""
    priors = [task.kind.prior_loss(task.train) for task in tasks]
    weights = [task.config.weight for task in tasks]
    if weigh:
        progress = {
            task.name: TaskProgress(len(task.train), 0, prior, prior)
            for task, prior in zip(tasks, priors, strict=True)
        }
        return Custom(weigh, progress, experiment.seed, weights)
    name = experiment.meta.distribution if experiment.meta else experiment.sampler.strategy
    sampler, names, wanted = experiment.sampler, [task.name for task in tasks], strategy_options(name)
    options = sampler.model_dump() | {
        "seed": experiment.seed,
        "epochs": experiment.train.epochs,
        "task_names": names,
        "task_weights": weights,
        "initial_losses": priors,
    }
    if "probabilities" in wanted:
        options["probabilities"] = _in_order(sampler.probabilities or {}, names)
    if "log" in wanted:
        options["log"] = _read_log(sampler.log, names)
    sizes = [len(task.train) for task in tasks]
    return make_strategy(name, sizes, **{key: options[key] for key in wanted & set(options)})


def _in_order(probabilities: Mapping[str, float], names: list[str]) -> list[float]:
    for name in probabilities:
        if name not in names:
            raise InputError(f"sampler.probabilities: there is no task {name!r}. {suggest(name, names)}")
    for name in names:
        if name not in probabilities:
            raise InputError(
                f"sampler.probabilities lacks task {name!r}. Give every task's chance, if only 0."
            )
    return [probabilities[name] for name in names]


def _read_log(run: str | None, names: list[str]) -> list[tuple[int, float]]:
    """Each task's mean loss on each line of a run's metrics, where it has one."""
    remedy = "Name the folder of a finished run of the same tasks with the strategy `uniform`."
    if run is None:
        raise InputError(f"sampler.log is missing, and the strategy `counterfactual` needs it. {remedy}")
    path, log = Path(run, "metrics.jsonl"), []
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"sampler.log: {path}: {error.strerror}. {remedy}") from error
    for number, line in enumerate(lines, 1):
        try:
            tasks = json.loads(line).get("tasks", {})
            losses = [tasks.get(name, {}).get("loss") for name in names]
            log += [(task, float(loss)) for task, loss in enumerate(losses) if loss is not None]
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"sampler.log: {path}, line {number} is not a line of metrics. {remedy}"
            ) from error
    return log
