"""Keeps the token cache within its limit, by dropping what has gone unused for longest and is not in use."""

import fcntl
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO
from weakref import WeakValueDictionary

import numpy as np
from filelock import FileLock, Timeout

from wcacl_fast.errors import InputError

_LIMIT_VARIABLE, _USUAL_LIMIT = "WCACL_CACHE_GB", "10"
_LEASE = ".lease"

_arrays: "WeakValueDictionary[tuple[Path, int], np.ndarray]" = WeakValueDictionary()  # by entry, and their id
_leases: dict[tuple[Path, int], IO[str]] = {}  # by cache and process
_turn = threading.Lock()


def limit_in_bytes() -> int:
    written = os.environ.get(_LIMIT_VARIABLE) or _USUAL_LIMIT
    with suppress(ValueError, OverflowError):
        if float(written) >= 0:
            return int(float(written) * 1e9)
    raise InputError(
        f"{_LIMIT_VARIABLE} is {written!r}. Set it to the token cache's limit in gigabytes, such as 10."
    )


def size_of(folder: Path) -> int:
    size = 0
    for file in folder.glob("*"):
        with suppress(OSError):  # another process may be dropping it
            size += size_of(file) if file.is_dir() else file.stat().st_size
    return size


def mark_in_use(entry: Path, arrays: list[np.ndarray]) -> None:
    """For as long as one of the arrays lives. Others learn it from a file that this process keeps locked."""
    with _turn, suppress(OSError):  # nobody who uses a read-only cache can drop from it either
        _arrays.update({(entry, id(array)): array for array in arrays})
        os.utime(entry)
        if (key := (entry.parent, os.getpid())) not in _leases:
            lease: IO[str] = NamedTemporaryFile("w", suffix=_LEASE, dir=entry.parent)  # noqa: SIM115  # until the process ends
            os.fchmod(lease.fileno(), 0o644)
            fcntl.flock(lease, fcntl.LOCK_SH)
            _leases[key] = lease
        lease = _leases[key]
        lease.seek(0)
        lease.write(" ".join({folder.name for folder, _ in list(_arrays)}))
        lease.truncate()
        lease.flush()


def shrink(cache: Path) -> None:
    entries = dict(_last_uses(cache))
    sizes = {entry: size_of(entry) for entry in entries}
    if (excess := sum(sizes.values()) - limit_in_bytes()) <= 0:
        return
    in_use = {name for lease in cache.glob(f"*{_LEASE}") for name in _leased(lease)}
    for entry in sorted(entries, key=entries.__getitem__):
        if excess > 0 and entry.name not in in_use:
            with suppress(Timeout, OSError), FileLock(entry.with_suffix(".lock"), timeout=0):
                shutil.rmtree(entry)
                excess -= sizes[entry]


def _last_uses(cache: Path) -> Iterator[tuple[Path, float]]:
    for entry in cache.iterdir():
        with suppress(OSError):
            if entry.is_dir():
                yield entry, entry.stat().st_mtime


def _leased(lease: Path) -> list[str]:
    """The entries that it names, if its process still lives."""
    with suppress(OSError), lease.open(encoding="ascii") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return file.read().split()
        lease.unlink()
    return []
