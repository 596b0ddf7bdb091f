"""Intervals cover the true score, baselines are real, and a task that has learnt nothing says so."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef
from toy_data import load, table
from toy_run import train, write_experiment

from wcacl_fast import api
from wcacl_fast.kinds.readers.classification import classes_of
from wcacl_fast.scoring.appraisal import appraised, margin
from wcacl_fast.scoring.baselines import baselines
from wcacl_fast.scoring.measuring import Outputs, measure


def answers(task, wrong):
    """Outputs that are right but for the rows that are `wrong`."""
    return Outputs(task, {"dev": np.eye(2, dtype=np.float32)[classes_of(task.dev["dev"]) ^ wrong]}, task.dev)


@pytest.mark.parametrize("rows", [200, 3000])
def test_the_interval_covers_the_true_score_nineteen_times_in_twenty(tmp_path, rows):
    task, rng = (
        load(tmp_path, table("ab"), table("ab" * (rows // 2)), metric="accuracy"),
        np.random.default_rng(0),
    )
    covered, margins = [], []
    for _ in range(100):
        outputs = answers(task, rng.random(rows) < 0.2)
        margins.append(margin(outputs))
        covered.append(abs(outputs.measure()["score"] - 80) <= margins[-1])
    assert sum(covered) >= 90
    assert np.mean(margins) == pytest.approx(196 * (0.8 * 0.2 / rows) ** 0.5, rel=0.15)


def test_copies_of_a_row_do_not_narrow_it_and_a_perfect_score_has_one(tmp_path):
    once = load(tmp_path, table("ab"), table("ab" * 30))
    copied = load(tmp_path, table("ab"), table("ab" * 30) + table("ab" * 30).partition("\n")[2] * 9)
    wrong = np.arange(60) % 3 == 0
    margins = (
        margin(answers(once, wrong)),
        margin(answers(copied, np.tile(wrong, 10))),
    )
    assert margins[0] == pytest.approx(margins[1])
    assert appraised(answers(once, False))["interval"] == [95, 100]


def test_a_correlations_interval_may_reach_below_zero(tmp_path):
    task = load(tmp_path, table("ab"), table("ab" * 30), metric="matthews")
    scores = appraised(answers(task, np.arange(60) < 28))
    assert scores["interval"][0] < 0 < scores["score"]


def test_guessing_and_one_answer_for_all_are_warned_of(tmp_path):
    task, rng = load(tmp_path, table("aab"), table("ab" * 200)), np.random.default_rng(0)

    def warnings(wrong):
        return appraised(answers(task, wrong))["warnings"]

    assert warnings(rng.random(400) < 0.3) == []
    assert "is not clearly above chance" in warnings(rng.random(400) < 0.5)[0]
    assert "answers 'a' for every row" in warnings(classes_of(task.dev["dev"]))[0]


@pytest.mark.parametrize(
    ("kind", "label", "constant"),
    [
        ("classification", lambda n: "yes" if n % 10 == 7 else "no", (90 + 100 * 18 / 19 / 2) / 2),
        ("regression", lambda n: 5 * (n % 10 == 7), 0),
        ("multilabel", lambda n: "x" if n % 10 == 7 else "y", (90 + 100 * 18 / 19 / 2) / 2),
    ],
)
def test_tfidf_learns_what_the_words_tell_and_a_constant_does_not(tmp_path, kind, label, constant):
    def rows(numbers):
        return "text,label\n" + "".join(f"{n // 10} {'abcdefghij'[n % 10] * 3},{label(n)}\n" for n in numbers)

    task = load(tmp_path, rows(range(600)), rows(range(600, 800)), kind=kind)
    scores = baselines(task, task.dev)
    assert scores["constant"] == pytest.approx(constant) and scores["tfidf"] > 75


def test_tfidf_scores_coins_at_chance(tmp_path):
    task = load(tmp_path, table(np.random.default_rng(0).choice(list("ab"), 4000)), metric="accuracy")
    assert 43 < baselines(task, task.dev)["tfidf"] < 57


def test_the_metrics_of_classes_are_those_of_scikit_learn(tmp_path):
    rng, names = np.random.default_rng(0), ["accuracy", "macro_f1", "f1", "matthews"]
    task = load(tmp_path, table("0123"), table(rng.choice(list("012"), 50)), metric=names)
    gold = classes_of(task.dev["dev"])
    for predicted in rng.integers(0, 4, 50), rng.integers(0, 2, 50), np.ones(50, int), gold:
        f1s = [f1_score(gold, predicted, labels=labels, average="macro") for labels in (None, [1])]
        expected = np.array([accuracy_score(gold, predicted), *f1s, matthews_corrcoef(gold, predicted)])
        metrics = measure(task, {"dev": np.eye(4, dtype=np.float32)[predicted]}, task.dev)["metrics"]
        assert [metrics[name] for name in names] == pytest.approx(100 * expected)


def test_a_run_shows_them_and_never_beside_another_score(tmp_path, capsys):
    toy, run = write_experiment(tmp_path, ("moods", "early")), tmp_path / "run"
    scores = train(toy, run, "train.lr=1e-9", "train.keep_best=average")["tasks"]
    shown, report = capsys.readouterr(), (run / "report.html").read_text()
    assert scores["moods"]["baselines"]["tfidf"] == 100 and scores["early"]["baselines"] == {}
    assert "tfidf" in shown.out and "also chose the step" in shown.out and "TF-IDF" in report
    assert "warning: task 'moods': " in shown.err and '<p class="warning">task &#39;moods&#39;' in report
    assert api.load_run(run).evaluate()["tasks"]["moods"]["interval"] == scores["moods"]["interval"]
    assert (
        "interval" not in api.load_run(run).evaluate("moods", tmp_path / "moods-train.csv")["tasks"]["moods"]
    )
