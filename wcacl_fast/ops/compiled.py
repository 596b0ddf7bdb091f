"""On a GPU, a reference runs under torch.compile, and is checked whenever a kernel is built for it.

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

from wcacl_fast.ops.dispatch import CHECKING, assert_same_effects, takes_gpu_paths, trusted

ALIGNMENT = 16  # bytes. Inductor takes all parameters to be aligned so, if the first that it saw was
INDUCTOR_OPTIONS = {
    # From a few thousand rows on, this fusion would compile another LayerNorm kernel in the middle of a run.
    "triton.mix_order_reduction": False,
    "fallback_random": True,  # attention's dropout then draws the same masks as it does uncompiled
}
_DYNAMO_OPTIONS = {
    "specialize_float": True,  # a symbolic float would be a tensor on the host, with a CPU kernel of its own
    "recompile_limit": 256,  # every kind of layer of every encoder is a variant of one function
}

REGISTERED: "weakref.WeakValueDictionary[str, Compiled]" = weakref.WeakValueDictionary()
_compiles = ContextVar("compiles", default=True)
_may_build = ContextVar("may build", default=False)


@contextmanager
def _setting(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def uncompiled() -> Iterator[None]:
    """This thread runs the references, as for a job that would be over before their kernels were built."""
    with _setting(_compiles, False):
        yield


def compiles_on(device: torch.device) -> bool:
    return takes_gpu_paths(device) and _compiles.get()


class Compiled:
    """Call it like `reference`, whose first argument is [rows, width]. Threads may share it."""

    def __init__(self, name: str, reference: Callable[..., Any]) -> None:
        self.name, self.reference = name, reference
        self._trusted: dict[Hashable, bool] = {}  # by variant
        REGISTERED.setdefault(name, self)

    @cached_property
    def fast(self) -> Callable[..., Any]:
        return torch.compile(self.reference, fullgraph=True, dynamic=True, backend=_build)  # a slow import

    def __call__(self, x: Tensor, *others: Any) -> Any:
        # Within a compiled layer it is a part of that. A single row would get a kernel of its own.
        is_traced = torch.compiler.is_dynamo_compiling()
        if is_traced or not compiles_on(x.device) or len(x) < 2 or any(map(_is_misaligned, others)):
            return self.reference(x, *others)
        return self.run(x.device, _traits((x, *others)), x, *others)

    def run(self, device: torch.device, traits: Hashable, *arguments: Any) -> Any:
        """`traits` tell apart the arguments that are known to need kernels of their own."""
        variant = device, torch.is_grad_enabled(), traits
        is_trusted = self._trusted.get(variant)
        if is_trusted:
            try:
                return self.fast(*arguments)
            except (torch._dynamo.exc.BackendCompilerFailed, torch._dynamo.exc.FailOnRecompileLimitHit):
                pass  # Dynamo has a reason of its own for a new kernel, such as a size
        if is_trusted is not False:
            with CHECKING, _building():
                if self._trusted.get(variant) is is_trusted:  # or else another thread was here meanwhile
                    self._trusted[variant] = trusted(self.name, device, partial(self._check, arguments))
                    if self._trusted[variant]:
                        return self.fast(*arguments)
            return self.run(device, traits, *arguments)
        return self.reference(*arguments)

    def _check(self, arguments: tuple) -> None:
        assert_same_effects(self.fast, self.reference, arguments)


@contextmanager
def _building() -> Iterator[None]:
    from torch.fx.experimental import _config as shapes

    # Sizes that happen to be equal in the first call are not taken to be one.
    unrelated = shapes.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with _setting(_may_build, True), torch._dynamo.config.patch(_DYNAMO_OPTIONS), unrelated:
        yield


def _build(graph: torch.fx.GraphModule, inputs: list) -> Callable:
    if not _may_build.get():
        raise RuntimeError("a new kernel needs its check")
    return inductor(graph, inputs)


def inductor(graph: torch.fx.GraphModule, inputs: list) -> Callable:
    backend: Callable[..., Callable] = torch._dynamo.lookup_backend("inductor")
    return backend(graph, inputs, config_patches=INDUCTOR_OPTIONS)


def _is_misaligned(x: object) -> bool:
    """ZeRO lays parameters end to end."""
    return isinstance(x, nn.Parameter) and x.data_ptr() % ALIGNMENT != 0


def _traits(x: object) -> Hashable:
    """What tells one kernel from another. Rows and integers are symbolic."""
    if isinstance(x, tuple):
        return tuple(map(_traits, x))
    if isinstance(x, Tensor):
        return x.dtype, x.shape[-1:], x.requires_grad
    return int if type(x) is int else x
