"""A task's rows may come from several files, and no compressed file may unpack without end."""

import gzip
import json
import tracemalloc
import zipfile

import pandas as pd
import pytest
from toy_data import LETTERS, load_task, table, texts
from toy_run import train, write_experiment

from wcacl_fast import api
from wcacl_fast.config import TaskConfig
from wcacl_fast.data import limits
from wcacl_fast.data.sources import Columns, FileSource
from wcacl_fast.errors import InputError


def loaded(**keys):
    return load_task(TaskConfig(name="toy", **keys), LETTERS, 32, {})


def test_a_list_or_a_pattern_reads_each_file_by_its_own_header(tmp_path):
    (folder := tmp_path / "mail [old]").mkdir()
    (folder / "a-1.csv").write_text("text,label\np,x\nq,y\n")
    (folder / "a-2.jsonl").write_text('{"label": "Y", "text": "r"}\n{"label": "y", "text": "s"}')
    (dev := folder / "a-dev.csv").write_text("text,label\nt,x\n")
    for files in [str(folder / "a-1.csv"), str(folder / "a-2.jsonl")], str(folder / "a-*"):
        task = loaded(train=files, dev=str(dev))
        assert (texts(task.train), task.kind.truths(task.train)) == (list("pqrs"), list("xyyy"))
        assert task.inputs("train", task.train)[2]["place"] == "a-2.jsonl, line 1"
    with pytest.raises(InputError, match=r"b-\*: there is no such file"):
        loaded(train=str(folder / "b-*"))


def test_each_file_may_end_in_rows_that_nobody_has_reached(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(table([*"xy" * 10, *[""] * 10]))
    (tmp_path / "dev.tsv").write_text("text\tlabel\nnew\tx\n")
    task = loaded(train=str(tmp_path / "*.csv"), dev=str(tmp_path / "dev.tsv"), kind="multilabel")
    assert (task.train.n_rows, task.skipped) == (40, 20)


def test_a_run_on_a_list_of_files_is_stored_and_scored_again(tmp_path):
    toy = write_experiment(tmp_path, ("moods",), train={"steps": 1})
    (tmp_path / "more.csv").write_text("text,label\nsomething else,sad\n")
    toy.write_text(toy.read_text().replace('"moods-train.csv"', '["moods-train.csv", "more.csv"]'))
    score = train(toy, tmp_path / "run")["tasks"]["moods"]["score"]
    run = api.load_run(tmp_path / "run")
    assert "more.csv" in (tmp_path / "run" / "experiment.toml").read_text()
    assert run.evaluate()["tasks"]["moods"]["score"] == pytest.approx(score)


def cells(path):
    return [list(row.cells) for row in FileSource(Columns(("text",), ("label",)), path).rows(labelled=True)]


@pytest.mark.parametrize("indent", [None, 2])
def test_rows_within_one_json_object(tmp_path, indent):
    rows, path = [{"text": "a", "label": "x"}, {"text": "b", "label": "y"}], tmp_path / "a.json"
    for content in (
        json.dumps({"meta": [{"page": 1}], "data": {"rows": rows}}, indent=indent),
        *(pd.DataFrame(rows).to_json(orient=way, indent=indent) for way in ("columns", "split", "table")),
    ):
        path.write_text(content)
        assert cells(path) == [["a", "x"], ["b", "y"]]
    path.write_text(json.dumps({"train": rows, "test": rows[:1]}, indent=indent))
    with pytest.raises(InputError, match=r"rows under each of \['train', 'test'\]"):
        cells(path)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz", "a.xlsx"])
def test_a_file_that_unpacks_past_the_limit_is_refused_before_it_is_in_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MOST_UNPACKED", 10**7)
    content, path = b"text,label\n" + b"a" * 30_000_000, tmp_path / name
    if name.endswith(".gz"):
        path.write_bytes(gzip.compress(content, 1))
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
            book.writestr("xl/sharedStrings.xml", content)
    tracemalloc.start()
    with pytest.raises(InputError, match=f"{name}: it unpacks to more than the limit of 10 MB"):
        cells(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**7
