"""The model of n-grams beside a head, and what the default recipe learns of cases that need it."""

import csv
import random
from collections import Counter
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import tomli_w
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from toy_run import assert_same_run, planned, signal_after, train, wcacl, write_experiment

from wcacl_fast import api
from wcacl_fast.fitting import ngrams as fitting
from wcacl_fast.plan import effort, encoders
from wcacl_fast.workflows.export.int8 import quantise
from wcacl_fast.workflows.export.probe import AsTrained
from wcacl_fast.workflows.finished_run import FinishedRun

CASES, TINY = Path(__file__).parents[1] / "cases", "google/bert_uncased_L-2_H-128_A-2"
BLENDED = {"fit_heads": True, "ngrams": True, "steps": 6}


def write_order(folder, label_of=lambda rng, first: first, **tables):
    """The label says whether "a b" or "b a" occurs, which a frozen toy encoder cannot tell."""
    toy, rng = write_experiment(folder, ("moods",), train=BLENDED, **tables), random.Random(0)
    for split in ("train", "dev"):
        rows = []
        for _ in range(150):
            words, pair = rng.choices("cdefghijklmn", k=rng.randint(4, 12)), rng.choice(["a b", "b a"])
            words.insert(rng.randrange(len(words)), pair)
            rows.append(f"{' '.join(words)},{label_of(rng, int(pair == 'a b'))}\n")
        (folder / f"moods-{split}.csv").write_text("text,label\n" + "".join(rows))
    return toy


def ngrams_of(run):
    return next(iter(FinishedRun(run).base.heads.values())).ngrams


def test_its_terms_are_those_of_scikit_learn(tmp_path):
    rows = planned(write_order(tmp_path)).tasks[0].train
    sequences = [part.tolist() for part in np.split(rows.tokens, rows.offsets[1:-1])]
    stock = TfidfVectorizer(analyzer=lambda ids: [*zip(ids), *pairwise(ids)], sublinear_tf=True)
    expected = stock.fit_transform(sequences)
    with pytest.MonkeyPatch.context() as changes:  # so many buckets that no two terms share one
        changes.setattr(fitting, "_BUCKETS_A_TOKEN", 1000)
        ours = fitting._matrix(rows, fitting._rarity(rows, 2))
    np.testing.assert_allclose((ours @ ours.T).toarray(), (expected @ expected.T).toarray(), atol=1e-5)


@pytest.mark.parametrize("kind", ["classification", "multilabel", "regression"])
def test_they_learn_what_the_head_cannot_and_are_served(tmp_path, kind):
    toy, keys = write_order(tmp_path), [f"task.moods.kind={kind}"]
    alone = train(toy, tmp_path / "alone", *keys, "train.ngrams=false")["average"]
    blended = train(toy, tmp_path / "run", *keys)["average"]
    assert alone < 70 and blended > 80
    assert api.load_run(tmp_path / "run").evaluate()["average"] == pytest.approx(blended)


def test_they_are_left_out_for_coin_flips(tmp_path):
    train(write_order(tmp_path, lambda rng, _: rng.choice("ab")), tmp_path / "run")
    assert ngrams_of(tmp_path / "run") is None


def test_one_graph_holds_them_and_a_stock_model_is_refused(tmp_path, capsys):
    train(write_order(tmp_path), tmp_path / "run", "task.moods.windows=3", "task.moods.max_length=8")
    assert wcacl("export", tmp_path / "run", "--format", "onnx", "--out", tmp_path / "run.onnx") == 0
    run = FinishedRun(tmp_path / "run")
    task = run.task(None)
    rows = planned(tmp_path / "run/experiment.toml").tasks[0].dev["dev"]
    exported = AsTrained(tmp_path / "run.onnx").logits(rows, task)
    np.testing.assert_allclose(exported, run.model.logits(rows, task), atol=1e-4)
    quantise(tmp_path / "run.onnx", tmp_path / "int8.onnx")  # which rounds their table too
    np.testing.assert_allclose(AsTrained(tmp_path / "int8.onnx").logits(rows, task), exported, atol=0.1)
    assert (tmp_path / "int8.onnx").stat().st_size < (tmp_path / "run.onnx").stat().st_size
    assert wcacl("export", tmp_path / "run", "--out", tmp_path / "stock") == 2
    assert 'pooling = "first"' in capsys.readouterr().err


