"""Rows that are unlike the training rows are not sure, however confident their answers."""

import random
from unittest.mock import patch

import numpy as np
import pytest
from toy_kinds import nearly
from toy_run import write_encoder

from wcacl_fast import api, serving
from wcacl_fast.fitting import folds
from wcacl_fast.model.centres import Centres
from wcacl_fast.run.folder import Run

LETTERS = {"low": "abcd", "middle": "efgh", "high": "ijkl"}
STEPS = {"steps": 12, "lr": 0.003, "batch_size": 32}


def rows(count, seed, strange=""):
    """A strange row has as many letters of its class as any other, so that the head has no doubt."""
    rng, labels = random.Random(seed), [list(LETTERS)[number % 3] for number in range(count)]
    texts = ([*rng.choices(LETTERS[label], k=9), *rng.choices(strange or "mn", k=5)] for label in labels)
    return [
        {"text": " ".join(rng.sample(text, 14)), "label": label}
        for text, label in zip(texts, labels, strict=True)
    ]


LIKE, STRANGE = rows(300, seed=1), rows(150, seed=2, strange="wxyz")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"), hidden_size=32, num_hidden_layers=1)


def trained(folder, encoder, data=None, count=240, seed=0, kind="classification", **keys):
    folder.mkdir(exist_ok=True)
    lines = [f"{row['text']},{row['label']}\n" for row in rows(count, seed)]
    (folder / "rows.csv").write_text("text,label\n" + "".join(lines))
    experiment = api.Experiment(
        model=api.ModelConfig(encoder=str(encoder), pooling="mean"),
        train=api.TrainConfig(**{"steps": 0, "folds": 0, "fit_heads": True, "precision": "fp32"} | keys),
        task=[api.TaskConfig(name="level", kind=kind, train=str(folder / "rows.csv"))],
    )
    return api.train(experiment, folder / "run", data=data)


def assert_tells_them_apart(run, answerer=None):
    """Of the rows that are confident enough, about 95% of the like ones are sure, and few others."""
    least = Run(run.path).calibrations()["level"]["least_confidence"]
    like, strange = (
        [row["sure"] for row in (answerer or run).predict(given) if row["confidence"] >= least]
        for given in (LIKE, STRANGE)
    )
    assert len(like) > 250 and 0.85 < np.mean(like) < 1
    assert len(strange) > 30 and np.mean(strange) < 0.1


@pytest.fixture(scope="module")
def folded(tmp_path_factory, encoder):
    """Only its first fold measures distances."""
    with patch.object(folds, "_ROWS_WITH_DISTANCES", 100):
        run = trained(tmp_path_factory.mktemp("folded"), encoder, folds=2, **STEPS)
    run.calibrate(precision=0.9)
    return run


def test_a_cross_validated_run_takes_its_limit_from_rows_that_were_new_to_a_fold(folded):
    assert_tells_them_apart(folded)
    stored, entry = Run(folded.path).out_of_fold()["level"], Run(folded.path).calibrations()["level"]
    assert (np.isnan(stored.distances) == (stored.folds == 1)).all()
    assert entry["most_distance"] == pytest.approx(np.nanquantile(stored.distances, 0.95), abs=0.002)
    share = np.mean([row["sure"] for row in folded.predict(LIKE)])
    assert entry["figures"]["sure"]["share"] == pytest.approx(share, abs=0.06)


def test_an_export_is_sure_of_the_same_rows(folded, tmp_path):
    folded.export(tmp_path / "small.onnx", format="onnx", quantize="int8")
    small = serving.load(tmp_path / "small.onnx")
    assert_tells_them_apart(folded, small)
    both = zip(folded.predict(LIKE + STRANGE), small.predict(LIKE + STRANGE), strict=True)
    assert np.mean([ours["sure"] == theirs["sure"] for ours, theirs in both]) > 0.98
    assert small.predict(STRANGE[:9]) == nearly([small.predict([row])[0] for row in STRANGE[:9]])


def test_an_update_measures_again(folded, tmp_path):
    update = trained(tmp_path, folded.path, count=90, seed=5, folds=2, **STEPS)
    assert_tells_them_apart(update)
    assert len({Run(run.path).calibrations()["level"]["centres"] for run in (folded, update)}) == 2


def student_of(teacher, out, encoder):
    """Half of its unlabelled rows are strange, and must not become familiar by that."""
    inbox = [row["text"] for row in rows(60, seed=7) + rows(60, seed=8, strange="wxyz")]
    keys = ["model.pooling=mean", "train.precision=fp32", *(f"train.{key}={STEPS[key]}" for key in STEPS)]
    return teacher.distill(out, student=encoder, overrides=keys, data={"level": {"unlabelled": inbox}})


def test_a_student_is_sure_at_its_teachers_precision(tmp_path, encoder):
    teacher = trained(tmp_path, encoder, count=700)
    teacher.calibrate(precision=0.9)
    assert_tells_them_apart(student_of(teacher, tmp_path / "student", encoder))


def test_a_student_without_new_rows_is_sure_of_none_and_has_no_score_in_int8(folded, tmp_path, encoder):
    student = student_of(folded, tmp_path / "student", encoder)
    written = student.export(tmp_path / "small.onnx", format="onnx", quantize="int8")
    assert written["quantised"]["level"] == {
        "fp32": None,
        "int8": None,
        "agreement": pytest.approx(100, abs=2),
    }
    assert not any(row["sure"] for row in serving.load(tmp_path / "small.onnx").predict(LIKE))
    student.calibrate(data=rows(150, seed=3))
    assert_tells_them_apart(student)


@pytest.mark.parametrize("kind", ["classification", "multilabel"])
def test_other_rows_calibrate_it_with_its_training_rows_or_without(tmp_path, encoder, kind):
    run, found = trained(tmp_path, encoder, kind=kind), set()
    for _ in range(2):
        found.add(run.calibrate(data=rows(150, seed=3), precision=0.9)["tasks"]["level"]["centres"])
        assert_tells_them_apart(run)
        (tmp_path / "rows.csv").unlink(missing_ok=True)
    assert len(found) == 2


def test_no_row_is_stored():
    features = np.random.default_rng(0).normal(size=(33, 100)).astype(np.float32)
    centres = Centres.from_text(Centres.fit(features, np.array([0] * 20 + [3] * 10 + [4, 5, 5])).as_text())
    assert centres.classes.shape == (2, 100) and centres.distances_of(features).min() > 0.3
    assert Centres.fit(features[:4], np.array([0, 0, 1, 2])) is None
