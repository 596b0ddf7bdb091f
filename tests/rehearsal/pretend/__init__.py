"""A pretend CUDA device on a CPU: the product takes its GPU branches, under a GPU's rules, and is counted.

    with pretend.device(pretend.T4), pretend.counting() as counts:
        torch.ones(3, device="cuda").sum().item()

The product remembers what it has learnt of a device, so whole runs belong in the processes of `workers`.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

from tests.rehearsal.pretend import cards, functions, generator, graphs, kernels, memory, nccl, streams
from tests.rehearsal.pretend.cards import H100, T4, Card
from tests.rehearsal.pretend.counts import counting
from tests.rehearsal.pretend.memory import only_free
from tests.rehearsal.pretend.operators import Operators

__all__ = ["H100", "T4", "Card", "counting", "device", "only_free"]


@contextmanager
def device(card=H100):
    """For the calling thread."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(vars(cards.current), card=card))
        stack.enter_context(mock.patch.dict(vars(streams.state), in_flight=[]))
        for part in cards, functions, generator, graphs, kernels, memory, nccl, streams:
            for name, stand_in in part.STAND_INS.items():
                stack.enter_context(mock.patch(name, stand_in, create=True))
        with functions.Functions(), Operators():
            yield
