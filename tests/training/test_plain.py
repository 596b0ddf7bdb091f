"""The plain back end against torch.optim."""

import json

import pytest
import torch
import toy_models
from toy_models import assert_same, backend, network, random_batches, random_model, save

from wcacl_fast import hardware
from wcacl_fast.training.backends.base import WEIGHTS
from wcacl_fast.training.feeder import Feeder

LR, DECAY, EPS = 1e-2, 0.1, 1e-3  # a large eps keeps rounding errors in zero gradients from being amplified
OPTIMIZERS = {
    "adamax": lambda parameters: torch.optim.Adamax(parameters, LR, eps=EPS),
    "adamw": lambda parameters: torch.optim.Adam(parameters, LR, eps=EPS),
    "sgd": lambda parameters: torch.optim.SGD(parameters, LR),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(random_model("bert"), tmp_path_factory.mktemp("model"))


def train(plain, steps):
    for step in steps:
        Feeder(plain, max_tokens=120).learn(random_batches(step), seed=0, step=step)
        plain.step(LR)


def copied(plain, which=WEIGHTS):
    return {name: tensor.clone() for name, tensor in plain.gather(which).items()}


def stock_weights(model, optimizer, max_grad_norm, steps):
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    for step in range(steps):
        torch.stack(
            [toy_models.losses(model, items).mean() for items in random_batches(step)]
        ).mean().backward()
        if max_grad_norm:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm) > max_grad_norm
        for name, parameter in model.named_parameters():
            if "bias" not in name and "norm" not in name:
                parameter.data *= 1 - LR * DECAY
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05), ("fp16", 0.01)])
@pytest.mark.parametrize("max_grad_norm", [0.0, 0.5])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_steps_equal_those_of_torch_optim(folder, optimizer, max_grad_norm, precision, tolerance):
    settings = {"optimizer": optimizer, "max_grad_norm": max_grad_norm, "weight_decay": DECAY, "eps": EPS}
    plain = backend(folder, precision=precision, **settings)
    if precision == "fp16":
        plain.load_state_dict(plain.state_dict() | {"loss_scale": 1024})
    start = copied(plain)
    train(plain, range(3))
    actual, expected = (
        torch.cat([(weights[name] - start[name]).flatten() for name in start])
        for weights in (plain.gather(), stock_weights(network(folder), optimizer, max_grad_norm, 3))
    )
    assert (actual - expected).norm() <= tolerance * expected.norm()
    for name, parameter in plain.network.named_parameters():
        assert parameter.equal(plain.gather()[name].to(parameter.dtype))
        assert not parameter.grad.any()


def test_an_overflow_skips_the_step_and_halves_the_loss_scale(folder):
    plain = backend(folder, precision="fp16")
    plain.load_state_dict(plain.state_dict() | {"loss_scale": 2**30, "since_overflow": 7})
    start = copied(plain)
    train(plain, range(2))
    assert plain.state_dict() == {"steps": 0, "skipped": 2, "loss_scale": 2**28, "since_overflow": 0}
    assert_same(plain.gather(), start, tolerance=0)

    plain.load_state_dict(plain.state_dict() | {"loss_scale": 8, "since_overflow": 998})
    train(plain, range(2))
    assert plain.state_dict() == {"steps": 2, "skipped": 0, "loss_scale": 16, "since_overflow": 1000}
    assert all(tensor.isfinite().all() for tensor in plain.gather().values())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_restored_back_end_continues_bit_for_bit(folder, precision):
    first, second = (backend(folder, dropout=0.1, precision=precision) for _ in range(2))
    train(first, range(2))
    for which in (WEIGHTS, *first.moments):
        second.scatter(copied(first, which).get, which)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    train(first, range(2, 4))
    train(second, range(2, 4))
    assert_same(second.gather(), first.gather(), tolerance=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_scores_follow_the_weights(folder, precision):
    def scores(plain):
        feeder = Feeder(plain, max_tokens=120)
        return feeder.fetch([feeder.score(random_batches())]).tolist()

    trained, other = (backend(folder, precision=precision) for _ in range(2))
    assert (before := scores(trained)) == scores(other)
    train(trained, range(1))
    other.scatter(trained.gather().get)
    assert before != scores(trained) == scores(other)


def test_a_reset_optimizer_steps_like_a_new_one(folder):
    used, new = backend(folder), backend(folder)
    train(used, range(2))
    used.scatter(new.gather().get)
    used.reset_optimizer()
    train(used, range(1))
    train(new, range(1))
    assert_same(used.gather(), new.gather(), tolerance=0)


@pytest.mark.parametrize(
    ("capabilities", "limit", "precision"),
    [
        ({"avx2": True}, "", "fp32"),
        ({"avx512_f": True, "avx512_bf16": False}, "", "fp32"),
        ({"avx512_bf16": True}, "", "bf16"),
        ({"amx_bf16": True}, "", "bf16"),
        ({"bf16": True}, "", "bf16"),
        ({"avx512_bf16": True}, "AVX2", "fp32"),
        ({"avx512_bf16": True}, "avx512_core", "fp32"),
        ({"avx512_bf16": True}, "AVX512_CORE_BF16", "bf16"),
    ],
)
def test_auto_never_picks_emulated_bf16(monkeypatch, capabilities, limit, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert hardware.Machine.of(torch.device("cpu")).best_precision == precision
