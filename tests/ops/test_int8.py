"""The int8 products against their reference, and against exact ones."""

import pytest
import torch

from wcacl_fast import _kernels
from wcacl_fast.ops import compiled, native
from wcacl_fast.ops.in_place import gradients_in_place
from wcacl_fast.ops.int8 import FixedInt8, gpu, int8_linear, reference
from wcacl_fast.ops.int8 import cpu as on_cpu
from wcacl_fast.ops.linear import linear_reference
from wcacl_fast.ops.mode import using_kernels

# Around a tile, a panel of 48, a block of 64, 96 or 192, a strip of 384 or 768, and a piece of the depth.
SIZES = [(1, 1, 1), (5, 63, 7), (47, 64, 49), (97, 65, 385), (13, 1700, 50), (200, 130, 800)]


@pytest.fixture(params=[True, False], ids=["vnni", "widened"])
def steps(request, target):
    if request.param and not native.uses_vnni():
        pytest.skip("needs a CPU with VNNI")
    if target.dtype == torch.float16:
        pytest.skip("int8 keeps its floats in bf16 or fp32")
    _kernels.allow_vnni(request.param)
    yield gpu if target.device.type == "cuda" else on_cpu
    _kernels.allow_vnni(True)


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def in_reference(*arguments):
    with using_kernels("reference"):
        return int8_linear(*arguments)


def with_outliers(rows, width):
    """As an encoder's states: a few channels are far larger than the rest, and the weights make up for it."""
    sizes = torch.ones(width).index_fill(0, torch.tensor([3, 70, 71]), 200)
    return torch.randn(rows, width) * sizes, torch.randn(90, width) / sizes


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("extreme", [False, True])
def test_integers_multiply_exactly_in_either_layout_and_nothing_else_is_written(
    steps, target, sizes, extreme
):
    rows, depth, columns = sizes
    a, b = (torch.randint(-127, 128, (lines, depth)) for lines in (rows, columns))
    if extreme:  # where sums of 16 bits would saturate
        a, b = 127 * a[:, :1].sign().expand_as(a).clone(), 127 * b[:, :1].sign().expand_as(b).clone()
    a[:, 0] = b[:, 0] = 127  # so that every scale is 1
    expected = (a @ b.T).float().to(target.device)
    a, b = (x.to(target.device, target.dtype) for x in (a, b))
    layouts = [
        (steps.rows(x), steps.columns(x.T.contiguous(), steps.peaks(x.T.contiguous()))) for x in (a, b)
    ]
    for left, right, add in zip(layouts[0], reversed(layouts[1]), (False, True), strict=True):
        whole = torch.full((rows + 2, columns), 4096.0, device=target.device, dtype=target.dtype)
        steps.multiply(left, right, whole[1:-1], add)
        assert whole[1:-1].equal((expected + 4096 * add).to(target.dtype))
        assert whole[[0, -1]].eq(4096).all()


@pytest.mark.parametrize("sizes", SIZES[1:], ids=str)
def test_outputs_and_gradients_equal_the_reference(steps, target, sizes):
    rows, depth, columns = sizes
    arguments = target.random(rows, depth), target.random(columns, depth)
    results = [target.results(each, *arguments) for each in (int8_linear, in_reference, linear_reference)]
    rounding = (
        1e-3 if target.dtype == torch.float32 else 1e-2
    )  # a tie that falls the other way is a whole unit
    for actual, expected, exact in zip(*results, strict=True):
        assert error(actual, expected) < rounding
        assert 1e-3 < error(actual, exact) < 0.02


def test_large_channels_cost_no_accuracy(steps, target):
    x, weight = (each.to(target.device, target.dtype) for each in with_outliers(60, 128))
    exact = x.float() @ weight.float().T
    assert error(int8_linear(x, weight), exact) < 0.02
    assert error(steps.multiply(steps.rows(x), steps.rows(weight), torch.empty_like(exact)), exact) > 0.2


