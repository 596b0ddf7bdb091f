"""`wcacl transfer`: a trained model on new data sets, as it is and after training on a few of their rows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from wcacl_fast.config import Experiment, SamplerConfig, TransferConfig
from wcacl_fast.data.examples import Head
from wcacl_fast.engine.preparation import prepare
from wcacl_fast.engine.prepared import Prepared
from wcacl_fast.errors import InputError
from wcacl_fast.files import read_versioned, write_versioned
from wcacl_fast.inference.network import Predictor
from wcacl_fast.run.folder import Results, Run
from wcacl_fast.scoring.evaluation import evaluate
from wcacl_fast.tasks import Task
from wcacl_fast.training.course import count_steps
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.workflows.parts import claimed, finish, mean_and_std

log = logging.getLogger(__name__)

_LEAST_STEPS = 20
_TRIALS_FORMAT = 1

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
    model = experiment.model.replace(
        encoder=str(run.resolve()), pretrained=True, frozen=experiment.model.frozen
    )
    train = experiment.train.replace(
        epochs=experiment.train.epochs
    )  # or a recipe would set steps for all rows
    prepared = prepare(
        experiment.replace(model=model, train=train, transfer=settings, meta=None), ranks, ds_config, out=out
    )
    with ranks.together():
        require_heads(prepared.tasks, prepared.known_heads, settings)
    tasks = [replace(task, dev=task.test or task.dev) for task in prepared.tasks]
    folder = Run(out)
    with claimed(prepared, folder, resume, "transfer") as finished:
        if finished:
            return ranks.everyones(folder.results() if ranks.leads else None)[0]
        trials, summaries = _Trials(prepared, folder), {}
        for fraction in settings.fractions:
            repeats = range(settings.repeats if fraction else 1)
            summaries[f"{fraction:g}"] = _summary(
                {task.name: [trials.result(task, fraction, repeat) for repeat in repeats] for task in tasks}
            )
        return finish(folder, ranks, {"settings": summaries})


def require_heads(tasks: Sequence[Task], known: Mapping[str, Head], settings: TransferConfig) -> None:
    for task in tasks:
        if 0 in settings.fractions and known.get(task.head.name) != task.head:
            raise InputError(
                f"task {task.name!r} has no trained head for its labels, so it cannot be scored zero-shot. "
                f"Give it a `head` and a `label_map`, or take 0 out of transfer.fractions. "
                f"The run's heads: {list(known)}."
            )


class _Trials:
    """Each is written down as it ends, so that an interruption costs one at most. No model is kept."""

    def __init__(self, prepared: Prepared, folder: Run) -> None:
        self.prepared, self.folder, self.path = prepared, folder, folder.path / "trials.json"
        ranks = prepared.ranks
        with ranks.together():
            earlier = read_versioned(self.path, _TRIALS_FORMAT) if ranks.leads and self.path.exists() else {}
        self.done: dict[str, Trial] = ranks.everyones(earlier.get("trials", {}))[0]

    def result(self, task: Task, fraction: float, repeat: int) -> Trial:
        key, ranks = f"{task.name} {fraction:g} {repeat}", self.prepared.ranks
        if key not in self.done:
            self.done[key] = self._few_shot(task, fraction, repeat) if fraction else self._zero_shot(task)
            log.info("%s, %g%% of its rows: %.1f", task.name, 100 * fraction, self.done[key]["score"])
            with ranks.together(), self.folder.writing():
                if ranks.leads:
                    write_versioned(self.path, _TRIALS_FORMAT, {"trials": self.done})
        return self.done[key]

    def _zero_shot(self, task: Task) -> Trial:
        scores = evaluate(self.prepared.untrained().logits, [task], self.prepared.experiment.train.eval_rows)
        return scores["tasks"][task.name] | {"train_rows": 0}

    def _few_shot(self, task: Task, fraction: float, repeat: int) -> Trial:
        experiment = self.prepared.experiment
        seed, train = experiment.seed + repeat, experiment.train
        task = task.with_fraction(fraction, seed)
        experiment = experiment.replace(
            seed=seed,
            train=train.replace(steps=max(count_steps(train, [task]), _LEAST_STEPS)),
            sampler=SamplerConfig(strategy="uniform"),
        )
        loop = self.prepared.variant(experiment, [task]).loop()
        while loop.step < loop.steps:
            loop.advance()
        loop.settle()
        scores = evaluate(Predictor(loop.feeder).logits, [task], train.eval_rows)["tasks"][task.name]
        return scores | {"train_rows": task.train.n_rows}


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
