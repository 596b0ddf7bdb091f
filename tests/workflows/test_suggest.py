"""`wcacl suggest` picks rows that are uncertain, unlike each other and new, and holds few at a time."""

import json
import random
import weakref
from itertools import islice
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import tomli_w
from toy_data import write
from toy_kinds import quick_run, write_tasks
from toy_run import train, wcacl, write_encoder

from wcacl_fast import api
from wcacl_fast.scoring.coverage import by_coverage, by_rare_labels
from wcacl_fast.workflows import suggest

_rng = random.Random(0)


def texts(alphabet, count):
    """They are long enough to have near copies."""
    return [" ".join("".join(_rng.choices(alphabet, k=4)) for _ in range(8)) for _ in range(count)]


TRAIN = [{"text": text, "team": team} for team in ("abc", "def") for text in texts(team, 30)]
DEV = [{"text": text, "team": team} for team in ("abc", "def") for text in texts(team, 3)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suggest")
    files = {"train": write(folder / "train.csv", TRAIN), "dev": write(folder / "dev.csv", DEV)}
    tables = {
        "model": {"encoder": str(write_encoder(folder / "encoder", num_hidden_layers=1)), "pooling": "mean"},
        "train": {"steps": 0, "fit_heads": True, "precision": "fp32"},
        "task": [{"name": "team", "label": "team", **files}],
    }
    (folder / "it.toml").write_text(tomli_w.dumps(tables))
    train(folder / "it.toml", folder / "run")
    return api.load_run(folder / "run")


def picked(run, pool, rows):
    return [row["text"] for row in run.suggest(pool, rows)]


def test_it_picks_one_of_each_kind_of_row_that_it_is_unsure_of(run):
    unknown = {"klm": 60, "stu": 10, "123": 10}
    pool = [
        *texts("abc", 100),
        *texts("def", 100),
        *(t for kind in unknown for t in texts(kind, unknown[kind])),
    ]
    assert {kind for text in picked(run, pool, 3) for kind in unknown if text[0] in kind} == set(unknown)


def test_weight_decides_between_rows_that_cover_as_much():
    vectors, nothing = np.eye(4, dtype=np.float32), np.zeros((0, 4), dtype=np.float32)
    assert list(by_coverage(vectors, np.array([0.1, 0.9, 0.5, 0.2]), nothing)) == [1, 2, 3, 0]
    assert next(by_coverage(vectors, np.array([0.1, 0.9, 0.5, 0.2]), vectors[1:2])) == 2


def test_the_lazy_search_finds_what_the_full_one_does():
    rng = np.random.default_rng(0)
    vectors, weights = rng.normal(size=(100, 5)), rng.random(100)
    units = vectors - vectors.mean(axis=0)
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    likeness, order = np.maximum(units @ units.T, 0) ** 2, []
    for _ in range(20):
        order.append(int((np.maximum(likeness, likeness[order].max(axis=0, initial=0)) @ weights).argmax()))
    assert list(islice(by_coverage(vectors, weights, vectors[:0]), 20)) == order


def test_labelled_rows_and_near_copies_are_never_picked(run, caplog):
    fresh, known = texts("klmnop", 5), [row["text"] for row in TRAIN + DEV]
    pool = [*known, *(f"Re: {text.upper()}!" for text in known), *(f"x{text[1:]}" for text in known), "", " "]
    pool += [*fresh, *fresh, *(f"{text[:-1]}x" for text in fresh)]
    assert sorted(text[:-1] for text in picked(run, pool, 20)) == sorted(text[:-1] for text in fresh)
    assert "Only 5 row(s)" in caplog.text


def test_nor_are_near_copies_that_are_many_enough_to_pass_for_a_template(run):
    assert picked(run, [f"{TRAIN[0]['text']} sent from phone {number}" for number in range(40)], 2) == []


def test_the_run_knows_its_rows_when_their_file_is_gone(run, caplog):
    file, fresh = run.path.parent / "train.csv", texts("klm", 1)
    moved = file.rename(file.with_suffix(".old"))
    try:
        assert picked(run, [row["text"] for row in TRAIN] + fresh, 5) == fresh
    finally:
        moved.rename(file)
    assert "near copies may be picked" in caplog.text


def test_a_stream_is_read_once_and_few_of_its_rows_are_held(run):
    class Ticket:
        """A copied value, which lives as long as its row is held."""

    held, most, last = weakref.WeakSet(), 0, texts("klm", 30)

    def stream():
        nonlocal most
        for text in [*texts("abc", 5000), *last]:
            held.add(ticket := Ticket())
            most = max(most, len(held))
            yield {"text": text, "id": ticket}

    with patch.object(suggest, "_SHORTLIST", 50):
        rows = run.suggest(stream(), 2, copy="id")
    assert rows[0]["text"] in last and rows[0]["place"] == f"row {5001 + last.index(rows[0]['text'])}"
    assert most < 2500  # two chunks, and the shortlist


def test_the_file_can_be_labelled_and_trained_on(run, tmp_path, capsys):
    pool = [{"id": f"=T{number}", "text": text} for number, text in enumerate(texts("abcdef", 40))]
    path, out = write(tmp_path / "pool.csv", pool), tmp_path / "next.csv"
    assert wcacl("suggest", run.path, path, "--rows", 8, "--out", out, "--copy", "id", "--json") == 0
    assert json.loads(capsys.readouterr().out) == {"rows": 8, "out": str(out)}
    table = pd.read_csv(out)
    assert list(table) == ["id", "text", "team", "prediction", "uncertainty", "place"]
    assert table["team"].isna().all() and table["uncertainty"].between(0, 0.5).all()
    assert [pool[int(ticket.removeprefix("'=T"))]["text"] for ticket in table["id"]] == list(table["text"])
    assert list(table["text"]) == picked(run, path, 8)

    table.assign(team=table["prediction"]).to_csv(out, index=False)
    files = json.dumps([str(run.path.parent / "train.csv"), str(out)])
    train(run.path.parent / "it.toml", tmp_path / "again", f"task.team.train={files}")
    assert len(picked(api.load_run(run.path, [f"task.team.train={files}"]), path, 40)) == 32
    assert set(picked(api.load_run(tmp_path / "again"), path, 40)) == {r["text"] for r in pool} - {
        *table["text"]
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rows", 0], "Ask for 1 to 10,000"),
        (["--rows", 10_001], "Ask for 1 to 10,000"),
        (["--out", "pool.csv"], "would overwrite"),
        (["--copy", "ticket"], "'ticket'"),
    ],
)
def test_mistakes_are_refused(run, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "pool.csv", DEV)
    assert wcacl("suggest", run.path, "pool.csv", "--rows", 1, "--out", "next.csv", *flags) == 2
    assert message in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["pool.csv"]


