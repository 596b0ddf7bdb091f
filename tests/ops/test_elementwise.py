import pytest
import torch
import torch.nn.functional as F

from wcacl_fast.ops.dropout import Dropout, dropout, dropout_reference
from wcacl_fast.ops.geglu import geglu, geglu_reference
from wcacl_fast.ops.gelu import bias_gelu, bias_gelu_reference
from wcacl_fast.ops.layer_norm import residual_layer_norm, residual_layer_norm_reference
from wcacl_fast.ops.pre_norm import add_layer_norm, add_layer_norm_reference, layer_norm, layer_norm_reference

SHAPES = [(1, 3), (5, 17), (33, 64), (131, 203)]

# On a GPU, falling back to the reference would make these tests pass for nothing.
pytestmark = pytest.mark.filterwarnings("error:The fast")


def layer_norm_tensors(target, rows, width):
    return [target.random(*shape) for shape in [(rows, width), (width,), (rows, width), (width,), (width,)]]


@pytest.mark.parametrize("shape", SHAPES)
def test_dropout(target, shape):
    target.assert_same(dropout, dropout_reference, target.random(*shape), target.dropout(0.3))


@pytest.mark.parametrize("shape", SHAPES)
def test_gelu(target, shape):
    target.assert_same(
        bias_gelu, bias_gelu_reference, target.random(*shape, scale=3), target.random(shape[1])
    )


@pytest.mark.parametrize("p", [0, 0.2])
@pytest.mark.parametrize("shape", SHAPES)
def test_layer_norm(target, shape, p):
    arguments = *layer_norm_tensors(target, *shape), 1e-5, target.dropout(p)
    target.assert_same(residual_layer_norm, residual_layer_norm_reference, *arguments)
    with torch.no_grad():
        inferred = residual_layer_norm(*arguments)
    torch.testing.assert_close(inferred, residual_layer_norm(*arguments))


@pytest.mark.parametrize("shape", SHAPES)
def test_geglu(target, shape):
    target.assert_same(geglu, geglu_reference, target.random(shape[0], 2 * shape[1], scale=3))


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_pre_norm(target, shape, bare):
    x, bias, stream, weight, shift = layer_norm_tensors(target, *shape)
    if bare:
        bias, stream, shift = None, stream.detach().float().requires_grad_(), None
    arguments = x, bias, stream, weight, shift, 1e-5, target.dropout(0 if bare else 0.2)
    target.assert_same(add_layer_norm, add_layer_norm_reference, *arguments)
    target.assert_same(layer_norm, layer_norm_reference, stream, weight, shift, 1e-5)
    with torch.no_grad():
        inferred = add_layer_norm(*arguments)
    torch.testing.assert_close(inferred, add_layer_norm(*arguments))


def test_a_large_stream_keeps_a_small_addition(target):
    x, stream = torch.ones(2, 8).to(target.device, target.dtype), torch.full((2, 8), 3e4).to(target.device)
    total, normed = add_layer_norm(x, None, stream, x[0], None, 1e-5, None)
    assert total.eq(30001).all() and normed.dtype == target.dtype


def test_layer_norm_reference_is_the_stock_one(cpu):
    def stock(x, bias, residual, weight, shift, eps, _):
        return F.layer_norm(x + bias + residual, weight.shape, weight, shift, eps)

    cpu.assert_same(residual_layer_norm_reference, stock, *layer_norm_tensors(cpu, 9, 20), 1e-12, None)


def test_layer_norm_survives_a_large_mean_and_a_constant_row():
    x = torch.stack([torch.randn(100) + 1000, torch.zeros(100)])
    zeros, ones = torch.zeros(100), torch.ones(100)
    out = residual_layer_norm(x, zeros, torch.zeros_like(x), ones, zeros, 1e-12, None)
    torch.testing.assert_close(out, F.layer_norm(x.double(), (100,), eps=1e-12).float(), rtol=0, atol=5e-4)


def test_gelu_and_its_slope_are_within_a_millionth_everywhere():
    x = torch.cat([torch.linspace(-15, 15, 100_001), torch.tensor([-1e30, -1e4, 1e4, 1e30])])[None]
    exact = x.double().requires_grad_()
    out, expected = bias_gelu(x.requires_grad_(), torch.zeros(x.shape[1])), F.gelu(exact)
    (out.sum() + expected.sum()).backward()
    torch.testing.assert_close(out.double(), expected, rtol=1e-7, atol=1e-6)
    torch.testing.assert_close(x.grad.double(), exact.grad, rtol=0, atol=1e-6)


def test_nan_is_passed_on(target):
    x, bias, *others = (x.detach() for x in layer_norm_tensors(target, 2, 20))
    x[0, 18] = torch.nan
    assert torch.equal(bias_gelu(x, bias).isnan(), x.isnan())
    assert residual_layer_norm(x, bias, *others, 1e-5, None).isnan().sum(1).tolist() == [20, 0]


def test_bf16_results_are_rounded_as_torch_rounds(cpu):
    x = cpu.random(64, 100).bfloat16()
    assert torch.equal(dropout(x, cpu.dropout(0.3)), dropout_reference(x, cpu.dropout(0.3)))


def dropped(key, site, p=0.5):
    return (dropout(torch.ones(1024, 768), Dropout(p, torch.tensor(key), site)) == 0).double()


def correlation_in_sigmas(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs() * a.numel() ** 0.5


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5])
def test_masks_are_binomial_overall_and_in_each_row_and_column(p):
    scores = (dropped(0, 0, p) - p) / (p * (1 - p)) ** 0.5
    assert scores.sum().abs() / scores.numel() ** 0.5 < 4
    for axis in (0, 1):
        assert (scores.sum(axis) / scores.shape[axis] ** 0.5).std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("key", "site"), [(1, 0), (0, 1), (1, 1), (2**32, 0), (-(2**63), 0), (0, 36)])
def test_masks_of_nearby_keys_and_sites_are_independent(key, site):
    first, second = dropped(0, 0), dropped(key, site)
    assert all(correlation_in_sigmas(first, second.roll(rows, 0)) < 4 for rows in (-1, 0, 1))


def test_elements_of_a_mask_are_independent():
    mask = dropped(3, 1)
    for shift in [(0, 1), (0, 2), (0, 16), (1, 0), (12, 0), (1, 1), (1, -1)]:
        assert correlation_in_sigmas(mask, mask.roll(shift, (0, 1))) < 4
    between_columns = torch.corrcoef(mask.T).fill_diagonal_(0) * len(mask) ** 0.5
    assert between_columns.abs().max() < 5.5  # the largest of 300,000 normal values


def test_dropout_keeps_the_mean():
    assert dropout(torch.ones(1024, 768), Dropout(0.1, torch.tensor(1), 0)).mean() == pytest.approx(
        1, abs=2e-3
    )
