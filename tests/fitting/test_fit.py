"""`fit` without a folder, in a loop, and a Trainer that pauses."""

import json
from dataclasses import replace

import pytest
import torch
from toy_run import contents, lines, planned, results, train, weights, write_experiment

from wcacl_fast.config.file import load_experiment
from wcacl_fast.fitting import fit, make_plan, trainer_for
from wcacl_fast.training.ranks import single


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    tables = {"train": {"recipe": "auto", "steps": 6, "log_every": 2}}
    return write_experiment(tmp_path_factory.mktemp("toy"), ("colours", "moods"), **tables)


def same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_without_a_folder_it_writes_nothing_and_gives_what_train_stores(toy, tmp_path, monkeypatch):
    plan, before = planned(toy), contents(toy.parent)
    monkeypatch.chdir(tmp_path)
    fitted = fit(plan, single(), appraises=True)
    assert not any(tmp_path.iterdir()) and contents(toy.parent) == before

    stored = train(toy, tmp_path / "run")
    assert fitted.results["tasks"] == stored["tasks"]
    assert fitted.calibrations == json.loads((tmp_path / "run/calibration.json").read_text())["tasks"]
    assert fitted.model.network.heads.pooler.weight.equal(weights(tmp_path / "run")["pooler.weight"])


def test_one_plan_serves_many_fits_and_leaves_the_experiment_and_the_base_alone(toy):
    experiment = load_experiment(toy)
    plan = make_plan(experiment, single())
    checksum, first = plan.base.checksum(), fit(plan, single())
    halves = [task.with_fraction(0.5, seed=0) for task in plan.tasks]
    other = fit(replace(plan, tasks=halves), single())
    same_weights(fit(plan, single()).model.network, first.model.network)
    with pytest.raises(AssertionError):
        same_weights(other.model.network, first.model.network)
    assert plan.base.checksum() == checksum
    assert experiment.model_dump(exclude_unset=True) == load_experiment(toy).model_dump(exclude_unset=True)
    assert (
        plan.settings.sampler.strategy == "robust" and "starves no task" in plan.reasons["sampler.strategy"]
    )


def test_a_trainer_pauses_and_hands_its_state_to_another(toy, tmp_path):
    plan = planned(toy)
    whole, paused, heir = (trainer_for(plan, single()) for _ in range(3))
    logged = whole.run()
    early = paused.run(until=3)
    heir.load_state_dict(paused.state_dict())
    assert (paused.step, paused.is_over) == (3, False)
    assert early + heir.run() == early + paused.run() == logged
    same_weights(paused.network(), whole.network())
    same_weights(heir.network(), whole.network())
    train(toy, tmp_path)
    assert [line["loss"] for line in lines(tmp_path)] == [line["loss"] for line in logged]
    assert results(tmp_path)["train"]["steps"] == whole.step == 6
