"""WCACL_KERNELS: which implementation of each op runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from wcacl_fast.errors import InputError, suggest

NATIVE = "native"  # our kernels on a CPU; on a GPU, the compiled paths and our CUDA kernels
COMPILED = "compiled"  # the paths that a GPU takes, on any device
REFERENCE = "reference"  # plain PyTorch everywhere
_MODES = (NATIVE, COMPILED, REFERENCE)


def _checked(name: str) -> str:
    if name not in _MODES:
        raise InputError(f"WCACL_KERNELS is {name!r}, which names no kernels. {suggest(name, _MODES)}")
    return name


_current = _checked(os.environ.get("WCACL_KERNELS") or NATIVE)


def kernels() -> str:
    return _current


@contextmanager
def using_kernels(name: str) -> Iterator[None]:
    """For the whole process, since a GPU's backward pass runs in another thread."""
    global _current
    before, _current = _current, _checked(name)
    try:
        yield
    finally:
        _current = before
