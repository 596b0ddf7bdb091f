"""A run, its report and its exports hold none of the user's texts, unless the user asks for them."""

import json
import shutil

import pytest
import tomli_w
from toy_data import question, squad
from toy_models import random_model, save
from toy_run import train, wcacl

from wcacl_fast import api

MARKER = b"zqj"  # in every word of every text
NAME = "moods\x1b[2J"
KINDS = ("classification", "regression", "multilabel", "ranking", "tagging", "qa")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("private-place"), []
    for n in range(60):
        words = [f"zqj{n}", f"zqj{7 * n % 11}k", f"zqj{n * n}m"]
        rows.append(
            {"text": " ".join(words), "other": words[0], "words": words, "query": f"zqj{n // 4}"}
            | {"classification": f"\x1b[3{n % 3}m", "regression": n % 7, "multilabel": list("ab"[: n % 3])}
            | {"ranking": n % 2, "tagging": ["B-x" if at == n % 3 else "O" for at in range(3)]}
        )
    asked = [(row["text"], question(f"{row['other']}?", (row["words"][0], 0))) for row in rows]
    for split, part in (("train", slice(40)), ("dev", slice(40, None))):
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows[part])))
        (folder / f"{split}.json").write_text(squad(*asked[part]))
    keys = {
        "classification": {"name": NAME},
        "ranking": {"text": ["other", "text"], "group": "query"},
        "tagging": {"text": "words"},
        "qa": {"train": "train.json", "dev": "dev.json"},
    }
    files = {"train": "train.jsonl", "dev": "dev.jsonl"}
    experiment = {
        "model": {"encoder": save(random_model("bert", num_hidden_layers=1), folder / "encoder")},
        "train": {"steps": 2, "precision": "fp32", "tensorboard": True, "fit_heads": False},
        "task": [{"name": kind, "kind": kind, "label": kind} | files | keys.get(kind, {}) for kind in KINDS],
    }
    (folder / "all.toml").write_text(tomli_w.dumps(experiment))
    train(folder / "all.toml", folder / "run")
    return folder / "run"


def holding(needle, folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and needle in path.read_bytes().lower()]


def mistakes(run):
    return {
        name: task["mistakes"]
        for name, task in json.loads((run / "diagnosis.json").read_text())["tasks"].items()
    }


def test_a_run_names_its_mistakes_by_file_and_line_alone(run):
    assert list((run / "checkpoints").iterdir()) and not holding(MARKER, run)
    page = (run / "report.html").read_text()
    assert len(mistakes(run)) == len(KINDS)
    for name, rows in mistakes(run).items():
        opening = "dev.json, " if name == "qa" else "dev.jsonl, line "
        assert rows and all(row["place"].startswith(opening) and row["place"] in page for row in rows)
    lines = (run.parent / "dev.jsonl").read_text().splitlines()
    for name in ("regression", "tagging"):
        for row in mistakes(run)[name]:
            label = json.loads(lines[int(row["place"].split()[-1]) - 1])[name]
            assert row["truth"] == label or (row["truth"][0]["start"] == 0) == (label[0] == "B-x")


def test_an_export_holds_no_text_no_local_path_and_no_control_character(run, tmp_path):
    for number, name in enumerate([NAME, "tagging", "qa"]):
        api.load_run(run).export(tmp_path / str(number), name)
    api.load_run(run).export(tmp_path / "all.onnx", format="onnx")
    for needle in (MARKER, b"private-place", b"site-packages", str(tmp_path).lower().encode()):
        assert not holding(needle, tmp_path)
    assert "README.md" not in holding(b"\x1b", tmp_path)
    assert r"`\x1b[31m`" in (tmp_path / "0" / "README.md").read_text()


def test_the_texts_are_added_to_the_report_when_asked_and_only_then(run, tmp_path):
    shutil.copytree(run, copy := tmp_path / "run")
    before = (copy / "report.html").read_bytes()
    page = api.load_run(copy).write_report(texts=True).read_text()
    assert holding(MARKER, copy) == ["report.html"]
    lines = (run.parent / "dev.jsonl").read_text().splitlines()
    for name in KINDS[1:-1]:
        assert json.loads(lines[int(mistakes(run)[name][0]["place"].split()[-1]) - 1])["text"] in page
    assert "x: zqj" in page and "?</td>" in page
    assert wcacl("report", copy) == 0 and (copy / "report.html").read_bytes() == before


def test_the_texts_that_an_earlier_release_stored_are_shown_only_when_asked(run, tmp_path):
    shutil.copytree(run, copy := tmp_path / "run")
    entity = {"label": "x", "text": "zqj-old", "start": 0, "end": 7}
    stored = {
        "tagging": {"text": "zqj-old a", "truth": [entity], "answer": []},
        "qa": {"id": "zqj?", "question": "zqj?", "context": "zqj-old", "truth": ["zqj"], "answer": "zqj-old"},
    }
    tasks = {name: {"mistakes": [row | {"confidence": 0.625}]} for name, row in stored.items()}
    (copy / "diagnosis.json").write_text(json.dumps({"format": 1, "tasks": tasks}))
    for flags, is_shown in ([], False), (["--texts"], True):
        assert wcacl("report", copy, *flags) == 0
        page = (copy / "report.html").read_text()
        assert page.count(">0.625<") == 2 and ("zqj" in page) == ("x: zqj-old" in page) == is_shown
