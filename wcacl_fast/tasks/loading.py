"""From tasks' settings to their rows, divided into training and dev rows and fitted to their heads."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.copies import NearCopies
from wcacl_fast.data.examples import Head
from wcacl_fast.data.identity import keys_of
from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.data.locations import file_source, sources_of
from wcacl_fast.data.presets import preset_of
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS, TaskSpec
from wcacl_fast.kinds.base import refusal
from wcacl_fast.kinds.readers.base import Reader
from wcacl_fast.kinds.settings import default_head, head_name, resolved
from wcacl_fast.tasks.apart import Division, divided_apart, scoring_unseen_rows
from wcacl_fast.tasks.files import (
    File,
    Files,
    divided,
    has_dev,
    near_copies_in,
    read_files,
    read_with_any_groups,
)
from wcacl_fast.tasks.history import History, known_rows
from wcacl_fast.tasks.replay import joined, with_earlier_rows
from wcacl_fast.tasks.split import DEV, EXPOSED, LEFT_OUT, TRAIN, divide, held_out_before
from wcacl_fast.tasks.task import HELD_OUT, Task, in_terms_of, weighted_for

log = logging.getLogger(__name__)

InMemory = Mapping[str, Mapping[str, Any]]  # a task's name -> a split's name -> its rows


class Splitting(NamedTuple):
    """How far a run goes to keep what it scores from what it trains on."""

    exact: bool = False  # whether it knows only exact copies, and nothing of what earlier runs trained on
    keeps_files: bool = True  # whether dev and test files, and the training rows that repeat them, stay whole
    replayed: Sequence[TaskRecord] = ()  # the earlier tasks whose namesakes train on their rows too


def load_tasks(
    configs: Sequence[TaskConfig],
    tokenizer: Any,
    known_heads: Mapping[str, Head],
    in_memory: InMemory | None = None,
    alone: bool = False,
    earlier: Sequence[TaskRecord] = (),
    splitting: Splitting = Splitting(),  # noqa: B008
) -> list[Task]:
    """Reads the tasks, each of which has its `max_length`, and holds out rows for those that have no `dev`.

    A task's own head among `known_heads` keeps the order of its labels, and new ones follow them. A task may
    borrow one of them, or that of a task before it. A borrowed head stays as it is. A file that `earlier`
    tasks held rows out of holds out the same ones. `alone` is that of `divide`.
    """
    configs, sequencer = list(map(resolved, configs)), Sequencer.of(tokenizer)
    _require_heads(configs, known_heads)
    read = [
        read_files(config, sequencer, sources_of(config, (in_memory or {}).get(config.name)))
        for config in configs
    ]
    if splitting.replayed:
        read = [
            with_earlier_rows(config, files, splitting.replayed, known_heads, sequencer)
            for config, files in zip(configs, read, strict=True)
        ]
    readers = [KINDS[config.kind].reader(config) for config in configs]
    if alone or splitting.exact:
        history, divisions = None, _divided_by_exact_copies(read, readers, earlier, alone)
    else:
        history = History.of(earlier, sequencer, [file for files in read for file in files.values()])
        divisions = divided_apart(read, readers, history, splitting.keeps_files, bool(splitting.replayed))
    heads, tasks = dict(known_heads), []
    for config, files, division in zip(configs, read, divisions, strict=True):
        _report_left_out(config, division)
        parted = _parted(config, files, division.folds)
        head = _head(config, parted["train"], heads)
        spec = TaskSpec.of(config, head, replayed=tuple(each.config for each in files["train"].origins[1:]))
        task = _task(spec, files, division.folds, parted, history.copies if history else None)
        tasks.append(replace(task, **division._asdict()))
        heads[head.name] = head
    # A later task may have widened how a head that they share is decoded.
    tasks = [
        replace(task, head=heads[task.head.name]) if task.head == heads[task.head.name] else task
        for task in tasks
    ]
    return scoring_unseen_rows(tasks, history, splitting.keeps_files) if history else tasks


def load_for_evaluation(
    spec: TaskSpec, tokenizer: Any, path: str | None = None, in_memory: Mapping[str, Any] | None = None
) -> Task:
    """Reads the dev and test rows, or those of `path`; and the training file only for rows held out of it."""
    sources = sources_of(spec.config, in_memory) if path is None else {"dev": file_source(spec.config, path)}
    if has_dev(sources):
        sources.pop("train", None)
    return _as_trained(spec, tokenizer, sources)


def load_training_file(spec: TaskSpec, tokenizer: Any) -> Task:
    """Gives every row of it, and of the earlier files that the task trains on too, as a dev row."""
    config, sequencer = spec.config, Sequencer.of(tokenizer)
    file = read_with_any_groups(config, sequencer, "train", sources_of(config, None)["train"])
    file = joined(config, file, spec.replayed, sequencer)
    files = {"train": file._replace(entry=file.entry._replace(parts={"dev": file.examples}))}
    return _task(spec, files, np.full(file.examples.n_rows, DEV), files, None)


def load_as_trained(spec: TaskSpec, tokenizer: Any) -> Task:
    """Reads all its files, and parts them as its run did."""
    return _as_trained(spec, tokenizer, sources_of(spec.config, None))


def with_rows_recovered(record: TaskRecord, spec: TaskSpec, tokenizer: Any) -> TaskRecord:
    """A run of an earlier release did not record its rows, but its files may still tell them."""
    try:
        task = _as_trained(spec, tokenizer, sources_of(spec.config, None))
    except InputError:
        return record
    rows, keys = known_rows(task), record.held_out
    has_grown = keys is not None and task.held_out is not None and np.isin(keys, task.held_out).all()
    if not (has_grown or task.fingerprint == record.fingerprint):  # it may have trained on any of them
        rows = rows._replace(trained=rows.retired, retired=rows.trained)
    return record._replace(rows=rows)


def with_tenths_held_out(tasks: Sequence[Task], alone: bool = False) -> list[Task]:
    """The tasks, each with a tenth of its training rows as its dev rows. Either side may be empty."""
    tables, readers, smaller = [task.train for task in tasks], [task.reader for task in tasks], []
    for task, folds in zip(tasks, divide(tables, readers, [None] * len(tasks), alone), strict=True):
        train, dev = (task.train.take_rows(np.flatnonzero(rows)) for rows in (folds == TRAIN, folds >= DEV))
        smaller.append(replace(task, train=train, dev={HELD_OUT: dev}, test={}))
    return smaller


def _divided_by_exact_copies(
    read: Sequence[Files], readers: Sequence[Reader], earlier: Sequence[TaskRecord], alone: bool
) -> list[Division]:
    tables = [files["train"].examples for files in read]
    known = [task.held_out for task in earlier if task.held_out is not None]
    given = [
        np.zeros(table.n_rows, dtype=bool) if has_dev(files) else held_out_before(table, known)
        for files, table in zip(read, tables, strict=True)
    ]
    return list(map(Division, divide(tables, readers, given, alone)))


def _as_trained(spec: TaskSpec, tokenizer: Any, sources: Mapping[str, Source]) -> Task:
    """Without the keys of the rows that were held out, the file is divided again."""
    files = read_files(spec.config, sequencer := Sequencer.of(tokenizer), sources)
    if has_dev(files):
        n_rows = files["train"].examples.n_rows if "train" in files else 0
        return _task(spec, files, np.full(n_rows, TRAIN), files, near_copies_in(files.values()))
    files = {**files, "train": joined(spec.config, files["train"], spec.replayed, sequencer)}
    if spec.held_out is None:
        [folds] = divide([files["train"].examples], [spec.reader], [None], alone=True)
    else:
        folds = _remembered(files["train"], spec.held_out)
    return _task(spec, files, folds, _parted(spec.config, files, folds), near_copies_in(files.values()))


def _parted(config: TaskConfig, files: Files, folds: np.ndarray) -> Files:
    if not (has_dev(files) or (folds >= DEV).any()):
        raise InputError(
            f"{files['train'].source}: no row can be spared for evaluation. Add rows"
            f"{' or values of `split_by`' if config.split_by else ''}, or give the task a `dev`."
        )
    return {**files, "train": divided(files["train"], folds, config.max_rows)}


def _task(spec: TaskSpec, files: Files, folds: np.ndarray, parted: Files, copies: NearCopies | None) -> Task:
    """Puts the rows in the head's terms. `parted` are the files, with the training file in its parts."""
    parts = {
        split: in_terms_of(spec, file, examples, copies)
        for file in parted.values()
        for split, examples in file.entry.parts.items()
    }
    train = parts.pop("train") if "train" in parts else next(iter(parts.values())).sample_rows(0)
    test = {"test": parts.pop("test")} if "test" in parts else {}
    content = [(file.entry.digest, list(file.entry.notes.labels)) for file in parted.values()]
    return Task(
        spec.config,
        spec.head,
        spec.calibration,
        fingerprint=hashlib.sha256(repr(content).encode()).hexdigest(),
        held_out=None if has_dev(files) or EXPOSED in folds else np.unique(keys_of(parts["dev"])),
        replayed=spec.replayed,
        train=weighted_for(spec, train),
        dev=parts,
        test=test,
        files=files,
        folds=folds,
        copies=copies,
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


def _report_left_out(config: TaskConfig, division: Division) -> None:
    if TRAIN not in (folds := division.folds):
        raise refusal(
            config,
            "each of its rows is held out, or would give away a row that is. Add rows, or give each task a "
            "`dev`.",
        )
    if left_out := int(((folds == LEFT_OUT) & ~np.asarray(division.barred)).sum()):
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
