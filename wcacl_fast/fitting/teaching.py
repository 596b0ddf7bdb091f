"""A teacher answers the training rows and the unlabelled ones, once, and a student trains on that."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from time import perf_counter
from typing import Any

import numpy as np

from wcacl_fast.data.examples import Examples, fixed_order, offsets_of
from wcacl_fast.data.identity import units_of
from wcacl_fast.data.records import end_to_end
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.inference.model import Model
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.soft_targets import row_keys, taught
from wcacl_fast.plan.plan import Plan
from wcacl_fast.plan.teacher import Teacher
from wcacl_fast.run.parts import Keep
from wcacl_fast.run.progress import counted
from wcacl_fast.scoring.evaluation import outputs_of, summarise
from wcacl_fast.scoring.measuring import Outputs
from wcacl_fast.tasks import Task
from wcacl_fast.tasks.files import read_unlabelled, read_with_any_groups
from wcacl_fast.tasks.replay import OF_THE_MODEL, joined
from wcacl_fast.tasks.task import in_terms_of
from wcacl_fast.training.ranks import Ranks

log = logging.getLogger(__name__)

_UNLABELLED = "unlabelled"
_TOKENS_A_PART = 8192
_MOST_ROWS_COMPARED, _TOKENS_TIMED = 500, 2048


def with_soft_targets(plan: Plan, ranks: Ranks, keep: Keep) -> Sequence[Task]:
    """Gives the tasks as they train. Every rank makes this call, and answers a share of the rows."""
    if not (teacher := plan.teacher):
        return plan.tasks
    load = cache(teacher.load)

    def answered(task: Task, split: str, rows: Examples) -> list[np.ndarray]:
        log.info("The teacher answers %s %s rows of %r", f"{rows.n_rows:,}", split, task.name)
        with ranks.together():
            model = load()
        return [_logits(model, teacher.tasks[task.name], rows, ranks)]

    def learning(task: Task, split: str, ours: Examples) -> Examples:
        with ranks.together():
            theirs = _as_read_by(teacher, task, split, ours)
        [logits] = keep(f"teacher {task.name} {split}", partial(answered, task, split, theirs))
        return taught(task.kind, ours, theirs, logits, labelled=split != _UNLABELLED)

    return [
        training_on(task, [learning(task, split, rows) for split, rows in _rows_to_learn(task).items()])
        for task in plan.tasks
    ]


def training_on(task: Task, parts: Sequence[Examples]) -> Task:
    """Puts labelled and unlabelled rows together, with the extras that both have."""
    common = set.intersection(*(set(part.extras) for part in parts)) - {"group"}
    rows = end_to_end(
        [replace(part, extras={name: part.extras[name] for name in sorted(common)}) for part in parts]
    )
    return replace(task, train=task.unlabelled.copies.marked(rows) if task.unlabelled else rows)


def inherited_calibration(spec: TaskSpec) -> Calibration:
    """A student learns its teacher's logits, so this suits it too. What is called sure has to be measured."""
    return Calibration(spec.calibration.temperature, **spec.calibration.decisions)


