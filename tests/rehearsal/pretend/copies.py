"""Copies between the host and the device. One that does not block is as late as it may be."""

from functools import partial

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.rehearsal.pretend import counts, memory, streams


def across(target, source, non_blocking=False):
    to_host = memory.on_device(source)
    if not non_blocking or (to_host and not memory.is_pinned(target)):
        streams.wait()
    streams.forbid_in_a_capture("a copy between the host and the device")
    counts.launch("copy to the host" if to_host else "copy to the device")
    target.copy_(source)
    if non_blocking and to_host and memory.is_pinned(target):
        streams.at_the_next_wait(partial(_arrive, target, target.clone()))
        spoil(target)
    elif non_blocking and memory.is_pinned(source):
        streams.at_the_next_wait(partial(_require_unchanged, source, source.clone(), counts.source_line()))
    return target


def spoil(x):
    """Fills it with what no correct program reads."""
    x.fill_(torch.nan if x.is_floating_point() else -1)


def _arrive(target, values):
    with _disable_current_modes(), torch.inference_mode():
        target.copy_(values)


def _require_unchanged(source, values, line):
    if not source.isclose(values, rtol=0, atol=0, equal_nan=True).all():
        raise AssertionError(f"the host wrote to pinned memory that {line} might not have sent yet")
