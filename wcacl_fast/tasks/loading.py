"""From tasks' settings to their rows, divided into training and dev rows and fitted to their heads."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.examples import Head
from wcacl_fast.data.identity import keys_of
from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.data.locations import file_source, sources_of
from wcacl_fast.data.presets import preset_of
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS, TaskSpec
from wcacl_fast.kinds.base import FileLabels, refusal
from wcacl_fast.kinds.settings import default_head, head_name, resolved
from wcacl_fast.tasks.files import File, Files, divided, has_dev, read_file
from wcacl_fast.tasks.split import DEV, EXPOSED, LEFT_OUT, TRAIN, divide, held_out_before
from wcacl_fast.tasks.task import HELD_OUT, Task

log = logging.getLogger(__name__)

InMemory = Mapping[str, Mapping[str, Any]]  # a task's name -> a split's name -> its rows


def load_tasks(
    configs: Sequence[TaskConfig],
    tokenizer: Any,
    known_heads: Mapping[str, Head],
    in_memory: InMemory | None = None,
    alone: bool = False,
    earlier: Sequence[TaskRecord] = (),
) -> list[Task]:
    """Reads the tasks, each of which has its `max_length`, and holds out rows for those that have no `dev`.

    A task's own head among `known_heads` keeps the order of its labels, and new ones follow them. A task may
    borrow one of them, or that of a task before it. A borrowed head stays as it is. A file that `earlier`
    tasks held rows out of holds out the same ones. `alone` is that of `divide`.
    """
    configs, sequencer = list(map(resolved, configs)), Sequencer.of(tokenizer)
    _require_heads(configs, known_heads)
    read = [
        _read(config, sequencer, sources_of(config, (in_memory or {}).get(config.name))) for config in configs
    ]
    tables = [files["train"].examples for files in read]
    known = [task.held_out for task in earlier if task.held_out is not None]
    given = [
        np.zeros(table.n_rows, dtype=bool) if has_dev(files) else held_out_before(table, known)
        for files, table in zip(read, tables, strict=True)
    ]
    all_folds = divide(tables, [KINDS[config.kind].reader(config) for config in configs], given, alone)
    heads, tasks = dict(known_heads), []
    for config, files, folds in zip(configs, read, all_folds, strict=True):
        _report_left_out(config, folds)
        parted = _parted(config, files, folds)
        head = _head(config, parted["train"], heads)
        tasks.append(_task(TaskSpec.of(config, head), files, folds, parted))
        heads[head.name] = head
    # A later task may have widened how a head that they share is decoded.
    return [
        replace(task, head=heads[task.head.name]) if task.head == heads[task.head.name] else task
        for task in tasks
    ]


def load_for_evaluation(
    spec: TaskSpec, tokenizer: Any, path: str | None = None, in_memory: Mapping[str, Any] | None = None
) -> Task:
    """Reads the dev and test rows, or those of `path`; and the training file only for rows held out of it."""
    sources = sources_of(spec.config, in_memory) if path is None else {"dev": file_source(spec.config, path)}
    if has_dev(sources):
        sources.pop("train", None)
    return _as_trained(spec, tokenizer, sources)


def load_with_training_rows(spec: TaskSpec, tokenizer: Any) -> Task:
    return _as_trained(spec, tokenizer, sources_of(spec.config, None))


def with_tenths_held_out(tasks: Sequence[Task], alone: bool = False) -> list[Task]:
    """The tasks, each with a tenth of its training rows as its dev rows. Either side may be empty."""
    tables, readers, smaller = [task.train for task in tasks], [task.reader for task in tasks], []
    for task, folds in zip(tasks, divide(tables, readers, [None] * len(tasks), alone), strict=True):
        train, dev = (task.train.take_rows(np.flatnonzero(rows)) for rows in (folds == TRAIN, folds >= DEV))
        smaller.append(replace(task, train=train, dev={HELD_OUT: dev}, test={}))
    return smaller


def _read(config: TaskConfig, sequencer: Sequencer, sources: Mapping[str, Source]) -> Files:
    return {split: read_file(config, sequencer, split, source) for split, source in sources.items()}


def _as_trained(spec: TaskSpec, tokenizer: Any, sources: Mapping[str, Source]) -> Task:
    """Without the keys of the rows that were held out, the file is divided again."""
    files = _read(spec.config, Sequencer.of(tokenizer), sources)
    if has_dev(files):
        n_rows = files["train"].examples.n_rows if "train" in files else 0
        return _task(spec, files, np.full(n_rows, TRAIN), files)
    if spec.held_out is None:
        [folds] = divide([files["train"].examples], [spec.reader], [None], alone=True)
    else:
        folds = _remembered(files["train"], spec.held_out)
    return _task(spec, files, folds, _parted(spec.config, files, folds))


def _parted(config: TaskConfig, files: Files, folds: np.ndarray) -> Files:
    if not (has_dev(files) or (folds >= DEV).any()):
        raise InputError(
            f"{files['train'].source}: no row can be spared for evaluation. Add rows"
            f"{' or values of `split_by`' if config.split_by else ''}, or give the task a `dev`."
        )
    return {**files, "train": divided(files["train"], folds, config.max_rows)}


def _task(spec: TaskSpec, files: Files, folds: np.ndarray, parted: Files) -> Task:
    """Puts the rows in the head's terms. `parted` are the files, with the training file in its parts."""
    parts = {
        split: spec.kind.aligned(examples, FileLabels(str(source), entry.notes.labels))
        for source, entry in parted.values()
        for split, examples in entry.parts.items()
    }
    train = parts.pop("train") if "train" in parts else next(iter(parts.values())).sample_rows(0)
    test = {"test": parts.pop("test")} if "test" in parts else {}
    content = [(entry.digest, list(entry.notes.labels)) for _, entry in parted.values()]
    return Task(
        spec.config,
        spec.head,
        spec.calibration,
        fingerprint=hashlib.sha256(repr(content).encode()).hexdigest(),
        held_out=None if has_dev(files) or EXPOSED in folds else np.unique(keys_of(parts["dev"])),
        train=spec.kind.weighted(train) if len(train) and spec.config.class_weights else train,
        dev=parts,
        test=test,
        files=files,
        folds=folds,
    )


