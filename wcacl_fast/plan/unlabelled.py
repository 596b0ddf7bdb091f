"""`task.unlabelled`: reads rows that have no labels, and keeps those of every score out of them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.cache import Parts, cached
from wcacl_fast.data.files import matching
from wcacl_fast.data.identity import Identities, IdentityCollector, RowSet, apart_from_sketches
from wcacl_fast.data.locations import memory_source, require_present
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError
from wcacl_fast.inference.unlabelled import unlabelled_source
from wcacl_fast.kinds import KINDS
from wcacl_fast.kinds.soft_targets import row_keys
from wcacl_fast.tasks import InMemory, Task
from wcacl_fast.tasks.files import File, near_copies_in
from wcacl_fast.tasks.replay import end_to_end
from wcacl_fast.tasks.task import Unlabelled
from wcacl_fast.terms import listed

log = logging.getLogger(__name__)

_MOST_ROWS, _MOST_TARGETS = 50_000, 2**26  # of a task. A target is one probability


def with_unlabelled(tasks: Sequence[Task], tokenizer: Any, in_memory: InMemory | None) -> list[Task]:
    sequencer = Sequencer.of(tokenizer)
    read = {
        task.name: [read_unlabelled(task.config, sequencer, source) for source in _sources(task, in_memory)]
        for task in tasks
        if task.config.unlabelled
    }
    if not read:
        return list(tasks)
    labelled = [file for task in tasks for file in task.files.values()]
    copies = near_copies_in([*labelled, *(file for files in read.values() for file in files)])

    def with_rows(task: Task, files: Sequence[File]) -> Task:
        rows = end_to_end([file.examples for file in files])
        keys, firsts = np.unique(row_keys(rows), return_index=True)
        new = rows.take_rows(firsts[~np.isin(keys, row_keys(task.files["train"].examples))])
        targets_a_row = task.head.width * (len(rows.tokens) / rows.n_rows if task.kind.per_token else 1)
        if new.n_rows > (most := int(min(_MOST_ROWS, _MOST_TARGETS / targets_a_row))):
            log.info("task %r: a sample of %s of its unlabelled rows is used.", task.name, f"{most:,}")
        sources = tuple(file.source for file in files)
        return replace(
            task,
            unlabelled=Unlabelled(copies.marked(new.sample_rows(most)), sources, copies),
            fingerprint=" ".join([task.fingerprint, *(file.entry.digest for file in files)]),
        )

    return apart_from_scores(
        [with_rows(task, read[task.name]) if task.name in read else task for task in tasks]
    )


def apart_from_scores(tasks: Sequence[Task]) -> list[Task]:
    """Takes from each task's unlabelled rows those that give away a dev or test row of any task."""
    if not (copies := next((task.unlabelled.copies for task in tasks if task.unlabelled), None)):
        return list(tasks)
    splits = (examples for task in tasks for examples in (task.dev | task.test).values())
    scored = RowSet.of(Identities.by_families(copies.marked(examples)) for examples in splits)

    def apart(pool: Unlabelled) -> Unlabelled | None:
        kept = np.flatnonzero(~scored.give_away(Identities.by_families(pool.rows)))
        return pool._replace(rows=pool.rows.take_rows(kept)) if len(kept) else None

    return [replace(task, unlabelled=task.unlabelled and apart(task.unlabelled)) for task in tasks]


def read_unlabelled(config: TaskConfig, sequencer: Sequencer, source: Source) -> File:
    """Gives the rows that have any text, with their identities. `config` has its `max_length`."""
    reader = KINDS[config.kind].reader(config)
    require_present(config, source)

    def build() -> tuple[Parts, Notes]:
        identities, has_text = IdentityCollector(), []
        for row in reader.new_rows(source):
            identities.add(row.texts)
            has_text.append(any(map(str.strip, row.texts)))
        if not any(has_text):
            raise InputError(f"{source}: there are no rows with a text. Add some, or name another file.")
        rows = identities.attached_to(end_to_end(list(reader.stream(source, sequencer))))
        return {"rows": rows.take_rows(np.flatnonzero(has_text))}, Notes()

    entry = cached((source.identity(), sequencer.digest, config.kind, reader.settings, "unlabelled"), build)
    examples, sketches = apart_from_sketches(entry.parts["rows"])
    return File(source, entry._replace(parts={"rows": examples}), (sketches,))


def _sources(task: Task, in_memory: InMemory | None) -> list[Source]:
    if (rows := (in_memory or {}).get(task.name, {}).get("unlabelled")) is not None:
        return [memory_source(task.config, rows, "unlabelled")]
    places = task.config.unlabelled
    paths = [path for place in listed(places) for path in matching(Path(place))]
    return [unlabelled_source(task.config, path) for path in paths]
