"""The linear layer against its reference, on each library, whichever this CPU prefers."""

from contextlib import nullcontext
from itertools import permutations

import pytest
import torch

from wcacl_fast.ops import blend_logits, product
from wcacl_fast.ops import linear as ops
from wcacl_fast.ops.blend import blend_logits_reference
from wcacl_fast.ops.in_place import gradients_in_place
from wcacl_fast.ops.lookup import lookup
from wcacl_fast.ops.mode import using_kernels


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 39, 83), (131, 83, 39), (64, 128, 384)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "library", "tolerance"),
    [*((torch.float32, name, 1e-5) for name in ("torch", "onednn")), (torch.bfloat16, "torch", 2e-2)],
    ids=["fp32", "oneDNN", "bf16"],
)
def test_outputs_and_gradients_over_two_passes(monkeypatch, dtype, library, tolerance, sizes, in_place):
    if library == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(product, "_fastest_in_fp32", lambda: library)
    tokens, inputs, outputs = sizes

    def results(function):
        torch.manual_seed(0)
        x, weight = (torch.randn(rows, inputs, dtype=dtype, requires_grad=True) for rows in (tokens, outputs))
        weight.grad = torch.zeros_like(weight)
        for number in range(2):
            with gradients_in_place(all_zero=number == 0) if in_place else nullcontext():
                out = function(x, weight)
            out.backward(torch.randn(outputs, tokens, dtype=dtype).T)
        with torch.no_grad():
            return function(x, weight), x.grad, weight.grad

    for actual, expected in zip(results(ops.linear), results(ops.linear_reference), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


USES = {
    "product": ops.linear,
    "again": lambda x, weight: ops.linear(x.flip(0), weight),
    "slice": lambda x, weight: ops.linear(x, weight[:4]).repeat(1, 2),
    "lookup": lambda x, weight: x * lookup(weight, torch.tensor([1, 1, 5])).to(x.dtype),
    "autograd": lambda x, weight: x @ weight,
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("uses", list(permutations(USES, 2)), ids="-".join)
def test_a_weight_may_be_used_twice_in_a_pass(monkeypatch, uses, dtype, tolerance):
    monkeypatch.setattr(product, "_fastest_in_fp32", lambda: "torch")

    def gradient(context):
        torch.manual_seed(0)
        x, weight = torch.randn(3, 8, dtype=dtype), torch.randn(8, 8, dtype=dtype, requires_grad=True)
        weight.grad = torch.zeros_like(weight)
        with context:
            for use in uses:
                x = USES[use](x, weight)
        x.square().sum().backward()
        return weight.grad

    actual, expected = gradient(gradients_in_place(all_zero=True)), gradient(using_kernels("reference"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize("use", ["product", "lookup"])
def test_a_second_derivative_is_an_error(use):
    x, weight = torch.randn(3, 8), torch.randn(8, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(USES[use](x, weight).sum(), weight, create_graph=True)


def test_the_public_blend_has_the_right_second_derivative():
    def second(blend):
        torch.manual_seed(0)
        inputs = torch.randn(4, 3, requires_grad=True), torch.randn(3, 4, 5, requires_grad=True)
        first = torch.autograd.grad(blend(*inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    torch.testing.assert_close(second(blend_logits), second(blend_logits_reference))
