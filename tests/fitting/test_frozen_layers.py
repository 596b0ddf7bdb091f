"""Frozen layers that are computed once train the model that computing them in every pass would."""

import signal

import pytest
import torch
from toy_models import FAMILY_SETTINGS, PACKED
from toy_run import (
    assert_same_run,
    planned,
    signal_after,
    train,
    wcacl,
    write_encoder,
    write_experiment,
    write_pairs,
)

from wcacl_fast.fitting.stages import trainer_for
from wcacl_fast.training.ranks import single

FROZEN = "model.frozen_layers=1", "model.dropout=0"
MANY_PASSES = "train.steps=1000"


def stepped(plan, once):
    """Gives the weights after three steps, and how many of their passes went through the lowest layer."""
    trainer, passes = trainer_for(plan, single()), []
    if once:
        trainer.compute_frozen_layers_once()
    trainer.loop.backend.network.encoder.layers[0].register_forward_hook(lambda *_: passes.append(1))
    trainer.run(3)
    return trainer.network().state_dict(), len(passes)


def assert_nothing_changes(experiment, *overrides):
    keys = "train.optimizer=sgd", "train.lr=0.5", "train.warmup=0", "sampler.strategy=uniform"
    plan = planned(experiment, *FROZEN, MANY_PASSES, *keys, *overrides)
    (once, no_passes), (always, passes) = stepped(plan, True), stepped(plan, False)
    assert no_passes == 0 and passes >= 3
    torch.testing.assert_close(once, always, atol=1e-5, rtol=1e-4)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(once, plan.network().state_dict(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", PACKED)
def test_in_every_family(tmp_path, family):
    experiment = write_experiment(tmp_path, ("moods", "early"))
    write_encoder(tmp_path / "encoder", family, **FAMILY_SETTINGS.get(family, {}))
    assert_nothing_changes(experiment)


def test_in_windows(tmp_path):
    keys = "model.pooling=mean", "task.moods.max_length=8", "task.moods.windows=8"
    assert_nothing_changes(write_experiment(tmp_path, ("moods",)), *keys)


def test_where_one_pair_is_read_both_apart_and_whole(tmp_path):
    assert_nothing_changes(write_pairs(tmp_path))


@pytest.mark.parametrize(
    "key", ["train.batch_size=1,train.steps=3", "model.adapter=lora", "model.frozen_layers=0"]
)
def test_not_for_few_passes_nor_where_those_layers_change(tmp_path, key):
    plan = planned(
        write_experiment(tmp_path, ("moods",)),
        *FROZEN,
        MANY_PASSES,
        "sampler.strategy=uniform",
        *key.split(","),
    )
    assert stepped(plan, once=True)[1] == 3


def test_a_run_in_int8_resumes_bit_for_bit(tmp_path):
    settings = {"steps": 16, "precision": "int8"}
    toy = write_experiment(tmp_path, ("moods",), model={"frozen_layers": 1}, train=settings)
    assert stepped(planned(toy, "sampler.strategy=uniform"), once=True)[1] == 0
    train(toy, tmp_path / "whole")
    with signal_after(5):
        assert wcacl("train", toy, "--out", tmp_path / "stopped") == 128 + signal.SIGTERM
    train(toy, tmp_path / "stopped", resume=True)
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")
