"""Several text columns as one document: they have to be read as if one column held all their text."""

import json
import re

import pandas
import pytest
from pydantic import ValidationError
from toy_data import LETTERS, load, sequences
from toy_kinds import nearly, quick_run

from wcacl_fast import api
from wcacl_fast.config import TaskConfig
from wcacl_fast.data.identity import Identities
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.settings import labels_pairs, resolved

COLUMNS = "subject,body,note,label\na b,c,d,x\n,e f, ,y\ng,,,x\n,,,y\n"
WHOLE = "text,label\na b c d,x\ne f,y\ng,x\n"
JOINED = {"text": ["subject", "body"], "texts": "joined"}


def test_columns_have_the_tokens_and_the_identity_of_their_whole_text(tmp_path):
    whole = load(tmp_path, WHOLE, WHOLE, prefix="q: ")
    joined = load(tmp_path, COLUMNS, COLUMNS, text=["subject", "body", "note"], prefix="q: ")
    ours, theirs = (task.files["train"].examples for task in (joined, whole))
    assert sequences(ours) == sequences(theirs) and not ours.segments.any()
    assert Identities.of(ours).inputs.tolist() == Identities.of(theirs).inputs.tolist()
    assert joined.inputs("train", ours)[1] == {"place": "line 3", "subject": "", "body": "e f", "note": " "}


@pytest.mark.parametrize(("texts", "is_pair"), [(None, True), ("pair", True), ("joined", False)])
def test_two_columns_stay_a_pair_unless_they_are_joined(tmp_path, texts, is_pair):
    task = load(tmp_path, COLUMNS, COLUMNS, text=["subject", "body"], texts=texts)
    expected = LETTERS("a b", "c") if is_pair else LETTERS("a b c")
    assert sequences(task.dev["dev"])[0] == expected.input_ids and labels_pairs(task.config) == is_pair


def test_a_line_of_json_may_leave_out_any_column_but_not_all(tmp_path):
    lines = '{"body": "a", "label": "x"}\n{"subject": "b", "label": "y"}\n'
    task = load(tmp_path, lines, lines, ".jsonl", **JOINED)
    assert sequences(task.dev["dev"]) == LETTERS(["a", "b"]).input_ids
    with pytest.raises(InputError, match="line 3: there is no column 'subject'"):
        load(tmp_path, lines + '{"label": "x"}', lines, ".jsonl", **JOINED)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"text": ["a", "b", "c"], "texts": "pair"}, "a pair is two"),
        ({"texts": "pair"}, "a pair is two"),
        ({"kind": "qa", "texts": "joined"}, "knows its texts"),
        ({"kind": "tagging"} | JOINED, "one column for tagging"),
        ({"head_type": "aligned"} | JOINED, "compares two texts"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(keys, words):
    with pytest.raises((ValidationError, InputError), match=words):
        resolved(TaskConfig(name="toy", train="rows.csv", **keys))


def test_a_document_gets_one_answer_in_any_column_and_form_and_from_its_export(tmp_path, monkeypatch):
    rows = "".join(f"{n} a,{'b c' * (n % 3)},{'xy'[n % 2]}\n" for n in range(40))
    (tmp_path / "rows.csv").write_text("subject,body,label\n" + rows)
    run = api.load_run(quick_run(tmp_path, [{"name": "toy", "train": "rows.csv"} | JOINED]))
    (tmp_path / "new.csv").write_text("body,subject\nc,a b\n")
    [expected] = run.predict(tmp_path / "new.csv", "toy")
    forms = [
        [("a b c", ""), (None, "a b c")],
        [{"subject": "a b c"}, {"body": "a b c"}],
        pandas.DataFrame({"subject": ["a", None], "body": ["b c", "a b c"]}),
    ]
    assert [list(run.predict(form, "toy")) for form in forms] == nearly([[expected] * 2] * 3)
    assert list(run.predict([("c", "a b")], "toy")) != nearly([expected])

    run.export(tmp_path / "out", "toy")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config.items() >= (JOINED | {"joined_by": "\n"}).items()
    monkeypatch.chdir(tmp_path / "out")
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.S)[1], card := {})
    assert card["answer"]("a b", "c") == expected["prediction"]
