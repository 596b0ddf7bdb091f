"""The bridge to the `_kernels` extension, which sees only addresses and sizes."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wcacl_fast import _kernels  # after torch, so that it finds torch's OpenMP runtime already loaded
from wcacl_fast.errors import InputError
from wcacl_fast.ops import mode

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # DType in csrc/ops/common.h

_LIBRARY = torch.library.Library("wcacl", "DEF")

instruction_sets = _kernels.instruction_sets  # that this CPU has, best first: of avx512, avx2 and portable
instruction_set = _kernels.instruction_set  # the one in use: the best, unless WCACL_ISA names another
uses_vnni = _kernels.uses_vnni  # the CPU's instructions for int8 products, or else they widen to 16 bits


def set_instruction_set(name: str) -> None:
    if name not in instruction_sets():
        choices = ", ".join(instruction_sets())
        raise InputError(f"This CPU has no instruction set {name!r}. Set WCACL_ISA to one of: {choices}.")
    _kernels.set_instruction_set(name)


def has_cuda() -> bool:
    """Whether the extension was built with nvcc."""
    return _kernels.has_cuda


def has_cpu_kernel(x: Tensor) -> bool:
    """Whether an op of the encoder runs our own kernel on `x`, and not the path that a GPU takes."""
    return mode.kernels() == mode.NATIVE and _is_cpu_float(x)


def has_flat_cpu_kernel(x: Tensor) -> bool:
    """The same for the optimiser's ops, which are our own on a GPU too."""
    return mode.kernels() != mode.REFERENCE and _is_cpu_float(x)


def _is_cpu_float(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)


def register(fake: Callable, mutates: tuple[str, ...] = (), devices: tuple[str, ...] = ("CPU",)) -> Callable:
    """Make the function `_name` the op `wcacl::name`. `fake` only allocates its outputs.

    `torch.library.custom_op` costs several times as much per call, which small models notice.
    """

    def decorate(kernel: Callable) -> Callable:
        name = kernel.__name__.lstrip("_")
        _LIBRARY.define(name + torch.library.infer_schema(kernel, mutates_args=mutates))
        for device in devices:
            _LIBRARY.impl(name, kernel, device)
        torch.library.register_fake(f"wcacl::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.wcacl, name).default

    return decorate


def describe(x: object) -> str:
    """For error messages."""
    return f"{x.dtype} {list(x.shape)} on {x.device}" if isinstance(x, Tensor) else type(x).__name__


def address(
    x: Tensor | None, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> int:
    """Where `x` is, once it is known to be what a kernel will take it for. None is a null pointer."""
    if x is None:
        return 0
    if x.shape != shape or x.dtype != dtype or x.device != device or not x.is_contiguous():
        layout = "" if x.is_contiguous() else "non-contiguous "
        raise ValueError(
            f"{name} must be contiguous {dtype} {list(shape)} on {device}, not {layout}{describe(x)}"
        )
    return x.data_ptr()


def addresses(like: Tensor, shape: tuple[int, ...], **tensors: Tensor | None) -> list[int]:
    """`address` of several tensors that have one shape, and the dtype and device of `like`."""
    dtype, device = like.dtype, like.device
    return [address(x, name, shape, dtype, device) for name, x in tensors.items()]


def run_on_cpu(kernel: Callable, dtype: torch.dtype, *arguments: Any) -> None:
    kernel(DTYPE_CODES[dtype], torch.get_num_threads(), *arguments)


def run_on_cuda(name: str, like: Tensor, *arguments: Any) -> None:
    """Queue `_kernels.cuda_NAME` on the current stream of the device of `like`, for its dtype."""
    if not has_cuda():
        raise RuntimeError("wcacl-fast was built without CUDA: install it again with nvcc on PATH")
    with torch.cuda.device(like.device):
        stream = torch.cuda.current_stream().cuda_stream
        getattr(_kernels, f"cuda_{name}")(DTYPE_CODES[like.dtype], like.device.index, stream, *arguments)


def run(name: str, like: Tensor, *arguments: Any) -> None:
    """Run a kernel that has both a CPU and a CUDA loop, on the device and for the dtype of `like`."""
    if like.is_cuda:
        run_on_cuda(name, like, *arguments)
    else:
        run_on_cpu(getattr(_kernels, name), like.dtype, *arguments)


if os.environ.get("WCACL_ISA"):
    set_instruction_set(os.environ["WCACL_ISA"])
