"""Which rows give each other away, within a task and between tasks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import Identities

Rows = np.ndarray | slice


class Numbered(NamedTuple):
    """[rows] each: some rows' identities, numbered from 1 over all the rows that are compared. 0 is none."""

    inputs: np.ndarray
    first: np.ndarray
    second: np.ndarray
    cluster: np.ndarray

    def take(self, rows: Rows) -> "Numbered":
        return Numbered(*(part[rows] for part in self))


class Marks:
    """A set of rows, which tells what other rows they give away.

    Two rows give each other away if they have the same input, if one is a single text and the other a pair
    that holds it, or if they share a value of `split_by`. Two pairs that share only one half do not.
    """

    def __init__(self, size: int) -> None:
        self._wholes, self._halves = np.zeros((2, size), dtype=bool)

    def add(self, rows: Numbered) -> None:
        self._wholes[rows.inputs] = self._wholes[rows.cluster] = True
        self._halves[rows.first[rows.second > 0]] = self._halves[rows.second] = True
        self._wholes[0] = self._halves[0] = False

    def give_away(self, rows: Numbered) -> np.ndarray:
        """[rows] bool."""
        return np.logical_or.reduce([self._halves[rows.inputs], *(self._wholes[part] for part in rows)])


def numbered(parts: Sequence[Examples]) -> tuple[list[Numbered], int]:
    """With the size that `Marks` needs. Small numbers make a set an array, and a lookup an index."""
    identities = [Identities.of(examples) for examples in parts]
    hashes = [np.stack([own.inputs, own.first, own.second, own.cluster]) for own in identities]
    distinct = np.unique(np.concatenate([np.zeros(1, dtype=np.uint64), *map(np.unique, hashes)]))
    return [Numbered(*np.searchsorted(distinct, own)) for own in hashes], len(distinct)
