"""Shares set by size, tilted towards the tasks with most left to learn, and withdrawn from hopeless ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from wcacl_fast.sampling import checks
from wcacl_fast.sampling.one_batch import OneBatch

_WINDOW = 50  # batches in a task's moving average
_WORST_RATIO = 10.0  # one wild batch must not outweigh a whole window
_PROGRESS = 0.95  # a level this far under the task's record is a new record
_LEAST_NEED = 0.25
_STALLED_NEED = 0.075  # not 0: only by training can a stalled task show that it has begun to learn
_GUESSED_PRIOR = 0.98  # of the first window's mean loss


class Robust(OneBatch):
    """A task's level is its recent training loss over its prior's, so 1 means that it has learnt nothing."""

    name = "robust"
    observes = True

    def __init__(
        self,
        sizes: list[int],
        *,
        seed: int = 0,
        task_weights: ArrayLike | None = None,
        initial_losses: ArrayLike | None = None,
        max_boost: float = 3.0,
        patience: int = 300,
    ) -> None:
        super().__init__(len(sizes), seed, task_weights)
        rows = np.array(sizes, dtype=np.float64)
        ceilings = checks.number("max_boost", max_boost, least=1) * (rows / rows.sum())
        self._base = np.minimum(np.sqrt(rows) / np.sqrt(rows).sum(), ceilings)
        self._patience = checks.integer("patience", patience, least=1)
        self._guesses_priors = initial_losses is None
        self._priors = np.zeros(len(sizes))
        if initial_losses is not None:
            self._priors = np.array(checks.numbers("initial_losses", initial_losses, len(sizes)))
        self._seen = [0] * len(sizes)
        self._waited = [0] * len(sizes)  # batches since the record
        self._levels = np.ones(len(sizes))
        self._records = np.full(len(sizes), _WORST_RATIO)
        self._credits = np.array([self._uniform() for _ in sizes])
        self._review()

    def observe(self, task: int, loss: float, after: float | None = None) -> None:
        task, loss = checks.observation(task, loss, self._n_tasks)
        self._seen[task] += 1
        rate = 1 / min(self._seen[task], _WINDOW)
        if self._guesses_priors and self._seen[task] <= _WINDOW:
            self._priors[task] += rate * (_GUESSED_PRIOR * loss - self._priors[task])
        prior = float(self._priors[task])
        ratio = min(loss / prior, _WORST_RATIO) if prior else _WORST_RATIO
        self._levels[task] += rate * (ratio - self._levels[task])
        self._waited[task] += 1
        if self._levels[task] < _PROGRESS * self._records[task]:
            self._records[task], self._waited[task] = self._levels[task], 0
        self._review()

    def _review(self) -> None:
        stalled = (self._levels >= 1) & (np.array(self._waited) >= self._patience)
        self._favour(self._base * np.where(stalled, _STALLED_NEED, self._levels.clip(_LEAST_NEED, 1)))

    def _draw(self) -> int:
        """In turns rather than by chance, so that even a short run gives each task its share."""
        self._credits += self._policy
        task = int(np.where(self._policy > 0, self._credits, -np.inf).argmax())
        self._credits[task] -= 1
        return task

    def _save(self) -> dict[str, Any]:
        return {
            "seen": self._seen[:],
            "waited": self._waited[:],
            "priors": self._priors.tolist(),
            "levels": self._levels.tolist(),
            "records": self._records.tolist(),
            "credits": self._credits.tolist(),
        }

    def _restore(self, state: Mapping[str, Any]) -> None:
        n = self._n_tasks
        seen, waited = (checks.integers(key, state[key], n) for key in ("seen", "waited"))
        priors, levels, records = (
            checks.numbers(key, state[key], n) for key in ("priors", "levels", "records")
        )
        credits = checks.numbers("credits", state["credits"], n, least=-2 * n, most=2 * n)
        self._seen, self._waited = seen, waited
        self._priors, self._levels, self._records, self._credits = map(
            np.array, (priors, levels, records, credits)
        )
        self._review()
