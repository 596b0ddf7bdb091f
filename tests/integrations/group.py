"""A process group for a launcher's script, whose threads are gone before Python exits.

One that is still freeing a tensor then aborts the process. They end only with the group's last reference.
"""

import gc
from contextlib import contextmanager

# If the hosts imported these two later, their default arguments would hold the group.
import deepspeed  # noqa: F401
import torch.distributed as dist
import torch.distributed.nn  # noqa: F401


@contextmanager
def process_group():
    dist.init_process_group("gloo")
    yield
    gc.collect()  # trainers hold it in cycles
    dist.destroy_process_group()
