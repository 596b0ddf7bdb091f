"""Calibration, judged on rows that it has not seen. The models are logits with a known fault."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax
from toy_data import load, question, squad
from toy_run import contents, results, train, wcacl, write_experiment

from wcacl_fast import api
from wcacl_fast.kinds.calibration import NEVER_SURE
from wcacl_fast.scoring.calibration import calibrate
from wcacl_fast.scoring.diagnosis import calibration_error
from wcacl_fast.scoring.measuring import Outputs, measure


def with_labels(folder, dev, test, **keys):
    first, second = (
        "text,label\n" + "".join(f'{side} {n},"{label}"\n' for n, label in enumerate(own))
        for side, own in (("a", dev), ("b", test))
    )
    return load(folder, first, first, test=second, **keys)


def overfitted(folder, classes=4, rows=2000, seed=0):
    """Its logits are four times what they should be."""
    random = np.random.default_rng(seed)
    true = random.normal(size=(rows + 20_000, classes)) * 2.5
    labels = (random.random((len(true), 1)) > softmax(true, 1).cumsum(1)).sum(1)
    logits = (4 * true).astype(np.float32)
    return with_labels(folder, labels[:rows], labels[rows:]), logits[:rows], logits[rows:]


@pytest.mark.parametrize("seed", range(3))
def test_the_error_halves_and_a_precision_holds(tmp_path, seed):
    task, dev, test = overfitted(tmp_path, seed=seed)
    calibration, figures, warnings = calibrate(Outputs(task, {"dev": dev}, task.dev), precision=0.95)
    unseen = Outputs(task, {"test": test}, task.test)
    before, after = unseen.verdicts(), unseen.under(calibration).verdicts()
    errors = [calibration_error(own.confidences, own.right) for own in (before, after)]
    assert errors[1] < min(errors[0] / 2, 0.05) and not warnings and not calibration.confidence_map
    assert calibration.temperature == pytest.approx(4, rel=0.1)
    sure = after.confidences >= calibration.least_confidence
    assert after.right[sure].mean() == pytest.approx(0.95, abs=0.02)
    assert figures["sure"]["share"] == pytest.approx(sure.mean(), abs=0.05)


def test_thresholds_beat_a_half_on_rare_labels(tmp_path):
    random = np.random.default_rng(0)
    true = (random.normal(size=(12_000, 4)) * 1.5 + [0, -3, -4, -9]).astype(np.float32)
    labels = [",".join(np.array(list("abcd"))[row]) for row in random.random(true.shape) < expit(true)]
    labels[0] = "d"
    task = with_labels(tmp_path, labels[:2000], labels[2000:], kind="multilabel", metric="macro_f1")
    calibration, _, warnings = calibrate(Outputs(task, {"dev": true[:2000]}, task.dev))
    before, after = (
        measure(own, {"test": true[2000:]}, task.test)["score"]
        for own in (task, replace(task, calibration=calibration))
    )
    assert after > before + 5
    assert calibration.thresholds["d"] < calibration.thresholds["a"] and not warnings


def test_on_random_labels_the_figures_show_no_gain_and_nothing_is_sure(tmp_path):
    random = np.random.default_rng(0)
    task = with_labels(tmp_path, random.integers(2, size=400), [0])
    logits = random.normal(size=(400, 2)).astype(np.float32) * 5
    calibration, figures, [warning] = calibrate(Outputs(task, {"dev": logits}, task.dev), precision=0.95)
    assert figures["score"]["after"] == pytest.approx(50, abs=6)
    assert calibration.least_confidence == NEVER_SURE and "marks none" in warning


def test_too_few_rows_change_nothing(tmp_path):
    task, dev, _ = overfitted(tmp_path, rows=40)
    calibration, _, [warning] = calibrate(Outputs(task, {"dev": dev}, task.dev), precision=0.9)
    assert (
        calibration == replace(task.calibration, least_confidence=NEVER_SURE)
        and "40 dev rows are too few" in warning
    )


def test_a_model_that_abstains_too_seldom_gets_a_threshold(tmp_path):
    content = squad(
        *((f"a b {n}", question("?", *[("b", 2)] * (n % 2), is_impossible=not n % 2)) for n in range(100))
    )
    task = load(tmp_path, content, content, ".json", kind="qa")
    rows = task.dev["dev"]
    logits = np.zeros((len(rows.tokens), 2), dtype=np.float32)
    logits[rows.offsets[:-1] + 4] = np.where(rows.targets > 0, 4, 1)  # the token b
    calibration = calibrate(Outputs(task, {"dev": logits}, task.dev)).calibration
    scores = [
        measure(own, {"dev": logits}, task.dev)["score"]
        for own in (task, replace(task, calibration=calibration))
    ]
    assert scores == [50, 100]


@pytest.fixture
def noisy(tmp_path):
    """A run whose dev file has enough rows, a tenth of them mislabelled."""
    toy, random = (
        write_experiment(tmp_path, ("moods",), train={"steps": 60, "optimizer": "adamw"}),
        np.random.default_rng(0),
    )
    rows = [
        (" ".join(random.choice(list("jkl" if n % 2 else "mno"), 6)), ["glad", "sad"][(n + (n % 20 < 2)) % 2])
        for n in range(300)
    ]
    (tmp_path / "moods-dev.csv").write_text(
        "text,label\n" + "".join(f"{text},{label}\n" for text, label in rows)
    )
    return toy


def test_the_command_stores_marks_exports_and_undoes(noisy, tmp_path, capsys):
    train(noisy, path := tmp_path / "run")
    model, (raw,) = contents(path / "model"), api.load_run(path).predict(["j k l"])
    assert wcacl("calibrate", path, "--precision", 0.8) == 0
    assert (
        "right when sure" in capsys.readouterr().out
        and "calibrated</b>" in (path / "report.html").read_text()
    )
    run = api.load_run(path)
    [answer] = run.predict(["j k l"])
    assert (
        answer["confidence"]
        == answer["probabilities"]["sad"]
        == pytest.approx(0.9, abs=0.04)
        != raw["probabilities"]["sad"]
    )
    assert answer["sure"] in (True, False) and run.evaluate()["average"] == results(path)["average"]
    run.export(tmp_path / "stock")  # it is compared with the calibrated run before it is kept
    assert 0.5 < json.loads((tmp_path / "stock" / "config.json").read_text())["least_confidence"] < 1
    assert run.calibrate(undo=True) == {"tasks": {}}
    assert list(run.predict(["j k l"])) == [raw] and contents(path / "model") == model


def test_the_recipe_calibrates_as_the_command_does(noisy, tmp_path):
    train(noisy, tmp_path / "run", "train.recipe=auto")
    stored = json.loads((tmp_path / "run" / "calibration.json").read_text())["tasks"]
    assert (
        stored == api.load_run(tmp_path / "run").calibrate()["tasks"] and stored["moods"]["temperature"] > 1
    )


def test_too_few_rows_keep_a_calibration_and_trained_rows_are_named(noisy, tmp_path, caplog):
    train(noisy, tmp_path / "run", "train.calibrate=true")
    run, file = api.load_run(tmp_path / "run"), tmp_path / "run" / "calibration.json"
    before = file.read_text()
    run.calibrate(data=[("j j j j j j j 1", "sad")])
    assert file.read_text() == before and "training score" not in caplog.text
    with pytest.raises(api.InputError, match="only 0 of these rows are new"):
        run.calibrate(data=tmp_path / "moods-train.csv")
    assert file.read_text() == before
    assert run.evaluate("moods", data=tmp_path / "moods-train.csv")["scored_on"] == "training"
