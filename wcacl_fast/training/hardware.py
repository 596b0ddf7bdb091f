"""What this machine can do."""

import os

import torch

from wcacl_fast.batching.packing import Rounding, round_shape
from wcacl_fast.config import TrainConfig
from wcacl_fast.model.network import Network
from wcacl_fast.model.precision import INTEGER_PRODUCTS
from wcacl_fast.ops import mode, native
from wcacl_fast.ops.product import MOST_THREADS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_LIMITS_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")
_WIDE = 768  # an encoder's hidden size
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "out of memory")


def default_device(index: int = 0) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", index % torch.cuda.device_count())  # Slurm may show each rank one GPU


def has_bf16(device: torch.device) -> bool:
    """In hardware: PyTorch also emulates bf16, which is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    return (
        any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))  # the last is Arm's
        and os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() not in _LIMITS_WITHOUT_BF16
        and torch.backends.mkldnn.is_available()  # only oneDNN uses those instructions for matrix products
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def best_precision(device: torch.device) -> str:
    return "bf16" if has_bf16(device) else "fp32"


def floats_of(precision: str, device: torch.device) -> str:
    """What weights and activations are kept in. Integers are only for the products between them."""
    return best_precision(device) if precision in INTEGER_PRODUCTS else precision


def emulates(precision: str, device: torch.device) -> bool:
    """Whether it would be slower there than `best_precision`, for want of instructions."""
    if precision == "int16":
        return device.type == "cpu" and (native.instruction_set() == "portable" or has_bf16(device))
    if precision != "int8":
        return precision == "bf16" and not has_bf16(device)
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) < (7, 5)
    return native.instruction_set() == "portable" or (has_bf16(device) and not native.uses_vnni())


def gains_from_int8(device: torch.device) -> bool:
    """Where that is measured: on a CPU that would otherwise compute in fp32."""
    return device.type == "cpu" and not has_bf16(device) and not emulates("int8", device)


def gains_from_int16(device: torch.device) -> bool:
    """Intel's AVX-512 multiplies these integers no faster than floats, and AMD's comes with bf16."""
    return (
        device.type == "cpu"
        and native.instruction_set() == "avx2"
        and not has_bf16(device)
        and torch.get_num_threads() <= MOST_THREADS
    )


def max_tokens(train: TrainConfig, device: torch.device) -> int:
    return train.max_tokens or (16_384 if device.type == "cuda" else 2_048)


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


def flops_in_an_hour(device: torch.device) -> float:
    """A low guess, for choices that must not depend on a clock."""
    return 3e17 if device.type == "cuda" else 3e14