def _require_heads(configs: Sequence[TaskConfig], known_heads: Mapping[str, Head]) -> None:
    """A head that is missing or does not fit is refused before any file is read."""
    names = dict.fromkeys(known_heads)
    for config in configs:
        known = known_heads.get(name := head_name(config, names))
        if known and (name != default_head(config) or known.kind != KINDS[config.kind].head_kind):
            TaskSpec.of(config, known)
        names[name] = None


def _head(config: TaskConfig, train: File, heads: Mapping[str, Head]) -> Head:
    if (name := head_name(config, heads)) != default_head(config):
        return heads[name]
    # A preset's labels are fixed, so that any other is reported as a mistake.
    preset, reader = preset_of(config), KINDS[config.kind].reader(config)
    labels = preset.labels if preset else reader.classes(train.source, train.entry.notes)
    return KINDS[config.kind].new_head(config, heads, labels, train.examples)


def _report_left_out(config: TaskConfig, folds: np.ndarray) -> None:
    if TRAIN not in folds:
        raise refusal(
            config,
            "each of its rows is held out, or would give away a row that is. Add rows, or give each task a "
            "`dev`.",
        )
    if left_out := int((folds == LEFT_OUT).sum()):
        log.log(
            logging.WARNING if left_out > len(folds) / 10 else logging.INFO,
            "task %r: %s row(s) are not trained, since they would give away held-out rows.",
            *(config.name, f"{left_out:,}"),
        )


def _remembered(train: File, held_out: np.ndarray) -> np.ndarray:
    keys = keys_of(train.examples)
    dev, missing = np.isin(keys, held_out), len(np.setdiff1d(held_out, keys))
    if not dev.any():
        raise InputError(
            f"{train.source} no longer has any of the rows that the run held out. Restore the file, or give "
            "other rows with --data."
        )
    if missing:
        log.warning(
            "%s no longer has %d of the %d inputs that the run held out. The rest are scored.",
            *(train.source, missing, len(held_out)),
        )
    return np.where(dev, DEV, TRAIN)
