"""What this machine can do, as one value from which choices are made."""

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

import torch

from wcacl_fast.batching.packing import Rounding, round_shape
from wcacl_fast.hardware.speeds import product_speeds
from wcacl_fast.model.network import Network
from wcacl_fast.model.precision import INTEGER_PRODUCTS
from wcacl_fast.ops import mode, native

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
GIB = 2**30
TOKENS_A_PASS = {"cpu": 2048, "cuda": 16_384}  # unless the experiment or `plan.card.max_tokens` sizes it

_LIMITS_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")
_CAPABILITIES = {"fp32": (0, 0), "int16": (0, 0), "fp16": (7, 0), "int8": (7, 5), "bf16": (8, 0)}  # the least
_CPU_FLOPS_IN_AN_HOUR = 3e14
_SUSTAINED = 0.4  # of a bare product's speed: a step also normalises, attends and updates
_SIDES, _PRODUCTS, _ENOUGH_SECONDS = (256, 1024, 4096), 8, 0.005
_WORTH_ROUNDING = 1.1  # times the speed in floats
_WIDE = 768  # an encoder's hidden size
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "out of memory")


@dataclass(frozen=True)
class Machine:
    """The devices of a run, each taken to be as weak as the weakest.

    A CPU's memory is left out and its speed is cached, so that its choices are the same however busy it is.
    """

    on_gpu: bool = False
    devices: int = 1
    precisions: tuple[str, ...] = ("fp32",)  # those that it has instructions for. Others are emulated
    faster_integers: tuple[str, ...] = ()  # those that are measured to train faster there than floats
    memory: int = 0  # bytes that are free on each card
    speed: float = 0.0  # FLOP/s of each device's large matrix products, in its fastest precision

    @classmethod
    def of(cls, device: torch.device) -> "Machine":
        """One device alone. `Ranks.machine` gives that of several."""
        precisions = _precisions(device)
        floats = cls(precisions=precisions).best_precision
        if device.type != "cuda":
            speeds = product_speeds([floats, *_integers_with_kernels(precisions)], DTYPES[floats])
            # Fewer bits come first. Speeds that are about level would put them in any order.
            faster = (name for name in speeds if speeds[name] >= _WORTH_ROUNDING * speeds[floats])
            return cls(precisions=precisions, faster_integers=tuple(faster), speed=max(speeds.values()))
        speed = measured_speed(device, floats)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
        return cls(True, precisions=precisions, memory=free // GIB * GIB, speed=coarsened(speed))

    @classmethod
    def joining(cls, machines: Sequence["Machine"]) -> "Machine":
        first = machines[0]
        return cls(
            on_gpu=all(each.on_gpu for each in machines),
            devices=sum(each.devices for each in machines),
            precisions=tuple(p for p in first.precisions if all(p in each.precisions for each in machines)),
            faster_integers=tuple(
                p for p in first.faster_integers if all(p in each.faster_integers for each in machines)
            ),
            memory=min(each.memory for each in machines),
            speed=min(each.speed for each in machines),
        )

    @property
    def best_precision(self) -> str:
        return next(name for name in ("bf16", "fp16", "fp32") if name in self.precisions)

    def emulates(self, precision: str) -> bool:
        """Whether it would be slower than `best_precision`, for want of instructions."""
        return precision not in self.precisions

    @property
    def flops_in_an_hour(self) -> float:
        """A low guess for all devices together, for choices that must not depend on a run's clock."""
        return 3600 * self.sustained_speed if self.on_gpu else _CPU_FLOPS_IN_AN_HOUR

    @property
    def sustained_speed(self) -> float:
        """The FLOP/s of training on all devices together, from what was measured."""
        return _SUSTAINED * self.speed * self.devices


# Stands for the card that a job will have, where there is none to ask: an A100 of 40 GB.
A_GPU = Machine(on_gpu=True, precisions=tuple(_CAPABILITIES), memory=38 * GIB, speed=2e14)


def default_device(index: int = 0) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", index % torch.cuda.device_count())  # Slurm may show each rank one GPU


@functools.cache
def measured_speed(device: torch.device, precision: str) -> float:
    """FLOP/s of square products on a GPU. They grow until they outlast their launches."""
    for side in _SIDES:
        square = torch.arange(side * side, device=device).sin().view(side, side).to(DTYPES[precision])
        seconds = min(_seconds_of_products(square) for _ in range(3))  # the first also wakes the card
        if seconds > _ENOUGH_SECONDS:
            break
    return 2 * side**3 * _PRODUCTS / seconds


def _seconds_of_products(square: torch.Tensor) -> float:
    torch.cuda.synchronize(square.device)
    started = perf_counter()
    for _ in range(_PRODUCTS):
        torch.mm(square, square)
    torch.cuda.synchronize(square.device)
    return perf_counter() - started


def coarsened(speed: float) -> float:
    """Rounds down to 1, 2 or 5 times a power of ten, so that a warm card chooses as a cold one does."""
    unit = 10.0 ** math.floor(math.log10(speed))
    return unit * max((step for step in (2, 5) if step * unit <= speed), default=1)


def _precisions(device: torch.device) -> tuple[str, ...]:
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        return tuple(name for name, least in _CAPABILITIES.items() if capability >= least)
    bf16, vectors = _cpu_has_bf16(), native.instruction_set() != "portable"
    int8 = vectors and (not bf16 or native.uses_vnni())
    present = {"fp32": True, "bf16": bf16, "int16": vectors and not bf16, "int8": int8}
    return tuple(name for name in present if present[name])


def _cpu_has_bf16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return (
        any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))  # the last is Arm's
        and os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() not in _LIMITS_WITHOUT_BF16
        and torch.backends.mkldnn.is_available()  # only oneDNN uses those instructions for matrix products
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _integers_with_kernels(precisions: Sequence[str]) -> list[str]:
    return [name for name in INTEGER_PRODUCTS if name in precisions and mode.kernels() == mode.NATIVE]


def floats_of(precision: str, device: torch.device) -> str:
    """What weights and activations are kept in. Integers are only for the products between them."""
    if precision not in INTEGER_PRODUCTS:
        return precision
    return "bf16" if "bf16" in _precisions(device) else "fp32"


def rounding(network: Network, device: torch.device) -> Rounding | None:
    """oneDNN compiles a kernel for every new matrix shape, which costs a small model more than filling."""
    encoder = network.encoder
    small = encoder.packed and encoder.config.hidden_size < _WIDE
    return round_shape if device.type == "cpu" and small and mode.kernels() != mode.COMPILED else None


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has an exception of its own for a GPU's memory, and only a message for the host's."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
