"""GPU fast paths, each trusted only after it has matched its reference on the device at hand."""

import copy
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, is_dataclass, replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from wcacl_fast.ops import mode, native

Random = Callable[..., Tensor]  # random(*shape): normal values, with the device and dtype under test

# Of the largest value. fp32's leaves room for TF32, and int8's for rounding a tie the other way.
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 5e-3, torch.float32: 2e-3, torch.int8: 0.01}
_PATHS: "weakref.WeakValueDictionary[str, FastPath]" = weakref.WeakValueDictionary()
_FAILURES: list[tuple[str, str]] = []
_seconds = ContextVar("seconds of checks", default=0.0)

CHECKING = threading.RLock()  # checks and the compiler change settings that all threads share


def takes_gpu_paths(device: torch.device) -> bool:
    return mode.kernels() == mode.COMPILED or (mode.kernels() == mode.NATIVE and device.type == "cuda")


@dataclass
class FastPath:
    """Two functions with one signature. `examples` yields small arguments on which they must agree."""

    name: str
    fast: Callable
    reference: Callable
    examples: Callable[[Random], Iterable[tuple]]
    per_dtype: bool = True  # False if the examples cover every dtype themselves
    needs_nvcc: bool = False  # True if `fast` runs one of the extension's own kernels
    on_demand: bool = False  # True if few runs need it, so that `prepare` leaves its check to its first use
    further_check: Callable[[Callable, Callable, Random], None] | None = None  # takes fast and reference
    _chosen: dict[tuple[torch.device, torch.dtype], Callable] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        _PATHS[self.name] = self

    def pick(self, like: Tensor) -> Callable:
        """The function to call on tensors like this one."""
        applies = takes_gpu_paths(like.device) and (like.is_cuda or not self.needs_nvcc)
        return self.checked(like.device, like.dtype) if applies else self.reference

    def pick_native(self, like: Tensor) -> Callable:
        """`pick`, where `fast` is also the CPU kernel. That one is trusted: the tests cover it."""
        return self.fast if like.is_cpu and mode.kernels() != mode.REFERENCE else self.pick(like)

    def checked(self, device: torch.device, dtype: torch.dtype) -> Callable:
        """The fast function if it passes its check, which runs once. If not, the reference and a warning."""
        if self.needs_nvcc and device.type == "cuda" and not native.has_cuda():
            _warn_of_a_build_without_cuda()
            return self.reference
        key = (device, dtype if self.per_dtype else torch.float32)
        if key not in self._chosen:
            with CHECKING:
                if key not in self._chosen:
                    passed = trusted(self.name, device, functools.partial(self._check, *key))
                    self._chosen[key] = self.fast if passed else self.reference
        return self._chosen[key]

    def _check(self, device: torch.device, dtype: torch.dtype) -> None:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            for arguments in self.examples(random):
                assert_same_effects(self.fast, self.reference, arguments)
            if self.further_check:
                self.further_check(self.fast, self.reference, random)


def trusted(name: str, device: torch.device, check: Callable[[], None]) -> bool:
    """Whether `check` runs without an exception. One becomes a warning, unless memory has run out."""
    on_gpu = device.type == "cuda"
    if on_gpu and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"The fast {name} is not checked yet: call it once before capturing a CUDA graph.")
    before, started = _seconds.get(), perf_counter()
    try:
        # First use may come inside activation checkpointing, and must leave no trace.
        with (
            torch.random.fork_rng([device] if on_gpu else []),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
        ):
            check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers fail in too many ways to list
        message = f"The fast {name} failed its check on {device}; using plain PyTorch. {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        _FAILURES.append((name, str(error)))
        return False
    finally:
        _seconds.set(before + perf_counter() - started)
    return True


def seconds_of_checks() -> float:
    """This thread's so far. Every kernel is compiled, and every graph captured, within its check."""
    return _seconds.get()


def fast_paths() -> list[FastPath]:
    """Those of the ops that have been imported."""
    return list(_PATHS.values())


def failures() -> list[tuple[str, str]]:
    """The name of each fast path that has failed a check in this process, and why."""
    return list(_FAILURES)


@functools.cache
def _warn_of_a_build_without_cuda() -> None:
    message = (
        "wcacl-fast was built without CUDA, so its own GPU kernels are replaced by plain PyTorch. "
        "Install it again with nvcc on PATH."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def assert_same_effects(
    fast: Callable, reference: Callable, arguments: tuple, slack: float = 1, via: torch.dtype | None = None
) -> None:
    """Results in fp32 that are computed `via` fewer bits are only as exact as those."""
    for actual, expected in zip(effects(fast, arguments), effects(reference, arguments), strict=True):
        largest = expected.detach().float().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
        dtype = via if via and expected.dtype == torch.float32 else expected.dtype
        limit = slack * _TOLERANCES.get(dtype, 0) * largest
        torch.testing.assert_close(actual, expected, rtol=0, atol=limit, equal_nan=True)


def effects(function: Callable, arguments: tuple) -> list[Tensor]:
    """A call's outputs, its arguments afterwards, and the gradients of those that require one.

    The call gets copies of the arguments, and every call the same random numbers.
    """
    copies: dict[int, Tensor] = {}
    arguments, inputs = _copied(arguments, copies), list(copies.values())
    with torch.random.fork_rng({x.device for x in inputs if x.is_cuda}):
        outputs = [x for x in tree_leaves(function(*arguments)) if isinstance(x, Tensor)]
    leaves = [x for x in inputs if x.requires_grad]
    if not (leaves and torch.is_grad_enabled()):
        return outputs + inputs
    roots = [y for y in outputs if y.requires_grad]  # with frozen weights, not all do
    varied = [torch.arange(y.numel(), device=y.device).sin().view(y.shape).to(y.dtype) for y in roots]
    return outputs + inputs + list(torch.autograd.grad(roots, leaves, varied, materialize_grads=True))


def _copied(arguments: Any, leaves: dict[int, Tensor]) -> Any:
    """With leaves that torch.compile cannot tell from the tensors in them. `leaves` gains each, by its id."""

    def copied(x: Any) -> Any:
        if isinstance(x, Tensor):
            if id(x) not in leaves:
                leaf = x.new_empty_strided(x.shape, x.stride()).copy_(x.detach())
                leaves[id(x)] = nn.Parameter(leaf) if isinstance(x, nn.Parameter) else leaf
            return leaves[id(x)].requires_grad_(x.requires_grad)
        if isinstance(x, nn.Module):
            twin = copy.copy(x)
            twin._parameters = _copied(dict(x._parameters), leaves)
            return twin
        if is_dataclass(x) and not isinstance(x, type):
            return replace(x, **{part.name: _copied(getattr(x, part.name), leaves) for part in fields(x)})
        return x

    return tree_map(copied, arguments)


def prepare(device: torch.device, dtype: torch.dtype) -> None:
    """Check the imported ops' GPU paths now, so that no step pays for it."""
    like = torch.empty(0, device=device, dtype=dtype)
    for path in fast_paths():
        if not path.on_demand:
            path.pick(like)
