"""The int16 products against their reference, and against exact ones."""

import pytest
import torch

from wcacl_fast.ops.in_place import gradients_in_place
from wcacl_fast.ops.int16 import int16_linear, product_into, product_reference
from wcacl_fast.ops.linear import linear_reference

LAYOUTS = (
    lambda x: x.contiguous(),
    lambda x: x.T.contiguous().T,
    lambda x: x.repeat_interleave(2, 1)[:, ::2],
)
# Around a tile, a block of 96 rows, 128 and 512 columns, and a part of the depth.
SIZES = [(1, 1, 1), (5, 7, 15), (6, 768, 16), (97, 769, 129), (250, 33, 530), (13, 1700, 71)]


@pytest.fixture
def in_fp32(fp32_target):
    if fp32_target.device.type == "cuda":
        pytest.skip("a GPU multiplies floats instead")
    return fp32_target


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def product(a, b):
    return product_into(torch.empty(len(a), b.shape[1]), a, b)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("add", [False, True])
def test_it_equals_the_reference_in_every_layout_and_writes_nothing_else(in_fp32, sizes, add):
    rows, depth, columns = sizes
    a, b = torch.randn(rows, depth) * torch.rand(rows, 1), torch.randn(depth, columns) * torch.rand(columns)
    for left in LAYOUTS:
        for right in LAYOUTS:
            whole = torch.full((rows + 2, columns), 1.0 if add else torch.nan)
            product_into(whole[1:-1], left(a), right(b), add)
            assert error(whole[1:-1], product_reference(a, b) + add) < 5e-5  # some ties fall the other way
            assert error(whole[1:-1], a @ b + add) < 5e-4
            assert whole[[0, -1]].nan_to_num(1).eq(1).all()


@pytest.mark.parametrize("depth", [1, 2, 768, 5000])
@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=["rows", "columns"])
def test_no_line_overflows(in_fp32, depth, size, layout):
    """A line's product with itself is the largest sum, and a lone element the largest integer."""
    lines = torch.cat([torch.ones(1, depth), torch.eye(1, depth), torch.randn(2, depth).sign()])
    lines = torch.cat([lines, -lines]) * size
    expected = lines.double() @ lines.double().T
    actual = product(layout(lines), layout(lines.T)).double()
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3 * depth**0.5 * size**2)


def test_values_whose_squares_underflow_round_to_zero_and_do_not_wrap_around(in_fp32):
    assert not product(torch.full((3, 40), 1e-25), torch.ones(40, 2)).any()


def test_it_is_nearer_the_exact_result_than_bf16_even_beside_large_channels(in_fp32):
    x, weight = torch.randn(60, 768), torch.randn(90, 768)
    for size in (1, 100, 10_000):
        x[:, 3] *= size
        in_bf16 = x.bfloat16().float() @ weight.bfloat16().float().T
        assert 1e-5 < error(int16_linear(x, weight), x @ weight.T) < error(in_bf16, x @ weight.T) / 5


@pytest.mark.parametrize("sizes", SIZES[1:], ids=str)
def test_outputs_and_gradients_are_near_the_exact_ones(target, sizes):
    rows, depth, columns = sizes
    arguments = target.random(rows, depth), target.random(columns, depth)
    results = (target.results(each, *arguments) for each in (int16_linear, linear_reference))
    for actual, exact in zip(*results, strict=True):
        assert actual.dtype == target.dtype
        assert error(actual, exact) < (5e-4 if target.dtype == torch.float32 else 5e-3)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("place", range(3))
def test_what_cannot_be_scaled_makes_the_result_not_finite(in_fp32, value, place):
    x, weight, grad = tensors = [in_fp32.random(*shape) for shape in ((9, 70), (20, 70), (9, 20))]
    tensors[place].data[4, 5] = value
    out = int16_linear(x, weight)
    results = [out, *torch.autograd.grad(out, (x, weight), grad)]
    untouched = {0: 1, 1: 2, 2: 0}[place]
    assert [bool(each.isfinite().all()) for each in results] == [n == untouched for n in range(3)]


def test_a_row_does_not_depend_on_its_neighbours_and_zeros_stay_zeros(in_fp32):
    x, weight = torch.randn(20, 900) * 10 ** torch.randn(20, 1), torch.randn(50, 900)
    x[3], weight[7] = 0, 0
    together = int16_linear(x, weight)
    assert together.equal(torch.cat([int16_linear(row[None], weight) for row in x]))
    assert not (together[3].any() or together[:, 7].any())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_that_is_used_twice_gets_both_gradients_in_place(dtype):
    x, weight = torch.randn(30, 70, dtype=dtype), torch.randn(70, 70, dtype=dtype, requires_grad=True)
    (expected,) = torch.autograd.grad(int16_linear(int16_linear(x, weight), weight).square().sum(), weight)
    weight.grad = torch.zeros_like(weight)
    with gradients_in_place(all_zero=True):
        loss = int16_linear(int16_linear(x, weight), weight).square().sum()
    loss.backward()
    assert error(weight.grad, expected) < (1e-6 if dtype == torch.float32 else 5e-3)


def test_the_number_of_threads_changes_no_bit(cpu):
    arguments, before, runs = (cpu.random(800, 900), cpu.random(200, 900)), torch.get_num_threads(), []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        runs.append(cpu.results(int16_linear, *arguments))
    torch.set_num_threads(before)
    torch.testing.assert_close(runs[1:], runs[:1] * 2, rtol=0, atol=0)


def test_factors_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="must be"):
        int16_linear(torch.ones(2, 5), torch.ones(3, 6))
