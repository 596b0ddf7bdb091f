"""Second-order MAML by finite differences, against exact second derivatives through a stock model."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.func import functional_call
from toy_run import assert_same_run, loop_of, planned, signal_after, train, wcacl, write_experiment

from wcacl_fast.batching.packing import pack
from wcacl_fast.training.maml import meta_gradient

K, RATE = 3, 0.5
META = {"algorithm": "maml", "steps": 1, "tasks_per_step": 1, "inner_steps": K, "beta": 1.0}


def norm(vector):
    return float(torch.cat([own.flatten() for own in vector]).norm())


def error(actual, expected):
    return norm([a.reshape(-1) - b.reshape(-1) for a, b in zip(actual, expected, strict=True)]) / norm(
        expected
    )


def test_the_worked_example():
    theta = [torch.ones(1, dtype=torch.float64)]
    [v] = meta_gradient(theta, lambda _: [theta[0] ** 3], norm, steps=2, rate=0.1, radius=1e-4)
    assert (float(v), float(theta[0])) == (pytest.approx(0.2998, abs=1e-4), 1)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The engine's meta-step, and the same start and batches for a stock model in float64."""
    folder = tmp_path_factory.mktemp("maml")
    settings = {"steps": None, "lr": RATE, "max_grad_norm": 0.0, "accumulation": 1}
    toy = write_experiment(folder, ("colours",), model={"dropout": 0.0}, train=settings, meta=META)
    loop = loop_of(planned(toy))
    network = loop.backend.network

    def as_stock(weights):
        encoder = network.encoder.unstack({name.removeprefix("encoder."): x for name, x in weights.items()})
        above = {"bert.pooler.dense": "heads.pooler", "classifier": "heads.types.linear"}
        named = {f"bert.{name}": x for name, x in encoder.items()}
        named |= {
            f"{theirs}.{part}": weights[f"{ours}.{part}"]
            for theirs, ours in above.items()
            for part in ("weight", "bias")
        }
        return {name: x.double() for name, x in named.items()}

    start, batches = as_stock(loop.backend.gather()), [loop._items(number) for number in range(K + 1)]
    loop.advance()
    stepped = as_stock(loop.backend.gather())
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder / "encoder", num_labels=3, attn_implementation="eager", dtype=torch.float64
    ).eval()

    def gradient(weights, k, create_graph=False):
        named, packed = dict(zip(start, weights, strict=True)), [pack([item]) for item in batches[k]]
        logits = torch.cat(
            [functional_call(model, named, (own.tokens[None].long(),)).logits for own in packed]
        )
        loss = F.cross_entropy(logits, torch.cat([own.targets[:, 0] for own in packed]).long())
        return torch.autograd.grad(loss, weights, create_graph=create_graph)

    first = weights = [x.clone().requires_grad_() for x in start.values()]
    for k in range(K):
        weights = [x - RATE * g for x, g in zip(weights, gradient(weights, k, True), strict=True)]
    first_order = gradient(weights, K)
    exact = torch.autograd.grad(weights, first, first_order)
    return start, gradient, first_order, exact, [start[name] - stepped[name] for name in start]


def test_in_float64_it_equals_the_exact_gradient_which_the_first_order_misses(case):
    start, gradient, first_order, exact, _ = case
    weights = [x.clone() for x in start.values()]
    found = meta_gradient(
        weights, lambda k: gradient([x.clone().requires_grad_() for x in weights], k), norm, K, RATE, 1e-5
    )
    assert error(found, exact) < 1e-6
    assert error(first_order, exact) > 0.1


def test_the_engine_in_fp32_is_within_a_percent(case):
    *_, exact, engines = case
    assert error(engines, exact) < 1e-2


def test_a_replay_has_the_same_dropout_and_counts_for_nothing(tmp_path, monkeypatch):
    toy = write_experiment(tmp_path, ("colours",), model={"dropout": 0.3}, train={"steps": None}, meta=META)

    def replaying(weights, gradient, *_):
        first, other, again = gradient(0), gradient(1), gradient(0)
        assert error(again, first) == 0 < error(other, first)
        return first

    monkeypatch.setattr("wcacl_fast.training.meta.meta_gradient", replaying)
    loop = loop_of(planned(toy))
    loop.advance()
    assert (loop.updates, loop.total("trained")) == (2, 2 * loop.experiment.train.accumulation)


def test_it_resumes_bit_for_bit_and_refuses_fewer_bits(tmp_path, capsys):
    meta = META | {"steps": 4, "beta": 0.1}
    toy = write_experiment(tmp_path, train={"steps": None, "precision": None, "lr": 0.1}, meta=meta)
    train(toy, tmp_path / "whole")
    with signal_after(2):
        assert wcacl("train", toy, "--out", tmp_path / "stopped")
    train(toy, tmp_path / "stopped", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")
    assert wcacl("train", toy, "--out", tmp_path / "rough", "--set", "train.precision=bf16") == 2
    assert "would round away" in capsys.readouterr().err
