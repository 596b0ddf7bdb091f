"""NCCL's groups are gloo's here, and refuse the host's tensors as NCCL does."""

import torch
import torch.distributed as dist

from tests.rehearsal.pretend import counts, memory, streams
from tests.rehearsal.pretend.arguments import tensors_in

_init_process_group, _new_group = dist.init_process_group, dist.new_group
_of_hosts = set()  # the names of the groups that were asked for as gloo's


def run(op, args, kwargs):
    group = next(dist.ProcessGroup.unbox(x) for x in args if isinstance(x, torch.ScriptObject))
    is_nccl = _backend(group) == "nccl"
    on_device = [memory.on_device(x) for x in tensors_in(args)]
    is_barrier = op.overloadpacket is torch.ops.c10d.barrier
    if is_nccl and not is_barrier and not all(on_device):
        raise RuntimeError("No backend type associated with device type cpu")
    if is_nccl:
        streams.forbid_in_a_capture("a collective")
        counts.launch(op.overloadpacket.__name__)
    if is_barrier if is_nccl else any(on_device):
        streams.wait()
    counts.collective(on_device=is_nccl)
    return op(*args, **kwargs)


def _backend(group=None):
    return "gloo" if (group or dist.group.WORLD).group_name in _of_hosts else "nccl"


def _start(backend=None, *args, device_id=None, **kwargs):
    _init_process_group("gloo", *args, **kwargs)
    if backend == "gloo":
        _of_hosts.add(dist.group.WORLD.group_name)


def _group(*args, backend=None, **kwargs):
    group = _new_group(*args, backend="gloo", **kwargs)
    if backend == "gloo":
        _of_hosts.add(group.group_name)
    return group


STAND_INS = {
    "torch.distributed.init_process_group": _start,
    "torch.distributed.new_group": _group,
    "torch.distributed.get_backend": _backend,
    "torch.cuda.nccl.version": lambda: (2, 0, 0),
}
