"""The steps of `reference` by our CPU kernels. They quantise as they pack, and rescale as they write.

A quantised matrix is one tensor, laid out as `Quantised` in csrc/ops/cpu/kernels.h says. These are no ops of
torch's: for one short text, the dispatcher would take longer than the kernels.
"""

import torch
from torch import Tensor

from wcacl_fast import _kernels
from wcacl_fast.ops import native
from wcacl_fast.ops.int8.reference import BLOCK, Quantised

_PANEL = 48


def peaks(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape[1], dtype=torch.float32)
    native.run_on_cpu(_kernels.column_peaks, x.dtype, *x.shape, _address(x), out.data_ptr())
    return out


def rows(x: Tensor, *both_peaks: Tensor) -> Quantised:
    data, layout = _room_for(*x.shape)
    both = [_peaks_of(x, each) for each in both_peaks] or (0, 0)
    native.run_on_cpu(_kernels.quantise_rows, x.dtype, _address(x), *both, layout)
    return (data,)


def turned(x: Tensor, other_peaks: Tensor) -> Tensor:
    out = x.new_empty(-(-len(x) // BLOCK) * BLOCK, x.shape[1])
    native.run_on_cpu(
        _kernels.rotate_columns, x.dtype, *x.shape, _address(x), _peaks_of(x.T, other_peaks), out.data_ptr()
    )
    return out


def columns(x: Tensor, peaks: Tensor) -> Quantised:
    data, layout = _room_for(x.shape[1], x.shape[0])
    native.run_on_cpu(_kernels.quantise_columns, x.dtype, _address(x), _peaks_of(x, peaks), layout)
    return (data,)


def multiply(a: Quantised, b: Quantised, out: Tensor, add: bool = False) -> Tensor:
    groups, (height, width) = a[0].shape[1] - 1, out.shape
    factors = _layout(a[0], height, 4 * groups), _layout(b[0], width, 4 * groups)
    native.run_on_cpu(_kernels.int8_product, out.dtype, *factors, _address(out), add)
    return out


def _shape(lines: int, depth: int) -> tuple[int, int, int]:
    return -(-lines // _PANEL), -(-depth // BLOCK) * BLOCK // 4 + 1, _PANEL


def _room_for(lines: int, depth: int) -> tuple[Tensor, tuple[int, ...]]:
    data = torch.empty(_shape(lines, depth), dtype=torch.int32, device="cpu")
    return data, _layout(data, lines, depth)


def _layout(data: Tensor, lines: int, depth: int) -> tuple[int, ...]:
    panels, words, _ = shape = _shape(lines, depth)
    if data.shape != shape or not (lines and depth):
        raise ValueError(f"{native.describe(data)} is no quantised matrix of {lines} lines by {depth}")
    return data.data_ptr(), lines, depth, panels, words - 1


def _address(x: Tensor) -> int:
    if not (x.is_cpu and x.is_contiguous() and x.dtype in (torch.float32, torch.bfloat16)):
        raise ValueError(f"a matrix must be contiguous fp32 or bf16 on the CPU, not {native.describe(x)}")
    return x.data_ptr()


def _peaks_of(x: Tensor, peaks: Tensor) -> int:
    return native.address(peaks, "peaks", x.shape[1:], torch.float32, x.device)
