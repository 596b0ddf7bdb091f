"""The rows, the peers and the logs of `bench.quality` and `bench.recipe`. Nothing here judges a speed."""

import itertools
import json
import random
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
from toy_run import write_encoder

from bench import harness, learners, quality, recipe
from bench.suites import Suite
from wcacl_fast.api import TaskConfig
from wcacl_fast.engine import allocator


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(write_encoder(tmp_path_factory.mktemp("encoder")))


@pytest.fixture(autouse=True)
def _as_for_a_tiny_encoder(monkeypatch):
    monkeypatch.setattr(allocator, "own_the_process", lambda: None)
    monkeypatch.setattr(quality, "MAX_LENGTH", 64)


def records(task, split):
    return [json.loads(line) for line in Path(getattr(task, split)).read_text().splitlines()]


def test_a_seed_draws_the_training_rows_and_queries_stay_whole(real_data, tmp_path):
    first, second = (Suite.named("both-100").write(real_data, tmp_path / str(s), s, False) for s in (0, 1))
    assert len(first) == 15
    for one, other in zip(first, second, strict=True):
        assert records(one, "dev") == records(other, "dev")
        assert records(one, "train") != records(other, "train")
        assert one.group or len(records(one, "train")) == 100
    rows = records(first[-1], "train")
    assert {row["group"] for row in rows} == {row["group"] for row in rows if row["label"] == "1"}


def test_tuning_reads_no_dev_file_and_trains_none_of_its_dev_rows(real_data, tmp_path):
    shutil.copytree(real_data / "glue", tmp_path / "glue", ignore=shutil.ignore_patterns("dev*", "test*"))
    (rte,) = [task for task in Suite.named("glue").write(tmp_path, tmp_path, 3, True) if task.name == "RTE"]
    train, dev = ({json.dumps(row) for row in records(rte, split)} for split in ("train", "dev"))
    assert len(train) > len(dev) > 0 and not train & dev


def toy_tasks(folder, coins):
    """Of texts of unequal length, so that answers which came back in another order would be wrong."""
    rng, tasks = random.Random(0), []
    for name, kind, texts in (
        ("one", "classification", 1),
        ("two", "classification", 2),
        ("sum", "regression", 1),
    ):
        paths = {split: folder / f"{name}-{split}.jsonl" for split in ("train", "dev")}
        for path in paths.values():
            rows = []
            for _ in range(200):
                label = rng.randrange(2)
                cells = [
                    " ".join(rng.choices(["ab cd", "ef gh"][label].split(), k=rng.randint(2, 6)))
                ] * texts
                rows.append(
                    dict(
                        zip(("first", "second"), cells, strict=False),
                        label=rng.randrange(2) if coins else label,
                    )
                )
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        files = {split: str(path) for split, path in paths.items()}
        metric = "pearson" if kind == "regression" else "matthews"
        tasks.append(
            TaskConfig(name=name, kind=kind, text=["first", "second"][:texts], metric=[metric], **files)
        )
    return tasks


@pytest.mark.parametrize("coins", [False, True])
@pytest.mark.parametrize("name", quality.PEERS)
def test_a_peer_learns_what_can_be_learnt_and_nothing_else(name, coins, encoder, tmp_path, monkeypatch):
    if name == "setfit":
        pytest.importorskip("setfit", reason="it needs the `bench` extra")
    monkeypatch.setattr(learners, "perf_counter", partial(next, itertools.count(step=0.01)))
    learn = partial(learners.trainer, rate=3e-3, batch_size=16) if name == "trainer" else quality.PEERS[name]
    scores, _ = quality.peer(learn, toy_tasks(tmp_path, coins), encoder, seed=0, seconds=1.2)
    assert all(abs(score) < 25 if coins else score > 90 for score in scores.values()), scores


@pytest.mark.parametrize(
    ("benchmark", "flags"),
    [
        (quality, "--contenders wcacl-fast tfidf --minutes 0.01 --encoder={}"),
        (recipe, "--set train.steps=2 model.encoder={}"),
    ],
)
def test_each_command_adds_to_its_log_and_names_no_path(benchmark, flags, encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    monkeypatch.setattr(Suite, "write", lambda *_, **__: toy_tasks(tmp_path, coins=False))
    monkeypatch.setattr(sys, "argv", [benchmark.__file__, "data", "glue-100", *flags.format(encoder).split()])
    benchmark.main()
    text = (tmp_path / Path(benchmark.__file__).with_suffix(".jsonl").name).read_text()
    entries = [json.loads(line)["results"] for line in text.splitlines()]
    assert len(entries) == (2 if benchmark is quality else 1)
    assert all(list(entry["scores"]) == ["one", "two", "sum"] for entry in entries)
    assert str(Path(encoder).parent) not in text
