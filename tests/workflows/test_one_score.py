"""The printed figure is the one that users get: that of `predict`'s answers, on rows that chose nothing."""

import csv
import json
import random
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from scipy.special import expit
from sklearn.metrics import average_precision_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer
from toy_data import load, question, squad, table
from toy_kinds import quick_run
from toy_run import in_format, planned, results, signal_after, train, wcacl, write_experiment

from wcacl_fast import api
from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.readers.classification import classes_of
from wcacl_fast.scoring import evaluation
from wcacl_fast.scoring.appraisal import appraised
from wcacl_fast.scoring.calibration import calibrate
from wcacl_fast.scoring.diagnosis import calibration_error, reliability
from wcacl_fast.scoring.measuring import Outputs
from wcacl_fast.tasks.positive import with_positive
from wcacl_fast.workflows.calibrate import calibrate as calibrate_run
from wcacl_fast.workflows.export.decoding import decoding_of
from wcacl_fast.workflows.finished_run import FinishedRun

CASES = Path(__file__).parents[1] / "cases"


def labelled(folder, labels, logits, rows, **keys):
    """Gives outputs on the first so many rows, and on the others."""
    dev, test = (
        "text,label\n" + "".join(f'{side} {n},"{label}"\n' for n, label in enumerate(part))
        for side, part in (("a", labels[:rows]), ("b", labels[rows:]))
    )
    task, logits = load(folder, test.replace("b ", "c "), dev, test=test, **keys), logits.astype(np.float32)
    return Outputs(task, {"dev": logits[:rows]}, task.dev), Outputs(task, {"test": logits[rows:]}, task.test)


def tagged(folder, true, logits, rows, rng):
    """Draws a label for each column of the `true` logits."""
    names = np.array([f"l{n:02}" for n in range(true.shape[1])])
    labels = [",".join(names[row]) for row in rng.random(true.shape) < expit(true)]
    return labelled(folder, labels, logits, rows, kind="multilabel")


@pytest.mark.parametrize("rows", [30, 300])
def test_rare_labels_get_thresholds_from_few_rows(tmp_path, rows):
    rng = np.random.default_rng(0)
    true = rng.normal(size=(3000, 30)) * 3 + np.linspace(-7, -4, 30)
    dev, test = tagged(tmp_path, true, true / 2 - 2, rows, rng)  # too timid, as under a plain loss
    ideal = test._replace(logits={"test": (true[rows:] + 0.7).astype(np.float32)}).measure()["score"]
    after = test.under(calibrate(dev).calibration).measure()["score"]
    assert test.measure()["score"] < ideal - 30 and after > ideal - 4


def test_a_label_with_the_rows_leaves_the_shared_threshold(tmp_path):
    rng = np.random.default_rng(0)
    true = rng.normal(size=(1500, 8)) * 4 - 4
    dev, test = tagged(tmp_path, true, true + 6 * (np.arange(8) == 3), 500, rng)
    ideal = test._replace(logits={"test": (true[500:] + 0.5).astype(np.float32)})
    before, after, best = (
        each.measure()["classes"]["l03"]["f1"]
        for each in (test, test.under(calibrate(dev).calibration), ideal)
    )
    assert before < best - 25 and after > best - 3


def test_thresholds_do_not_flatter_the_rows_that_chose_them(tmp_path):
    """On labels that are coins, the gain on those rows is all luck."""
    rng, gaps = np.random.default_rng(0), []
    dev, _ = labelled(tmp_path, rng.integers(2, size=80), np.zeros((80, 2)), 60, metric="matthews")
    for _ in range(20):
        logits = rng.normal(size=(60, 2)) + np.eye(2)[classes_of(dev.splits["dev"])] / 3
        outputs = dev._replace(logits={"dev": logits.astype(np.float32)})
        calibration, figures, _ = calibrate(outputs)
        fair = outputs.under(calibration).measure()
        assert fair["score"] == figures["score"]["after"] == appraised(outputs.under(calibration))["score"]
        if calibration.has_thresholds:
            gaps.append(outputs.under(replace(calibration, folds=[])).measure()["score"] - fair["score"])
            assert fair["chose_thresholds"] == 60
    assert len(gaps) > 2 and np.mean(gaps) > 3


