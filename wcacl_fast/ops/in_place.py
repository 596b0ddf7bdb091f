"""Lets an op add a weight's gradient straight to `weight.grad`, which spares a dense temporary.

Only the plain back end allows it: ZeRO has to see every gradient arrive.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor


class Ledger:
    """Of one backward pass: which gradients are still zero."""

    def __init__(self, all_zero: bool) -> None:
        self._all_zero, self._written = all_zero, set[int]()

    def claim(self, weight: Tensor) -> tuple[Tensor, bool]:
        """Gives `weight.grad` for one write, and whether to add to it. If not, overwriting is faster.

        What autograd itself adds comes later, since it waits for every use of the weight.
        """
        assert weight.grad is not None
        add = not self._all_zero or id(weight) in self._written
        self._written.add(id(weight))
        return weight.grad, add


_ledger: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def gradients_in_place(all_zero: bool) -> Iterator[None]:
    """Around a forward pass that gets exactly one `backward`. `all_zero` tells of the gradients now."""
    token = _ledger.set(Ledger(all_zero))
    try:
        yield
    finally:
        _ledger.reset(token)


def ledger_for(weight: Tensor) -> Ledger | None:
    """For an op's forward pass. None if its backward pass has to leave the gradient to autograd."""
    return _ledger.get() if weight.is_leaf and weight.grad is not None else None
