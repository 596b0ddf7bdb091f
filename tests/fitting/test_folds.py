"""Few rows are all scored and all trained, and stored out-of-fold logits take the place of dev rows."""

import json
import random
import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import tomli_w
from toy_kinds import write_tasks
from toy_run import assert_same_run, planned, results, signal_after, train, wcacl, write_encoder
from workflows.test_unseen_rows import checked, rows_of, write
from workflows.test_updating import OLD, month

from wcacl_fast import api
from wcacl_fast.fitting import fit, folds, stages
from wcacl_fast.inference.network import NetworkModel
from wcacl_fast.plan import effort
from wcacl_fast.run.folder import Run
from wcacl_fast.training.ranks import single

NO_STEPS = {"steps": 0, "fit_heads": True, "ngrams": True, "folds": 3}
_rng = random.Random(0)
FIRST = [row | {"label": _rng.choice(OLD)} if _rng.random() < 0.15 else row for row in month(1, OLD, 40)]
SECOND = month(2, ["pink", "red"], 15)


@pytest.fixture(scope="module", autouse=True)
def quickly():
    with (
        patch.multiple(effort, FOLDS=3, _FOR_OTHERS=(1, 6), _FOR_SENTENCE_ENCODERS=(1, 6)),
        patch("wcacl_fast.fitting.linear._ITERATIONS", 8),
    ):
        yield


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"), hidden_size=16, num_hidden_layers=1)


def written(folder, encoder, rows, task=(), **keys):
    folder.mkdir(exist_ok=True)
    tasks = [{"name": "label", "train": write(folder / "rows.csv", rows), **dict(task)}] if rows else task
    model = {"encoder": str(encoder), "pooling": "mean"}
    tables = {"model": model, "train": {"precision": "fp32"} | keys, "task": tasks}
    (folder / "it.toml").write_text(tomli_w.dumps(tables))
    return folder / "it.toml"


@pytest.fixture(scope="module")
def first(tmp_path_factory, encoder, quickly):
    """It is left to the recipe, and takes steps."""
    folder = tmp_path_factory.mktemp("first")
    assert train(written(folder, encoder, FIRST), folder / "run")["train"]["steps"] == 6
    return folder / "run"


def test_every_row_is_scored_and_trained(first, capsys):
    found, run = results(first), api.load_run(first)
    task = found["tasks"]["label"]
    assert (found["scored_on"], found["train"]["folds"], task["examples"]) == ("cross-validation", 3, 120)
    assert 75 < task["score"] < 95 and task["baselines"]["tfidf"] < 95
    assert planned(first / "experiment.toml").tasks[0].train.n_rows == 120
    assert run.evaluate()["tasks"] == found["tasks"]
    assert run.evaluate(data=FIRST)["scored_on"] == "training"
    assert run.evaluate(data=FIRST + month(9, OLD, 4))["tasks"]["label"]["examples"] == 12
    assert "without that row" in (first / "report.html").read_text()
    shown = checked(first.parent / "it.toml", capsys)["tasks"]["label"]
    assert (shown["train"] + shown["dev"], shown["folds"]) == (120, 3)


def test_stored_logits_serve_mistakes_calibration_and_int8(first, tmp_path, capsys):
    run, score = shutil.copytree(first, tmp_path / "run"), results(first)["tasks"]["label"]
    assert wcacl("evaluate", run, "--errors", tmp_path / "wrong.csv") == 0
    assert "Cross-validated in 3 folds: label." in capsys.readouterr().out
    assert len(rows_of(tmp_path / "wrong.csv")) == round(1.2 * (100 - score["metrics"]["accuracy"]))
    fitted = Run(run).calibrations()["label"]
    assert wcacl("calibrate", run, "--undo") == 0 and wcacl("calibrate", run, "--precision", 0.7) == 0
    again = Run(run).calibrations()["label"]
    assert again["temperature"] == fitted["temperature"] != 1 and again["figures"]["sure"]["share"] > 0.5
    assert wcacl("report", run, "--texts") == 0
    assert rows_of(tmp_path / "wrong.csv")[0]["text"] in (run / "report.html").read_text()
    capsys.readouterr()
    assert (
        wcacl("export", run, "--format", "onnx", "--quantize", "int8", "--out", tmp_path / "x.onnx", "--json")
        == 0
    )
    figures = json.loads(capsys.readouterr().out)["quantised"]["label"]
    assert figures["fp32"] is None and figures["agreement"] > 97


def test_coin_flips_with_near_copies_score_at_chance(tmp_path, encoder):

    rng, rows = random.Random(1), []
    for _ in range(100):
        words, label = (
            ["".join(rng.choices("abcdefghijklmnopqrstuvw", k=3)) for _ in range(16)],
            rng.choice("01"),
        )
        words = [" ".join(word) for word in words]
        rows += [{"text": " ".join([*words, end]), "label": label} for end in "xy"]
    plan = planned(written(tmp_path, encoder, rows, **NO_STEPS))
    scores = fit(plan, single(), appraises=True).results["tasks"]["label"]
    assert scores["examples"] == 200 and max(scores["score"], scores["baselines"]["tfidf"]) < 63

    leaky = [fold._replace(tasks=[replace(fold.tasks[0], train=plan.tasks[0].train)]) for fold in plan.folds]
    assert fit(replace(plan, folds=leaky), single()).results["average"] > 63


