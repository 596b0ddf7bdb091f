"""Notices when one task takes over the worst-case curriculum."""

import logging

log = logging.getLogger(__name__)

_FIRST_WINDOW = 300  # batches, so that a capture from the start is reported early
_LATER_WINDOWS = 5  # times as long, so that a long run meets no streak by chance
_LEAST_ROUNDS, _LEAST_BATCHES = 16, 40  # for one task from the very start, before that is reported


class CaptureWatch:
    """Warns once, when one task leaves the others under a quarter of their even share of a window."""

    def __init__(self, names: list[str], capacity: int) -> None:
        self._names = names
        self._first_window = max(_FIRST_WINDOW, 6 * capacity)  # one full queue is not a capture
        self._window = self._first_window
        self._batches = [0] * len(names)
        self._total = 0
        self._warned = False
        self._watches_the_start, self._opening = True, list[int]()  # the tasks of the first rounds

    def count(self, task: int, batches: int) -> None:
        if self._watches_the_start:
            self._watch_the_start(task, batches)
        self._batches[task] += batches
        self._total += batches
        if self._warned or self._total < self._window:
            return
        most = max(self._batches)
        if 1 - most / self._total < (1 - 1 / len(self._names)) / 4:
            self._warn(self._batches.index(most), most, self._total)
        self._batches, self._total = [0] * len(self._names), 0
        self._window = _LATER_WINDOWS * self._first_window

    def _watch_the_start(self, task: int, batches: int) -> None:
        """A short run ends before the first window, so it is told if one task has had every round."""
        self._opening.append(task)
        total = self._total + batches
        if len(set(self._opening)) > 1 or len(self._names) == 1:
            self._watches_the_start = False
        elif len(self._opening) >= _LEAST_ROUNDS and total >= _LEAST_BATCHES:
            self._watches_the_start = False
            self._warn(task, total, total)

    def _warn(self, task: int, taken: int, total: int) -> None:
        self._warned = True
        log.warning(
            "Task %s has captured the worst-case curriculum: it took %d of the last %d batches. Its loss "
            'may be on a larger scale, or its labels may be unlearnable. Try the strategy "robust", or '
            "lower the task's weight.",
            *(self._names[task], taken, total),
        )
