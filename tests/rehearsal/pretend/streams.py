"""Streams, events, and the host's waits for them. Work is done as it is queued, so streams cannot race."""

import time
import warnings
from contextlib import AbstractContextManager
from types import SimpleNamespace

from tests.rehearsal.pretend import counts

_DEBUG_MODES = ("default", "warn", "error")
_SYNCHRONIZING = "called a synchronizing CUDA operation"


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = device

    def wait_stream(self, stream):
        """Only the device waits."""

    def wait_event(self, event):
        """Only the device waits."""

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        wait()


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._time = None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def wait(self, stream=None):
        """Only the device waits."""

    def query(self):
        _finish()
        return True

    def synchronize(self):
        synchronize()

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


DEFAULT = Stream()
state = SimpleNamespace(stream=DEFAULT, capture=None, debug_mode=0, in_flight=[])


class _Using(AbstractContextManager):
    """Not a generator, which would restore the stream when it is collected: a failed capture does not."""

    def __init__(self, stream):
        self._stream = stream

    def __enter__(self):
        self._before, state.stream = state.stream, self._stream or state.stream

    def __exit__(self, *error):
        state.stream = self._before


def wait():
    """The host needs a result."""
    if _DEBUG_MODES[state.debug_mode] == "error":
        raise RuntimeError(_SYNCHRONIZING)
    if _DEBUG_MODES[state.debug_mode] == "warn":
        warnings.warn(_SYNCHRONIZING, stacklevel=2)
    synchronize()


def synchronize(device=None):
    """PyTorch's debug mode does not see this kind of wait."""
    forbid_in_a_capture("a wait for the device")
    counts.wait()
    _finish()


def forbid_in_a_capture(what):
    """It spoils the capture even if the error is caught."""
    if state.capture:
        state.capture.is_spoilt = True
        raise RuntimeError(
            f"CUDA error: operation not permitted when stream is capturing: {what} at {counts.source_line()}"
        )


def at_the_next_wait(function):
    state.in_flight.append(function)


def _finish():
    functions, state.in_flight = state.in_flight, []
    for function in functions:
        function()


def _set_debug_mode(mode):
    state.debug_mode = _DEBUG_MODES.index(mode) if isinstance(mode, str) else mode


STAND_INS = {
    "torch.cuda.Stream": Stream,
    "torch.cuda.Event": Event,
    "torch.Tensor.record_stream": lambda x, stream: None,
    "torch.cuda.stream": _Using,
    "torch.cuda.set_stream": lambda stream: setattr(state, "stream", stream),
    "torch.cuda.current_stream": lambda device=None: state.stream,
    "torch.cuda.default_stream": lambda device=None: DEFAULT,
    "torch.cuda.synchronize": synchronize,
    "torch.cuda.is_current_stream_capturing": lambda: state.capture is not None,
    "torch.cuda.set_sync_debug_mode": _set_debug_mode,
    "torch.cuda.get_sync_debug_mode": lambda: state.debug_mode,
}
