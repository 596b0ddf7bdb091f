"""A scheduler's or a user's request to stop, held back until the run can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from wcacl_fast.errors import Interrupted
from wcacl_fast.hardware.ranks import Ranks

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@contextmanager
def deferred_signals(ranks: Ranks) -> Iterator[Callable[..., Any]]:
    """Yields a collective call that raises `Interrupted` on every rank once any has had a signal.

    The same message carries a wish, such as to save: the call returns whether any rank has it.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        received.append(number)

    def poll(wish: bool = False) -> bool:
        if (number := ranks.most(received[0] if received else int(wish))) in _SIGNALS:  # none of them is 1
            raise Interrupted(number)
        return bool(number)

    may_handle = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, note) for number in _SIGNALS if may_handle}
    try:
        yield poll
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    poll()  # one that came during the last writes must still stop a workflow of several runs