def test_each_fold_of_questions_abstains_by_its_own_threshold(tmp_path):
    content = squad(
        *((f"a b {n}", question("?", *[("b", 2)] * (n % 2), is_impossible=not n % 2)) for n in range(100))
    )
    task = load(tmp_path, content.replace("a b", "c b"), content, ".json", kind="qa")
    rows = task.dev["dev"]
    logits = np.zeros((len(rows.tokens), 2), dtype=np.float32)
    logits[rows.offsets[:-1] + 4] = np.where(rows.targets > 0, 4, 1)  # the token b
    outputs = Outputs(task, {"dev": logits}, task.dev)
    calibration = calibrate(outputs).calibration
    assert [outputs.measure()["score"], outputs.under(calibration).measure()["score"]] == [50, 100]
    never = [fold | {"no_answer_threshold": 99.0} for fold in calibration.folds]
    assert outputs.under(replace(calibration, folds=never)).measure()["score"] == 50


def test_groups_are_of_equal_size_and_equal_confidences_share_one():
    confidences, right = np.linspace(0.81, 0.89, 1000), np.arange(1000) % 10 >= 3 * (np.arange(1000) < 500)
    assert [rows for *_, rows in reliability(confidences, right)] == [100] * 10
    assert calibration_error(confidences, right) == pytest.approx(0.13, abs=0.001)
    assert calibration_error(np.full(100, 0.5), np.arange(100) < 50) == 0


@pytest.mark.parametrize("classes", [2, 4])
def test_a_map_mends_what_no_temperature_can(tmp_path, classes):
    """All margins are large. The smaller ones are guesses, and the others are right."""
    rng, rows = np.random.default_rng(0), 5000
    answers, margins = rng.integers(classes, size=rows), rng.uniform(6, 8, rows)
    labels = np.where(margins > 6.6, answers, rng.integers(classes, size=rows))
    logits = np.eye(classes)[answers] * margins[:, None] + rng.normal(size=(rows, classes)) / 50
    dev, test = labelled(tmp_path, labels, logits, 800)
    calibration, figures, _ = calibrate(dev, precision=0.95)
    served, tempered = test.under(calibration), test.under(Calibration(calibration.temperature))
    [(_, right, confidences), (_, _, unmapped)] = served.verdicts(), tempered.verdicts()
    assert calibration_error(unmapped, right) > 0.1 and calibration_error(confidences, right) < 0.03
    assert figures["calibration_error"]["after"] < 0.05

    given = served.task.answers(test.logits["test"], test.splits["test"])
    shares = np.array([list(answer["probabilities"].values()) for answer in given])
    assert shares.max(axis=1) == pytest.approx([answer["confidence"] for answer in given])
    assert (
        shares.sum(axis=1) == pytest.approx(1) and (shares.argsort() == test.logits["test"].argsort()).all()
    )
    sure, exported = np.array([answer["sure"] for answer in given]), decoding_of(served.task)
    assert right[sure].mean() > 0.94 and sure.mean() > 0.65
    assert ((unmapped >= exported["least_confidence"]) == sure).all()
    assert np.interp(unmapped, *np.transpose(exported["confidence_map"])) == pytest.approx(confidences)


def with_task(toy, **keys):
    toy.write_text(tomli_w.dumps(tomllib.loads(toy.read_text()) | {"task": [keys]}))
    return toy


def write_marks(path, rows, rng):
    """A text has the mark "x" more often than not if it holds that letter, and so on."""
    texts = [rng.sample("xyzabcdefghijklmn", 5) for _ in range(rows)]
    marks = [[mark for mark in "xyz" if mark in text and rng.random() < 0.6] for text in texts]
    lines = (
        json.dumps({"text": " ".join(text), "label": its}) for text, its in zip(texts, marks, strict=True)
    )
    path.write_text("\n".join(lines))
    return marks


