"""`wcacl experts`: a focused meta-run per task, a gate that tells the tasks apart, and their blends."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.config import Experiment, ExpertsConfig, MetaConfig, SamplerConfig
from wcacl_fast.engine.evaluation import sampled
from wcacl_fast.engine.meta import inner_steps
from wcacl_fast.engine.predictor import Predictor
from wcacl_fast.engine.preparation import prepare
from wcacl_fast.engine.prepared import Prepared
from wcacl_fast.engine.ranks import Ranks
from wcacl_fast.engine.run.folder import Results, RunFolder
from wcacl_fast.errors import InputError
from wcacl_fast.files import atomically
from wcacl_fast.kinds.blending import BLENDINGS, Experts
from wcacl_fast.model.gate import Gate, train_gate
from wcacl_fast.tasks import HELD_OUT, Task
from wcacl_fast.tasks.holdout import Pool, divide, divide_alone
from wcacl_fast.workflows.experts.mixture import GATE_FILE, expert_folder, load_predictor
from wcacl_fast.workflows.experts.table import BASE, FINE_TUNED, SYSTEMS, Part, gate_table, systems_table
from wcacl_fast.workflows.parts import claimed, finish, fit_part

log = logging.getLogger(__name__)

_GATE_ROWS = 2000  # per task: ample for two small layers
_TEMPERATURES = [2 ** (half / 2) for half in range(13)]  # 1 to 64


def experts(experiment: Experiment, out: Path, ranks: Ranks, ds_config: Path | None, resume: bool) -> Results:
    settings, meta = experiment.experts or ExpertsConfig(), experiment.meta or MetaConfig()
    prepared = prepare(
        experiment.replace(experts=settings, meta=meta.replace(focus=None)), ranks, ds_config, out=out
    )
    with ranks.together():
        _require_alike(prepared.tasks)
        tasks = _holding_out(prepared) if settings.choose_on == "held-out" else prepared.tasks
    folder = RunFolder(out)
    with claimed(prepared, folder, resume, "experts") as finished:
        if finished:
            return ranks.everyones(folder.results() if ranks.leads else None)[0]
        runs = {FINE_TUNED: Path(FINE_TUNED)} | {task.name: expert_folder(task.name) for task in tasks}
        trained = {
            name: fit_part(prepared.variant(_recipe(prepared.experiment, name), tasks), out / run)
            for name, run in runs.items()
        }
        results = _gate_and_blend(prepared, settings, tasks, folder, runs)
        _add_training(results, [trained[task.name] for task in tasks])
        return finish(folder, ranks, results)


def _require_alike(tasks: Sequence[Task]) -> None:
    if len(tasks) < 2:
        raise InputError("Experts need two tasks or more, one for each. Add a [[task]].")
    for task in tasks:
        if task.name in (*SYSTEMS, "average", "worst"):
            raise InputError(
                f"task {task.name!r}: the table of experts has a row of that name. Rename the task."
            )
        if task.config.kind not in BLENDINGS:
            raise InputError(f"task {task.name!r}: experts blend the kinds {list(BLENDINGS)}. Leave it out.")
        if (task.head.kind, set(task.head.labels)) != (tasks[0].head.kind, set(tasks[0].head.labels)):
            raise InputError(
                f"Experts need tasks of one kind with the same labels, but {tasks[0].name!r} has "
                f"{list(tasks[0].head.labels)} and {task.name!r} has {list(task.head.labels)}. Give one a "
                "`label_map`, or leave it out."
            )
        if (task.config.prefix or "") != (tasks[0].config.prefix or ""):
            raise InputError(
                f"Tasks {tasks[0].name!r} and {task.name!r} differ in `prefix`, from which the gate would "
                "read the task that it is meant to guess. Give all tasks the same."
            )


def _holding_out(prepared: Prepared) -> list[Task]:
    """The tasks, each with a tenth of its training rows in place of its dev rows."""
    pools, tasks = [Pool(task.train, task.reader, holds_out=True) for task in prepared.tasks], []
    divisions = list(map(divide_alone, pools)) if prepared.as_in_format_1 else divide(pools)
    for task, division in zip(prepared.tasks, divisions, strict=True):
        if not (division.train.any() and division.dev.any()):
            raise InputError(
                f'task {task.name!r} has no row to spare. Add rows, or set experts.choose_on = "dev".'
            )
        train, held = (task.train.take_rows(np.flatnonzero(rows)) for rows in (division.train, division.dev))
        tasks.append(replace(task, train=train, dev={HELD_OUT: held}, test={}))
    return tasks


def _recipe(experiment: Experiment, name: str) -> Experiment:
    """An expert's focused meta-run, or plain fine-tuning on all tasks for as many optimiser steps."""
    train, meta = experiment.train, experiment.meta
    assert meta and experiment.experts
    if experiment.experts.keep == "last":
        train = train.replace(keep_best=None, patience=None, eval_every=train.eval_every or 0)
    else:
        train = train.replace(keep_best="average" if name == FINE_TUNED else name)
    if name != FINE_TUNED:
        return experiment.replace(train=train, meta=meta.replace(focus=name), experts=None)
    steps = meta.tasks_per_step * sum(inner_steps(meta, step) for step in range(meta.steps))
    stride = steps // (meta.steps or 1)
    train = train.replace(
        steps=0 if train.steps == 0 else steps,
        eval_every=train.eval_every and train.eval_every * stride,
        checkpoint_every=train.checkpoint_every * stride,
    )
    return experiment.replace(
        train=train, meta=None, experts=None, sampler=SamplerConfig(strategy="proportional")
    )


