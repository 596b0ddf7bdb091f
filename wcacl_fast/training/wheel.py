"""Whether the installed build of PyTorch has code for a GPU."""

import re

import torch

from wcacl_fast.errors import InputError

_OLDEST_AFTER_CU126 = (7, 5)


def require_fitting_wheel(device: torch.device) -> None:
    """Or else the first kernel would fail with "no kernel image is available", far from the cause."""
    if device.type != "cuda" or torch.version.cuda is None:  # the second is ROCm
        return
    capability, built_for = torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()
    if not built_for or any(_runs_on(code, capability) for code in built_for):
        return
    build = "its cu126 build" if capability < _OLDEST_AFTER_CU126 else "a build for a newer CUDA"
    raise InputError(
        f"PyTorch {torch.__version__} has no code for the {torch.cuda.get_device_name(device)}, which is "
        f"sm_{capability[0]}{capability[1]}: it was built for {', '.join(built_for)}. Install {build}."
    )


def _runs_on(code: str, capability: tuple[int, int]) -> bool:
    """sm_80 is machine code for 8.0 to 8.9, sm_90a for 9.0 alone, and compute_80 for 8.0 and all later."""
    [(kind, major, minor, suffix)] = re.findall(r"(sm|compute)_(\d+)(\d)([a-z]?)", code)
    least = int(major), int(minor)
    if suffix == "a":
        return capability == least
    return capability >= least and (capability[0] == least[0] or (kind == "compute" and not suffix))
