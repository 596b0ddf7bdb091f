"""`wcacl info`: what is installed, and what a run on this machine would use."""

import platform
from importlib import metadata
from typing import Any

import torch

from wcacl_fast import hardware
from wcacl_fast.data import eviction
from wcacl_fast.data.cache import cache_folder
from wcacl_fast.ops import mode, native

_PACKAGES = ("wcacl-fast", "torch", "transformers", "deepspeed", "datasets")


def info() -> dict[str, Any]:
    installed = {
        name: next((found.version for found in metadata.distributions(name=name)), None) for name in _PACKAGES
    }
    device = hardware.default_device()
    return installed | {
        "python": platform.python_version(),
        "kernels": mode.kernels(),
        "vector_instructions": native.instruction_set(),
        "vnni": native.uses_vnni(),
        "cuda_kernels": native.has_cuda(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "device": str(device),
        "precision": hardware.Machine.of(device).best_precision,
        "threads": torch.get_num_threads(),
        "cache": str(cache_folder()),
        "cache_bytes": eviction.size_of(cache_folder()),
        "cache_limit_bytes": eviction.limit_in_bytes(),
    }
