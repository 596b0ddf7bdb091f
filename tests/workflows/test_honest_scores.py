"""Coin-flip labels score at chance, however the rows are arranged and whatever happens to the file."""

import json
import random

import pytest
import tomli_w
from toy_run import in_format, signal_after, train, wcacl, write_encoder

from wcacl_fast import api

WORDS = [a + b for a in "abcdefghijklmnop" for b in "abcdefghijklmnop"]
CHANCE = 75  # at most, on some fifty coins. A model that has seen the rows gets them all


def coins(count):
    rng = random.Random(0)
    return [(" ".join(rng.sample(WORDS, 3)), rng.choice(["heads", "tails"])) for _ in range(count)]


def experiment(folder, files, *tasks, steps=300, lr=5e-3):
    for name, (header, rows) in files.items():
        (folder / name).write_text("\n".join(",".join(row) for row in [header, *rows]))
    encoder = str(write_encoder(folder / "encoder", hidden_size=64, intermediate_size=128))
    settings = {"steps": steps, "batch_size": 32, "accumulation": 2, "optimizer": "adamw", "lr": lr}
    tables = {
        "model": {"encoder": encoder, "dropout": 0.0, "pooling": "mean"},
        "train": settings | {"recipe": "paper", "eval_every": 0, "precision": "fp32"},
        "sampler": {"strategy": "uniform"},
        "task": [{"name": f"t{number}", "train": "a.csv"} | task for number, task in enumerate(tasks)],
    }
    (folder / "coins.toml").write_text(tomli_w.dumps(tables))
    return folder / "coins.toml"


