"""Blending the logits of several experts by the scores of a gate."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from wcacl_fast.errors import InputError
from wcacl_fast.ops import native
from wcacl_fast.ops.dispatch import FastPath, Random

MODES = ("soft", "hard")


def _gate_weights(gate: Tensor, mode: str) -> Tensor:
    """gate [B, E] -> fp32 [E, B, 1]."""
    gate = gate.float()
    if mode == "hard":
        chosen = torch.arange(gate.shape[1], device=gate.device) == gate.argmax(1, keepdim=True)
        gate = gate.masked_fill(chosen, 0).masked_fill(~chosen, -torch.inf)
    return gate.softmax(1).T.unsqueeze(2)


def blend_logits_reference(gate: Tensor, logits: Tensor, mode: str = "soft") -> Tensor:
    """gate [B, E], logits [E, B, L] -> [B, L]."""
    weights = _gate_weights(gate, mode)
    values = logits.float().where(weights != 0, 0)
    weights = weights.where(values.isfinite(), weights.detach())  # keeps 0 x -inf out of the gate's gradient
    return (weights * values).sum(0).to(logits.dtype)


def blend_logits(gate: Tensor, logits: Tensor, mode: str = "soft", *, out: Tensor | None = None) -> Tensor:
    """gate [B, E] of raw scores, logits [E, B, L] -> [B, L], in the logits' dtype but summed in fp32.

    "soft" weighs the experts by softmax(gate); "hard" takes the first expert with the highest score. An
    expert with no weight has no effect, whatever its logits. Both arguments get gradients, unless the
    result is written to `out`.
    """
    check_blend(gate, logits, "logits", mode)
    blend = _FUSED.pick_native(logits)
    if out is None:
        return blend(gate, logits, mode)
    _check_out(out, gate, logits)
    if blend is blend_logits_reference or torch.compiler.is_compiling():
        return out.copy_(blend(gate, logits, mode))
    torch.autograd.graph.increment_version(out)
    return _blend_into(out, gate.float().contiguous(), logits.contiguous(), mode == "hard")


def _check_out(out: Tensor, gate: Tensor, logits: Tensor) -> None:
    wanted = logits.shape[1:], logits.dtype, logits.device, True
    if not isinstance(out, Tensor) or (out.shape, out.dtype, out.device, out.is_contiguous()) != wanted:
        raise InputError(
            f"out must be a contiguous {logits.dtype} tensor {list(logits.shape[1:])} on {logits.device}, "
            f"not {native.describe(out)}"
        )
    if torch.is_grad_enabled() and any(x.requires_grad for x in (out, gate, logits)):
        raise InputError("out cannot carry gradients: leave it out, or call this under torch.no_grad()")
    if not torch.compiler.is_compiling() and any(
        out.untyped_storage() is x.untyped_storage() for x in (gate, logits)
    ):
        raise InputError("out must not share memory with gate or logits")


def check_floats(x: Tensor, name: str, *axes: str) -> None:
    if not isinstance(x, Tensor) or x.dtype not in native.DTYPE_CODES or x.dim() != len(axes):
        raise InputError(
            f"{name} must be an fp32, bf16 or fp16 tensor [{', '.join(axes)}], not {native.describe(x)}"
        )


def check_blend(gate: Tensor, logits: Tensor, name: str, mode: str) -> None:
    if mode not in MODES:
        raise InputError(f"mode must be 'soft' or 'hard', not {mode!r}")
    check_floats(gate, "gate", "batch", "experts")
    check_floats(logits, name, "experts", "batch", "length")
    experts, rows, _ = logits.shape
    if experts == 0:
        raise InputError(f"{name} must hold at least one expert, not {native.describe(logits)}")
    if gate.shape != (rows, experts) or gate.device != logits.device:
        raise InputError(
            f"gate must be [{rows}, {experts}] on {logits.device} to go with {name} {list(logits.shape)}, "
            f"not {native.describe(gate)}"
        )


def blend_argument(gate: Tensor | None, logits: Tensor, hard: bool) -> tuple:
    """A kernel's `Blend`. Without a gate, logits is one model's [B, L]."""
    experts, rows, length = (1, *logits.shape) if gate is None else logits.shape
    scores = (
        0 if gate is None else native.address(gate, "gate", (rows, experts), torch.float32, logits.device)
    )
    return experts, rows, length, scores, hard


@native.register(fake=lambda gate, logits, hard: logits.new_empty(logits.shape[1:]), devices=("CPU", "CUDA"))
def _blend_logits(gate: Tensor, logits: Tensor, hard: bool) -> Tensor:
    return _blend_into(logits.new_empty(logits.shape[1:]), gate, logits, hard)


def _blend_into(out: Tensor, gate: Tensor, logits: Tensor, hard: bool) -> Tensor:
    source = native.addresses(logits, logits.shape, logits=logits)
    native.run("blend_logits", logits, blend_argument(gate, logits, hard), *source, out.data_ptr())
    return out


class _BlendLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, logits: Tensor, mode: str) -> Tensor:
        ctx.save_for_backward(gate, logits)
        ctx.mode = mode
        return _blend_logits(gate.float().contiguous(), logits.contiguous(), mode == "hard")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        gate, logits = ctx.saved_tensors
        weights, grad = _gate_weights(gate, ctx.mode), grad.float()
        grad_gate = grad_logits = None
        if ctx.needs_input_grad[0]:
            gains = (logits.nan_to_num(0, 0, 0) * grad).sum(2, keepdim=True).where(weights != 0, 0)
            grad_gate = (weights * (gains - (weights * gains).sum(0))).squeeze(2).T.to(gate.dtype)
        if ctx.needs_input_grad[1]:
            grad_logits = (weights * grad).to(logits.dtype)
        return grad_gate, grad_logits, None


def _examples(random: Random) -> Iterator[tuple]:
    for mode in MODES:
        gate, logits = random(5, 3), random(3, 5, 300)
        gate[0, 1] = logits[1, 0] = -torch.inf
        yield gate.requires_grad_(), logits.requires_grad_(), mode


_FUSED = FastPath("blend", _BlendLogits.apply, blend_logits_reference, _examples, needs_nvcc=True)
