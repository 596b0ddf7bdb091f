"""Keeping attention away from cuDNN, which PyTorch prefers on an H100.

cuDNN builds a plan for each new shape, at about a second each, and nearly every pass has a new shape.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from threading import Lock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# All threads share PyTorch's switch. With one stack for all, the last to leave restores what the first found.
_FOUND: list[bool] = []
_LOCK = Lock()


def without_cudnn() -> AbstractContextManager:
    """Within the block, `scaled_dot_product_attention` takes any other kernel. Dynamo can trace it."""
    if torch.compiler.is_dynamo_compiling():
        return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    return _switched_off()


@contextmanager
def _switched_off() -> Iterator[None]:
    with _LOCK:
        _FOUND.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _LOCK:
            torch.backends.cuda.enable_cudnn_sdp(_FOUND.pop())
