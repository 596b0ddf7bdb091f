"""Telling a fault of the network from others, and keeping what it says."""

import re

import torch.distributed as dist

_NETWORK_LIBRARIES = re.compile(r"\bgloo/|\bGloo \w+ failed|\bNCCL (error|communicator)|\bnccl\w+Error\b")
_NO_NEWS = re.compile(r"\s*(frame #\d|Exception raised from |For further information visit )")


def network_fault(error: BaseException | None) -> BaseException | None:
    """`error`, or one that led to it, if it came from the network. gloo raises plain RuntimeErrors."""
    if error is None or isinstance(error, dist.DistError) or _NETWORK_LIBRARIES.search(str(error)):
        return error
    return network_fault(error.__cause__ or error.__context__)


def cause_of(error: BaseException) -> str:
    """All that it says, on one line and without the C++ stack. NCCL tells the cause last."""
    lines = (line for line in str(error).splitlines() if not _NO_NEWS.match(line))
    return " ".join(" ".join(lines).split()).rstrip(".") or type(error).__name__
