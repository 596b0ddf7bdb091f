"""What is installed, and whether it fits the card."""

import os
import platform
from importlib import metadata
from pathlib import Path

import torch

from wcacl_fast.ops import mode, native
from wcacl_fast.training.wheel import require_fitting_wheel
from wcacl_fast.workflows.doctor.check import Finding
from wcacl_fast.workflows.doctor.site import Site

_PACKAGES = ("wcacl-fast", "torch", "transformers", "deepspeed", "triton")
_DEVICE_FILES = Path("/dev")


def installed(device: torch.device) -> str:
    facts = [*_packages(), f"Python {platform.python_version()}", platform.platform()]
    if device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        facts += [f"CUDA {torch.version.cuda}", f"NCCL {nccl}", torch.cuda.get_device_name(device)]
    built_for = [native.instruction_set(), *["CUDA"] * native.has_cuda()]
    return ", ".join(
        [*facts, f"own kernels for {' and '.join(built_for)}", f"WCACL_KERNELS={mode.kernels()}"]
    )


def versions(site: Site) -> str:
    packages = _packages()
    first = site.ranks.everyones(packages)[0]
    for ours, theirs in zip(packages, first, strict=True):
        if ours != theirs:
            raise Finding(f"{ours}, but rank 0 has {theirs}. Install the same on every node.")
    return installed(site.ranks.device)


def wheel(site: Site) -> str:
    device = site.ranks.device
    if device.type == "cuda":
        require_fitting_wheel(device)
        torch.ones(1, device=device).sum().item()
        major, minor = torch.cuda.get_device_capability(device)
        return f"PyTorch has code for the {torch.cuda.get_device_name(device)}, which is sm_{major}{minor}."
    wants_none = (
        os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or os.environ.get("DS_ACCELERATOR") == "cpu"
    )
    if wants_none or not any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        return "No GPU is in use, so a run trains on the CPU."
    if torch.version.cuda is None:
        raise Finding(
            f"This machine has a GPU, but PyTorch {torch.__version__} was built without CUDA, so a run would "
            "train on the CPU. Install a CUDA build, or set CUDA_VISIBLE_DEVICES= if the CPU is meant."
        )
    raise Finding(
        f"This machine has a GPU that PyTorch {torch.__version__} cannot use, so a run would train on the "
        f"CPU. Check that `nvidia-smi` lists it, with CUDA {torch.version.cuda} or later. If it shows an "
        "older CUDA, update the driver or install a build of PyTorch for that one."
    )


def _packages() -> list[str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    return [f"{name} {package.version}" if package else f"no {name}" for name, package in found.items()]
