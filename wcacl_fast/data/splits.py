"""One file's examples as they are collected, with a record of the rows that were left out."""

from array import array
from dataclasses import dataclass, field

import numpy as np

from wcacl_fast.data.examples import Examples, fixed_order, offsets_of
from wcacl_fast.data.tokeniser import Encoded


@dataclass
class Notes:
    """What reading a file found, as plain JSON data. Places, such as "line 7", do not name the file."""

    labels: dict[str, str] = field(default_factory=dict)  # label -> its first place, in the targets' order
    skipped: dict[str, int] = field(default_factory=dict)  # reason -> rows
    first_skipped: dict[str, str] = field(default_factory=dict)  # reason -> place
    doubts: list[str] = field(default_factory=list)  # each starts with its place

    def skip(self, reason: str, place: str) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + 1
        self.first_skipped.setdefault(reason, place)


class Collector:
    """Appends sequences to flat buffers, so that a large file never exists as Python objects."""

    def __init__(self) -> None:
        self._tokens, self._segments = array("i"), array("B")
        self._lengths, self._rows, self._truncated = array("q"), array("q"), array("B")

    def add(self, sequence: Encoded, same_row: bool = False) -> None:
        self._tokens.fromlist(sequence.tokens)
        self._segments.fromlist(sequence.segments)
        self._lengths.append(len(sequence.tokens))
        self._rows.append(self._rows[-1] + (not same_row) if self._rows else 0)
        self._truncated.append(sequence.truncated)

    def examples(self, targets: np.ndarray, **extras: np.ndarray) -> Examples:
        return Examples(
            tokens=np.asarray(self._tokens),
            segments=np.asarray(self._segments),
            offsets=offsets_of(self._lengths),
            targets=np.asarray(targets, dtype=np.float32),
            rows=np.asarray(self._rows, dtype=np.int64),
            extras={"truncated": np.asarray(self._truncated, dtype=bool), **extras},
        )


def every_tenth(order: np.ndarray, total: int) -> np.ndarray:
    """A tenth of `total` items, spread evenly over `order`. No two are neighbours there."""
    count = min(max(round(total / 10), 1), len(order) // 2)
    return order[(2 * np.arange(count) + 1) * len(order) // max(2 * count, 1)]


def tenth_sparing_labels(rows: np.ndarray, labels: np.ndarray, n_rows: int) -> np.ndarray:
    """Row `rows[i]` has `labels[i]`. A label that the tenth would take whole keeps its first row."""
    tenth = every_tenth(fixed_order(n_rows), n_rows)
    lost = ~np.isin(labels, labels[~np.isin(rows, tenth)])
    return np.setdiff1d(tenth, rows[lost][np.unique(labels[lost], return_index=True)[1]])