@pytest.fixture(scope="module")
def marks(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("marks"), random.Random(0)
    settings = {"steps": 40, "optimizer": "adamw", "calibrate": True}
    files = {split: f"{split}.jsonl" for split in ("train", "dev", "test")}
    toy = with_task(write_experiment(folder, (), train=settings), name="marks", kind="multilabel", **files)
    truths = [write_marks(folder / f"{split}.jsonl", 200, rng) for split in ("train", "dev", "test")]
    train(toy, folder / "run")
    return folder, truths[-1]


def score_of_predict(run, file, truths):
    hot = MultiLabelBinarizer(classes=list("xyz")).fit_transform
    answers = hot([answer["prediction"] for answer in run.predict(file)])
    return 50 * sum(f1_score(hot(truths), answers, average=mean) for mean in ("micro", "macro"))


def test_every_command_gives_the_score_of_predicts_answers(marks, tmp_path, capsys, monkeypatch):
    folder, truths = marks
    run = api.load_run(folder / "run")
    dev, test = run.results["tasks"]["marks"], run.results["test"]["tasks"]["marks"]
    assert dev["chose_thresholds"] == 200 and "chose_thresholds" not in test
    assert test["score"] == pytest.approx(score_of_predict(run, folder / "test.jsonl", truths))
    assert run.evaluate(data=folder / "test.jsonl")["average"] == test["score"]
    assert run.evaluate()["tasks"]["marks"] == dev

    turned = tmp_path / "turned.jsonl"
    turned.write_text("\n".join(reversed((folder / "dev.jsonl").read_text().splitlines())))
    assert wcacl("evaluate", run.path, "--data", turned) == 0
    assert f" {dev['score']:.1f} " in (shown := capsys.readouterr().out) and "Cross-validated" in shown
    assert f">{dev['score']:.1f}<" in (run.path / "report.html").read_text()
    run.export(tmp_path / "stock")
    card = (tmp_path / "stock" / "README.md").read_text()
    assert f"`f1` {dev['metrics']['f1']:.4g}" in card and "cross-validated" in card

    monkeypatch.setattr(evaluation, "MOST_LOGITS", 1)  # so that only the gist is kept
    assert run.evaluate(data=turned)["average"] == pytest.approx(dev["score"])
    assert train(folder / "toy.toml", tmp_path / "again")["average"] == pytest.approx(dev["score"])


def test_the_stored_scores_follow_the_thresholds(marks, tmp_path):
    folder, truths = marks
    run = api.load_run(shutil.copytree(folder / "run", tmp_path / "run"))
    before = results(run.path)
    run.calibrate(undo=True)
    assert run.results == results(run.path) and run.results["average"] < before["average"] - 5
    assert run.results["average"] == run.evaluate()["average"]
    assert run.results["test"]["average"] == pytest.approx(
        score_of_predict(run, folder / "test.jsonl", truths)
    )
    run.calibrate()
    assert results(run.path) == before


def test_a_later_label_map_renames_the_thresholds_with_their_labels(marks, tmp_path):
    folder, names = shutil.copytree(marks[0] / "run", tmp_path / "run"), {"x": "y", "y": "z", "z": "new"}
    stored = FinishedRun(folder).folder.calibrations()["marks"]
    FinishedRun(folder).save_calibrations({"marks": stored | {"thresholds": {"x": 1e-6, "y": 0.999}}})
    renamed = FinishedRun(folder, ['task.marks.label_map={y="x", z="y", new="z"}'])
    [answer] = renamed.predict(None, ["a b c"])
    assert answer["prediction"] == ["y"]

    rows = map(json.loads, (marks[0] / "dev.jsonl").read_text().splitlines())
    calibrate_run(renamed, data=[row | {"label": [names[old] for old in row["label"]]} for row in rows])
    assert renamed.folder.calibrations()["marks"]["thresholds"] == pytest.approx(stored["thresholds"])


def test_thresholds_of_an_earlier_release_are_used_and_doubted(marks, tmp_path, caplog):
    run = api.load_run(shutil.copytree(marks[0] / "run", tmp_path / "run"))
    stored = {"thresholds": dict.fromkeys("xyz", 1e-6), "figures": {"sure": {"wanted": 0.6}}}
    (run.path / "calibration.json").write_text(json.dumps({"format": 1, "tasks": {"marks": stored}}))
    assert run.evaluate()["tasks"]["marks"]["classes"]["x"]["recall"] == 100 and "flatters" in caplog.text
    assert run.calibrate()["tasks"]["marks"]["precision"] == 0.6


@pytest.mark.parametrize(("tasks", "dev_rows"), [(("moods",), True), (("tones",), True), (("tones",), False)])
def test_an_update_keeps_sure(tmp_path, tasks, dev_rows):
    settings = {"steps": 20, "optimizer": "adamw"}
    first = write_experiment(tmp_path / "first", ("moods",), train=settings)
    second = write_experiment(tmp_path / "second", tasks, train=settings | {"steps": 4})
    rng = random.Random(1)
    rows = [(" ".join(rng.choices(["jkl", "mno"][n % 2], k=14)), ["sad", "glad"][n % 2]) for n in range(80)]
    for toy in first, second:
        (toy.parent / "moods-dev.csv").write_text("text,label\n" + "".join(f"{a},{b}\n" for a, b in rows))
    train(first, tmp_path / "old")
    api.load_run(tmp_path / "old").calibrate(precision=0.8)
    if not dev_rows:
        (first.parent / "moods-dev.csv").unlink()
    train(second, tmp_path / "new", f"model.encoder={tmp_path / 'old'}", "model.frozen=false")
    answers = api.load_run(tmp_path / "new").predict([text for text, _ in rows], "moods")
    assert np.mean([answer["sure"] for answer in answers]) == pytest.approx(float(dev_rows), abs=0.1)


def on_case(folder, file, **keys):
    return with_task(
        write_experiment(folder, (), train={"steps": 4}), name="case", train=str(CASES / file), **keys
    )


def test_a_rare_class_is_named_and_an_unknown_one_counts_as_mistakes(tmp_path, capsys):
    toy = on_case(tmp_path, "rare.csv", label="team")
    scores = train(toy, path := tmp_path / "run")["tasks"]["case"]
    assert "too few rows are scored to judge 'fraud'" in scores["warnings"][-1]
    assert scores["warnings"][-1] in capsys.readouterr().err

    assert (
        wcacl("evaluate", path, "--data", CASES / "new-class.csv", "--errors", tmp_path / "wrong.jsonl") == 0
    )
    assert "was not trained on 'exchange'" in capsys.readouterr().err
    assert (tmp_path / "wrong.jsonl").read_text().count('"truth": "exchange"') == 5
    run, rows = api.load_run(path), list(csv.DictReader((CASES / "new-class.csv").open()))
    right = [row["team"] == answer["prediction"] for row, answer in zip(rows, run.predict(rows), strict=True)]
    scores = run.evaluate(data=rows)["tasks"]["case"]
    assert scores["metrics"]["accuracy"] == pytest.approx(100 * np.mean(right))
    assert scores["classes"]["exchange"] == {"precision": 0, "recall": 0, "f1": 0, "examples": 5}
    with pytest.raises(api.InputError, match="'exchange' is not one that the task is trained on"):
        run.evaluate(data=[row for row in rows if row["team"] == "exchange"])


def test_an_unknown_label_among_several_is_missed(marks):
    run = api.load_run(marks[0] / "run")
    scores = run.evaluate(data=[{"text": "x 1", "label": ["x", "w"]}])["tasks"]["marks"]
    assert scores["classes"]["w"] == {"precision": 0, "recall": 0, "f1": 0, "examples": 1}


def test_an_unknown_entity_is_missed_and_changes_no_answer(tmp_path):
    (tmp_path / "a.conll").write_text("".join(f"in O\nP{n} B-LOC\nx I-LOC\n\n" for n in range(30)))
    task = {"name": "tags", "kind": "tagging", "train": "a.conll", "scheme": "bio"}
    run, found = api.load_run(quick_run(tmp_path, [task])), []
    for tags in ("O", "O"), ("B-PER", "I-PER"):
        (tmp_path / "new.conll").write_text("at O\nq B-LOC\nx I-LOC\nj {}\nk {}\n".format(*tags))
        found.append(run.evaluate(data=tmp_path / "new.conll")["tasks"]["tags"]["classes"])
    assert found[1] == found[0] | {"PER": {"precision": 0, "recall": 0, "f1": 0, "examples": 1}}


def test_of_many_classes_only_the_worst_are_named(tmp_path):
    labels = np.repeat(np.arange(77), np.where(np.arange(77) < 40, 12, 3))
    answers = np.where(labels < 6, 76, labels)
    names = [f"c{label:02}" for label in labels]
    dev, _ = labelled(tmp_path, names * 2, np.eye(77)[[*answers, *answers]], len(labels))
    missed, scarce = appraised(dev)["warnings"]
    assert "'c00' (recall 0)" in missed and "and 3 more" in missed
    assert "'c40' (3 row(s))" in scarce and "and 34 more" in scarce and len(missed + scarce) < 400


def test_the_rarer_class_is_the_positive_one_and_a_stored_run_keeps_its_own(tmp_path):
    toy = on_case(tmp_path, "rare-first.csv", metric="average_precision")
    train(toy, tmp_path / "run")
    with in_format(5), signal_after(2):
        assert wcacl("train", toy, "--out", tmp_path / "old") != 0
    train(toy, tmp_path / "old", resume=True)
    rows = [{"text": f"{n:b} {n} q", "label": ["ok", "unknown", "fraud"][n % 3]} for n in range(30)]
    for name, positive in ("run", "fraud"), ("old", "ok"):
        run = api.load_run(tmp_path / name)
        scores = [answer["probabilities"][positive] for answer in run.predict(rows)]
        expected = pytest.approx(
            100 * average_precision_score([r["label"] == positive for r in rows], scores)
        )
        assert run.evaluate(data=rows)["average"] == expected
    assert 'positive = "fraud"' in (tmp_path / "run" / "experiment.toml").read_text()
    assert planned(toy, "task.case.metric=f1").tasks[0].config.positive == "fraud"


@pytest.mark.parametrize(
    ("common", "rare", "positive"),
    [
        ("ham", "spam", "spam"),
        ("ok", "Fraud", "Fraud"),
        ("Yes", "No", "Yes"),
        ("y", "n", "y"),
        ("4", "0", "4"),
        ("toxic", "non-toxic", "toxic"),
        ("safe", "unsafe", "unsafe"),
        ("1", "0", None),
    ],
)
def test_names_overrule_counts_and_an_earlier_choice_overrules_both(tmp_path, common, rare, positive):
    task = load(tmp_path, table([common, common, rare]), table([rare, common, rare]).replace("\n0", "\nx"))
    assert with_positive(task, []).config.positive == positive
    earlier = TaskRecord(task.config.replace(positive=common), None, None)
    assert with_positive(task, [earlier]).config.positive == (positive and common)


def test_a_run_of_experts_is_scored_again_under_the_thresholds_of_its_own_blend(tmp_path, monkeypatch):
    toy = write_experiment(tmp_path, ("moods",), train={"steps": None}, meta={"steps": 1, "inner_steps": 1})
    settings = tomllib.loads(toy.read_text())
    toy.write_text(tomli_w.dumps(settings | {"task": [settings["task"][0] | {"name": n} for n in "ab"]}))
    before = train(toy, path := tmp_path / "run", command="experts")
    entry = {"thresholds": {"sad": 1e-9}, "figures": {"calibration_error": {}}, "warnings": []}
    monkeypatch.setattr("wcacl_fast.workflows.calibrate.calibrations", lambda *given: {"a": dict(entry)})
    api.load_run(path, blend="hard").calibrate("a")
    assert results(path) == before
    (run := api.load_run(path)).calibrate("a")
    assert run.results == results(path) and run.results["tasks"]["a"]["classes"]["sad"]["recall"] == 100
    assert run.results["average"] == api.load_run(path).evaluate()["average"]
    assert before["tasks"]["a"]["classes"]["sad"]["recall"] < 100


def test_a_scheme_that_forbids_the_training_tags_is_refused(tmp_path):
    (tmp_path / "a.conll").write_text("".join(f"in O\nP{n} B-LOC\n\n" for n in range(30)))
    toy = with_task(write_experiment(tmp_path, ()), name="tags", kind="tagging", train="a.conll")
    with pytest.raises(api.InputError, match=r"`scheme` is 'bioes'.*Set it to 'bio'"):
        planned(toy, "task.tags.scheme=bioes")
