"""The scores, the contenders and the table of `bench.field`, on toy problems. Nothing here judges a speed."""

import itertools
import json
import random
import sys
from functools import partial

import pytest
from toy_run import write_encoder

from bench import field, harness, latency, learners
from bench import labels as label_studies
from bench.problems import records, score
from wcacl_fast import api, cli, process


def _row(kind, rng):
    """The letters say the labels. Lengths vary, so answers in another order would be wrong."""
    alphabets = {"low": "abcd", "middle": "efgh", "high": "ijkl"}
    labels = rng.sample(sorted(alphabets), 1 if kind == "classes" else rng.randint(1, 2))
    words = [(rng.choice(alphabets[label]), label) for label in labels for _ in range(rng.randint(5, 8))]
    rng.shuffle(words)
    if kind == "tags":
        tags = ["O" if label == "low" else f"B-{label}" for _, label in words]
        return {"tokens": [word for word, _ in words], "tags": tags}
    text = " ".join(word for word, _ in words).replace(" ", "", 1)
    return {"text": text, "label": labels[0] if kind == "classes" else labels}


@pytest.fixture
def run(tmp_path, monkeypatch):
    rng, encoder = random.Random(0), write_encoder(tmp_path / "encoder")
    for kind, split in itertools.product(("classes", "labels", "tags"), ("train", "test")):
        (folder := tmp_path / "problems" / kind).mkdir(parents=True, exist_ok=True)
        (folder / f"{split}.jsonl").write_text(
            "".join(json.dumps(_row(kind, rng)) + "\n" for _ in range(120))
        )
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    for module in (process, cli):
        monkeypatch.setattr(module, "own_the_process", lambda: None)
    monkeypatch.setattr(learners, "perf_counter", partial(next, itertools.count(step=0.01)))
    monkeypatch.setattr(field, "_wcacl", lambda _, __, *arguments: cli.main(list(map(str, arguments))))

    def main(benchmark, flags, log=None):
        monkeypatch.setattr(sys, "argv", [benchmark.__file__, *flags.format(tmp_path, encoder).split()])
        benchmark.main()
        return harness.read_log(log or benchmark.__name__.removeprefix("bench."))

    return main


def test_scores_are_those_worked_out_by_hand():
    assert score("classification", list("aab"), list("acb")) == pytest.approx(100 * (2 / 3 + 1) / 2)
    several = score("multilabel", [["a", "b"], ["a"]], [["a"], ["a", "c"]])
    assert several == pytest.approx(100 * (2 / 3 + 1 / 2) / 2)
    truths, answers = "B-x I-x O B-y B-y", "I-x I-x O I-y I-y"
    assert score("tagging", [truths.split()], [answers.split()]) == pytest.approx(100 * 2 / 5)


@pytest.mark.parametrize("name", field.CONTENDERS[1:])
def test_every_peer_learns_each_kind_of_problem(name, run):
    if name == "setfit":
        pytest.importorskip("setfit", reason="it needs the `bench` extra")
    rates = "--seconds 0.3 --trainer-rates 3e-3 --setfit-rate 3e-3"
    entries = run(field, f"{{0}}/problems --encoder {{1}} --contenders {name} {rates}")
    assert [entry["score"] > 90 for entry in entries] == [True] * (2 if name == "setfit" else 3), entries


def test_our_answers_score_as_under_evaluate_and_can_be_timed(run, tmp_path):
    flags = "--contenders wcacl-fast --keep {0} --name toy --set model.encoder={1} train.steps=2"
    entries = run(field, "{0}/problems " + flags)
    assert len(entries) == 3 and str(tmp_path) not in (tmp_path / "field.jsonl").read_text()
    for entry in entries:
        kept = tmp_path / "toy" / f"{entry['problem']}-0"
        assert len(records(kept / "new.jsonl")[0]) == 1
        finished = api.load_run(kept / "run")
        evaluated = finished.evaluate(data=tmp_path / "problems" / entry["problem"] / "test.jsonl")
        assert entry["test_by_printed_metrics"] == pytest.approx(evaluated["average"])
        (*_, timed) = run(latency, f"{kept}/run {kept}/new.jsonl --repeats 1")
        assert timed["ngrams"] == entry["ngrams"]
        assert (latency.encoder_alone(kept / "run").task(None).config.windows or 1) == 1


def test_the_table_averages_the_last_result_of_each_seed():
    def entry(contender, problem, seed, score):
        printed = {"interval": [60, 75], "test_by_printed_metrics": score} if contender == "ours" else {}
        names = {"contender": contender, "problem": problem, "seed": seed}
        return names | printed | {"score": score, "seconds": 2, "cpu_seconds": 3, "threads": 1}

    ours = [("a", 0, 0), ("a", 0, 70), ("a", 1, 80), ("b", 0, 65)]
    entries = [entry("ours", *each) for each in ours]
    entries += [entry("ngrams", "a", 0, 77), entry("ngrams", "b", 0, 50), entry("frozen", "b", 0, 68)]
    rows = {head: cells for head, *cells in field.table(entries)}
    assert rows["a"] == [75, 77, ""] and rows["Mean of all"] == [70, 63.5, ""]
    assert rows["Largest deficit to a cheap peer"] == [3, 18, 0] and rows["Seconds"] == [4, 4, 2]
    assert rows["Intervals that hold the test score"] == ["2 of 3", "", ""]


def test_the_studies_of_labels(run, monkeypatch):
    monkeypatch.setattr("wcacl_fast.fitting.linear._PENALTIES", [0.1])
    monkeypatch.setattr("wcacl_fast.plan.effort.FOLDS", 3)
    monkeypatch.setattr(label_studies, "SUGGESTED", (10, 50))
    monkeypatch.setattr(label_studies, "cleanlabs", lambda labels, _: {"in order": range(len(labels))})
    flags = "{0}/problems --problems classes --seeds 0 --encoder {1}"
    [audited] = run(label_studies, f"audit {flags}", "labels-audit")
    assert audited["spoilt"] == 15 and audited["found"]["wcacl-fast"] > 90 > 40 > audited["found"]["in order"]
    [curves] = run(label_studies, f"suggest {flags}", "labels-suggest")
    assert curves["suggested"]["10"] == curves["random"]["10"] and curves["suggested"]["50"] > 90
    assert label_studies.needed({10: 50, 20: 81, 30: 78, 40: 82, 100: 80}, 80) == 35
