"""A bar on a terminal, and plain lines in a log file. Both go to standard error."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_PER_LINE = 15


class Meter:
    def __init__(self, bar: Progress | None, steps: int, step: int, tokens: int) -> None:
        self.loss: float | None = None
        self._bar, self._first = bar, (step, tokens)
        self._started = self._last_line = time.monotonic()
        if bar:
            self._row = bar.add_task("", total=steps, completed=step)

    def show(self, step: int, steps: int, tokens: int) -> None:
        now = time.monotonic()
        elapsed, (first_step, first_tokens) = now - self._started, self._first
        left = timedelta(seconds=round(elapsed / (step - first_step) * (steps - step)))
        loss = "" if self.loss is None else f"  loss {self.loss:.4f}"
        text = f"step {step}/{steps}{loss}  {(tokens - first_tokens) / elapsed:,.0f} tokens/s  {left} left"
        if self._bar:
            self._bar.update(self._row, total=steps, completed=step, description=text)
        elif now - self._last_line >= _SECONDS_PER_LINE or step == steps:
            self._last_line = now
            log.info("%s", text)


@contextmanager
def meter(steps: int, step: int, tokens: int) -> Iterator[Meter]:
    """Silent wherever the log is: on all ranks but the first, and in a host that has not asked for it."""
    console = Console(stderr=True)
    if not (console.is_terminal and log.isEnabledFor(logging.INFO)):
        yield Meter(None, steps, step, tokens)
        return
    columns = BarColumn(bar_width=20), TextColumn("{task.description}")
    with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False) as bar:
        yield Meter(bar, steps, step, tokens)


def counted(items: Iterable[T], news: str, size: Callable[[T], int] = lambda item: 1) -> Iterator[T]:
    """Logs the `news` now and then, with how many have passed in place of its %s."""
    done, told = 0, time.monotonic()
    for item in items:
        yield item
        done += size(item)
        if time.monotonic() - told >= _SECONDS_PER_LINE:
            told = time.monotonic()
            log.info(news, f"{done:,}")
