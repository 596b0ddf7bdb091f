"""Which texts are new to a task: in none of its files, and no near copy of one that is."""

from collections.abc import Sequence

import numpy as np

from wcacl_fast.data.copies import NearCopies
from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import Identities, IdentityCollector, RowSet, apart_from_sketches
from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.tasks.history import files_of, labelled_in, scored_in


class Labelled:
    """A task's rows: those that its run remembers, and those that its files have now."""

    def __init__(self, record: TaskRecord, sequencer: Sequencer) -> None:
        self._files = list({file.entry.name: file for file in files_of(record, sequencer)}.values())
        self.to_train_on = [file.examples for file in self._files if "train" in file.entry.parts]
        self._remembered = RowSet.union([labelled_in([record]), scored_in([record])])

    def new_among(self, rows: Sequence[Sequence[str]]) -> list[int]:
        """Takes each row's text or pair. Of rows that are near copies of each other, the first is new."""
        if not rows:
            return []
        collector, n = IdentityCollector(), len(rows)
        for texts in rows:
            collector.add(texts)
        tokenless = Examples(np.zeros(0), np.zeros(0), np.zeros(n + 1), np.zeros((n, 1)), np.arange(n))
        examples, sketches = apart_from_sketches(collector.attached_to(tokenless))
        copies = NearCopies.among([sketches, *(part for file in self._files for part in file.sketches)])
        families = Identities.by_families(copies.marked(examples))
        in_files = RowSet.of(Identities.by_families(copies.marked(file.examples)) for file in self._files)
        is_known = in_files.holds(families) | self._remembered.holds(Identities.by_letters(examples))
        firsts = np.unique(families.inputs, return_index=True)[1]
        return np.sort(firsts[~np.isin(families.inputs[firsts], families.inputs[is_known])]).tolist()
