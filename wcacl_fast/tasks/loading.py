"""From tasks' settings to their rows, divided into training and dev rows and fitted to their heads."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.examples import Head
from wcacl_fast.data.identity import Identities
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError
from wcacl_fast.tasks.earlier_rows import EarlierTask, with_earlier_dev
from wcacl_fast.tasks.holdout import Division, divide, divide_alone
from wcacl_fast.tasks.locations import file_source, sources_of
from wcacl_fast.tasks.prediction import Trained
from wcacl_fast.tasks.settings import head_name, kind_of, preset_of
from wcacl_fast.tasks.splits import Splits, has_dev
from wcacl_fast.tasks.task import Task

log = logging.getLogger(__name__)

InMemory = Mapping[str, Mapping[str, Any]]  # a task's name -> a split's name -> its rows


def load_tasks(
    configs: Sequence[TaskConfig],
    tokenizer: Any,
    max_lengths: Sequence[int],
    known_heads: Mapping[str, Head],
    in_memory: InMemory | None = None,
    as_in_format_1: bool = False,
    earlier: Sequence[EarlierTask] = (),
) -> list[Task]:
    """A task's own head among `known_heads` keeps the order of its labels, and new ones follow them.

    A task may borrow one of them, or that of a task before it. A borrowed head stays as it is.
    """
    _require_heads(configs, known_heads)
    files = [
        Splits(config, tokenizer, length, sources_of(config, (in_memory or {}).get(config.name)))
        for config, length in zip(configs, max_lengths, strict=True)
    ]
    pools = [with_earlier_dev(splits.pool, earlier) for splits in files]
    divisions = list(map(divide_alone, pools)) if as_in_format_1 else divide(pools)
    heads, tasks = dict(known_heads), []
    for splits, division in zip(files, divisions, strict=True):
        _report_left_out(splits.config, division)
        splits.divide(division)
        tasks.append(splits.task(_head(splits, heads)))
        heads[tasks[-1].head.name] = tasks[-1].head
    # A later task may have widened how a head that they share is decoded.
    return [
        replace(task, head=heads[task.head.name]) if task.head == heads[task.head.name] else task
        for task in tasks
    ]


def load_task(
    config: TaskConfig,
    tokenizer: Any,
    max_length: int,
    known_heads: Mapping[str, Head],
    in_memory: Mapping[str, Any] | None = None,
) -> Task:
    """An experiment's only task. `in_memory` holds rows by the name of their split."""
    return load_tasks([config], tokenizer, [max_length], known_heads, {config.name: in_memory or {}})[0]


def load_for_evaluation(
    trained: Trained,
    path: str | None = None,
    in_memory: Mapping[str, Any] | None = None,
    held_out: np.ndarray | None = None,
) -> Task:
    """The dev and test rows, or those of `path`. The training file is read only for rows held out of it.

    `held_out` are their keys. A run of format 1 has none, and its file is divided again.
    """
    config = trained.config
    kind_of(config, trained.head)
    sources = sources_of(config, in_memory) if path is None else {"dev": file_source(config, path)}
    if has_dev(sources):
        sources.pop("train", None)
    return _as_trained(trained, sources, held_out)


def load_with_training_rows(trained: Trained, held_out: np.ndarray | None) -> Task:
    return _as_trained(trained, sources_of(trained.config, None), held_out)


def _as_trained(trained: Trained, sources: dict[str, Source], held_out: np.ndarray | None) -> Task:
    splits = Splits(trained.config, trained.tokenizer, trained.max_length, sources)
    if not has_dev(sources):
        splits.divide(divide_alone(splits.pool) if held_out is None else _remembered(splits, held_out))
    return replace(splits.task(trained.head), calibration=trained.calibration)


def _require_heads(configs: Sequence[TaskConfig], known_heads: Mapping[str, Head]) -> None:
    """A head that is missing or does not fit is refused before any file is read."""
    names = dict.fromkeys(known_heads)
    for config in configs:
        name, kind = head_name(config, names), kind_of(config)
        if (known := known_heads.get(name)) and (name != kind.own_head or known.kind != kind.head_kind):
            kind_of(config, known)
        names[name] = None


def _head(splits: Splits, heads: Mapping[str, Head]) -> Head:
    if (name := head_name(splits.config, heads)) != splits.kind.own_head:
        return heads[name]
    # A preset's labels are fixed, so that any other is reported as a mistake.
    preset, train = preset_of(splits.config), splits.entries["train"]
    labels = preset.labels if preset else sorted(train.notes.labels)
    return splits.kind.new_head(heads, labels, train.parts["train"])


def _report_left_out(config: TaskConfig, division: Division) -> None:
    if not division.train.any():
        raise InputError(
            f"task {config.name!r}: each of its rows is held out, or would give away a row that is. "
            "Add rows, or give each task a `dev`."
        )
    if left_out := int((~division.train & ~division.dev).sum()):
        log.log(
            logging.WARNING if left_out > len(division.train) / 10 else logging.INFO,
            "task %r: %s row(s) are not trained, since they would give away held-out rows.",
            *(config.name, f"{left_out:,}"),
        )


def _remembered(splits: Splits, held_out: np.ndarray) -> Division:
    keys, source = Identities.of(splits.pool.examples).keys, splits.sources["train"]
    dev, missing = np.isin(keys, held_out), len(np.setdiff1d(held_out, keys))
    if not dev.any():
        raise InputError(
            f"{source} no longer has any of the rows that the run held out. Restore the file, or give "
            "other rows with --data."
        )
    if missing:
        log.warning(
            "%s no longer has %d of the %d inputs that the run held out. The rest are scored.",
            *(source, missing, len(held_out)),
        )
    return Division(~dev, dev)
