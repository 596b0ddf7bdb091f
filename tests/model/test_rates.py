"""Rates by layer and for the heads, and layers that are frozen."""

import re

import pytest
import torch
from reptile_reference import run_meta_loop
from toy_models import backend, gradients, random_batches, random_model, save
from toy_run import assert_same_run, planned, signal_after, train, wcacl, weights, write_experiment

from wcacl_fast.training.feeder import Feeder


def expected_rate(name):
    if name.startswith("heads."):
        return 10
    if layer := re.search(r"layers?\.(\d)\.", name):
        return [0.25, 0.5, 1][int(layer[1])]
    return 1 if "final_norm" in name else 0.125


@pytest.mark.parametrize("family", ["bert", "electra", "mpnet", "deberta-v2", "modernbert", "camembert"])
def test_each_parameter_moves_at_its_own_rate(tmp_path, family):
    folder = save(random_model(family, num_hidden_layers=3), tmp_path)
    settings = {"optimizer": "sgd", "max_grad_norm": 0.0, "weight_decay": 0.5}
    plain = backend(folder, layer_decay=0.5, head_lr_factor=10.0, **settings)
    start = {name: weights.clone() for name, weights in plain.gather().items()}
    Feeder(plain, max_tokens=1000).learn(random_batches(), seed=0, step=0)
    gradient = gradients(plain.network)
    plain.step(lr=0.1)
    expected = {
        name: before - 0.1 * expected_rate(name) * (gradient[name] + 0.5 * before * (before.ndim > 1))
        for name, before in start.items()
    }
    torch.testing.assert_close(plain.gather(), expected)


@pytest.mark.parametrize("family", ["albert", "flaubert"])
def test_layers_that_cannot_be_told_apart_are_refused_by_check_too(tmp_path, capsys, family):
    toy = write_experiment(tmp_path, ("moods",), family, train={"layer_decay": 0.9})
    for command in ["check", toy], ["train", toy, "--out", tmp_path / "run"]:
        assert wcacl(*command) == 2
        assert f"train.layer_decay: this {family} encoder" in capsys.readouterr().err


def test_first_order_maml_moves_each_parameter_at_its_own_rate(tmp_path):
    meta = {"algorithm": "fomaml", "steps": 1, "inner_steps": 1, "beta": 0.5}
    toy = write_experiment(tmp_path, ("moods",), train={"steps": None, "lr": 1e-12}, meta=meta)

    def moves(*overrides):
        start, end, _ = run_meta_loop(planned(toy, *overrides))
        return {name: end[name] - start[name] for name in start}

    even, graded = moves(), moves("train.layer_decay=0.5", "train.head_lr_factor=10")
    expected = {name: move * min(2 * expected_rate(name), 10) for name, move in even.items()}  # two layers
    torch.testing.assert_close(graded, expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(
    "overrides", [[], ["train.precision=bf16"], ["meta.steps=4", "meta.inner_steps=2"]], ids=str
)
def test_frozen_layers_stay_to_the_bit_cost_no_state_and_resume(tmp_path, overrides):
    settings = {"steps": 4, "layer_decay": 0.0, "keep_best": "average", "activation_checkpointing": True}
    toy = write_experiment(tmp_path, ("moods",), train=settings)
    train(toy, tmp_path / "start", "train.steps=0")
    train(toy, tmp_path / "whole", *overrides)
    start, end = weights(tmp_path / "start"), weights(tmp_path / "whole")
    moved = {
        re.match(r"encoder\.layer\.\d|\w+", name)[0] for name in start if not start[name].equal(end[name])
    }
    assert moved == {"encoder.layer.1", "pooler", "heads"}
    [checkpoint] = (tmp_path / "whole" / "checkpoints").iterdir()
    assert b"layers.1." in checkpoint.read_bytes() and b"layers.0." not in checkpoint.read_bytes()
    with signal_after(2):
        flags = [part for override in overrides for part in ("--set", override)]
        assert wcacl("train", toy, "--out", tmp_path / "cut", *flags) == 143
    train(toy, tmp_path / "cut", *overrides, resume=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
