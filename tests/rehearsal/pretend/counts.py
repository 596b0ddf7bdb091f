"""What the host has asked of the device and of the other ranks."""

import inspect
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

# Nobody looks in these for the cause of a wait or of a collective.
_GO_BETWEENS = "/rehearsal/pretend/", "/torch/", "/deepspeed/comm/", "/typing_extensions.py"

_open = []


@dataclass
class Counts:
    """Launches are counted by operator, and the rest by the line of source that caused them."""

    launches: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)
    device_collectives: Counter = field(default_factory=Counter)
    host_collectives: Counter = field(default_factory=Counter)

    def totals(self):
        return {name: counter.total() for name, counter in vars(self).items()}


@contextmanager
def counting():
    _open.append(counts := Counts())
    try:
        yield counts
    finally:
        _open.pop()


def launch(name):
    for counts in _open:
        counts.launches[name] += 1


def wait():
    for counts in _open:
        counts.waits[source_line()] += 1


def collective(on_device):
    for counts in _open:
        (counts.device_collectives if on_device else counts.host_collectives)[source_line()] += 1


def source_line():
    frame = inspect.currentframe()
    while any(part in frame.f_code.co_filename for part in _GO_BETWEENS):
        frame = frame.f_back
    return f"{Path(*Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"