ROWS, HEADER = coins(533), ("text", "label")
# A shared head carries what one task has seen to the other, which two heads on so small an encoder hardly do.
ARRANGEMENTS = {
    "two columns": (
        {"a.csv": ((*HEADER, "again"), [(*row, row[1] * (row != ROWS[0])) for row in ROWS])},
        {},
        {"label": "again", "head": "t0"},
    ),
    "two files": (
        {"a.csv": (HEADER, ROWS), "b.csv": (HEADER, ROWS[::-1])},
        {},
        {"train": "b.csv", "head": "t0"},
    ),
    "duplicates": ({"a.csv": (HEADER, ROWS + [(text.upper(), label) for text, label in ROWS])}, {}),
    "groups": (
        {
            "a.csv": (
                (*HEADER, "who"),
                [(f"{text} {end}", label, text) for text, label in ROWS for end in "xyz"],
            )
        },
        {"split_by": "who"},
    ),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_coins_score_at_chance_where_they_once_scored_high(tmp_path, arrangement):
    toy = experiment(
        tmp_path, *ARRANGEMENTS[arrangement], steps=600, lr=2e-3
    )  # enough to learn rows by heart
    assert max(task["score"] for task in train(toy, tmp_path / "new")["tasks"].values()) < CHANCE
    with in_format(1):
        assert train(toy, tmp_path / "old")["average"] > CHANCE


def test_a_run_finds_its_rows_in_a_file_that_has_changed(tmp_path, caplog):
    files = {"a.csv": (HEADER, ROWS)}
    score = train(experiment(tmp_path, files, {}), tmp_path / "run")["tasks"]["t0"]
    assert score["score"] < CHANCE

    def scored(rows):
        (tmp_path / "a.csv").write_text("\n".join(",".join(row) for row in [HEADER, *rows]))
        return api.load_run(tmp_path / "run").evaluate()["tasks"]["t0"]

    assert scored([("new", "heads"), *reversed(ROWS)])["metrics"] == score["metrics"]
    assert "no longer" not in caplog.text
    half = scored(ROWS[::2])
    assert f"no longer has {53 - half['examples']} of the 53 inputs" in caplog.text
    with pytest.raises(api.InputError, match="no longer has any of the rows"):
        scored([("new", "heads"), ("newer", "tails")])


@pytest.fixture(scope="module")
def memorised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memorised")
    return folder / "run", train(experiment(folder, {"a.csv": (HEADER, ROWS)}, {}), folder / "run")


def going_on(run, folder, rows, *tasks, **options):
    toy = experiment(folder, {"a.csv": ((*HEADER, "who"), [(*row, row[0]) for row in rows])}, *tasks, steps=4)
    return train(toy, folder / "run", f"model.encoder={run}", "train.lr=1e-5", **options)["tasks"]


NEW_ROWS = [(f"{text} new", label) for text, label in ROWS]
SEQUELS = {
    "a row less": (ROWS[1:], {}),
    "another order": (ROWS[::-1], {}),
    "a new task first": (ROWS[::-1], {"name": "new", "head": "t0"}, {"name": "t0"}),
    "only a new task": (ROWS[::-1], {"name": "new", "head": "t0"}),
}


@pytest.mark.parametrize("sequel", SEQUELS)
def test_a_run_from_a_run_holds_out_what_that_one_has_not_seen(tmp_path, memorised, caplog, sequel):
    for task in going_on(memorised[0], tmp_path, *SEQUELS[sequel]).values():
        assert task["score"] < CHANCE and task["examples"] >= 52
    assert "flatter" not in caplog.text


def test_a_tenth_of_the_rows_added_since_the_earlier_run_is_held_out(tmp_path, memorised):
    assert going_on(memorised[0], tmp_path, ROWS + NEW_ROWS, {})["t0"]["examples"] == 53 + 53


@pytest.mark.parametrize(
    ("rows", "task"),
    [(ROWS, {"split_by": "who"}), (ROWS[:300] + NEW_ROWS[:200], {})],
    ids=["other groups", "some of its rows"],
)
def test_no_new_tenth_has_rows_that_the_earlier_run_has_seen(tmp_path, memorised, caplog, rows, task):
    scored = going_on(memorised[0], tmp_path, rows, task)["t0"]
    assert scored["score"] < CHANCE and scored["examples"] >= 40 and "flatter" not in caplog.text


def test_a_run_from_a_run_that_an_old_release_began_keeps_its_tenth(tmp_path, caplog):
    with in_format(3):
        train(experiment(tmp_path, {"a.csv": (HEADER, ROWS)}, {}), tmp_path / "first")
        old = going_on(tmp_path / "first", tmp_path, ROWS[::-1], {})
    caplog.clear()
    assert going_on(tmp_path / "first", tmp_path, ROWS[::-1], {}, resume=True) == old
    assert old["t0"]["score"] > CHANCE and "may have trained on" in caplog.text


def test_a_run_of_the_first_release_keeps_its_split_and_says_what_is_wrong(tmp_path, caplog):
    toy = experiment(tmp_path, *ARRANGEMENTS["two files"], steps=4)
    with in_format(1):
        whole = train(toy, tmp_path / "whole")
        with signal_after(2):
            assert wcacl("train", toy, "--out", tmp_path / "old") == 143
    caplog.clear()
    assert train(toy, tmp_path / "old", resume=True)["tasks"] == whole["tasks"]
    assert "held-out rows are training rows of 't1'" in caplog.text
    caplog.clear()
    assert api.load_run(tmp_path / "old").evaluate("t0")["average"] == whole["tasks"]["t0"]["score"]
    assert "held-out rows are training rows of 't1'" in caplog.text and "have changed" not in caplog.text
    (tmp_path / "a.csv").write_text("\n".join(",".join(row) for row in [HEADER, *ROWS[1:]]))
    api.load_run(tmp_path / "old").evaluate("t0")
    assert "did not record which rows it held out, and its data or settings have changed" in caplog.text


def test_check_warns_of_a_dev_file_that_another_task_trains_on(tmp_path, capsys):
    files = {
        name: (HEADER, ROWS[start : start + 50])
        for name, start in [("a.csv", 0), ("b.csv", 50), ("c.csv", 95)]
    }
    toy = experiment(tmp_path, files, {"dev": "c.csv"}, {"train": "b.csv", "dev": "a.csv"})
    assert wcacl("check", toy, "--json") == 0
    first, second = json.loads(capsys.readouterr().out)["warnings"]
    assert "training score" in first and "5 of 50 dev rows are training rows of 't1'" in second
