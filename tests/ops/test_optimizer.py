import copy

import pytest
import torch

from wcacl_fast.ops import optimizer
from wcacl_fast.ops.dispatch import effects
from wcacl_fast.ops.optimizer import (
    Rule,
    Segments,
    optimizer_step,
    optimizer_step_reference,
    squared_norm,
)
from wcacl_fast.training.backends.deepspeed.optimizer import FusedOptimizer

CPU = torch.device("cpu")
RULES = [Rule("adamax", (0.8, 0.99), 1e-6), Rule("adamw", (0.8, 0.99), 1e-6), Rule("sgd")]
each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)

pytestmark = pytest.mark.filterwarnings("error:The fast")


def segments(target):
    """Of one weight, within a vector, across the threads' chunks, and beyond the end."""
    factors = {
        0: (1, 0.1),
        1: (0.5, 0),
        2: (0.5, 0),
        19: (2, 0.3),
        9000: (0, 0.1),
        9001: (1, 0),
        10**6: (7, 7),
    }
    return Segments(factors, target.device)


@pytest.mark.parametrize("step", [optimizer_step, optimizer_step_reference])
def test_each_segment_has_its_own_rate_and_decay(step):
    weights, by_start = torch.ones(6), {1: (1, 0), 2: (2, 0), 3: (2, 0), 4: (0.5, 4)}
    step(Rule("sgd"), weights, torch.ones(6), [], torch.tensor([0.25, 1, 1]), Segments(by_start, CPU))
    assert weights.tolist() == [0.75, 0.75, 0.5, 0.5, 0.375, 0.375]


def buffers(target, rule, size):
    weights = torch.randn(size, device=target.device)
    return {
        "weights": weights,
        "grad": target.random(size).detach(),
        "moments": [torch.rand_like(weights) + 0.1 for _ in rule.moments],
        "copy": None if target.dtype == torch.float32 else target.random(size).detach(),
    }


@each_rule
@pytest.mark.parametrize(("size", "clear_grad"), [(0, True), (1, False), (37, True), (20_011, False)])
def test_step(target, rule, size, clear_grad):
    actual = buffers(target, rule, size)
    expected = copy.deepcopy(actual)
    controls = torch.tensor([0.05, 7, 0.3], device=target.device)
    optimizer_step(rule, **actual, controls=controls, segments=segments(target), clear_grad=clear_grad)
    optimizer_step_reference(
        rule, **expected, controls=controls, segments=segments(target), clear_grad=clear_grad
    )
    torch.testing.assert_close(actual, expected)


@each_rule
@pytest.mark.parametrize("scale", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("step", [optimizer_step, optimizer_step_reference])
def test_an_overflow_only_clears_the_gradient(target, rule, scale, step):
    actual = buffers(target, rule, 37)
    expected = copy.deepcopy(actual)
    actual["grad"][3] = torch.inf
    expected["grad"].zero_()
    controls = torch.tensor([0.05, 1, scale], device=target.device)
    step(rule, **actual, controls=controls, segments=segments(target), clear_grad=True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@each_rule
def test_fused_optimizer_follows_torch(rule):
    ours = [torch.randn(shape, requires_grad=True) for shape in [(7, 5), (0,), (3,)]]
    theirs = copy.deepcopy(ours)
    fused = FusedOptimizer(ours, rule)
    fused.param_groups[0]["lr"] = 0.02
    fused.segments = dict.fromkeys(ours, Segments({0: (0.5, 0.2)}, CPU))
    stock = {
        "adamax": torch.optim.Adamax(theirs, 0.01, rule.betas, rule.eps),
        "adamw": torch.optim.AdamW(theirs, 0.01, rule.betas, rule.eps, weight_decay=0),
        "sgd": torch.optim.SGD(theirs, 0.01),
    }[rule.name]
    for _ in range(20):
        for mine, other in zip(ours[:2], theirs[:2], strict=True):  # the third has no gradient
            mine.grad = other.grad = torch.randn_like(mine)
            other.data *= 1 - 0.01 * 0.2
        fused.step()
        stock.step()
    torch.testing.assert_close(ours, theirs)
    assert fused.state[ours[0]].keys() == {"step", *rule.moments}
    for name in rule.moments:
        torch.testing.assert_close(fused.state[ours[0]][name], stock.state[theirs[0]][name])


@pytest.mark.parametrize("rule", RULES[:2], ids=lambda rule: rule.name)
def test_idle_moments_never_become_denormal(rule):
    weights, moments = torch.ones(5), [torch.full((5,), 1e-28), torch.full((5,), 1e-28)]
    even = Segments({0: (1, 0)}, CPU)
    for step in range(1, 500):
        optimizer_step(rule, weights, torch.zeros(5), moments, torch.tensor([1e-3, step, 1]), even)
    assert not moments[0].any()
    assert torch.equal(moments[1], torch.full((5,), rule.eps if rule.name == "adamax" else 0.0))


@pytest.mark.parametrize("size", [0, 1, 4097, 300_007])
def test_squared_norm(target, size):
    flat = target.random(size).detach()
    torch.testing.assert_close(squared_norm(flat), flat.double().square().sum().float(), rtol=1e-4, atol=0)


def test_squared_norm_stays_accurate_on_a_large_buffer():
    flat = torch.full((10_000_000,), 0.1)
    assert squared_norm(flat).item() == pytest.approx(1e5, rel=1e-5)


@pytest.mark.parametrize("chunk", [35, 71, 500])
def test_the_reference_s_chunks_may_end_anywhere_in_a_segment(monkeypatch, chunk):
    torch.manual_seed(0)
    examples = list(optimizer._examples(torch.randn))
    whole = [effects(optimizer_step_reference, arguments) for arguments in examples]
    monkeypatch.setattr(optimizer, "_CHUNK", chunk)
    chunked = [effects(optimizer_step_reference, arguments) for arguments in examples]
    torch.testing.assert_close(chunked, whole)
