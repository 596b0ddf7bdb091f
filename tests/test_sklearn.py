"""The estimators behave as those of scikit-learn do, with nothing left on a disk or in the process."""

import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks
from toy_run import signal_after, write_encoder

from wcacl_fast.errors import InputError
from wcacl_fast.sklearn import TextClassifier, TextRegressor

ALPHABETS = ("abc", "def", "ghi")
SOLVED = {"model.pooling": "mean", "train.fit_heads": True, "train.ngrams": False, "train.precision": "fp32"}


def rows(count, seed=0, classes=3):
    """Gives texts, and the number of each one's alphabet."""
    rng, numbers = random.Random(seed), np.arange(count) % classes
    return [" ".join(rng.choices(ALPHABETS[number], k=12)) for number in numbers], numbers


TEXTS, NUMBERS = rows(60)
NEW, NEW_NUMBERS = rows(12, seed=1)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    encoder = write_encoder(tmp_path_factory.mktemp("encoder"), hidden_size=16, num_hidden_layers=1)
    return {"encoder": encoder, "steps": 0, "settings": SOLVED}


@pytest.fixture(scope="module")
def fitted(toy):
    frame = pd.DataFrame({"subject": [None, np.nan, pd.NA] * 20, "body": TEXTS})
    return TextClassifier(**toy).fit(frame, pd.Series(np.array(["red", "blue", "green"])[NUMBERS]))


FRAME = pd.DataFrame({"subject": "", "body": NEW})


@pytest.mark.parametrize(
    "classes",
    [
        np.array([10, 9, -1]),
        np.array([True, False]),
        np.array(["a", "A", "NA"]),
        np.array(["", " x", "['x']"]),
    ],
    ids=str,
)
def test_labels_keep_their_type_and_probabilities_their_order(toy, classes):
    (texts, numbers), (new, expected) = rows(60, classes=len(classes)), rows(12, 1, len(classes))
    model = TextClassifier(**toy).fit(texts, classes[numbers])
    np.testing.assert_array_equal(model.classes_, np.sort(classes), strict=True)
    for form in list, np.array, pd.Series:
        np.testing.assert_array_equal(model.predict(form(new)), classes[expected], strict=True)
    probabilities = model.predict_proba(new)
    np.testing.assert_array_equal(model.classes_[probabilities.argmax(axis=1)], classes[expected])
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-12)
    assert model.predict([]).shape == (0,) and model.predict_proba([]).shape == (0, len(classes))


def test_of_two_classes_the_likelier_is_predicted_also_by_the_saved_run(toy, tmp_path):
    (texts, numbers), (new, _) = rows(300), rows(90, seed=1)
    is_rare = np.random.default_rng(0).random(300) < np.array([0.45, 0.1, 0.02])[numbers]
    model = TextClassifier(**toy | {"settings": SOLVED | {"train.folds": 2}}).fit(texts, is_rare)
    assert model.predict(new).tolist() == (model.predict_proba(new)[:, 1] > 0.5).tolist()
    saved = [answer["prediction"] for answer in model.save(tmp_path / "run").predict(new)]
    assert saved == list(map(str, model.predict(new)))


@pytest.mark.parametrize("form", [csr_array, lambda flags: pd.DataFrame(flags > 0, columns=list("zyxw"))])
def test_several_labels_come_back_as_an_indicator_matrix(toy, form):
    def flags(numbers):
        return np.column_stack([numbers == 1, numbers < 0, numbers > 0, numbers == 2]).astype(np.int8)

    model = TextClassifier(**toy).fit(TEXTS, y := form(flags(NUMBERS)))
    predicted, probabilities = model.predict(NEW), model.predict_proba(NEW)
    assert predicted.tolist() == flags(NEW_NUMBERS).tolist() == (probabilities > 0.5).tolist()
    assert predicted.dtype == (np.int8 if isinstance(y, csr_array) else bool)
    assert get_scorer("f1_micro")(model, NEW, flags(NEW_NUMBERS)) == 1


def test_a_pickle_answers_in_another_process_without_the_encoder(tmp_path):
    encoder = write_encoder(tmp_path / "encoder", hidden_size=16, num_hidden_layers=1)
    model = TextRegressor(encoder, steps=2, settings=SOLVED).fit(TEXTS, 1000 + 10 * NUMBERS)
    assert model.score(NEW, 1000 + 10 * NEW_NUMBERS) > 0.9
    encoder.rename(tmp_path / "gone")
    script = "import pickle, sys; model, texts = pickle.load(sys.stdin.buffer); print(*model.predict(texts))"
    pickled = pickle.dumps((model, NEW))
    printed = subprocess.run([sys.executable, "-c", script], input=pickled, capture_output=True, check=True)
    assert list(map(float, printed.stdout.split())) == pytest.approx(model.predict(NEW))
    assert TEXTS[0].encode() not in pickled


