"""Giving each row of a training file its fold, so that no task trains on what any task holds out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import Identities, Marks, keys_of, numbered, spread, units_of
from wcacl_fast.kinds.readers.base import Reader

# A row is LEFT_OUT if it would give away a dev row. If no row can be kept apart, some are SEEN: trained, and
# scored for a training score. One that is EXPOSED is a dev row which the training rows may give away.
LEFT_OUT, TRAIN, DEV, EXPOSED, SEEN = np.arange(-1, 4, dtype=np.int8)

Flags = np.ndarray  # [rows] bool


class Past(NamedTuple):
    """What earlier runs did with the rows of a table. Both flags are alike within a unit."""

    seen: Flags  # the rows that they trained on give these away, so they are never held out
    scored: Flags  # these are held out again


def divide(
    tables: Sequence[Examples],
    readers: Sequence[Reader],
    given: Sequence[Flags | None],
    alone: bool = False,
    pasts: Mapping[int, Past] = {},
    unparted: np.int8 = EXPOSED,
) -> list[np.ndarray]:
    """Each table's folds. It holds out the rows that are `given`, which may be none, or else a tenth.

    Tables that share rows hold out the same ones, unless each is to draw its tenth `alone`, by position.
    One that has a past, under its number, adds a tenth of its new rows to those that were scored before.
    Where no row can be kept apart, a tenth gets the fold `unparted`.
    """
    devs = [_drawn(*task) for task in zip(tables, readers, given, strict=True)]
    if alone or all(dev is not None and not dev.any() for dev in given):
        return [_folds(~dev, dev, EXPOSED) for dev in devs]
    rows, size = numbered(tables)
    held = Marks(size, map(Identities.take, rows, devs))
    if not (pasts or any(held.give_away(table)[~dev].any() for table, dev in zip(rows, devs, strict=True))):
        return [_folds(~dev, dev) for dev in devs]

    drawn, devs, folds = devs, _shared_tenths(tables, readers, given, rows, size, pasts), []
    held = Marks(size, map(Identities.take, rows, devs))
    for task, (table, dev, fallback) in enumerate(zip(rows, devs, drawn, strict=True)):
        train = ~held.give_away(table)
        if dev.any() or (table.cluster.any() and task not in pasts):
            folds.append(_folds(train, dev))
        else:  # each label has one text, many times over, or earlier runs have seen them all
            folds.append(_folds(train, fallback & train if unparted == SEEN else fallback, unparted))
    return folds


def held_out_before(examples: Examples, known: Sequence[np.ndarray]) -> Flags | None:
    """The rows that earlier tasks held out, given their keys. A few chance matches make no dev set."""
    if not known:
        return None
    keys, units = keys_of(examples), units_of(examples)
    dev = spread(np.isin(keys, np.concatenate(known)), units)  # with rows that were since added to a group
    has_grown = any(np.isin(held_out, keys).mean() >= 0.5 for held_out in known)
    return dev if not dev.all() and (has_grown or not _is_too_few(dev, units)) else None


def _folds(train: Flags, dev: Flags, fold_of_dev: np.int8 = DEV) -> np.ndarray:
    return np.where(dev, fold_of_dev, np.where(train, TRAIN, LEFT_OUT))


def _drawn(examples: Examples, reader: Reader, given: Flags | None) -> Flags:
    return np.bincount(reader.held_out(examples), minlength=examples.n_rows) > 0 if given is None else given


def _shared_tenths(
    tables: Sequence[Examples],
    readers: Sequence[Reader],
    given: Sequence[Flags | None],
    rows: Sequence[Identities],
    size: int,
    pasts: Mapping[int, Past],
) -> list[Flags]:
    """A task holds out what those before it do of its rows, and a tenth of the rows that they do not have."""
    devs = [np.zeros(len(table.inputs), dtype=bool) for table in rows]
    units = {task: units_of(tables[task]) for task, dev in enumerate(given) if dev is None or dev.any()}
    held, settled = (Marks(size, (rows[task].take(pasts[task].scored) for task in pasts)) for _ in range(2))

    def tenth(task: int, among: Flags) -> Flags:
        if not among.any():
            return among
        examples = tables[task] if among.all() else tables[task].take_rows(np.flatnonzero(among))
        return np.isin(units[task], readers[task].held_out_units(examples, units[task][among]))

    # The task that has the least choice comes first.
    for task in sorted(units, key=lambda task: (given[task] is None, units[task].max())):
        if (dev := given[task]) is None:
            unseen = ~pasts[task].seen if task in pasts else np.ones(len(units[task]), dtype=bool)
            dev = unseen & ~spread(~held.give_away(rows[task]), units[task])
            dev |= tenth(task, among=unseen & ~spread(settled.give_away(rows[task]), units[task]))
            dev |= tenth(task, among=unseen & ~dev & _is_too_few(dev[unseen], units[task][unseen]))
            if task in pasts:  # a label that is new gets a row, which is what a user will want to see
                firsts = readers[task].last_of_their_labels(tables[task], dev | ~unseen)
                dev |= np.isin(units[task], units[task][firsts])
        devs[task] = dev
        held.add(rows[task].take(dev))
        settled.add(rows[task])

    needed = Marks(size)  # rows without which some label would not be trained at all
    for examples, reader, table in zip(tables, readers, rows, strict=True):
        needed.add(table.take(reader.last_of_their_labels(examples, ~held.give_away(table))))
    for task in units:
        devs[task] = devs[task] & ~spread(needed.give_away(rows[task]), units[task])
    return devs


def _is_too_few(dev: Flags, units: np.ndarray) -> bool:
    return bool(len(np.unique(units[dev])) < np.count_nonzero(np.bincount(units)) / 20)
