"""The device's random numbers, which are apart from the host's."""

from contextlib import contextmanager

import torch

from tests.rehearsal.pretend import streams


class _Generator(torch.Generator):
    is_stuck = False  # as PyTorch 2.11 leaves it after a capture that has failed

    def graphsafe_set_state(self, other):
        self.set_state(other.get_state())
        self.is_stuck = False


GENERATOR = _Generator()
_MOST_CARDS = 8


@contextmanager
def drawing():
    """The CPU's kernels draw from the device's generator meanwhile."""
    if GENERATOR.is_stuck:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    hosts = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _get_state(device=None):
    streams.forbid_in_a_capture("reading the generator")
    return GENERATOR.get_state()


def _set_state(state, device=None):
    streams.forbid_in_a_capture("setting the generator")
    GENERATOR.set_state(state)


STAND_INS = {
    "torch.cuda.default_generators": (GENERATOR,) * _MOST_CARDS,
    "torch.cuda.manual_seed": GENERATOR.manual_seed,
    "torch.cuda.manual_seed_all": GENERATOR.manual_seed,
    "torch.cuda.get_rng_state": _get_state,
    "torch.cuda.set_rng_state": _set_state,
}
