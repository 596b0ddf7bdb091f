"""Which rows a model and its ancestors have trained on or scored, and which other rows those give away."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from wcacl_fast.data.copies import NearCopies
from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import Identities, RowSet
from wcacl_fast.data.lineage import KnownRows, TaskRecord
from wcacl_fast.data.locations import sources_of, unlabelled_paths
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.data.sources import HubSource
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.new_rows import unlabelled_source
from wcacl_fast.kinds.settings import resolved
from wcacl_fast.tasks.files import File, near_copies_in, read_unlabelled, read_with_any_groups
from wcacl_fast.tasks.task import Task


@dataclass(frozen=True)
class Remembered:
    """Stored hashes find the rows themselves. Near copies are found of those whose texts are at hand."""

    by_letters: RowSet
    by_families: RowSet

    def give_away(self, examples: Examples) -> np.ndarray:
        """[rows] bool."""
        given = self.by_letters.give_away(Identities.by_letters(examples))
        return given | self.by_families.give_away(Identities.by_families(examples))


@dataclass(frozen=True)
class History:
    records: Sequence[TaskRecord]
    files: Sequence[File]  # those in use, and those of the records that are still there
    copies: NearCopies  # among all of them

    @classmethod
    def of(cls, records: Sequence[TaskRecord], sequencer: Sequencer, in_use: Iterable[File]) -> "History":
        files = [*in_use, *(file for record in records for file in files_of(record, sequencer))]
        files += _learnt_without_labels(records, sequencer)
        return cls(records, files, near_copies_in(files))

    def recalling(self, stored: RowSet) -> Remembered:
        """A row at hand may have another value of `split_by` than the stored one that has its text."""
        found = []
        for file in self.files if len(stored.inputs) else ():
            rows = Identities.by_families(self.copies.marked(file.examples))
            rows = rows._replace(cluster=np.zeros_like(rows.cluster))
            found.append(rows.take(stored.holds(Identities.by_letters(file.examples))))
        return Remembered(stored, RowSet.of(found))


def trained_in(records: Iterable[TaskRecord]) -> RowSet:
    """No score may come from these."""
    records = list(records)
    return RowSet.union([labelled_in(records), _unlabelled_in(records)])


def _unlabelled_in(records: Iterable[TaskRecord]) -> RowSet:
    return RowSet.union(record.rows.unlabelled for record in records if record.rows)


def labelled_in(records: Iterable[TaskRecord]) -> RowSet:
    return RowSet.union(
        part for each in records if each.rows for part in (each.rows.trained, each.rows.retired)
    )


def scored_in(records: Iterable[TaskRecord]) -> RowSet:
    return RowSet.union(record.rows.scored for record in records if record.rows)


def known_rows(
    task: Task, earlier: Sequence[TaskRecord] = (), of_teacher: Sequence[TaskRecord] = ()
) -> KnownRows:
    """Adds the task's rows to those that it had in earlier runs, and to all that a teacher learnt from."""
    namesakes = [record for record in earlier if record.config.name == task.name]
    trained = RowSet.of([Identities.by_letters(task.train)])
    scored = RowSet.of(map(Identities.by_letters, (task.dev | task.test).values()))
    unlabelled = RowSet.of([Identities.by_letters(task.unlabelled.rows)] if task.unlabelled else [])
    unlabelled = RowSet.union([unlabelled, _unlabelled_in([*namesakes, *of_teacher])])
    retired = labelled_in([*namesakes, *of_teacher]).without(trained)
    scored = RowSet.union([scored, scored_in(namesakes)]).without(trained).without(retired)
    return KnownRows(trained, retired, scored, unlabelled)


def files_of(record: TaskRecord, sequencer: Sequencer) -> Iterator[File]:
    """Near copies are not worth a download."""
    for config in map(resolved, (record.config, *record.replayed) if record.rows else ()):
        sources = {}
        with suppress(InputError):
            sources = sources_of(config, None)
        for split, source in sources.items():
            if not isinstance(source, HubSource):
                with suppress(InputError):
                    yield read_with_any_groups(config, sequencer, split, source)


def _learnt_without_labels(records: Sequence[TaskRecord], sequencer: Sequencer) -> Iterator[File]:
    """Cuts each unlabelled file down to the rows that were learnt from, which may be few of a million."""
    learnt = _unlabelled_in(records)
    texts = np.concatenate([learnt.inputs, learnt.halves])
    for record in (each for each in records if each.rows and len(each.rows.unlabelled.inputs)):
        for config in map(resolved, (record.config, *record.replayed)):
            for path in unlabelled_paths(config):
                with suppress(InputError):
                    file = read_unlabelled(config, sequencer, unlabelled_source(config, path))
                    rows = np.flatnonzero(learnt.holds(Identities.by_letters(file.examples)))
                    yield file._replace(
                        entry=file.entry._replace(parts={"rows": file.examples.take_rows(rows)}),
                        sketches=tuple(part.take(np.isin(part.keys, texts)) for part in file.sketches),
                    )
