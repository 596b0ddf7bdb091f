"""Adamax, AdamW and SGD as one elementwise pass over flat buffers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from wcacl_fast import _kernels
from wcacl_fast.ops import native
from wcacl_fast.ops.dispatch import FastPath, Random

_MOMENTS = {"adamax": ("exp_avg", "exp_inf"), "adamw": ("exp_avg", "exp_avg_sq"), "sgd": ()}
_RULE_CODES = {"adamax": 0, "adamw": 1, "sgd": 2}  # Rule in csrc/ops/optimizer.h
_CHUNK = 2**25  # weights. The reference keeps six temporaries, and a build without nvcc trains with it


@dataclass(frozen=True)
class Rule:
    name: Literal["adamax", "adamw", "sgd"]
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    @property
    def moments(self) -> tuple[str, ...]:
        """The names that torch.optim gives to the rule's running averages."""
        return _MOMENTS[self.name]


class Segments:
    """A flat buffer's stretches, by where each starts: its multiple of the learning rate, and its decay."""

    def __init__(self, by_start: Mapping[int, tuple[float, float]], device: torch.device) -> None:
        self.by_start: dict[int, tuple[float, float]] = {}
        for start, factors in sorted(by_start.items()) or [(0, (0.0, 0.0))]:
            if factors != next(reversed(self.by_start.values()), None):
                self.by_start[start if self.by_start else 0] = factors
        self.starts = torch.tensor(list(self.by_start), device=device)
        self.factors = torch.tensor(list(self.by_start.values()), dtype=torch.float32, device=device)


@torch.no_grad()
def optimizer_step_reference(
    rule: Rule,
    weights: Tensor,
    grad: Tensor,
    moments: Sequence[Tensor],
    controls: Tensor,
    segments: Segments,
    copy: Tensor | None = None,
    clear_grad: bool = False,
) -> None:
    """Update fp32 `weights` [N] and `moments` [N] in place, from `grad` [N] in fp32, bf16 or fp16.

    `controls` is fp32 [3] on the same device: the learning rate, the step count from 1, and a factor for the
    gradient. If that factor is not finite, only `clear_grad` has any effect. Weight decay is decoupled.
    `copy` [N] receives the new weights in 16 bits.
    """
    (lr, step, scale), starts = controls.double(), list(segments.by_start)
    stretches = list(zip(starts, [*starts[1:], len(weights)], segments.by_start.values(), strict=True))
    for begin in range(0, len(weights), _CHUNK):
        part = slice(begin, begin + _CHUNK)
        olds = [x[part] for x in (weights, *moments)]
        direction, new_moments = _direction(rule, grad[part].float() * scale, olds[1:], step)
        new_weights = olds[0].clone()
        for start, end, (rate, decay) in stretches:
            if start < part.stop and end > begin:
                inside = slice(max(start - begin, 0), end - begin)
                new_weights[inside].mul_(1 - lr * rate * decay).sub_(lr * rate * direction[inside])
        for old, new in zip(olds, [new_weights, *new_moments], strict=True):
            old.copy_(new.where(scale.isfinite(), old))
        if copy is not None:
            copy[part] = olds[0].where(scale.isfinite(), copy[part])
    if clear_grad:
        grad.zero_()


def _direction(rule: Rule, grad: Tensor, moments: list[Tensor], step: Tensor) -> tuple[Tensor, list[Tensor]]:
    """What the weights move against, and the new moments."""
    if rule.name == "sgd":
        return grad, []
    beta1, beta2 = rule.betas
    first = moments[0].lerp(grad, 1 - beta1)
    if rule.name == "adamax":
        second = denominator = torch.maximum(moments[1] * beta2, grad.abs() + rule.eps)
    else:
        second = moments[1].lerp(grad.square(), 1 - beta2)
        denominator = (second / (1 - beta2**step)).sqrt() + rule.eps
    return first / (1 - beta1**step) / denominator, [first, second]


