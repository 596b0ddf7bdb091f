"""The clock that `train.minutes` goes by. It stands still while a model or a data set is fetched."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

_stood_still = 0.0


def now() -> float:
    return perf_counter() - _stood_still


@contextmanager
def fetching() -> Iterator[None]:
    global _stood_still
    stopped_at = now()
    try:
        yield
    finally:
        _stood_still = perf_counter() - stopped_at