def _gate_and_blend(
    prepared: Prepared,
    settings: ExpertsConfig,
    tasks: Sequence[Task],
    folder: RunFolder,
    runs: dict[str, Path],
) -> Results:
    """`tasks` have the rows to choose on as their dev rows; the experiment's own have those to report."""
    train, ranks, base = prepared.experiment.train, prepared.ranks, prepared.untrained(keep_in=folder)
    reported, trial = _parts(prepared.tasks, train.eval_rows), _parts(tasks, train.eval_rows)
    log.info("Training the gate")
    features = [base.mean_states(examples) for _, _, examples in trial]
    gate = train_gate(
        [base.mean_states(task.train.sample_rows(_GATE_ROWS)) for task in tasks],
        [
            torch.cat([own for own, part in zip(features, trial, strict=True) if part[0] is task])
            for task in tasks
        ],
        settings.hidden,
        prepared.experiment.seed,
    )

    logits, trial_logits = {BASE: _logits(base, reported)}, []
    for name, run in runs.items():
        log.info("Scoring %s", run)
        predictor = load_predictor(folder.path / run, train, ranks)
        logits[name] = _logits(predictor, reported)
        if name != FINE_TUNED and settings.temperature == "fit":
            trial_logits.append(_logits(predictor, trial))
    temperature = settings.temperature
    if temperature == "fit":
        temperature = _best_temperature(_together(trial_logits, trial), [gate(own) for own in features])
    _save(gate, temperature, folder, ranks)

    scores = [gate(base.mean_states(examples)) for _, _, examples in reported]
    pairs = list(zip(_together([logits[task.name] for task in tasks], reported), scores, strict=True))
    logits["hard"] = [experts.blend(own, "hard") for experts, own in pairs]
    logits["even"] = [experts.blend(torch.zeros_like(own)) for experts, own in pairs]
    logits["soft"] = [experts.blend(own) for experts, own in pairs]
    systems, gating = systems_table(logits, reported), gate_table(scores, reported)
    return {
        **{key: systems["soft"][key] for key in ("tasks", "average", "worst")},
        "gate_accuracy": fmean(gating["accuracy"].values()),
        "gate": gating | {"temperature": temperature},
        "chosen_on": settings.choose_on,
        "gain_measure": BLENDINGS[tasks[0].head.kind].measure,
        "systems": {
            name: row | ({"run": str(runs[name])} if name in runs else {}) for name, row in systems.items()
        },
    }


def _parts(tasks: Sequence[Task], rows: int | None) -> list[Part]:
    return [(task, *split) for task in tasks for split in sampled(task.dev, rows).items()]


def _logits(predictor: Predictor, parts: Sequence[Part]) -> list[np.ndarray]:
    return [predictor.logits(examples, task.head) for task, _, examples in parts]


def _together(by_expert: Sequence[Sequence[np.ndarray]], parts: Sequence[Part]) -> list[Experts]:
    by_part = zip(*by_expert, strict=True)
    return [
        Experts(own, examples, task.head) for own, (task, _, examples) in zip(by_part, parts, strict=True)
    ]


def _best_temperature(parts: Sequence[Experts], scores: Sequence[Tensor]) -> float:
    """By loss, which tells more on a few dozen rows than F1 does."""

    def loss(temperature: float) -> float:
        return fmean(experts.loss(own / temperature) for experts, own in zip(parts, scores, strict=True))

    return min(_TEMPERATURES, key=loss)


def _save(gate: Gate, temperature: float, folder: RunFolder, ranks: Ranks) -> None:
    gate.temperature.fill_(temperature)
    with ranks.together():
        if ranks.leads:
            with folder.writing(), atomically(folder.path / GATE_FILE) as draft:
                gate.save(draft)


def _add_training(results: dict[str, Any], runs: Sequence[Results]) -> None:
    """What all experts' runs came to."""
    counts = ("steps", "examples", "tokens", "scored_tokens", "seconds", "startup_seconds")
    results["train"] = {key: sum(run["train"][key] for run in runs) for key in counts}
    results["train"]["packed"] = all(run["train"].get("packed", False) for run in runs)
    results["tasks"] = {
        name: task | {"share": fmean(run["tasks"][name]["share"] for run in runs)}
        for name, task in results["tasks"].items()
    }