def optimizer_step(
    rule: Rule,
    weights: Tensor,
    grad: Tensor,
    moments: Sequence[Tensor],
    controls: Tensor,
    segments: Segments,
    copy: Tensor | None = None,
    clear_grad: bool = False,
) -> None:
    """`optimizer_step_reference` in one pass over memory."""
    on_cpu = native.has_flat_cpu_kernel(grad) and (copy is None or native.has_flat_cpu_kernel(copy))
    step = _native_step if on_cpu else _GPU.pick(grad)
    step(rule, weights, grad, moments, controls, segments, copy, clear_grad)


def _native_step(
    rule: Rule,
    weights: Tensor,
    grad: Tensor,
    moments: Sequence[Tensor],
    controls: Tensor,
    segments: Segments,
    copy: Tensor | None,
    clear_grad: bool,
) -> None:
    options = segments.starts, segments.factors, rule.name, *rule.betas, rule.eps, clear_grad
    with torch.no_grad():
        _optimizer_step(weights, grad, list(moments), copy, controls, *options)


@native.register(
    fake=lambda *_: None, mutates=("weights", "grad", "moments", "copy"), devices=("CPU", "CUDA")
)
def _optimizer_step(
    weights: Tensor,
    grad: Tensor,
    moments: list[Tensor],
    copy: Tensor | None,
    controls: Tensor,
    starts: Tensor,
    factors: Tensor,
    rule: str,
    beta1: float,
    beta2: float,
    eps: float,
    clear_grad: bool,
) -> None:
    size, device = weights.numel(), weights.device

    def flat(x: Tensor, name: str, dtype: torch.dtype = torch.float32) -> int:
        return native.address(x, name, (size,), dtype, device)

    copy_dtype = (
        torch.float16 if copy is not None and copy.is_cuda and copy.dtype == torch.float16 else torch.bfloat16
    )
    step = (
        size,
        flat(weights, "weights"),
        flat(grad, "grad", grad.dtype),
        *([flat(x, name) for x, name in zip(moments, _MOMENTS[rule], strict=True)] or [0, 0]),
        0 if copy is None else flat(copy, "copy", copy_dtype),
        native.DTYPE_CODES[copy_dtype],
        native.address(controls, "controls", (3,), torch.float32, device),
        count := max(len(starts), 1),
        native.address(starts, "starts", (count,), torch.int64, device),
        native.address(factors, "factors", (count, 2), torch.float32, device),
        *(_RULE_CODES[rule], beta1, beta2, eps, clear_grad),
    )
    native.run("optimizer_step", grad, step)


def _examples(random: Random) -> Iterator[tuple]:
    size, segments = 777, Segments({0: (1, 0.1), 70: (0.5, 0), 71: (2, 0.3)}, random(1).device)
    for rule in (Rule("adamax"), Rule("adamw"), Rule("sgd")):
        for dtype in native.DTYPE_CODES:
            for scale in (0.5, torch.inf):
                weights, grad = random(size), random(size).to(dtype)
                moments = [random(size).abs() + 0.5 for _ in rule.moments]
                copy = None if dtype == torch.float32 else random(size).to(dtype)
                yield rule, weights, grad, moments, weights.new_tensor([0.5, 3, scale]), segments, copy, True


_GPU = FastPath(
    "optimiser", _native_step, optimizer_step_reference, _examples, per_dtype=False, needs_nvcc=True
)


def squared_norm_reference(flat: Tensor) -> Tensor:
    """flat [N] -> the sum of its squares, 0-dim fp32."""
    return torch.linalg.vector_norm(flat, dtype=torch.float32).square()


def squared_norm(flat: Tensor) -> Tensor:
    """flat [N] -> the sum of its squares, 0-dim fp32."""
    return _squared_norm(flat.detach()) if native.has_flat_cpu_kernel(flat) else squared_norm_reference(flat)


@native.register(fake=lambda flat: flat.new_empty((), dtype=torch.float32))
def _squared_norm(flat: Tensor) -> Tensor:
    out = flat.new_empty((), dtype=torch.float32)
    source = native.addresses(flat, (flat.numel(),), flat=flat)
    native.run_on_cpu(_kernels.squared_norm, flat.dtype, flat.numel(), *source, out.data_ptr())
    return out