def test_large_and_dead_channels_of_the_gradient_cost_no_accuracy(steps, target):
    grad, weight = with_outliers(60, 128)
    grad[:, 5] = 0
    grad, weight = (each.to(target.device, target.dtype) for each in (1e-8 * grad, weight.T.contiguous()))
    x, exact = target.random(60, 90), grad.float() @ weight.float()
    assert error(torch.autograd.grad(int8_linear(x, weight), x, grad)[0], exact) < 0.04
    plainly = steps.rows(grad), steps.columns(weight, steps.peaks(weight))
    assert error(steps.multiply(*plainly, torch.empty_like(exact)), exact) > 0.2


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", range(3))
def test_what_is_not_finite_is_not_rounded_away(steps, target, value, place):
    x, weight, grad = tensors = [target.random(*shape) for shape in ((9, 70), (20, 70), (9, 20))]
    tensors[place].data[4, 5] = value
    out = int8_linear(x, weight)
    results = [out, *torch.autograd.grad(out, (x, weight), grad)]
    untouched = {0: 1, 1: 2, 2: 0}[place]
    assert [bool(each.isfinite().all()) for each in results] == [n == untouched for n in range(3)]


def test_zeros_stay_zeros(steps, target):
    x, weight = target.random(9, 70), target.random(20, 70)
    x.data[3], x.data[:, 5], weight.data[7], weight.data[:, 6] = 0, 0, 0, 0
    out = int8_linear(x, weight)
    assert error(out, linear_reference(x, weight)) < 0.02
    assert not (out[3].any() or out[:, 7].any())
    assert not any(each.any() for each in torch.autograd.grad(out, (x, weight), torch.zeros_like(out)))


def test_a_weight_that_is_used_twice_gets_both_gradients_in_place():
    x, weight = torch.randn(30, 70), torch.randn(70, 70, requires_grad=True)
    (expected,) = torch.autograd.grad(int8_linear(int8_linear(x, weight), weight).square().sum(), weight)
    weight.grad = torch.zeros_like(weight)
    with gradients_in_place(all_zero=True):
        loss = int8_linear(int8_linear(x, weight), weight).square().sum()
    loss.backward()
    assert error(weight.grad, expected) < 1e-6


def test_the_number_of_threads_changes_no_bit(cpu):
    arguments, before, runs = (cpu.random(300, 900), cpu.random(200, 900)), torch.get_num_threads(), []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        runs.append(cpu.results(int8_linear, *arguments))
    torch.set_num_threads(before)
    torch.testing.assert_close(runs[1:], runs[:1] * 2, rtol=0, atol=0)


def test_with_fixed_weights_a_row_does_not_depend_on_its_neighbours():
    (x, weight), fixed = with_outliers(60, 128), FixedInt8()
    fixed.observe(x[:20], weight)
    x[59] *= torch.rand(128) * 1000
    together = fixed.apply(x[20:], weight)
    assert together.equal(torch.cat([fixed.apply(row[None], weight) for row in x[20:]]))
    assert error(together[:-1], x[20:-1] @ weight.T) < 0.02


@pytest.mark.filterwarnings("error:The fast int8 (?!product)", "ignore:The fast int8 product")
def test_the_gpus_steps_equal_the_reference_and_compile_once_for_all_lengths(cpu, monkeypatch):
    builds = []
    monkeypatch.setattr(compiled, "inductor", lambda graph, inputs: builds.append(None) or graph)

    def as_on_a_gpu(*arguments):
        with using_kernels("compiled"):
            return int8_linear(*arguments)

    counts = []
    for rows in (7, 31, 50):
        arguments = cpu.random(rows, 70), cpu.random(20, 70)
        with using_kernels("compiled"):
            actual = cpu.results(as_on_a_gpu, *arguments)
        torch.testing.assert_close(actual, cpu.results(in_reference, *arguments))
        counts.append(len(builds))
    torch.compiler.reset()
    assert counts[0] == counts[-1] >= 5


def test_the_tensor_cores_get_sizes_that_they_accept(monkeypatch):
    def strict(a, b):
        assert (
            len(a) > 16
            and a.shape[1] % 8 == b.shape[1] % 8 == 0
            and a.is_contiguous()
            and b.T.is_contiguous()
        )
        return reference.integer_product(a, b.T)

    monkeypatch.setattr(torch, "_int_mm", strict)
    for a, b in gpu._examples(torch.randn):
        assert gpu._tensor_core_product(a, b).equal(reference.integer_product(a, b))


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="peaks must be"):
        int8_linear(torch.ones(2, 5), torch.ones(3, 6))
    with pytest.raises(ValueError, match="no quantised matrix"):
        on_cpu.multiply(on_cpu.rows(torch.ones(2, 5)), on_cpu.rows(torch.ones(2, 65)), torch.ones(2, 2))
    with pytest.raises(ValueError, match="rows at most"):
        int8_linear(torch.ones(2**17 + 1, 1), torch.ones(1, 1))
