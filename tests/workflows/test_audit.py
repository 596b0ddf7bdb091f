"""`wcacl audit` finds the labels that were spoilt, and judges no row by a model that has seen it."""

import json
import random
from unittest.mock import patch

import pandas as pd
import pytest
import tomli_w
from toy_data import write
from toy_run import train, wcacl, write_encoder

from wcacl_fast import api
from wcacl_fast.fitting import auditing, heads, linear
from wcacl_fast.fitting.frozen import FrozenEncoder
from wcacl_fast.inference.network import NetworkModel
from wcacl_fast.plan import effort

COLOURS = {"x": "red", "y": "green", "z": "blue"}
KINDS = {
    "colour": {},
    "marks": {"kind": "multilabel"},
    "count": {"kind": "regression"},
    "tags": {"kind": "tagging", "text": "words"},
}


def clean_rows(count, seed=0):
    """No two have the same text."""
    rng, rows = random.Random(seed), {}
    while len(rows) < count:
        mark, ones = rng.choice("xyz"), rng.randint(0, 3)
        words = [mark, mark, *"1" * ones, *"0" * (3 - ones), *rng.choices("abcdef", k=3)]
        rows[text] = {
            "text": (text := " ".join(words)),
            "words": words,
            "colour": COLOURS[mark],
            "marks": [mark, *["many"] * (ones > 1)],
            "count": 100 * ones + rng.randint(-20, 20),
            "tags": ["B-MARK", "B-MARK", *"O" * 6],
        }
    return [{"id": number} | row for number, row in enumerate(rows.values())]


def spoilt(row):
    return row | {
        "colour": "red" if row["colour"] == "blue" else "blue",
        "marks": row["marks"][1:],
        "count": row["count"] + (250 if row["count"] < 150 else -250),
        "tags": ["O", *row["tags"][1:]],
    }


CLEAN = clean_rows(120)
# Rows that are alike and spoilt alike would vouch for each other.
SPOILT = list({row["text"][:9]: row["id"] for row in CLEAN}.values())[:6]
ROWS = [spoilt(row) if row["id"] in SPOILT else row for row in CLEAN]


@pytest.fixture(scope="module", autouse=True)
def quickly():
    with patch.object(effort, "FOLDS", 3), patch.multiple(linear, _ITERATIONS=10, _PENALTIES=[0.1]):
        yield


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"), num_hidden_layers=1)


