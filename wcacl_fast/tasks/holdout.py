"""Choosing the rows to hold out, for all tasks together, so that no task trains on another's dev rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import Identities
from wcacl_fast.tasks.overlap import Marks, Numbered, numbered
from wcacl_fast.tasks.readers import Reader


class Pool(NamedTuple):
    """All rows of a task's training file."""

    examples: Examples
    reader: Reader
    holds_out: bool  # whether its dev rows have to come from here
    earlier_dev: np.ndarray | None = None  # [rows] bool: its dev rows, if an earlier run has seen the others


class Division(NamedTuple):
    """[rows] bool each. A row in neither would give away a dev row, and so is left out."""

    train: np.ndarray
    dev: np.ndarray
    is_apart: bool = True  # False if no care was taken that `train` gives none of `dev` away


def divide(pools: Sequence[Pool]) -> list[Division]:
    """A tenth of each pool that holds out. Tasks that share rows hold out the same ones."""
    alone = [divide_alone(pool) for pool in pools]
    if not any(pool.holds_out for pool in pools):
        return alone
    rows, size = numbered([pool.examples for pool in pools])
    held = _marks(rows, [division.dev for division in alone], size)
    # An experiment that was sound in the first release keeps its rows, and so its model.
    if not any(held.give_away(own)[division.train].any() for own, division in zip(rows, alone, strict=True)):
        return [division._replace(is_apart=True) for division in alone]
    devs = _dev_rows(pools, rows, size)
    held, divisions = _marks(rows, devs, size), []
    for own, dev, fallback in zip(rows, devs, alone, strict=True):
        train = ~held.give_away(own)
        # If each label has one text, many times over, a flattering score with a warning beats no run at all.
        is_stuck = not dev.any() and not fallback.is_apart and not own.cluster.any()
        divisions.append(
            fallback._replace(train=fallback.train & train) if is_stuck else Division(train, dev)
        )
    return divisions


def divide_alone(pool: Pool) -> Division:
    """With no regard to duplicates or to other tasks, as runs of format 1 were divided."""
    dev = np.zeros(pool.examples.n_rows, dtype=bool)
    if pool.earlier_dev is not None:
        dev |= pool.earlier_dev
    elif pool.holds_out:
        dev[pool.reader.held_out(pool.examples)] = True
    return Division(~dev, dev, is_apart=not pool.holds_out)


def _marks(rows: Sequence[Numbered], chosen: Sequence[np.ndarray], size: int) -> Marks:
    marks = Marks(size)
    for own, flags in zip(rows, chosen, strict=True):
        marks.add(own.take(flags))
    return marks


def _dev_rows(pools: Sequence[Pool], rows: Sequence[Numbered], size: int) -> list[np.ndarray]:
    units = {place: units_of(pool.examples) for place, pool in enumerate(pools) if pool.holds_out}
    devs = [np.zeros(pool.examples.n_rows, dtype=bool) for pool in pools]
    held, settled = Marks(size), Marks(size)
    # Those with least choice go first.
    for place in sorted(units, key=lambda place: (pools[place].earlier_dev is None, units[place].max())):
        devs[place] = _choose(pools[place], units[place], rows[place], held, settled)
        held.add(rows[place].take(devs[place]))
        settled.add(rows[place])

    last = [_last_of_their_labels(pool, ~held.give_away(own)) for pool, own in zip(pools, rows, strict=True)]
    needed = _marks(rows, last, size)
    for place, own_units in units.items():
        devs[place] &= ~spread(needed.give_away(rows[place]), own_units)
    return devs


def _choose(pool: Pool, units: np.ndarray, rows: Numbered, held: Marks, settled: Marks) -> np.ndarray:
    """What earlier tasks hold out of its rows, and a tenth of the rows that they do not have."""
    if pool.earlier_dev is not None:
        return pool.earlier_dev.copy()
    inherited = ~spread(~held.give_away(rows), units)
    dev = inherited | _tenth(pool, units, among=~spread(settled.give_away(rows), units))
    return dev | _tenth(pool, units, among=~dev) if is_too_few(dev, units) else dev


def is_too_few(dev: np.ndarray, units: np.ndarray) -> bool:
    return bool(len(np.unique(units[dev])) < (units.max() + 1) / 20)


def _tenth(pool: Pool, units: np.ndarray, among: np.ndarray) -> np.ndarray:
    if not among.any():
        return among
    examples = pool.examples if among.all() else pool.examples.take_rows(np.flatnonzero(among))
    return np.isin(units, pool.reader.held_out_units(examples, units[among]))


def units_of(examples: Examples) -> np.ndarray:
    """[rows], numbered as they first appear. A unit is a cluster or a group, or else duplicates."""
    own, n_rows = Identities.of(examples), examples.n_rows
    links = np.stack([own.cluster, own.group, np.where(own.cluster | own.group, np.uint64(0), own.inputs)])
    rows = np.nonzero(links)[1]
    values, numbers = np.unique(links[links > 0], return_inverse=True)
    edges = coo_array((np.ones(len(rows), bool), (rows, n_rows + numbers)), (n_rows + len(values),) * 2)
    return connected_components(edges, directed=False)[1][:n_rows]


def spread(flags: np.ndarray, units: np.ndarray) -> np.ndarray:
    """For each row, whether any row of its unit is flagged."""
    return np.bincount(units, flags)[units] > 0


def _last_of_their_labels(pool: Pool, train: np.ndarray) -> np.ndarray:
    """A row for each label that would not be trained at all."""
    rows, labels = pool.reader.labelled(pool.examples)
    lost = ~np.isin(labels, labels[train[rows]])
    return rows[lost][np.unique(labels[lost], return_index=True)[1]]
