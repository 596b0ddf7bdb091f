"""`train.backward = "sampled"`: its mean is the exact gradient, and it spares the work on what it drops."""

import signal

import pytest
import torch
from toy_models import CPU, HEADS, PACKED, random_items, random_model, save
from toy_run import assert_same_run, signal_after, train, wcacl, write_experiment

from wcacl_fast.batching.packing import Wanted, pack, round_shape
from wcacl_fast.config import TrainConfig
from wcacl_fast.model.loading import load_base
from wcacl_fast.ops import linear as floats
from wcacl_fast.ops.mode import using_kernels
from wcacl_fast.ops.sampled import Sample
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.ranks import Ranks

LENGTHS, DRAWS = [19, 3, 12, 1, 17, 9, 14, 20], 100


def backend_of(folder, backward, precision="fp32", dropout=0.0, pooling=None):
    network = load_base(folder, dropout, pooling=pooling).network(HEADS)
    return PlainBackend(network, TrainConfig(precision=precision, backward=backward), Ranks(CPU))


def batch_of(head=0):
    items = [item._replace(weight=1.0) for item in random_items(LENGTHS, head)]
    return pack(items, round_shape, wanted=Wanted(per_token=HEADS[head].kind == "qa"))


def gradient(backend, batch, key):
    backend.start_again()
    backend.learn(batch, key)
    return torch.cat([each.grad.flatten().float() for each in backend.network.encoder.parameters()])


def assert_unbiased(folder, batch, rounding=0.0, recomputes=False, **settings):
    """Of n draws without a bias, the mean is 1 / √n as far off as one is."""
    exact, sampled = (backend_of(folder, way, **settings) for way in ("exact", "sampled"))
    if recomputes:
        sampled.network.encoder.recompute_activations()
    errors = torch.stack(
        [gradient(sampled, batch, key) - gradient(exact, batch, key) for key in range(DRAWS)]
    )
    errors /= gradient(exact, batch, 0).norm()
    of_one = errors.norm(dim=1).square().mean().sqrt()
    assert 0.1 < of_one < 1.5
    assert errors.mean(0).norm() < 2 * of_one / DRAWS**0.5 + rounding


@pytest.mark.parametrize("family", PACKED)
def test_the_mean_is_the_exact_gradient_in_every_family(tmp_path, family):
    assert_unbiased(save(random_model(family), tmp_path), batch_of())


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bf16", "rounding": 0.01},
        {"precision": "int8", "rounding": 0.02},
        {"precision": "int16", "rounding": 0.01},
        {"dropout": 0.2},
        {"pooling": "mean"},
        {"recomputes": True},
    ],
    ids=str,
)
def test_and_with_other_settings(tmp_path, settings):
    assert_unbiased(save(random_model("bert"), tmp_path), batch_of(), **settings)


@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_and_under_a_head_on_every_token(tmp_path, kernels):
    with using_kernels(kernels):
        assert_unbiased(save(random_model("bert"), tmp_path), batch_of(head=3))


def test_chances_follow_the_sizes_and_stop_at_one():
    sizes, counts = torch.tensor([100.0, 1, 2, 0, 5, 20]).double(), torch.zeros(6)
    for key in range(400):
        drawn, factors = Sample(torch.arange(2), torch.zeros(1), torch.tensor(key))._draw(sizes, 3)
        counts[drawn] += 1
        assert len(set(drawn.tolist())) == 3
        raised = sizes + 1e-3 * sizes.mean()  # so that a size of 0 has a chance too
        expected = (raised[1:5].sum() / raised[drawn]).clamp(min=1)
        torch.testing.assert_close(factors, expected, atol=0, rtol=1e-4)
    torch.testing.assert_close(counts / 400, torch.tensor([1, 1 / 8, 2 / 8, 0, 5 / 8, 1]), atol=0.06, rtol=0)


def test_the_products_of_the_backward_pass_get_half_of_the_sequences_and_half_of_their_tokens(
    tmp_path, monkeypatch
):
    rows, products = {"input_gradient": set(), "weight_gradient": set()}, floats._FLOATS

    def watched(name):
        return lambda grad, *rest: rows[name].add(len(grad)) or getattr(products, name)(grad, *rest)

    monkeypatch.setattr(floats, "_FLOATS", products._replace(**{name: watched(name) for name in rows}))
    items = [item._replace(weight=1.0) for item in random_items([20] * 9)]
    backend = backend_of(save(random_model("bert"), tmp_path), "sampled", pooling="mean")
    gradient(backend, pack(items, round_shape), 0)
    assert rows == {"input_gradient": {128}, "weight_gradient": {64}}  # five sequences, rounded up


@pytest.mark.parametrize("weight", [0.0, torch.nan, torch.inf])
def test_a_gradient_that_is_zero_or_not_finite_stays_so(tmp_path, weight):
    backend, batch = backend_of(save(random_model("bert"), tmp_path), "sampled"), batch_of()
    batch.weights[:] = 0
    batch.weights[2] = weight
    for found in (gradient(backend, batch, key) for key in range(5)):
        assert not found.any() if weight == 0 else not found.isfinite().all()


def test_a_run_learns_and_resumes_bit_for_bit(tmp_path):
    toy = write_experiment(tmp_path, ("moods",), train={"steps": 40, "backward": "sampled"})
    assert train(toy, tmp_path / "whole")["average"] > 90
    with signal_after(5):
        assert wcacl("train", toy, "--out", tmp_path / "stopped") == 128 + signal.SIGTERM
    train(toy, tmp_path / "stopped", resume=True)
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def test_it_is_refused_on_a_padded_encoder_and_under_maml(tmp_path, capsys):
    settings = {"backward": "sampled", "steps": None}
    padded = write_experiment(tmp_path / "padded", ("moods",), "albert", train=settings)
    maml = write_experiment(tmp_path / "maml", ("moods",), train=settings, meta={"algorithm": "maml"})
    for experiment in (padded, maml):
        assert wcacl("check", experiment) == 2
        assert 'train.backward is "sampled"' in capsys.readouterr().err