def test_rows_of_the_rarest_label_are_picked_until_it_has_caught_up():
    common, rare, both, neither = [9.0, -9.0], [-9.0, 9.0], [9.0, 9.0], [-np.inf, -9.0]
    rows, labelled = np.array([neither, common, rare, rare, rare, both]), np.array([common, common])
    picks = [rows[row].tolist() for row in by_rare_labels(rows, labelled)]
    assert picks[:3] == [both, rare, rare] and picks[-1] == neither and len(picks) == len(rows)
    assert next(by_rare_labels(np.array([common, common, rare, common]), labelled[:0])) == 2


def test_with_several_labels_it_picks_rows_of_the_one_that_lacks_examples(tmp_path):
    rows = [
        {"text": text, "about": kind} for kind, n in {"abc": 60, "xyz": 8}.items() for text in texts(kind, n)
    ]
    task = api.TaskConfig(
        name="about", kind="multilabel", label="about", train=str(write(tmp_path / "t.csv", rows))
    )
    model = api.ModelConfig(
        encoder=str(write_encoder(tmp_path / "encoder", num_hidden_layers=1)), pooling="mean"
    )
    settings = api.TrainConfig(steps=0, fit_heads=True, precision="fp32")
    run = api.train(api.Experiment(model=model, train=settings, task=[task]), tmp_path / "run")
    chosen = picked(run, [*texts("abc", 50), *texts("klm", 20), *texts("xyz", 10)], 8)
    assert len(chosen) == 8 and all(text[0] in "xyz" for text in chosen)


def test_every_kind_but_questions(tmp_path):
    run = api.load_run(quick_run(tmp_path, write_tasks(tmp_path)))
    pool = [{"text": " ".join(words), "words": list(words)} for words in ("klm", "nop", "qrs", "tuv")]
    for kind in ("classification", "regression", "multilabel", "tagging", "ranking"):
        column = "words" if kind == "tagging" else "text"
        first, second = run.suggest(pool, 2, kind)
        assert first[column] == pool[int(first["place"][-1]) - 1][column] != second[column]
        assert first[kind] is None and (first["uncertainty"] is None) == (kind == "regression")
        assert run.suggest(tmp_path / "rows.jsonl", 2, kind) == []
    with pytest.raises(api.InputError, match="question answering"):
        run.suggest(tmp_path / "qa.json", 2, "qa")
