"""Linear maps of which each sequence of a pass takes its own."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast import _kernels
from wcacl_fast.ops import native
from wcacl_fast.ops.first_order import first_order_only
from wcacl_fast.ops.linear import linear


@dataclass(frozen=True)
class Routes:
    """Which of A sets of weights each row takes. A slot of -1 takes none, and gets zeros."""

    slots: Tensor  # [S] int32
    offsets: Tensor  # [S + 1] int32: each sequence's rows
    owners: Tensor  # [T]: each row's sequence

    def of_first_tokens(self) -> "Routes":
        """For a row to each sequence."""
        offsets = torch.arange(len(self.offsets), dtype=torch.int32, device=self.offsets.device)
        return Routes(self.slots, offsets, offsets[:-1])

    def mask(self, count: int, dtype: torch.dtype) -> Tensor:
        """[T, A, 1]."""
        slots = torch.arange(count, device=self.slots.device)
        return (self.slots[self.owners, None] == slots).to(dtype)[..., None]

    @cached_property
    def groups(self) -> tuple[Tensor, Tensor, dict[int, int]]:
        """The rows in the order of their slots, the way back, and how many each slot has."""
        slots, order = self.slots[self.owners].sort(stable=True)
        present, counts = slots.unique_consecutive(return_counts=True)
        return order, order.argsort(), dict(zip(present.tolist(), counts.tolist(), strict=True))


def routed_linear_reference(x: Tensor, weights: Tensor, biases: Tensor, routes: Routes) -> Tensor:
    """x [T, K], weights [A, N, K], biases [A, N] -> [T, N]. No shape depends on the routes."""
    everyones = F.linear(x, weights.flatten(0, 1), biases.flatten()).unflatten(1, biases.shape)
    return (everyones * routes.mask(len(weights), x.dtype)).sum(1)


def routed_linear(x: Tensor, weights: Tensor, biases: Tensor, routes: Routes) -> Tensor:
    """On a CPU, a row meets only its own weights."""
    if not native.has_cpu_kernel(x):
        return routed_linear_reference(x, weights, biases, routes)
    (order, back, counts), by_slot = routes.groups, weights.unbind()
    results = [
        linear(rows, by_slot[slot]) + biases[slot]
        if slot >= 0
        else rows.new_zeros(len(rows), biases.shape[1])
        for slot, rows in zip(counts, x.index_select(0, order).split(list(counts.values())), strict=True)
    ]
    return torch.cat(results).index_select(0, back)


def add_low_rank_reference(y: Tensor, x: Tensor, down: Tensor, up: Tensor, routes: Routes) -> Tensor:
    """y [T, N] + x [T, K] times the transpose of down [A, R, K], times up [A, R, N]."""
    waist = F.linear(x, down.flatten(0, 1)).unflatten(1, down.shape[:2]) * routes.mask(len(down), x.dtype)
    return torch.addmm(y, waist.flatten(1), up.flatten(0, 1))


def add_low_rank(y: Tensor, x: Tensor, down: Tensor, up: Tensor, routes: Routes) -> Tensor:
    """On a CPU it overwrites y, and its time does not grow with A."""
    if not native.has_cpu_kernel(x):
        return add_low_rank_reference(y, x, down, up, routes)
    return _LowRank.apply(y, x.contiguous(), down, up, routes)


class _LowRank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, down: Tensor, up: Tensor, routes: Routes) -> Tensor:
        ctx.save_for_backward(x, down, up, _add_into(y, x, down, up, routes))
        ctx.mark_dirty(y)
        ctx.routes = routes
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, down, up, waist = ctx.saved_tensors
        grad, grad_x = grad.contiguous(), torch.zeros_like(x)
        grad_waist = _add_into(grad_x, grad, up, down, ctx.routes)
        grad_down = _gradient(down, grad_waist, x, ctx.routes)
        grad_up = _gradient(up, waist, grad, ctx.routes)
        return grad, grad_x, grad_down, grad_up, None


def _add_into(y: Tensor, x: Tensor, down: Tensor, up: Tensor, routes: Routes) -> Tensor:
    """Returns the waist [T, R], padded."""
    (count, rank, inputs), outputs = down.shape, up.shape[2]
    if up.shape[:2] != (count, rank):
        raise ValueError(f"{native.describe(down)} and {native.describe(up)} differ in slots or rank")
    first, second, waist = _in_vectors(down.mT), _in_vectors(up), torch.empty(len(x), _padded(rank))
    [source] = native.addresses(x, (len(x), inputs), x=x)
    [target] = native.addresses(x, (len(x), outputs), y=y)
    arguments = inputs, outputs, source, *map(Tensor.data_ptr, (first, second, waist)), target
    native.run_on_cpu(_kernels.low_rank, x.dtype, _argument(routes, len(x), count, rank), *arguments)
    return waist


def _gradient(weight: Tensor, waist: Tensor, x: Tensor, routes: Routes) -> Tensor:
    count, rank, width = weight.shape
    out = torch.empty(count, rank, _padded(width))
    arguments = count, width, waist.data_ptr(), *native.addresses(x, (len(waist), width), x=x), out.data_ptr()
    native.run_on_cpu(_kernels.low_rank_gradient, x.dtype, _argument(routes, len(x), count, rank), *arguments)
    return out[..., :width].to(weight.dtype)


def _argument(routes: Routes, rows: int, count: int, rank: int) -> tuple[int, ...]:
    """The kernel's `Routes`. Its binding checks their values."""
    sequences, cpu = len(routes.slots), torch.device("cpu")
    offsets = native.address(routes.offsets, "offsets", (sequences + 1,), torch.int32, cpu)
    slots = native.address(routes.slots, "slots", (sequences,), torch.int32, cpu)
    return offsets, slots, sequences, rows, count, rank


def _padded(size: int) -> int:
    lanes = _kernels.lanes()
    return -(-size // lanes) * lanes


def _in_vectors(x: Tensor) -> Tensor:
    """In fp32, with rows of whole vectors."""
    spare = _padded(x.shape[-1]) - x.shape[-1]
    return (F.pad(x, (0, spare)) if spare else x).float().contiguous()
