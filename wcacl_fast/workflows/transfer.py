"""`wcacl transfer`: a trained model on new data sets, as it is and after training on a few of their rows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from wcacl_fast.config import Experiment, SamplerConfig, TransferConfig
from wcacl_fast.data.examples import Head
from wcacl_fast.errors import InputError
from wcacl_fast.fitting import make_plan, trainer_for
from wcacl_fast.inference.network import NetworkModel
from wcacl_fast.plan.plan import Plan
from wcacl_fast.run.folder import Results, Run
from wcacl_fast.run.parts import Parts
from wcacl_fast.scoring.evaluation import evaluate
from wcacl_fast.tasks import Task
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.training.schedule import count_steps
from wcacl_fast.workflows.parts import claimed, finish, mean_and_std

log = logging.getLogger(__name__)

_LEAST_STEPS = 20

Trial = dict[str, Any]  # one task's scores after one sample of its rows


def transfer(
    experiment: Experiment, out: Path, ranks: Ranks, ds_config: Path | None, resume: bool, run: Path
) -> Results:
    """`run` takes the place of the experiment's encoder."""
    with ranks.together():
        Run(run).results()
    settings = experiment.transfer or TransferConfig()
    if not experiment.model.pretrained:
        log.warning("model.pretrained = false has no effect on a transfer, which starts from %s.", run)
    # Keys that are set are not the recipe's to choose. It would freeze the run, and count steps for all rows.
    model = experiment.model.replace(
        encoder=str(run.resolve()),
        revision=None,
        layers=None,
        pretrained=True,
        frozen=experiment.model.frozen,
    )
    train = experiment.train.replace(epochs=experiment.train.epochs)
    from_the_run = experiment.replace(model=model, train=train, transfer=settings, meta=None)
    folder = Run(out)
    plan = make_plan(from_the_run, ranks, ds_config, folder.decisions(ranks))
    with ranks.together():
        require_heads(plan.tasks, plan.base.known_heads, settings)
    tasks, parts = [replace(task, dev=task.test or task.dev) for task in plan.tasks], Parts(folder, ranks)

    def trials(task: Task, fraction: float) -> list[Trial]:
        """Each is written down as it ends, so that an interruption costs one at most. No model is kept."""
        return [
            parts.value(
                f"{task.name} {fraction:g} {repeat}", partial(_trial, plan, ranks, task, fraction, repeat)
            )
            for repeat in range(settings.repeats if fraction else 1)
        ]

    with claimed(folder, plan, ranks, resume, command="transfer") as results:
        if results:
            return results
        summaries = {
            f"{fraction:g}": _summary({task.name: trials(task, fraction) for task in tasks})
            for fraction in settings.fractions
        }
        return finish(folder, ranks, {"settings": summaries})


def require_heads(tasks: Sequence[Task], known: Mapping[str, Head], settings: TransferConfig) -> None:
    for task in tasks:
        if 0 in settings.fractions and known.get(task.head.name) != task.head:
            raise InputError(
                f"task {task.name!r} has no trained head for its labels, so it cannot be scored zero-shot. "
                f"Give it a `head` and a `label_map`, or take 0 out of transfer.fractions. "
                f"The run's heads: {list(known)}."
            )


def _trial(plan: Plan, ranks: Ranks, task: Task, fraction: float, repeat: int) -> Trial:
    train, seed = plan.settings.train, plan.settings.seed + repeat
    if fraction:
        task = task.with_fraction(fraction, seed)
        settings = plan.settings.replace(
            seed=seed,
            train=train.replace(steps=max(count_steps(train, [task]), _LEAST_STEPS)),
            sampler=SamplerConfig(strategy="uniform"),
        )
        trainer = trainer_for(replace(plan, settings=settings, tasks=[task]), ranks)
        trainer.run()
        model = trainer.loop.model()
    else:
        model = NetworkModel.of(plan.network(), ranks, train.max_tokens)
    scores = evaluate(model, [task], train.eval_rows)["tasks"][task.name]
    log.info("%s, %g%% of its rows: %.1f", task.name, 100 * fraction, scores["score"])
    return scores | {"train_rows": task.train.n_rows if fraction else 0}


def _summary(trials: dict[str, list[Trial]]) -> dict[str, Any]:
    tasks = {name: _over_repeats(repeats) for name, repeats in trials.items()}
    averages = [fmean(scores) for scores in zip(*(task["scores"] for task in tasks.values()), strict=True)]
    worst = min(task["score"] for task in tasks.values())
    return {"tasks": tasks, **mean_and_std(averages, "average"), "worst": worst}


def _over_repeats(repeats: Sequence[Trial]) -> dict[str, Any]:
    scores = [trial["score"] for trial in repeats]
    return mean_and_std(scores, "score") | {
        "scores": scores,
        "metrics": {
            name: fmean(trial["metrics"][name] for trial in repeats) for name in repeats[0]["metrics"]
        },
        "examples": repeats[0]["examples"],
        "train_rows": repeats[0]["train_rows"],
    }