def lines_at(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def written(folder, encoder, rows=ROWS, names=("colour",), task=(), **train):
    path = lines_at(folder / "rows.jsonl", rows)
    tables = {
        "model": {"encoder": str(encoder), "pooling": "mean"},
        "train": {"precision": "fp32"} | train,
        "task": [{"name": name, "train": path, "label": name} | KINDS[name] | dict(task) for name in names],
    }
    (folder / "it.toml").write_text(tomli_w.dumps(tables))
    return folder / "it.toml"


def audited(experiment, **options):
    return api.audit(api.load_experiment(experiment), **options)


@pytest.mark.parametrize("name", KINDS)
def test_spoilt_labels_come_first_with_the_right_answer(tmp_path, encoder, name):
    rows = audited(written(tmp_path, encoder, names=[name]), copy="id")
    assert len(rows) < 20 and {row["id"] for row in rows[: len(SPOILT)]} == set(SPOILT)
    for row in rows[: len(SPOILT)]:
        right = CLEAN[row["id"]]
        assert (row["task"], row["place"], row["text"]) == (name, f"line {row['id'] + 1}", right["text"])
        if name == "count":
            assert abs(row["answer"] - right["count"]) < 70 and row["error"] == row["answer"] - row["truth"]
        elif name == "tags":
            assert [entity["start"] for entity in row["answer"]] == [0, 2] and len(row["truth"]) == 1
        else:
            assert sorted(row["answer"]) == sorted(right[name]) and row["truth"] == ROWS[row["id"]][name]


@pytest.mark.parametrize("fine_tune", [False, True])
def test_coin_flips_are_disputed_half_of_the_time(tmp_path, encoder, fine_tune):
    """Each text comes twice, so a model that had seen a row or its copy would agree with it."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=9)) for _ in range(100)]
    rows = [{"text": text, "colour": rng.choice(["red", "blue"])} for text in texts]
    rows += [row | {"text": row["text"].upper() + "!"} for row in rows]
    experiment = written(tmp_path, encoder, rows, steps=10, lr=1e-2)
    assert 70 < len(audited(experiment, fine_tune=fine_tune)) < 130


def test_every_row_is_judged_also_those_that_training_sets_aside(tmp_path, encoder):
    dev = lines_at(tmp_path / "dev.jsonl", [*CLEAN[:10], *clean_rows(5, seed=1)])
    rows = audited(written(tmp_path, encoder, task={"dev": dev, "max_rows": 60}), copy="id", all_rows=True)
    assert sorted(row["id"] for row in rows) == list(range(120))
    assert {row["id"] for row in rows[: len(SPOILT)]} == set(SPOILT)


def test_many_rows_are_encoded_once_and_not_kept(tmp_path, encoder):
    rows = [spoilt(row) if row["id"] in SPOILT else row for row in clean_rows(400)]
    with (
        patch.object(effort, "FEW_ROWS", 50),
        patch.object(heads, "_MOST_ROWS_WITHOUT_STEPS", 60),
        patch.object(auditing, "_TOKENS_A_PART", 300),
        patch.object(
            NetworkModel, "head_logits", autospec=True, side_effect=NetworkModel.head_logits
        ) as asked,
        patch.object(FrozenEncoder, "fit", autospec=True, side_effect=FrozenEncoder.fit) as fitted,
    ):
        found = audited(written(tmp_path, encoder, rows), copy="id", all_rows=True)
    assert len(found) == 400 and {row["id"] for row in found[: len(SPOILT)]} == set(SPOILT)
    assert 400 <= sum(call.args[1].n_rows for call in asked.call_args_list) <= 400 + len(COLOURS)
    assert len(fitted.call_args.args[0]._known) <= 3 * 60 + len(COLOURS)


def test_equal_texts_with_different_labels_are_listed_with_each_other(tmp_path, encoder, capsys):
    louder = {"text": CLEAN[0]["text"].upper(), "words": [word.upper() for word in CLEAN[0]["words"]]}
    rows = [*CLEAN, CLEAN[0] | louder | {"id": "=120"}, spoilt(CLEAN[0]) | {"id": "=121"}, CLEAN[1]]
    experiment, out = written(tmp_path, encoder, rows, ["colour", "tags"]), tmp_path / "doubts.csv"
    assert wcacl("audit", experiment, "--out", out, "--copy", "id", "--json") == 0
    printed, table = json.loads(capsys.readouterr().out), pd.read_csv(out, dtype=str)
    assert printed["tasks"]["tags"] == {"rows": 123, "disputed": 1, "conflicting": 3}
    assert printed["rows"] == len(table) == 6 and list(table["id"][:2]) == ["'=121"] * 2
    assert set(zip(table["place"], table["conflicts"], strict=True)) == {
        ("line 1", "line 122"),
        ("line 121", "line 122"),
        ("line 122", "line 1"),
    }


def test_rows_in_memory_are_audited(encoder):
    experiment = api.Experiment(
        model=api.ModelConfig(encoder=str(encoder), pooling="mean"),
        train=api.TrainConfig(minutes=5),
        task=[api.TaskConfig(name="colour", train=api.IN_MEMORY, label="colour")],
    )
    rows = api.audit(experiment, data=pd.DataFrame(ROWS), copy=["id"])
    assert {row["id"] for row in rows[: len(SPOILT)]} == set(SPOILT)


def test_a_head_that_cannot_be_solved_is_trained(tmp_path, encoder, capsys):
    pair = {"text": ["text", "id"], "head_type": "linear"}
    experiment = written(tmp_path, encoder, task=pair, steps=45, lr=1e-2)
    assert len({int(row["id"]) for row in audited(experiment)[:6]} & {*SPOILT}) >= 5
    assert wcacl("audit", experiment, "--out", tmp_path / "x.csv", "--set", "train.steps=0") == 2
    assert "has to be trained" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "rows.jsonl"], "would overwrite"),
        (["--out", "doubts.parquet"], "cannot be written"),
        (["--task", "color"], "has no task 'color'"),
        (["--copy", "ticket"], "'ticket'"),
        (["--set", "task.colour.kind=qa"], "cannot be audited"),
    ],
)
def test_a_mistake_is_refused_before_the_work(tmp_path, encoder, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    experiment, before = written(tmp_path, encoder), {*tmp_path.iterdir()}
    with patch("wcacl_fast.workflows.audit.examine", side_effect=AssertionError):
        assert wcacl("audit", experiment, "--out", "doubts.csv", *flags) == 2
    assert message in capsys.readouterr().err and {*tmp_path.iterdir()} == before


def test_one_text_is_too_few(tmp_path, encoder, capsys):
    path = write(tmp_path / "same.csv", [{"text": "a", "colour": colour} for colour in ("red", "blue") * 5])
    experiment = written(tmp_path, encoder, task={"train": path, "dev": "rows.jsonl"}, rows=ROWS[3:4])
    assert wcacl("audit", experiment, "--out", tmp_path / "doubts.csv") == 2
    assert "too few different rows" in capsys.readouterr().err


def test_a_run_that_has_learnt_the_labels_does_not_judge_them(tmp_path, encoder, capsys):
    train(experiment := written(tmp_path, encoder, steps=1), tmp_path / "run")
    flags = "--out", tmp_path / "doubts.csv", "--set", f"model.encoder={tmp_path / 'run'}"
    assert wcacl("audit", experiment, *flags) == 2
    assert "would only repeat their labels" in capsys.readouterr().err