def test_a_search_over_a_pipeline_finds_the_rate_that_learns(toy):
    model = TextClassifier(toy["encoder"], steps=20, settings=SOLVED | {"train.fit_heads": False})
    pipeline = make_pipeline(FunctionTransformer(lambda frame: frame["body"]), model)
    search = GridSearchCV(pipeline, {"textclassifier__lr": np.array([1e-9, 1e-2])}, cv=2, refit=False)
    poor, good = search.fit(pd.DataFrame({"body": TEXTS}), NUMBERS).cv_results_["mean_test_score"]
    assert poor < 0.7 and good > 0.9


def test_coin_flips_score_at_chance(toy):
    flips = np.random.default_rng(0).random(200) < 0.5
    scores = cross_val_score(TextClassifier(**toy), rows(200)[0], flips, cv=2, scoring="roc_auc")
    assert 0.35 < scores.mean() < 0.65


def test_nothing_is_left_behind_by_a_fit_or_by_an_interrupted_one(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WCACL_CACHE", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return list(tmp_path.iterdir()), dict(os.environ), generators, signal.getsignal(signal.SIGINT)

    before, model = state(), TextClassifier(**toy | {"steps": 3})
    assert model.fit(TEXTS, NUMBERS).score(NEW, NEW_NUMBERS) == 1 and state() == before
    with signal_after(1, signal.SIGINT), pytest.raises(KeyboardInterrupt):
        model.fit(TEXTS, NUMBERS + 1)
    assert state() == before
    with pytest.raises(NotFittedError):
        model.predict(NEW)


def test_a_saved_run_has_the_columns_and_classes_by_name(fitted, tmp_path):
    answers = fitted.save(tmp_path / "run").predict_frame(FRAME, "label")
    assert answers["prediction"].tolist() == fitted.predict(FRAME).tolist() == ["red", "blue", "green"] * 4
    assert answers["probabilities.red"].tolist() == pytest.approx(fitted.predict_proba(FRAME)[:, 2], abs=1e-6)
    with pytest.raises(InputError, match="already exists"):
        fitted.save(tmp_path / "run")


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    ("X", "message"),
    [
        (FRAME[["body", "subject"]], "same order"),
        (NEW, "X has 1 features"),
        ("a b c", "Give the texts themselves"),
        (csr_array(np.eye(2)), "Give the texts themselves"),
        (FRAME.assign(subject=7), "row 0: a value is of type int"),
    ],
)
def test_other_input_is_refused(fitted, X, message):
    with pytest.raises(ValueError, match=message):
        fitted.predict(X)


@pytest.mark.parametrize(
    ("keys", "y", "message"),
    [
        ({"minutes": -1}, NUMBERS, r"train\.minutes is -1"),
        ({"settings": {"train.rate": 1}}, NUMBERS, "unknown key"),
        ({"settings": {"lr": 1}}, NUMBERS, "with its table"),
        ({}, NUMBERS[1:], "inconsistent numbers"),
        ({}, NUMBERS * 0, "only one class"),
        ({}, np.eye(60)[:, :3] + NUMBERS[:, None], "1d array"),
    ],
)
def test_mistakes_show_at_fit(fitted, keys, y, message):
    with pytest.raises(ValueError, match=message):
        clone(fitted).set_params(**keys).fit(TEXTS, y)


class Spelling:
    """The checks of scikit-learn have numbers for X. This gives each a word of its own."""

    def fit(self, X, y):
        return super().fit(spelt(X), y)

    def _answers(self, X):
        return super()._answers(spelt(X))


def spelt(X):
    return np.vectorize(lambda number: " ".join(f"{abs(number):.3f}"), otypes=[object])(np.asarray(X))


class SpellingClassifier(Spelling, TextClassifier): ...


class SpellingRegressor(Spelling, TextRegressor): ...


OF_BOTH = """estimator_cloneable valid_tag_types estimator_repr no_attributes_set_in_init mixin_order
    get_params_invariance set_params do_not_raise_errors_in_init_or_set_params estimators_unfitted
    parameters_default_constructible requires_y_none supervised_y_no_nan estimators_overwrite_params"""
OF_ONE = """dict_unchanged estimators_pickle fit_idempotent methods_subset_invariance
    classifiers_regression_target"""


@pytest.mark.parametrize(
    ("estimator", "check"),
    [(SpellingClassifier, name) for name in f"{OF_BOTH} {OF_ONE}".split()]
    + [(SpellingRegressor, name) for name in OF_BOTH.split()],
)
def test_the_checks_of_scikit_learn(toy, estimator, check):
    getattr(estimator_checks, f"check_{check}")(estimator.__name__, estimator(**toy))
