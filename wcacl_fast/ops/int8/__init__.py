"""A linear layer whose matrix products are computed in int8.

Each factor of a product gets a scale for every line along which the product sums. That is enough for the
weight's gradient, which sums over tokens. The other two products sum over channels, of which a few are far
larger than the rest, and would round those to nothing. So there both factors are first smoothed and rotated,
which changes no exact product: see `reference.rows`.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from wcacl_fast.ops import native
from wcacl_fast.ops.dispatch import takes_gpu_paths
from wcacl_fast.ops.first_order import first_order_only
from wcacl_fast.ops.in_place import Ledger, ledger_for
from wcacl_fast.ops.int8 import cpu, gpu, reference
from wcacl_fast.ops.int8.reference import Quantised
from wcacl_fast.ops.linear import LinearBy, Products, linear
from wcacl_fast.ops.sampled import Sample

MOST_DEPTH = 2**17  # a longer sum of products of ±127 could overflow 32 bits


class _Steps(Protocol):
    """What `reference`, `cpu` and `gpu` each provide."""

    def peaks(self, x: Tensor) -> Tensor: ...
    def rows(self, x: Tensor, *both_peaks: Tensor) -> Quantised: ...
    def turned(self, x: Tensor, other_peaks: Tensor) -> Tensor: ...
    def columns(self, x: Tensor, peaks: Tensor) -> Quantised: ...
    def multiply(self, a: Quantised, b: Quantised, out: Tensor, add: bool = False) -> Tensor: ...


def _steps_for(x: Tensor) -> _Steps:
    if native.has_cpu_kernel(x):
        return cpu
    return gpu if takes_gpu_paths(x.device) else reference


def int8_linear(x: Tensor, weight: Tensor, sample: Sample | None = None) -> Tensor:
    """x [T, K], weight [N, K] -> [T, N]. It keeps no state: smoothing follows the rows at hand."""
    if len(x) > MOST_DEPTH:
        raise ValueError(f"int8 sums over {MOST_DEPTH} rows at most, not {len(x)}")
    if sample:
        return LinearBy.apply(_products(_steps_for(x)), x, weight, sample)
    return _Int8Linear.apply(x.contiguous(), weight, torch.is_grad_enabled() and weight.requires_grad)


def _input_gradient(steps: _Steps, grad: Tensor, peaks: Tensor, weight: Tensor) -> Tensor:
    """Each channel of the gradient is divided by the root of its peak, and the weight makes up for that."""
    turned, level = steps.turned(weight, peaks), torch.ones_like(peaks)
    factors = steps.rows(grad, peaks, level), steps.columns(turned, steps.peaks(turned))
    return steps.multiply(*factors, grad.new_empty(len(grad), weight.shape[1]))


def _weight_gradient(
    steps: _Steps, grad: Quantised, x: Quantised, weight: Tensor, ledger: Ledger | None
) -> Tensor | None:
    if not ledger:
        return steps.multiply(grad, x, torch.empty_like(weight))
    steps.multiply(grad, x, *ledger.claim(weight))
    return None


def _products(steps: _Steps) -> Products:
    def columns(x: Tensor) -> Quantised:
        return steps.columns(x, steps.peaks(x))

    return Products(
        int8_linear,
        lambda grad, weight: _input_gradient(steps, grad, steps.peaks(grad), weight),
        lambda grad, x, weight, ledger: _weight_gradient(steps, columns(grad), columns(x), weight, ledger),
    )


class _Int8Linear(torch.autograd.Function):
    """Since the backward pass takes all rows, it keeps them in int8."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, trains_weight: bool) -> Tensor:
        ctx.steps = steps = _steps_for(x)
        x_peaks, weight_peaks = steps.peaks(x), steps.peaks(weight)
        ctx.save_for_backward(weight, *(steps.columns(x, x_peaks) if trains_weight else ()))
        ctx.ledger = ledger_for(weight)
        ctx.leaf = weight if ctx.ledger else None  # under recomputation, the saved tensor is a stand-in
        factors = steps.rows(x, x_peaks, weight_peaks), steps.rows(weight, weight_peaks, x_peaks)
        return steps.multiply(*factors, x.new_empty(len(x), len(weight)))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        weight, *x_columns = ctx.saved_tensors
        steps, grad, grad_x, grad_weight = ctx.steps, grad.contiguous(), None, None
        peaks = steps.peaks(grad)
        if ctx.needs_input_grad[0]:
            grad_x = _input_gradient(steps, grad, peaks, weight)
        if ctx.needs_input_grad[1]:
            factors = steps.columns(grad, peaks), tuple(x_columns)
            grad_weight = _weight_gradient(steps, *factors, ctx.leaf if ctx.ledger else weight, ctx.ledger)
        return grad_x, grad_weight, None


class FixedInt8:
    """For weights that no longer change. Each is quantised once, so no row's result depends on another row.

    First `observe` takes the place of `linear` on some typical input, and then `apply` does.
    """

    def __init__(self) -> None:
        # By a weight's address and rows, since a layer may pass a new slice of one each time.
        self._ready: dict[tuple[int, int], tuple[Tensor, Tensor, Quantised]] = {}

    def observe(self, x: Tensor, weight: Tensor) -> Tensor:
        steps, key = _steps_for(x), (weight.data_ptr(), len(weight))
        if key not in self._ready:
            seen, weight_peaks = steps.peaks(x.contiguous()), steps.peaks(weight)
            x_peaks = seen.clamp(min=seen.median())  # a channel that is quiet here may be loud on other texts
            self._ready[key] = x_peaks, weight_peaks, steps.rows(weight, weight_peaks, x_peaks)
        return linear(x, weight)

    def apply(self, x: Tensor, weight: Tensor) -> Tensor:
        steps, outputs = _steps_for(x), weight.shape[0]
        x_peaks, weight_peaks, weight_rows = self._ready[weight.data_ptr(), outputs]
        x_rows = steps.rows(x.contiguous(), x_peaks, weight_peaks)
        return steps.multiply(x_rows, weight_rows, x.new_empty(x.shape[0], outputs))
