"""The rows, the peers and the logs of `bench.quality` and `bench.recipe`. Nothing here judges a speed."""

import itertools
import json
import random
import shutil
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from toy_run import write_encoder

from bench import harness, learners, quality, recipe
from bench.suites import TEXTS, Suite
from wcacl_fast import process
from wcacl_fast.api import TaskConfig


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(write_encoder(tmp_path_factory.mktemp("encoder")))


@pytest.fixture(autouse=True)
def _as_for_a_tiny_encoder(monkeypatch):
    monkeypatch.setattr(process, "own_the_process", lambda: None)
    monkeypatch.setattr(quality, "MAX_LENGTH", 64)


def records(task, split):
    return [json.loads(line) for line in Path(getattr(task, split)).read_text().splitlines()]


def texts(row):
    return frozenset(row[key].lower() for key in TEXTS if key in row)


def test_a_seed_draws_the_training_rows_and_queries_stay_whole(real_data, tmp_path):
    first, second = (
        Suite.named("transfer-100").write(real_data, tmp_path / str(s), s, False) for s in (0, 1)
    )
    for one, other in zip(first, second, strict=True):
        assert records(one, "dev") == records(other, "dev")
        assert records(one, "train") != records(other, "train")
        assert one.group or len(records(one, "train")) == 100
    lines = (real_data / "transfer/WikiQA/WikiQA-train.tsv").read_text().split("\n")
    sizes = Counter(row["group"] for row in records(first[-1], "train"))
    assert sizes.items() <= Counter(line.partition("\t")[0] for line in lines).items()


def test_no_task_trains_on_a_row_that_is_reported(real_data, tmp_path):
    tasks = Suite.named("glue").write(real_data, tmp_path, 0, False)
    train, dev = ({texts(row) for task in tasks for row in records(task, s)} for s in ("train", "dev"))
    assert len(train) > len(dev) > 6000 and not train & dev


def test_tuning_divides_the_training_file_and_reads_no_other(real_data, tmp_path):
    shutil.copytree(real_data / "glue", tmp_path / "glue", ignore=shutil.ignore_patterns("dev*", "test*"))
    rte = Suite.named("glue").write(tmp_path, tmp_path, 3, True)[-1]
    lines = (tmp_path / "glue/RTE/train.tsv").read_text().strip().split("\n")[1:]
    rows = records(rte, "train") + records(rte, "dev")
    assert sorted(row["first"] for row in rows) == sorted(line.split("\t")[1] for line in lines)
    assert len(records(rte, "dev")) == len(lines) // 5


def toy_tasks(folder):
    """Only the last text tells the label. Lengths vary, so answers in another order would be wrong."""
    rng = random.Random(0)

    def row(number, keys):
        label = rng.randrange(2)
        letters = ["abcd"] * (len(keys) - 1) + [["abcd", "efgh"][label]]
        cells = [" ".join(rng.choices(own, k=rng.randint(3, 6))).replace(" ", "", 1) for own in letters]
        return json.dumps(dict(zip(keys, cells, strict=True), label=label, group=number // 5)) + "\n"

    tasks = [
        {"name": "one", "text": TEXTS[:1], "metric": "matthews"},
        {"name": "two", "text": TEXTS, "kind": "ranking", "group": "group"},
        {"name": "sum", "text": TEXTS[:1], "kind": "regression", "metric": "pearson"},
    ]
    for task, split in itertools.product(tasks, ("train", "dev")):
        path = folder / f"{task['name']}-{split}.jsonl"
        path.write_text("".join(row(number, task["text"]) for number in range(200)))
        task.update({split: str(path), "text": list(task["text"])})
    return [TaskConfig(**task) for task in tasks]


@pytest.mark.parametrize("name", quality.PEERS)
def test_every_peer_learns_each_kind_of_task(name, encoder, tmp_path, monkeypatch):
    if name == "setfit":
        pytest.importorskip("setfit", reason="it needs the `bench` extra")
    monkeypatch.setattr(learners, "perf_counter", partial(next, itertools.count(step=0.01)))
    settings = {"trainer": {"rate": 3e-3, "batch_size": 16}, "setfit": {"rate": 3e-3}}.get(name, {})
    scores = quality.peer(partial(quality.PEERS[name], **settings), toy_tasks(tmp_path), encoder, 0, 1.5)
    assert min(scores.values()) > 90, scores


@pytest.mark.parametrize(
    ("benchmark", "flags"),
    [
        (quality, "--contenders wcacl-fast tfidf --minutes 0.01 --encoder={}"),
        (recipe, "--set train.steps=2 model.encoder={}"),
    ],
)
def test_each_command_adds_to_its_log_and_names_no_path(benchmark, flags, encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "RESULTS", tmp_path)
    monkeypatch.setattr(Suite, "write", lambda *_, **__: toy_tasks(tmp_path))
    monkeypatch.setattr(sys, "argv", [benchmark.__file__, "data", "glue-100", *flags.format(encoder).split()])
    benchmark.main()
    text = (tmp_path / Path(benchmark.__file__).with_suffix(".jsonl").name).read_text()
    entries = [json.loads(line)["results"] for line in text.splitlines()]
    assert len(entries) == (2 if benchmark is quality else 1)
    assert all(list(entry["scores"]) == ["one", "two", "sum"] for entry in entries)
    assert str(Path(encoder).parent) not in text


def test_a_trial_on_a_problem_is_scored_on_its_training_file_alone(tmp_path):
    (folder := tmp_path / "slots").mkdir()
    lines = [json.dumps({"tokens": [f"w{number}"], "tags": ["B-x"]}) for number in range(21)]
    (folder / "train.jsonl").write_text("\n".join(lines[1:]))
    (folder / "test.jsonl").write_text(lines[0])
    [task] = recipe.write_problem(folder, tmp_path)
    train, dev = (Path(file).read_text().splitlines() for file in (task.train, task.dev))
    assert (task.kind, len(dev), sorted(train + dev)) == ("tagging", 6, sorted(lines[1:]))