def beside_the_teacher(
    teacher: Teacher, student: Model, tasks: Sequence[Task], scored: Sequence[Outputs]
) -> dict[str, Any]:
    """Scores the teacher on the rows of the student's outputs, and times both. The tasks are calibrated."""
    model, compared = teacher.load(), {}
    for task in tasks:
        spec, stored = teacher.tasks[task.name], teacher.results["tasks"].get(task.name, {})
        entry = {"score": stored.get("score"), "scored_on": stored.get("scored_on", "dev")}
        for outputs in (each for each in scored if each.task.name == task.name):
            splits = {
                split: _as_read_by(teacher, task, split, rows) for split, rows in outputs.splits.items()
            }
            its_task = replace(
                outputs.task, config=spec.config, head=spec.head, calibration=spec.calibration, dev=splits
            )
            if "test" in splits:
                entry["test"] = outputs_of(model, its_task).measure()["score"]
            elif task.has_score:
                measured = outputs_of(model, its_task).measure()
                entry |= {"score": measured["score"], "scored_on": measured.get("scored_on", "dev")}
        if len(ours := _spared(task)):
            theirs = _as_read_by(teacher, task, _UNLABELLED, ours)
            answers = zip(_answers(student, task, ours), _answers(model, spec, theirs), strict=True)
            entry["agreement"] = 100 * float(np.mean([one == other for one, other in answers]))
        ours = task.train.sample_rows(max(_TOKENS_TIMED * task.train.n_rows // len(task.train.tokens), 1))
        entry["rows_per_second"] = {
            "teacher": _speed(model, spec, _as_read_by(teacher, task, "train", ours)),
            "student": _speed(student, task, ours),
        }
        compared[task.name] = entry
    return summarise(compared)


def _rows_to_learn(task: Task) -> dict[str, Examples]:
    if not task.unlabelled:
        return {"train": task.train}
    return {
        "train": task.train,
        _UNLABELLED: task.unlabelled.rows.take_rows(np.flatnonzero(~_is_spared(task))),
    }


def _spared(task: Task) -> Examples:
    return (
        task.unlabelled.rows.take_rows(np.flatnonzero(_is_spared(task)))
        if task.unlabelled
        else task.train.sample_rows(0)
    )


def _is_spared(task: Task) -> np.ndarray:
    """Where no labelled row can score the student, a tenth of the others compare it with its teacher."""
    assert task.unlabelled
    units = units_of(task.unlabelled.rows)
    share = (
        0 if task.has_score or task.kind.name == "regression" else min(0.1, _MOST_ROWS_COMPARED / len(units))
    )
    return fixed_order(count := units.max() + 1)[units] < int(share * count)


def _as_read_by(teacher: Teacher, task: Task, split: str, rows: Examples) -> Examples:
    """Finds these rows of a split among those that the teacher reads from the same files."""
    spec, sequencer = teacher.tasks[task.name], Sequencer.of(teacher.base.tokenizer)
    config = task.config.replace(**{key: getattr(spec.config, key) for key in OF_THE_MODEL})
    if task.unlabelled and split == _UNLABELLED:
        whole = end_to_end(
            [read_unlabelled(config, sequencer, each).examples for each in task.unlabelled.sources]
        )
    else:
        split = split if split in task.files else "train"
        file = read_with_any_groups(config, sequencer, split, task.files[split].source)
        file = joined(config, file, task.replayed, sequencer) if split == "train" else file
        whole = in_terms_of(spec, file, file.examples, None)
    keys = row_keys(whole)
    wanted = np.isin(keys, row_keys(rows))
    if split == _UNLABELLED:  # ours have each row once
        wanted &= np.isin(np.arange(len(keys)), np.unique(keys, return_index=True)[1])
    return whole.take_rows(np.flatnonzero(wanted))


def _logits(model: Model, spec: TaskSpec, rows: Examples, ranks: Ranks) -> np.ndarray:
    parts = list(rows.parts(max(_TOKENS_A_PART * rows.n_rows // len(rows.tokens), 1)))
    starts = offsets_of([len(part.tokens if spec.kind.per_token else part) for part in parts])
    logits, ours = (
        np.zeros((starts[-1], spec.head.width), np.float32),
        range(ranks.rank, len(parts), ranks.size),
    )
    with ranks.together():
        for n in counted(ours, "Answered %s rows", lambda n: parts[n].n_rows * ranks.size):
            logits[starts[n] : starts[n + 1]] = model.logits(parts[n], spec)
    return ranks.total(logits)


def _answers(model: Model, spec: TaskSpec, rows: Examples) -> Sequence[Any]:
    return spec.kind.verdicts(model.logits(rows, spec), rows).answers


def _speed(model: Model, spec: TaskSpec, rows: Examples) -> float:
    """Gives the rows a second of a second pass, since the first may load weights and build kernels."""
    for _ in range(2):
        started = perf_counter()
        model.logits(rows, spec)
    return rows.n_rows / (perf_counter() - started)
