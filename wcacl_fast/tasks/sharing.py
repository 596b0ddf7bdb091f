"""Tasks that label the same rows of one table, and so can train in one pass through the encoder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.tasks.task import Task
from wcacl_fast.terms import COMPARING_HEADS


@dataclass(frozen=True)
class SharedRows:
    """Tasks are known by their place in the experiment."""

    rows: dict[int, np.ndarray]  # by task: each of its examples' row of the table
    examples: dict[int, np.ndarray]  # by task: its example for each row of the table, or -1

    @cached_property
    def rows_per_label(self) -> float:
        labelled = np.concatenate(list(self.rows.values()))
        return len(np.unique(labelled)) / len(labelled)

    def others(self, task: int, example: int) -> Iterator[tuple[int, int]]:
        """The other tasks that label the same row, each with its own example."""
        row = self.rows[task][example]
        numbers = ((other, int(by_row[row])) for other, by_row in self.examples.items() if other != task)
        return ((other, number) for other, number in numbers if number >= 0)


def shared_rows(tasks: Sequence[Task]) -> dict[int, SharedRows]:
    """For each task that shares its table with another."""
    tables: dict[tuple, list[int]] = {}
    for number, task in enumerate(tasks):
        if not task.kind.per_token:
            config, is_apart = task.config, task.config.head_type in COMPARING_HEADS
            place = config.train, config.dataset, config.subset, config.sheet, config.path, *config.text
            tables.setdefault((place, task.reader.settings, is_apart), []).append(number)
    found: dict[int, SharedRows] = {}
    for numbers in tables.values():
        if len(numbers) > 1:
            found |= _joined({number: _keys(tasks[number].train) for number in numbers})
    return found


def distinct_shares(tasks: Sequence[Task], share_rows: bool) -> list[float]:
    """For each task, what to multiply its rows by so that a row that several tasks share counts once."""
    shared = shared_rows(tasks) if share_rows else {}
    return [shared[number].rows_per_label if number in shared else 1.0 for number in range(len(tasks))]


def _joined(keys: dict[int, np.ndarray]) -> dict[int, SharedRows]:
    """A task that has few of its rows in common with the others stays alone."""
    distinct, counts = np.unique(np.concatenate(list(keys.values())), return_counts=True)
    rows = {task: np.searchsorted(distinct, keys[task]) for task in keys}
    least = min(map(len, rows.values())) / 10
    rows = {task: rows[task] for task in rows if (counts[rows[task]] > 1).sum() >= least}
    examples = {task: np.full(len(distinct), -1) for task in rows}
    for task, its_rows in rows.items():
        examples[task][its_rows] = np.arange(len(its_rows))
    return dict.fromkeys(rows, SharedRows(rows, examples)) if len(rows) > 1 else {}


def _keys(examples: Examples) -> np.ndarray:
    """Equal for equal tokens. The n-th of several duplicates is matched with the other task's n-th."""
    hashes = examples.token_hashes()
    order = np.argsort(hashes, kind="stable")
    hashes[order] += np.arange(len(order)) - np.searchsorted(hashes[order], hashes[order])
    return hashes
