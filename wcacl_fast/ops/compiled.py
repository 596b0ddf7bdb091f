"""Elementwise work on a GPU: a reference under torch.compile, checked on the arguments that it first meets.

Small examples would not do. Dynamo builds another kernel for each width, dtype, dropout rate and gradient
mode, and tunes it to the first number of rows.
"""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from wcacl_fast.ops.dispatch import assert_same_effects, takes_gpu_paths, trusted

_ALIGNMENT = 16  # bytes


class Compiled:
    """Call it like `reference`, whose first argument is [rows, width]."""

    def __init__(self, name: str, reference: Callable[..., Tensor]) -> None:
        self.name, self.reference = name, reference
        self._chosen: dict[Hashable, Callable[..., Tensor]] = {}

    @cached_property
    def fast(self) -> Callable[..., Tensor]:
        return torch.compile(self.reference, dynamic=True)  # its import is slow

    def __call__(self, x: Tensor, *others: Any) -> Tensor:
        arguments = x, *others
        # A single row would get a kernel of its own.
        if not takes_gpu_paths(x.device) or len(x) < 2 or any(map(_is_misaligned, others)):
            return self.reference(*arguments)
        variant = x.device, torch.is_grad_enabled(), _traits(arguments)
        if variant not in self._chosen:
            check = partial(self._check, arguments)
            self._chosen[variant] = self.fast if trusted(self.name, x.device, check) else self.reference
        return self._chosen[variant](*arguments)

    def _check(self, arguments: tuple) -> None:
        # This call compiles. A symbolic float would be a tensor on the host, with a CPU kernel of its own.
        with torch._dynamo.config.patch(specialize_float=True):
            assert_same_effects(self.fast, self.reference, arguments)


def _is_misaligned(x: object) -> bool:
    """Inductor takes all parameters to be aligned if the first was, but ZeRO lays them end to end."""
    return isinstance(x, nn.Parameter) and x.data_ptr() % _ALIGNMENT != 0


def _traits(x: object) -> Hashable:
    """What tells one kernel from another. Rows and integers are symbolic."""
    if isinstance(x, tuple):
        return tuple(map(_traits, x))
    if isinstance(x, Tensor):
        return x.dtype, x.shape[-1:], x.requires_grad
    return int if isinstance(x, int) else x
