import math

import pytest
import torch

from wcacl_fast.errors import InputError
from wcacl_fast.ops import blend_logits
from wcacl_fast.ops.blend import MODES, blend_logits_reference
from wcacl_fast.ops.mode import using_kernels

SHAPES = [(1, 1, 1), (2, 5, 3), (3, 4, 16), (3, 40, 385), (19, 2, 33)]  # experts, rows, length

pytestmark = pytest.mark.filterwarnings("error:The fast")


def textbook(gate, logits, mode):
    weights = gate.double().softmax(1)
    if mode == "hard":
        weights = 0 * weights + torch.eye(len(logits), device=gate.device)[gate.argmax(1)]
    return torch.einsum("be,ebl->bl", weights, logits.double()).to(logits.dtype)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", SHAPES)
def test_outputs_and_gradients(any_target, shape, mode):
    gate, logits = any_target.random(shape[1], shape[0]), any_target.random(*shape)
    any_target.assert_same(blend_logits, textbook, gate, logits, mode)
    any_target.assert_same(blend_logits_reference, textbook, gate, logits, mode)


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("mode", MODES)
def test_it_fills_a_given_buffer_and_nothing_else(any_target, mode, kernels):
    gate, logits = any_target.random(5, 3).detach(), any_target.random(3, 5, 37).detach()
    whole = logits.new_full((7, 37), 99)
    with using_kernels(kernels):
        assert blend_logits(gate, logits, mode, out=(out := whole[1:-1])) is out
        assert out.equal(blend_logits(gate, logits, mode)) and whole[[0, -1]].eq(99).all()


def test_a_buffer_that_would_give_a_wrong_result_is_refused():
    gate, logits = torch.randn(5, 3), torch.randn(3, 5, 7)
    for out in torch.empty(5, 8), torch.empty(7, 5).T, torch.empty(5, 7).half(), logits[1], [0.0]:
        with pytest.raises(InputError, match="out must"):
            blend_logits(gate, logits, out=out)
    with pytest.raises(InputError, match="gradients"):
        blend_logits(gate.requires_grad_(), logits, out=torch.empty(5, 7))


def test_strided_input_and_an_fp32_gate(any_target):
    gate = any_target.random(3, 7).float().T
    logits = any_target.random(7, 3, 50, 2)[..., 1].transpose(0, 1)
    any_target.assert_same(blend_logits, textbook, gate, logits, "soft")


@pytest.mark.parametrize("blend", [blend_logits, blend_logits_reference])
@pytest.mark.parametrize("poison", [-math.inf, math.inf, math.nan])
@pytest.mark.parametrize(("mode", "score"), [("hard", -9), ("soft", -math.inf), ("soft", -1000)])
def test_an_expert_with_no_weight_has_no_effect(any_target, blend, poison, mode, score):
    gate, logits = any_target.random(4, 3), any_target.random(3, 4, 21)
    gate.data[:, 1] = score
    expected = any_target.results(blend, gate, logits, mode)
    logits.data[1] = poison
    torch.testing.assert_close(any_target.results(blend, gate, logits, mode), expected, rtol=0, atol=0)


@pytest.mark.parametrize("blend", [blend_logits, blend_logits_reference])
def test_a_gate_learns_through_masked_logits(cpu, blend):
    def loss(gate, logits):
        return -blend(gate, logits).log_softmax(1)[:, 0].sum()

    gate, logits = cpu.random(4, 3), cpu.random(3, 4, 9)
    masked = torch.nn.functional.pad(logits, (0, 5), value=-math.inf)
    torch.testing.assert_close(cpu.results(loss, gate, masked)[:2], cpu.results(loss, gate, logits)[:2])


@pytest.mark.parametrize("mode", MODES)
def test_ties_and_extremes_in_the_gate(any_target, mode):
    inf, nan = math.inf, math.nan
    scores = [[1, 2, 2], [0, 0, 0], [6e4, -6e4, 6e4], [0, inf, inf], [-inf] * 3, [5, nan, nan], [nan, 1, 2]]
    logits = any_target.random(3, len(scores), 5).detach()
    gate = logits.new_tensor(scores)
    expected = logits[[1, 0, 0, 1, 0, 1, 0], range(7)] if mode == "hard" else textbook(gate, logits, mode)
    for blend in (blend_logits, blend_logits_reference):
        torch.testing.assert_close(blend(gate, logits, mode), expected, equal_nan=True)


def test_every_16_bit_value_is_read_and_rounded_as_pytorch_does(any_target):
    if any_target.dtype == torch.float32:
        pytest.skip("nothing is rounded")
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=any_target.device).view(any_target.dtype)
    if any_target.dtype == torch.bfloat16:
        values = values[values.abs() > 1e-30]  # halving the smallest would round in fp32 already
    for step in (0, 1, 1027):  # a step of 1 puts the mean halfway between neighbours
        logits = torch.stack([values, values.roll(step)]).unsqueeze(1)
        expected = (logits.float() / 2).sum(0).to(values.dtype)
        actual = blend_logits(values.new_zeros(1, 2), logits)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(3, 0, 5), (3, 2, 0)])
def test_empty_input(any_target, shape, mode):
    gate, logits = any_target.random(shape[1], 3), any_target.random(*shape)
    out, grad_gate, _ = any_target.results(blend_logits, gate, logits, mode)
    assert out.shape == shape[1:] and not grad_gate.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mode": "Soft"}, "mode must be 'soft' or 'hard', not 'Soft'"),
        ({"gate": torch.ones(3, 2)}, r"gate must be \[2, 3\] on cpu to go with logits \[3, 2, 5\]"),
        ({"gate": torch.ones(2, 3, device="meta")}, "gate must be .* on cpu .* on meta"),
        ({"gate": torch.ones(2, 3).long()}, "gate must be an fp32, bf16 or fp16 tensor"),
        ({"gate": [[1.0] * 3] * 2}, "gate must be .*, not list"),
        ({"logits": torch.ones(2, 5)}, r"logits must be .* \[experts, batch, length\]"),
        ({"logits": torch.ones(3, 2, 5).double()}, "logits must be .*, not torch.float64"),
        ({"gate": torch.ones(2, 0), "logits": torch.ones(0, 2, 5)}, "at least one expert"),
    ],
)
def test_misuse_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        blend_logits(**{"gate": torch.ones(2, 3), "logits": torch.ones(3, 2, 5)} | change)
