"""Settings of `malloc`, the garbage collector and threads. They hold for the whole process, for good."""

import atexit
import ctypes
import gc
import os
import platform
import warnings

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
# A thread that waits spins this often before it sleeps. By default it goes on for milliseconds, and on a
# shared machine so keeps the thread that it waits for off the core.
_SPINS = 3000
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # reading makes millions, and each full collection walks all imports

_owns_the_process = False


def own_the_process() -> None:
    """For the command line and its workers. Elsewhere we are a guest, and leave `malloc` as it is."""
    global _owns_the_process
    if not _owns_the_process:
        atexit.register(gc.freeze)  # or Python would take a second to collect the imports before it ends
    _owns_the_process = True
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it drops
    if "OMP_WAIT_POLICY" not in os.environ:  # OpenMP reads these once, when PyTorch is imported
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))


def keep_freed_memory(of_any_size: bool = False) -> None:
    """Or glibc returns each pass's activations to the system, and the next pass faults them in again."""
    if _owns_the_process and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        if of_any_size:
            mallopt(_M_MMAP_MAX, 0)
