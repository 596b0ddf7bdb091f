"""How fast this CPU multiplies matrices in each precision. Instruction sets do not tell: AMX beats int8."""

import functools
from collections.abc import Sequence
from time import perf_counter

import torch
from torch import Tensor

from wcacl_fast.data.cache import remembered
from wcacl_fast.model.precision import INTEGER_PRODUCTS
from wcacl_fast.ops import native
from wcacl_fast.ops.linear import Linear, linear

_TOKENS, _WIDTH, _ROUNDS = 1024, 768, 4


def product_speeds(precisions: Sequence[str], dtype: torch.dtype) -> dict[str, float]:
    """Gives the FLOP/s of a linear layer's three products, with any rounding, on factors of that dtype.

    They are measured once and cached, so that later runs choose alike, however busy the machine then is.
    """
    cpu = sorted(torch.cpu.get_capabilities().items()), native.instruction_set(), torch.get_num_threads()
    return _speeds(tuple(precisions), dtype, repr((cpu, torch.__version__)))


@functools.cache
def _speeds(precisions: tuple[str, ...], dtype: torch.dtype, machine: str) -> dict[str, float]:
    def measure() -> dict[str, float]:
        with torch.inference_mode(False), torch.enable_grad():
            values = torch.arange(_TOKENS * _WIDTH, device="cpu").sin().view(_TOKENS, _WIDTH).to(dtype)
            factors = values.clone().requires_grad_(), values[:_WIDTH].clone().requires_grad_()
            products = [INTEGER_PRODUCTS.get(name, linear) for name in precisions]
            rounds = [[_seconds(each, *factors) for each in products] for _ in range(_ROUNDS)]
        fastest = map(min, zip(*rounds, strict=True))
        return {name: 6 * _TOKENS * _WIDTH**2 / each for name, each in zip(precisions, fastest, strict=True)}

    return remembered((precisions, dtype, machine), measure)


def _seconds(product: Linear, x: Tensor, weight: Tensor) -> float:
    started = perf_counter()
    torch.autograd.grad(product(x, weight), (x, weight), x.detach())
    return perf_counter() - started
