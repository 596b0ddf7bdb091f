"""`task.unlabelled`: reads rows that have no labels, and keeps those of every score out of them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from wcacl_fast.data.identity import Identities, RowSet
from wcacl_fast.data.locations import memory_source, unlabelled_paths
from wcacl_fast.data.records import end_to_end
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.data.sources import Source
from wcacl_fast.kinds.new_rows import unlabelled_source
from wcacl_fast.kinds.settings import labels_one_text
from wcacl_fast.kinds.soft_targets import row_keys
from wcacl_fast.model.base import Base
from wcacl_fast.plan.plan import Plan
from wcacl_fast.plan.reading import heads_to_solve
from wcacl_fast.tasks import InMemory, Task
from wcacl_fast.tasks.files import File, near_copies_in, read_unlabelled
from wcacl_fast.tasks.task import Unlabelled

log = logging.getLogger(__name__)

_MOST_ROWS, _MOST_TARGETS = 50_000, 2**26  # of a student's task. A target is one probability
_MOST_ROWS_FOR_A_HEAD, _MOST_FLOPS_FOR_A_HEAD = 10_000, 2e13


def for_a_student(tasks: Sequence[Task], base: Base, in_memory: InMemory | None) -> list[Task]:
    def most(task: Task, length: float) -> float:
        return min(_MOST_ROWS, _MOST_TARGETS / task.head.width / (length if task.kind.per_token else 1))

    return _with_unlabelled(tasks, [task for task in tasks if task.config.unlabelled], base, in_memory, most)


def may_teach_themselves(tasks: Sequence[Task], base: Base) -> list[Task]:
    return [
        task
        for task in heads_to_solve(tasks, base)
        if task.config.unlabelled and task.kind.name == "classification" and labels_one_text(task.config)
    ]


def for_self_teaching(plan: Plan, in_memory: InMemory | None) -> Plan:
    """Under cross-validation every labelled row is a dev row, so the rows that are left suit every fold."""
    suited = may_teach_themselves(plan.tasks, plan.base) if plan.settings.train.self_teach else []
    if unused := [task.name for task in plan.tasks if task.config.unlabelled and task not in suited]:
        log.info("The unlabelled rows of %s are left for `wcacl distill`.", ", ".join(map(repr, unused)))

    def most(task: Task, length: float) -> float:
        return min(_MOST_ROWS_FOR_A_HEAD, _MOST_FLOPS_FOR_A_HEAD / plan.base.flops_per_token / length)

    tasks = _with_unlabelled(plan.tasks, suited, plan.base, in_memory, most)
    folds = [
        fold._replace(
            tasks=[
                replace(part, unlabelled=whole.unlabelled)
                for part, whole in zip(fold.tasks, tasks, strict=True)
            ]
        )
        for fold in plan.folds
    ]
    return replace(plan, tasks=tasks, folds=folds)


def _with_unlabelled(
    tasks: Sequence[Task],
    learning: Sequence[Task],
    base: Base,
    in_memory: InMemory | None,
    most: Callable[[Task, float], float],
) -> list[Task]:
    """`most` gives the rows that a task may have, from their mean length."""
    if not learning:
        return list(tasks)
    sequencer = Sequencer.of(base.tokenizer)
    read = {
        task: [read_unlabelled(task.config, sequencer, source) for source in _sources(task, in_memory)]
        for task in learning
    }
    copies = near_copies_in(chain(*(task.files.values() for task in tasks), *read.values()))
    splits = (examples for task in tasks for examples in (task.dev | task.test).values())
    scored = RowSet.of(Identities.by_families(copies.marked(examples)) for examples in splits)

    def with_rows(task: Task, files: Sequence[File]) -> Task:
        rows = copies.marked(end_to_end([file.examples for file in files]))
        keys, firsts = np.unique(row_keys(rows), return_index=True)
        is_known = np.isin(keys, row_keys(task.files["train"].examples))
        is_known |= scored.give_away(Identities.by_families(rows))[firsts]
        new = rows.take_rows(firsts[~is_known]).sample_rows(int(most(task, len(rows.tokens) / rows.n_rows)))
        log.info(
            "task %r: %s of its %s unlabelled rows are used.",
            task.name,
            f"{new.n_rows:,}",
            f"{rows.n_rows:,}",
        )
        return replace(
            task,
            unlabelled=Unlabelled(new, [file.source for file in files], copies) if len(new) else None,
            fingerprint=" ".join([task.fingerprint, *(file.entry.digest for file in files)]),
        )

    return [with_rows(task, read[task]) if task in read else task for task in tasks]


def _sources(task: Task, in_memory: InMemory | None) -> list[Source]:
    if (rows := (in_memory or {}).get(task.name, {}).get("unlabelled")) is not None:
        return [memory_source(task.config, rows, "unlabelled")]
    return [unlabelled_source(task.config, path) for path in unlabelled_paths(task.config)]
