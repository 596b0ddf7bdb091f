"""Telling a process that takes long from one that is stuck."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread
from time import process_time

import psutil

INTERVAL = 60.0  # seconds between two looks
# Both are well above what the libraries' idle threads use.
_SHARE_OF_A_CORE, _BYTES_A_SECOND = 0.05, 4096


@contextmanager
def reporting_progress(report: Callable[[], object]) -> Iterator[None]:
    """Calls `report` from another thread, after each interval in which the process computed, read or wrote.

    So a download or a tokeniser needs no hook. Once the block has ended, no report is under way.
    """
    ended, failures = Event(), list[Exception]()

    def watch() -> None:
        try:
            before = _work_done()
            while not ended.wait(INTERVAL):
                if (done := _work_done()) - before > INTERVAL:
                    report()
                before = done
        except Exception as error:
            failures.append(error)

    watcher = Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
    watcher.join()  # not after an exception, which ends the process whatever the others do
    if failures:
        raise failures[0]


def _work_done() -> float:
    """In seconds at the slowest pace that still counts as progress."""
    counters = psutil.Process().io_counters()
    return process_time() / _SHARE_OF_A_CORE + (counters.read_chars + counters.write_chars) / _BYTES_A_SECOND
