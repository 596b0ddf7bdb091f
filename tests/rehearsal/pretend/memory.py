"""The device's memory. A tensor is on the device if its storage carries a `Block`.

Pools keep what they have once held, as PyTorch's allocator does, but they never fragment.
"""

import gc
import weakref
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import torch

from tests.rehearsal.pretend import cards

_GRANULE = 512  # bytes
_births = count()
_pools = weakref.WeakSet()


class Pool:
    def __init__(self):
        self.allocated = self.reserved = 0
        _pools.add(self)


_ordinary = Pool()
_state = SimpleNamespace(pool=_ordinary, peak=0, taken_by_others=0)


class Block:
    """It does not keep its storage alive, so that a graph can hold it as a real one holds an address."""

    def __init__(self, storage):
        self.storage, self.pool, self.birth, self.size = weakref.ref(storage), _state.pool, next(_births), 0
        weakref.finalize(storage, self.resize, 0).atexit = False

    def resize(self, size):
        pool, growth = self.pool, size - self.size
        if growth > pool.reserved - pool.allocated:
            _reserve(pool, growth)
        self.size = size
        pool.allocated += growth
        if growth > 0:
            _state.peak = max(_state.peak, allocated())


def _reserve(pool, size):
    if pool is not _ordinary:
        empty_cache()
    if size > (room := free() + pool.reserved - pool.allocated):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes, with {room} free.")
    pool.reserved = pool.allocated + size


def block_of(x):
    return getattr(x.untyped_storage(), "block", None)


def on_device(x):
    return block_of(x) is not None


def claim(x):
    """Puts the tensor's storage on the device, or takes note of its new size."""
    storage = x.untyped_storage()
    block = getattr(storage, "block", None) or Block(storage)
    block.resize(-(-storage.nbytes() // _GRANULE) * _GRANULE)
    storage.block = block


def pin(x):
    x.untyped_storage().page_locked = True
    return x


def is_pinned(x):
    return hasattr(x.untyped_storage(), "page_locked")


def allocate_from(pool):
    """None is the ordinary one."""
    _state.pool = pool or _ordinary


def allocated(device=None):
    return sum(pool.allocated for pool in _pools)


def reserved(device=None):
    return sum(pool.reserved for pool in _pools)


def free():
    return cards.current.card.memory - _state.taken_by_others - reserved()


def empty_cache():
    _ordinary.reserved = _ordinary.allocated


def _reset_peak(device=None):
    _state.peak = allocated()


@contextmanager
def only_free(size):
    """As if another process had taken all but so many bytes."""
    gc.collect()
    empty_cache()
    before = _state.taken_by_others
    _state.taken_by_others += free() - size
    try:
        yield
    finally:
        _state.taken_by_others = before


STAND_INS = {
    "torch.cuda.mem_get_info": lambda device=None: (free(), cards.current.card.memory),
    "torch.cuda.memory_allocated": allocated,
    "torch.cuda.max_memory_allocated": lambda device=None: _state.peak,
    "torch.cuda.reset_peak_memory_stats": _reset_peak,
    "torch.cuda.memory_reserved": reserved,
    "torch.cuda.max_memory_reserved": lambda device=None: max(_state.peak, reserved()),
    "torch.cuda.memory_stats": lambda device=None: {},
    "torch.cuda.empty_cache": empty_cache,
    "torch._C._host_emptyCache": lambda: None,
}
