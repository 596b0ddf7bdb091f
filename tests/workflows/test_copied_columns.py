"""A listed row has its own place and columns, also where other rows have its text."""

import json

import pandas as pd
import pytest
from toy_data import load, write
from toy_kinds import quick_run
from toy_run import wcacl

from wcacl_fast import api

ROWS = [
    {"id": f"T-{number}" * (number != 4), "text": text, "label": label, "answer": "=1+1"}
    for number, (text, label) in enumerate((text, label) for text in ("a b", "c", "d e") for label in "xyz")
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copied")
    rows = [row | {"text": f"{row['text']} f"} for row in ROWS]
    return quick_run(folder, [{"name": "label", "train": write(folder / "train.csv", rows)}])


@pytest.mark.parametrize("form", ["csv", "jsonl", "xlsx", "frame"])
def test_mistakes_keep_their_ids(run, tmp_path, form):
    frame, path = pd.DataFrame(ROWS), tmp_path / f"rows.{form}"
    if form == "xlsx":
        frame.to_excel(path, index=False)
    else:
        path.write_text(frame.to_json(orient="records", lines=True) if form == "jsonl" else frame.to_csv())
    data = frame if form == "frame" else path
    api.load_run(run).evaluate(data=data, errors=tmp_path / "wrong.jsonl", copy=["id", "label"])
    wrong = list(map(json.loads, (tmp_path / "wrong.jsonl").read_text().splitlines()))
    assert len(wrong) == 6  # of three rows with one text, one is right
    for row in wrong:
        written = ROWS[int(row["place"].split()[-1]) - (2 if form in ("csv", "xlsx") else 1)]
        assert (row["id"], row["label"], row["text"]) == (written["id"], row["truth"], written["text"])


def test_a_column_gives_way_to_a_key_of_its_name_and_stays_text(run, tmp_path, capsys):
    command = "evaluate", run, "--data", write(tmp_path / "rows.csv", ROWS), "--copy", "answer"
    assert wcacl(*command, "--errors", tmp_path / "wrong.csv") == 0
    wrong = pd.read_csv(tmp_path / "wrong.csv")
    assert set(wrong["copied answer"]) == {"'=1+1"} and set(wrong["answer"]) <= set("xyz")
    assert wcacl(*command) == 2 and "--errors FILE" in capsys.readouterr().err


def test_equal_sentences_are_told_apart_by_their_tags(tmp_path):
    conll = "a O\nb B-X\n\na B-X\nb O\n\nc O\nd B-X\n"
    task = load(tmp_path, conll, conll, suffix=".conll", kind="tagging")
    second = task.dev["dev"].take_rows([1])
    assert task.inputs("dev", second) == [{"place": "line 4", "text": "a b"}]
