"""The rows of the run that training starts from. It remembers which it held out, and has seen the rest."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import Identities
from wcacl_fast.tasks.holdout import Pool, is_too_few, spread, units_of
from wcacl_fast.tasks.locations import IN_MEMORY
from wcacl_fast.tasks.task import Task


class EarlierTask(Protocol):
    @property
    def config(self) -> TaskConfig: ...

    @property
    def held_out(self) -> np.ndarray | None: ...


def with_earlier_dev(pool: Pool, earlier: Sequence[EarlierTask]) -> Pool:
    """A pool with an earlier task's rows holds out the same ones. A few chance matches make no dev set."""
    if not (pool.holds_out and (known := _known(earlier))):
        return pool
    keys, units = _keys(pool.examples), units_of(pool.examples)
    dev = _unseen(keys, units, known)
    has_grown = any(np.isin(held_out, keys).mean() >= 0.5 for held_out in known)
    is_usable = not dev.all() and (has_grown or not is_too_few(dev, units))
    return pool._replace(earlier_dev=dev) if is_usable else pool


def leaks_from_earlier(tasks: Sequence[Task], earlier: Sequence[EarlierTask]) -> Iterator[str]:
    """A warning for each task that holds out rows which an earlier task has probably trained on."""
    for task in tasks:
        if task.held_out is None or not (related := [each for each in earlier if _shares_rows(task, each)]):
            continue
        dev = task.dev["dev"]
        if doubtful := int((~_unseen(_keys(dev), units_of(dev), _known(earlier))).sum()):
            yield (
                f"task {task.name!r}: the earlier run's {related[0].config.name!r} may have trained on "
                f"{doubtful:,} of its {dev.n_rows:,} held-out rows, which would flatter the score. "
                "Give it a `dev` that the earlier run has not seen."
            )


def _shares_rows(task: Task, earlier: EarlierTask) -> bool:
    now, then = task.config, earlier.config
    if earlier.held_out is not None:
        if any(np.isin(_keys(rows), earlier.held_out).any() for rows in (task.train, task.dev["dev"])):
            return True
        if (now.text, now.split_by, now.group) == (then.text, then.split_by, then.group):
            return False  # the same rows would have had the same keys
    return now.name == then.name or now.train == then.train != IN_MEMORY


def _unseen(keys: np.ndarray, units: np.ndarray, known: Sequence[np.ndarray]) -> np.ndarray:
    """[rows] bool. Rows that were since added to a held-out group are unseen too."""
    return spread(np.isin(keys, np.concatenate([keys[:0], *known])), units)


def _known(earlier: Sequence[EarlierTask]) -> list[np.ndarray]:
    return [task.held_out for task in earlier if task.held_out is not None]


def _keys(examples: Examples) -> np.ndarray:
    return Identities.of(examples).keys
