"""Elementwise work on a GPU: a reference under torch.compile, checked whenever a kernel is built for it.

The check takes the arguments at hand, since small examples would not do: Dynamo builds another kernel for
each width, dtype, dropout rate and gradient mode, and tunes it to the first number of rows.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from wcacl_fast.ops.dispatch import assert_same_effects, takes_gpu_paths, trusted

_ALIGNMENT = 16  # bytes
# From a few thousand rows on, this fusion would compile another LayerNorm kernel in the middle of a run.
INDUCTOR_OPTIONS = {"triton.mix_order_reduction": False}

REGISTERED: "weakref.WeakValueDictionary[str, Compiled]" = weakref.WeakValueDictionary()
_compiles = ContextVar("compiles", default=True)


@contextmanager
def uncompiled() -> Iterator[None]:
    """This thread runs the references, as for a job that would be over before their kernels were built."""
    token = _compiles.set(False)
    try:
        yield
    finally:
        _compiles.reset(token)


class Compiled:
    """Call it like `reference`, whose first argument is [rows, width]."""

    def __init__(self, name: str, reference: Callable[..., Any]) -> None:
        self.name, self.reference = name, reference
        self._trusted: dict[Hashable, bool] = {}  # by variant
        self._may_build = False
        REGISTERED.setdefault(name, self)

    @cached_property
    def fast(self) -> Callable[..., Any]:
        return torch.compile(self.reference, dynamic=True, backend=self._build)  # its import is slow

    def __call__(self, x: Tensor, *others: Any) -> Any:
        arguments = x, *others
        # A single row would get a kernel of its own.
        if (
            not (takes_gpu_paths(x.device) and _compiles.get())
            or len(x) < 2
            or any(map(_is_misaligned, others))
        ):
            return self.reference(*arguments)
        variant = x.device, torch.is_grad_enabled(), _traits(arguments)
        if self._trusted.get(variant):
            try:
                return self.fast(*arguments)
            except torch._dynamo.exc.BackendCompilerFailed:
                del self._trusted[variant]  # Dynamo has a reason of its own for a new kernel, such as a size
        with self._building():
            if variant not in self._trusted:
                check = partial(assert_same_effects, self.fast, self.reference, arguments)
                self._trusted[variant] = trusted(self.name, x.device, check)
            return (self.fast if self._trusted[variant] else self.reference)(*arguments)

    @contextmanager
    def _building(self) -> Iterator[None]:
        self._may_build = True
        try:
            # A symbolic float would be a tensor on the host, with a CPU kernel of its own.
            with torch._dynamo.config.patch(specialize_float=True):
                yield
        finally:
            self._may_build = False

    def _build(self, graph: torch.fx.GraphModule, inputs: list) -> Callable:
        if not self._may_build:
            raise RuntimeError("a new kernel needs its check")
        return inductor(graph, inputs)


def inductor(graph: torch.fx.GraphModule, inputs: list) -> Callable:
    backend: Callable[..., Callable] = torch._dynamo.lookup_backend("inductor")
    return backend(graph, inputs, config_patches=INDUCTOR_OPTIONS)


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
