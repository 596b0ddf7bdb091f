"""CUDA graphs. As on a GPU, one holds operators, numbers and addresses: no Python, and no tensor.

`torch.cuda.graph` is PyTorch's own, and drives this class.
"""

import weakref
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tests.rehearsal.pretend import copies, counts, kernels, memory, streams
from tests.rehearsal.pretend.arguments import mapped, tensors_in
from tests.rehearsal.pretend.generator import GENERATOR

_handles = count(1)
_pools = weakref.WeakValueDictionary()  # by handle


class _Address(NamedTuple):
    block: memory.Block
    dtype: torch.dtype
    layout: tuple  # offset, shape and strides

    def within(self, storage):
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


class _SharedPool(memory.Pool):
    def __init__(self):
        super().__init__()
        self.graphs, self.outputs = weakref.WeakSet(), weakref.WeakSet()


class CUDAGraph:
    def __init__(self):
        self.calls, self._is_captured, self.is_spoilt = [], False, False

    def capture_begin(self, pool=None, capture_error_mode="global", **options):
        if streams.state.stream is streams.DEFAULT:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if self._is_captured:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self._handle = pool or _new_handle()
        self._pool = _pools.setdefault(self._handle, _SharedPool())
        if self._pool.allocated and not self._pool.graphs:
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED: tensors outlived the pool's graphs")
        self._pool.graphs.add(self)
        self._own, self._before, self._draws = set(), {}, GENERATOR.get_state()
        memory.allocate_from(self._pool)
        streams.state.capture = self

    def record(self, op, args, kwargs, written):
        """The operator does run, since the host goes on with its outputs. `capture_end` undoes that."""
        for x in written:
            block = memory.block_of(x)
            if block not in self._own and block not in self._before:
                self._before[block] = x.untyped_storage().clone()
        inputs = mapped(_frozen, (args, kwargs), Tensor)
        result = kernels.run(op, args, kwargs)
        fresh = {}
        for number, x in enumerate(tensors_in(result)):
            is_fresh = not memory.on_device(x)
            memory.claim(x)
            if is_fresh:
                fresh[number] = memory.block_of(x)
        self._own.update(fresh.values())
        self.calls.append((op, inputs, fresh))
        return result

    def capture_end(self):
        streams.state.capture = None
        memory.allocate_from(None)
        GENERATOR.set_state(self._draws)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            for block, before in self._before.items():
                if (storage := block.storage()) is not None:
                    storage.copy_(before)
            _spoil(self._own)
        self._before.clear()
        if self.is_spoilt:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._earlier_outputs = weakref.WeakSet(self._pool.outputs)
        self._pool.outputs.update(block for block in self._own if block.storage() is not None)
        self._is_captured = True

    def replay(self):
        if not self._is_captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        streams.forbid_in_a_capture("a replay")
        counts.launch("replay")
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            # A graph that was captured later may keep its outputs where this one has its temporaries.
            _spoil(set(self._pool.outputs) - set(self._earlier_outputs) - self._own)
            temporaries = {}
            for call in self.calls:
                _run_again(*call, temporaries)

    def pool(self):
        return self._handle

    def reset(self):
        if self._is_captured:
            self._pool.graphs.discard(self)
        vars(self).clear()
        self.__init__()


def _frozen(x):
    """A number of the host's is part of the launch."""
    if (block := memory.block_of(x)) is None:
        return x.detach().clone()
    return _Address(block, x.dtype, (x.storage_offset(), x.shape, x.stride()))


def _run_again(op, inputs, fresh, temporaries):
    def found(address):
        if (storage := temporaries.get(address.block, address.block.storage())) is None:
            raise AssertionError(f"a graph's {op} uses memory that has been freed since the capture")
        return address.within(storage)

    outputs = tensors_in(kernels.run(op, *mapped(found, inputs, _Address)))
    for number, block in fresh.items():
        if (kept := block.storage()) is None:
            temporaries[block] = outputs[number].untyped_storage()
        elif outputs[number].numel():
            kept.copy_(outputs[number].untyped_storage())


def _spoil(blocks):
    for block in blocks:
        if (storage := block.storage()) is not None:
            copies.spoil(torch.empty(0, dtype=torch.int8).set_(storage))  # all ones is NaN in any float


def _new_handle():
    return 0, next(_handles)


STAND_INS = {
    "torch.cuda.CUDAGraph": CUDAGraph,
    "torch.cuda.graph_pool_handle": _new_handle,
    "torch.cuda.graph.default_capture_stream": None,
}
