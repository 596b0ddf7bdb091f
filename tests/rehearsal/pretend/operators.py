"""Every operator, forward or backward: where it runs, whether it may, and what it costs the host."""

from functools import cache
from typing import NamedTuple

import torch
from torch import DispatchKey, Tag
from torch.utils._python_dispatch import TorchDispatchMode

from tests.rehearsal.pretend import cards, copies, counts, kernels, memory, nccl, streams
from tests.rehearsal.pretend.arguments import tensors_in
from tests.rehearsal.pretend.functions import call

aten = torch.ops.aten

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ONLY_DESCRIBE = {aten._unsafe_view, aten._has_compatible_shallow_copy_type, aten.is_same_size}
_WHOLE_KERNELS = DispatchKey.CPU, DispatchKey.CompositeExplicitAutograd


class _Traits(NamedTuple):
    is_composite: bool  # autograd takes these apart, except in inference mode
    is_view: bool
    launches: bool
    waits: bool
    written: list  # the positions and names of the arguments that it changes


@cache
def _traits(op):
    has = op.has_kernel_for_dispatch_key
    reshapes = Tag.inplace_view in op.tags and op.overloadpacket is not aten.resize_
    arguments = enumerate(op._schema.arguments)
    return _Traits(
        has(DispatchKey.CompositeImplicitAutograd) and not any(map(has, _WHOLE_KERNELS)),
        op.is_view or reshapes or op.overloadpacket in _ONLY_DESCRIBE,
        "empty" not in op.name() and op.overloadpacket is not aten.resize_,
        Tag.data_dependent_output in op.tags or Tag.dynamic_output_shape in op.tags,
        [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write],
    )


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the wrapper is slow

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if op.namespace in ("profiler", "prim"):
                return op(*args, **kwargs)
            if op.namespace == "c10d":
                return nccl.run(op, args, kwargs)
            traits = _traits(op)
            if traits.is_composite:
                with self:
                    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            return op(*args, **kwargs) if traits.is_view else _run(op, traits, args, kwargs)


def _run(op, traits, args, kwargs):
    inputs = tensors_in((args, kwargs))
    on_host = [x for x in inputs if not memory.on_device(x)]
    is_placed = not inputs or ("device" in kwargs and call.to_device is not None)
    if not (call.makes_tensors_on_device() if is_placed else len(on_host) < len(inputs)):
        return op(*args, **kwargs)
    if op is aten.copy_.default and on_host:
        return copies.across(*args, **kwargs)

    written = tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written])
    if op.overloadpacket in _INDEXING:
        on_host = _index(op, args, on_host)
    elif traits.waits and kwargs.get("output_size") is None:
        streams.wait()
    if not is_placed and any(x.dim() or any(x is y for y in written) for x in on_host):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{cards.current.device} and cpu, in {op}"
        )

    if streams.state.capture:
        return streams.state.capture.record(op, args, kwargs, written)
    if traits.launches:
        counts.launch(op.overloadpacket.__name__)
    result = kernels.run(op, args, kwargs)
    for x in tensors_in(result):
        memory.claim(x)
    return result


def _index(op, args, on_host):
    """Indices may come from the host, at the price of a wait. Returns the host's other tensors."""
    indices = tensors_in(args[1])
    fills = op.overloadpacket is not aten.index and not memory.on_device(args[2]) and len(indices) == 1
    for index in indices:
        if not memory.on_device(index) or (index.dtype == torch.bool and not fills):
            streams.wait()
    return [x for x in on_host if not any(x is index for index in indices)]