def test_without_steps_each_row_is_encoded_once_and_no_fold_trains(tmp_path, encoder):
    plan, encoded, compute = planned(written(tmp_path, encoder, FIRST, **NO_STEPS)), [], NetworkModel.compute

    def counting(model, items, *others):
        encoded.extend(items)
        return compute(model, items, *others)

    with patch.object(NetworkModel, "compute", counting), patch.object(folds, "trained") as trained:
        [task] = folds.cross_validate(plan, single(), None, lambda _, make: make(), lambda: None).plan.tasks
    assert len(encoded) == 120 + len(OLD) and not trained.called  # the classes have names
    fold, dev = plan.folds[0], task.dev["dev"]
    model = fit(replace(plan, tasks=fold.tasks, folds=()), single()).model
    expected = model.logits(fold.tasks[0].dev["dev"], task)
    np.testing.assert_allclose(dev.extras["out_of_fold"][dev.extras["fold"] == 0], expected, atol=1e-3)


def test_a_stop_in_a_fold_or_in_the_final_training_changes_nothing(first, tmp_path):
    toy, run = first.parent / "it.toml", tmp_path / "run"
    for steps in (6, 10):  # a fold takes 4
        with signal_after(steps):
            assert wcacl("train", toy, "--out", run, "--resume") == 143
    with signal_after(0) as taken:
        train(toy, run, resume=True)
    assert taken == [3, 4, 5, 6]
    assert_same_run(run, first)
    assert (run / "out_of_fold.safetensors").stat().st_size and not (run / "parts").exists()
    np.testing.assert_equal(Run(run).out_of_fold(), Run(first).out_of_fold())


def test_steps_that_do_harm_are_left_out(tmp_path, encoder, capsys):
    toy, run = written(tmp_path, encoder, FIRST, lr=3.0, ngrams=False), tmp_path / "run"
    with patch.object(stages, "appraise", side_effect=KeyboardInterrupt):
        assert wcacl("train", toy, "--out", run) != 0
    assert "with solved heads alone" in capsys.readouterr().err
    with signal_after(0) as taken:
        found = train(toy, run, resume=True)
    assert not taken and found["train"]["steps"] == 0 and found["average"] > 70
    assert wcacl("train", "--out", run, "--resume") == 0
    train(run / "experiment.toml", tmp_path / "again")
    assert_same_run(tmp_path / "again", run)

    update = train(written(tmp_path / "new", run, SECOND, lr=3.0), tmp_path / "update")
    assert update["tasks"]["label"]["examples"] == 150 and update["earlier"]["label"]["after"] > 65


def test_an_update_starts_again_and_scores_the_earlier_rows(first, tmp_path, encoder):
    found = train(written(tmp_path / "second", first, SECOND), second := tmp_path / "run")
    before, task = results(first)["average"], found["tasks"]["label"]
    assert found["earlier"]["label"] == {"before": before, "after": pytest.approx(before, abs=5)}
    assert task["examples"] == 150 and task["classes"]["pink"]["recall"] > 90
    assert api.load_run(second).evaluate()["tasks"] == found["tasks"]
    third = planned(written(tmp_path / "third", second, month(3, ["gold", "red"], 5)))
    assert third.base.checksum() == planned(first / "experiment.toml").base.checksum()
    assert third.tasks[0].dev["dev"].n_rows == 160


def test_an_update_that_keeps_the_weights_scores_no_earlier_row(first, tmp_path):
    found = train(written(tmp_path, first, SECOND, restart=False), tmp_path / "run")
    assert found["earlier"]["label"] == {"before": results(first)["average"], "after": None}
    task = found["tasks"]["label"]
    assert task["examples"] == 30 and task["classes"]["pink"]["recall"] > 90  # so its head was solved again


def test_an_update_goes_on_from_the_weights_if_the_first_encoder_has_changed(first, tmp_path, capsys):
    run = shutil.copytree(first, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    record["origin"]["encoder"] = str(write_encoder(tmp_path / "other", hidden_size=16))
    (run / "run.json").write_text(json.dumps(record))
    plan = planned(toy := written(tmp_path, run, SECOND))
    assert not plan.settings.train.restart and plan.tasks[0].dev["dev"].n_rows == 30
    assert wcacl("check", toy, "--set", "train.restart=true") == 2
    assert "no longer has the weights" in capsys.readouterr().err


def test_an_added_task_hands_on_the_logits(first, tmp_path):
    train(written(tmp_path, first, SECOND, {"name": "new"}, steps=1), tmp_path / "run")
    assert api.load_run(tmp_path / "run").evaluate()["tasks"]["label"]["score"] == results(first)["average"]


def test_every_kind_is_cross_validated_beside_a_task_with_a_dev_file(tmp_path, encoder):
    files = {"train": write(tmp_path / "a.csv", FIRST), "dev": write(tmp_path / "b.csv", month(9, OLD, 4))}
    tasks = [files | {"name": "label"}, *(others := write_tasks(tmp_path))]
    found = train(written(tmp_path, encoder, None, tasks, steps=2, folds=2), tmp_path / "run")["tasks"]
    assert [task.get("scored_on") for task in found.values()] == [None, *["cross-validation"] * len(others)]
    assert api.load_run(tmp_path / "run").evaluate()["tasks"] == found


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("train.folds=1", "2 or more"),
        ("train.keep_best=average", "none is left for `keep_best`"),
        ("train.minutes=1", "takes several"),
        ("meta.steps=1", "does not go with [meta]"),
        ("train.restart=true", "not a run that the recipe cross-validated"),
    ],
)
def test_what_it_does_not_go_with_is_refused(tmp_path, encoder, capsys, key, message):
    assert wcacl("check", written(tmp_path, encoder, FIRST, folds=2), "--set", key) == 2
    assert message in capsys.readouterr().err


def test_a_comparison_refuses_folds(tmp_path, encoder, capsys):
    toy = written(tmp_path, encoder, FIRST, folds=2)
    assert wcacl("compare", toy, "--strategies", "uniform", "--out", tmp_path / "run") == 2
    assert "only for `wcacl train`" in capsys.readouterr().err
