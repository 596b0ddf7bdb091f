"""`train.minutes` chooses the encoder, its depth, the layers that train and the rows to score."""

import json
import shutil
from unittest.mock import patch

import pytest
from toy_choices import among_toys, write_open_experiment
from toy_run import planned, signal_after, train, wcacl, write_encoder

from wcacl_fast.config import Experiment
from wcacl_fast.config.file import load_experiment
from wcacl_fast.fitting import make_plan
from wcacl_fast.hardware import A_GPU, Machine
from wcacl_fast.plan import effort, encoders, minutes, recipe
from wcacl_fast.plan.rules import Facts
from wcacl_fast.tasks.language import Survey
from wcacl_fast.training.ranks import single

SMALL, GENERAL, LARGER = encoders._CANDIDATES[False, True]
CPU = Machine(speed=7e11)


def facts_of(time, rows=90_000, machine=CPU, task=None, model=None, foreign=0):
    task = {"name": "t", "train": "t.csv", "text": ["a", "b"]} | (task or {})
    tables = {"model": model or {}, "train": {"minutes": time}, "task": [task]}
    surveys = {"t": Survey(len(task["text"]) * rows, 30 * rows, foreign)}
    return Facts(Experiment.model_validate(tables), {}, machine, True, surveys, {})


def chosen(*given, **named):
    model = recipe.LOADING.decide(facts_of(*given, **named)).settings.model
    return model.encoder, model.layers


@pytest.mark.parametrize(
    ("time", "expected"),
    [(None, (SMALL, None)), (2, (SMALL, None)), (5, (GENERAL, 6)), (10, (GENERAL, 8)), (20, (GENERAL, None))],
)
def test_more_time_takes_more_of_a_larger_encoder(time, expected):
    assert chosen(time) == expected


def test_a_faster_machine_counts_as_more_time():
    assert chosen(5, machine=Machine(speed=14e11)) == chosen(5, machine=Machine(speed=7e11, devices=2))
    assert chosen(5, machine=Machine(speed=14e11)) == chosen(10) != chosen(5)


def test_few_pairs_stay_with_a_sentence_encoder_and_some_more_afford_more_layers():
    assert chosen(60, rows=2000) == chosen(60, task={"max_rows": 2000}) == (SMALL, None)
    assert chosen(10, rows=2500) == (GENERAL, None)


def test_a_named_encoder_another_language_and_a_gpu_keep_all_layers():
    assert chosen(5, model={"encoder": GENERAL}) == (GENERAL, None)
    assert chosen(5, foreign=0.5) == (encoders._CANDIDATES[False, False].small, None)
    assert chosen(0.1, machine=A_GPU) == (encoders._CANDIDATES[True, True].general, None)


def test_random_weights_and_heads_that_compare_vectors_get_no_language_model():
    assert (
        chosen(10, model={"pretrained": False}) == chosen(10, task={"head_type": "siamese"}) == (SMALL, None)
    )


def test_the_time_says_which_probes_are_affordable():
    def probed(time):
        return encoders.worth_probing(facts_of(time, rows=1000, task={"text": ["a"]}))

    assert (probed(0.2), probed(1), probed(5)) == ([], [SMALL, LARGER], [SMALL, GENERAL, LARGER])


@pytest.fixture
def timed_toy(tmp_path):
    """Its language model has twelve layers, and this machine's speed affords eight and a half."""
    toy = write_open_experiment(tmp_path, rows=400)
    toy.write_text(toy.read_text().replace("[train]", "[train]\nminutes = 0.05"))
    write_encoder(tmp_path / "deep", num_hidden_layers=12)
    with (
        among_toys(tmp_path) as names,
        patch.dict(encoders._CANDIDATES, {(False, True): names._replace(general=str(tmp_path / "deep"))}),
        patch.multiple(effort, FEW_ROWS=0, ROWS_TO_TEACH_A_TASK=100),
        patch.object(minutes, "_LEAST_SCORED", 20),
        patch.object(minutes, "_affordable_depth", lambda _: 8.5),
        patch.object(Machine, "sustained_speed", 1e6),
    ):
        yield toy


def test_a_run_keeps_its_choices_when_it_is_resumed_on_a_faster_machine(timed_toy, tmp_path):
    with patch("wcacl_fast.fitting.stages.steps_that_fit", lambda *_: 4), signal_after(2):
        assert wcacl("train", timed_toy, "--out", tmp_path / "run") == 143
    with (
        patch.object(minutes, "_affordable_depth", lambda _: 99),
        patch.object(Machine, "sustained_speed", 1e15),
    ):
        results = train(timed_toy, tmp_path / "run", resume=True)
    model = load_experiment(tmp_path / "run/experiment.toml").model
    assert (model.encoder, model.layers, model.frozen_layers) == (str(tmp_path / "deep"), 8, 2)
    assert json.loads((tmp_path / "run/model/config.json").read_text())["num_hidden_layers"] == 8
    assert results["tasks"]["label"]["examples"] == 20


def test_ample_time_trains_every_layer_and_scores_every_row(timed_toy):
    with patch.object(Machine, "sustained_speed", 1e15):
        settings = planned(timed_toy).settings
    assert (settings.model.frozen_layers, settings.train.eval_rows) == (0, None)


def test_only_a_wide_encoder_that_is_short_of_time_samples_its_backward_pass(timed_toy):
    def backward(*overrides):
        return planned(timed_toy, *overrides).settings.train.backward

    assert backward() == "exact"
    with patch.object(effort, "_BASE_WIDTH", 8):
        with patch.object(effort, "_LIKE_ROBERTA", ["roberta"]):
            assert backward() == "exact"
        assert (backward(), backward("train.steps=5")) == ("sampled", "exact")
        with patch.object(Machine, "sustained_speed", 1e15):
            assert backward() == "exact"


def test_a_language_model_that_cannot_be_had_is_passed_over(timed_toy, tmp_path):
    shutil.rmtree(tmp_path / "deep")
    model = planned(timed_toy).settings.model
    assert (model.encoder, model.layers) == (str(tmp_path / "deaf"), None)


def test_a_study_gives_all_its_runs_one_model(timed_toy, tmp_path):
    settings = make_plan(load_experiment(timed_toy), single()).settings
    assert settings.model.encoder == str(tmp_path / "deaf")
    assert (settings.model.layers, settings.model.frozen_layers, settings.train.eval_rows) == (None, 0, None)
