"""The card that the process pretends to have, and how `torch.cuda` describes it."""

from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import torch

GIB = 2**30


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    memory: int  # bytes
    speed: float  # FLOP/s, as the product would measure it
    count: int = 1  # on this node. A process computes on one of them.


H100 = Card("pretend H100", (9, 0), 80 * GIB, 5e14)
T4 = Card("pretend T4", (7, 5), 16 * GIB, 2e13)

current = SimpleNamespace(card=H100, device=torch.device("cuda", 0))


def is_the_card(device):
    """`device` is anything that PyTorch takes for one."""
    device = _parsed(device)
    if device.type == "cuda" and device.index not in (None, current.device.index):
        raise RuntimeError(f"this process computes on {current.device}, and has asked for {device}")
    return device.type == "cuda"


def _parsed(device):
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def _set_device(device):
    device = _parsed(device)
    if device.index >= current.card.count:
        raise RuntimeError("CUDA error: invalid device ordinal")
    current.device = device


def _properties(device=None):
    card = current.card
    major, minor = card.capability
    return SimpleNamespace(name=card.name, major=major, minor=minor, total_memory=card.memory)


STAND_INS = {
    "torch.cuda._initialized": True,
    "torch.cuda.is_available": lambda: True,
    "torch.cuda.device_count": lambda: current.card.count,
    "torch.cuda.current_device": lambda: current.device.index,
    "torch.cuda.set_device": _set_device,
    "torch.cuda.device": nullcontext,
    "torch.cuda.get_device_properties": _properties,
    "torch.cuda.get_arch_list": lambda: ["sm_{}{}".format(*current.card.capability)],
    "torch.cuda.is_bf16_supported": lambda including_emulation=True: (
        including_emulation or current.card.capability >= (8, 0)
    ),
    "torch.cuda.nvtx.range_push": lambda message: 0,
    "torch.cuda.nvtx.range_pop": lambda: 0,
}