def test_first_pooling_leaves_them_out(tmp_path):
    toy = write_experiment(tmp_path, ("moods",), train={"recipe": None})
    assert (
        planned(toy).settings.train.ngrams and not planned(toy, "model.pooling=first").settings.train.ngrams
    )


def test_they_outlast_a_stop_and_a_task_that_is_added(tmp_path):
    toy = write_order(tmp_path)
    train(toy, tmp_path / "whole")
    with signal_after(3):
        assert wcacl("train", toy, "--out", tmp_path / "cut") == 143
    train(toy, tmp_path / "cut", resume=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert not (tmp_path / "cut/parts").exists()
    later = write_experiment(tmp_path / "later", ("tones",), model={"frozen": True}, train={"steps": 1})
    train(later, tmp_path / "added", f"model.encoder={tmp_path / 'whole'}")
    torch.testing.assert_close(ngrams_of(tmp_path / "added"), ngrams_of(tmp_path / "whole"), rtol=0, atol=0)


def answers_with_nothing_set(folder, case, encoder=TINY, **task):
    experiment = {
        "model": {"encoder": encoder},
        "task": [{"name": case, "train": str(CASES / f"{case}.csv"), **task}],
    }
    (folder / "case.toml").write_text(tomli_w.dumps(experiment))
    with patch.object(effort, "FOLDS", 2):  # more would take longer, and ship the same model
        train(folder / "case.toml", folder / "run")
    rows = list(csv.DictReader((CASES / f"{case}-new.csv").read_text().splitlines()))
    answers = api.load_run(folder / "run").predict([row["text"] for row in rows])
    return [(row[task["label"]], answer["prediction"]) for row, answer in zip(rows, answers, strict=True)]


def test_forty_labels_that_are_named_in_their_texts_are_learnt(tmp_path):
    pairs = answers_with_nothing_set(tmp_path, "tags", kind="multilabel", label="tags")
    assert np.mean([set(truth.split(", ")) == set(answer) for truth, answer in pairs]) > 0.95


def test_a_class_with_three_rows_in_a_hundred_is_found(tmp_path):
    pairs = answers_with_nothing_set(tmp_path, "rare", encoders.SMALL_ENGLISH, label="team")
    rare = Counter(row["team"] for row in csv.DictReader((CASES / "rare.csv").read_text().splitlines()))
    assert np.mean([truth == answer for truth, answer in pairs if truth == rare.most_common()[-1][0]]) >= 0.74


def test_a_ticket_is_understood_with_all_of_its_text_in_either_column(tmp_path):
    texts, teams = zip(*list(csv.reader((CASES / "teams.csv").read_text().splitlines()))[1:], strict=True)
    halves = [map(" ".join, np.array_split(text.split(), 2)) for text in texts[:400]]
    with (tmp_path / "tickets.csv").open("w") as file:
        tickets = ([*parts, team] for parts, team in zip(halves, teams, strict=False))
        csv.writer(file).writerows([["subject", "description", "team"], *tickets])
    assert wcacl("init", tmp_path / "tickets.csv", "--out", tmp_path / "case.toml") == 0
    with patch.multiple(effort, FOLDS=2, _FOR_OTHERS=(0, 4)):
        train(tmp_path / "case.toml", tmp_path / "run", f"model.encoder={TINY}")
    run, new = api.load_run(tmp_path / "run"), texts[-100:]
    in_subject = [answer["prediction"] for answer in run.predict([(text, "") for text in new])]
    assert in_subject == [answer["prediction"] for answer in run.predict([("", text) for text in new])]
    assert np.mean(np.array(in_subject) == teams[-100:]) > 0.9
