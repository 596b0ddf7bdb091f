"""Computes an operator of the device on the CPU, and refuses what only the CPU's kernel would accept."""

from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor

from tests.rehearsal.pretend import cards, flash, generator

aten = torch.ops.aten

_HALVES = torch.float16, torch.bfloat16
_PRODUCTS = "mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"


def run(op, args, kwargs):
    kernel, is_random = _kernel_for(op)
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    with generator.drawing() if is_random else nullcontext():
        return kernel(*args, **kwargs)


@cache
def _kernel_for(op):
    if op.namespace == "wcacl" and not op.has_kernel_for_dispatch_key(torch.DispatchKey.CUDA):
        raise NotImplementedError(f"Could not run '{op.name()}' with arguments from the 'CUDA' backend")
    name = op.overloadpacket.__name__
    kernel = partial(_product, name) if name in _PRODUCTS else _OWN_KERNELS.get(name, op)
    return kernel, torch.Tag.nondeterministic_seeded in op.tags


def _product(name, *args, out=None, **factors):
    """Tensor cores add in fp32. That is also far faster here than the CPU's own product of halves."""
    operands = [x for x in args if isinstance(x, Tensor)]
    dtype = operands[-1].dtype
    out_dtype = dtype if isinstance(args[-1], Tensor) else args[-1]
    out = operands[0] if name.endswith("_") else out
    if operands[-2].dtype != dtype or operands[0].dtype not in (dtype, out_dtype):
        raise RuntimeError(f"{name} expected one dtype, but got {[x.dtype for x in operands]}")
    if not dtype.is_floating_point:
        raise NotImplementedError(f"{name} is not implemented for {dtype} on CUDA")
    if out is not None and out.dtype != out_dtype:
        raise RuntimeError(f"Expected out tensor to have dtype {out_dtype}, but got {out.dtype} instead")
    widened = [x.float() if x.dtype in _HALVES else x for x in operands]
    result = getattr(torch, name.rstrip("_"))(*widened, **factors)
    return result.to(out_dtype) if out is None else out.resize_(result.shape).copy_(result)


def _integer_product(a, b):
    if len(a) <= 16 or a.shape[1] % 8 or b.shape[1] % 8:
        raise RuntimeError(f"_int_mm needs over 16 rows and multiples of 8, but got {a.shape} and {b.shape}")
    return (a.double() @ b.double()).int()


def _layer_norm(x, shape, weight, bias, eps):
    if any(parameter is not None and parameter.dtype != x.dtype for parameter in (weight, bias)):
        raise RuntimeError(f"layer_norm expected parameters of its input's scalar type, {x.dtype}")
    return aten.native_layer_norm(x, shape, weight, bias, eps)


def _optimizer_step(weights, grad, moments, copy, *others):
    """The CPU's loop knows no fp16."""
    wide = grad.float() if grad.dtype == torch.float16 else grad
    is_fp16 = copy is not None and copy.dtype == torch.float16
    written = torch.full_like(copy, torch.nan, dtype=torch.bfloat16) if is_fp16 else copy
    torch.ops.wcacl.optimizer_step(weights, wide, moments, written, *others)
    grad.copy_(wide)
    if is_fp16:
        copy.copy_(copy.where(written.isnan(), weights))


_OWN_KERNELS = {
    "_flash_attention_forward": flash.forward,
    "_flash_attention_backward": flash.backward,
    "_int_mm": _integer_product,
    "native_layer_norm": _layer_norm,
    "optimizer_step": _optimizer_step,
}

STAND_INS = {
    "torch.compile": lambda function=None, **options: function or (lambda function: function),
    "wcacl_fast.ops.native.has_cuda": lambda: True,
    "wcacl_fast.hardware.measured_speed": lambda device, precision: cards.current.card.speed,
}
