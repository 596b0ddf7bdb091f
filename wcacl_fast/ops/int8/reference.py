"""The steps of an int8 product in plain PyTorch. A matrix is int8 [lines, depth], and a scale a line."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

Quantised = tuple[Tensor, ...]  # each implementation has a layout of its own

BLOCK = 64  # channels that are rotated together


def peaks(x: Tensor) -> Tensor:
    """x [T, K] -> the largest magnitude in each column, fp32 [K]."""
    return x.abs().amax(0).float()


def rows(x: Tensor, *both_peaks: Tensor) -> Quantised:
    """x [lines, depth]. Given the `peaks` of x and of the other factor, it is smoothed and rotated first.

    Smoothing scales each column so that both factors have the same peak there. Rotating spreads what is still
    large over a block of columns.
    """
    if both_peaks:
        x = rotated(smoothed(x.float(), *both_peaks))
    return rounded_rows(x)


def turned(x: Tensor, other_peaks: Tensor) -> Tensor:
    """x [depth, lines], smoothed and rotated along its depth as `rows` would if its own peaks were all 1."""
    whole = F.pad((x * other_peaks.sqrt()[:, None]).to(x.dtype), (0, 0, 0, -len(x) % BLOCK))
    return (_hadamard(x.device, x.dtype) @ whole.view(-1, BLOCK, x.shape[1])).view(whole.shape)


def columns(x: Tensor, peaks: Tensor) -> Quantised:
    """x [depth, lines]."""
    return _rounded(x, peaks).T.contiguous(), peaks / 127


def multiply(a: Quantised, b: Quantised, out: Tensor, add: bool = False) -> Tensor:
    """Writes a times the transpose of b to `out` [a's lines, b's lines], or adds it."""
    result = rescaled(integer_product(a[0], b[0]), a[1], b[1])
    return out.add_(result) if add else out.copy_(result)


def smoothed(x: Tensor, x_peaks: Tensor, other_peaks: Tensor) -> Tensor:
    scales = torch.where((x_peaks > 0) & (other_peaks > 0), other_peaks.sqrt() / x_peaks.sqrt(), 1)
    return (x * scales).to(x.dtype)


def rotated(x: Tensor) -> Tensor:
    """Zeros fill the last block."""
    whole = F.pad(x, (0, spare)) if (spare := -x.shape[1] % BLOCK) else x
    return (whole.view(-1, BLOCK) @ _hadamard(x.device, x.dtype)).view(whole.shape)


def rounded_rows(x: Tensor) -> Quantised:
    largest = x.abs().amax(1).float()
    return _rounded(x, largest[:, None]), largest / 127


def integer_product(a: Tensor, b: Tensor) -> Tensor:
    """int8 [M, K] and [N, K] -> int32 [M, N]. Doubles hold these sums exactly."""
    return (a.double() @ b.double().T).int()


def rescaled(sums: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    return sums * (row_scales[:, None] * column_scales)


def _rounded(x: Tensor, largest: Tensor) -> Tensor:
    return (x * torch.where(largest > 0, 127 / largest, 0)).round().to(torch.int8)


@functools.cache
def _hadamard(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Orthogonal, with entries of ±1/8."""
    matrix = torch.ones(1, 1)
    while len(matrix) < BLOCK:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return (matrix / BLOCK**0.5).to(device, dtype)
