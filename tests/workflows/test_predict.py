import csv
import json
import os
from zipfile import ZipFile

import openpyxl
import pytest
from datasets import Dataset
from toy_data import question, squad
from toy_kinds import nearly, quick_run, write_tasks
from toy_run import contents, wcacl

from wcacl_fast import api
from wcacl_fast.config.tasks import GLUE_TASKS
from wcacl_fast.data.presets import PRESETS
from wcacl_fast.kinds.new_rows import unlabelled_source
from wcacl_fast.model.encoders.bert import Bert
from wcacl_fast.workflows.finished_run import FinishedRun

TABLE_TASKS = ["classification", "regression", "multilabel", "tagging", "ranking"]
TEXTS = ["a x", "", "b y z c d e f", "a x", "z " * 30, "  ", "f"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    return quick_run(folder, write_tasks(folder))


@pytest.fixture
def table(tmp_path):
    (tmp_path / "new.csv").write_text("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(TEXTS)))
    return tmp_path / "new.csv"


def printed(capsys, *arguments):
    capsys.readouterr()
    assert wcacl("predict", *arguments) == 0
    return capsys.readouterr()


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert wcacl("predict", *arguments) == 2
    output = capsys.readouterr()
    assert output.out == "" and output.err.startswith("error: ") and output.err.count("\n") == 1
    return output.err


def flags(names):
    return [part for name in names for part in ("--task", name)]


def as_evaluated(run, name, file):
    """By the route that evaluation takes: a task at a time, and every row on its own."""
    saved = FinishedRun(run)
    task = saved.task(name)
    return [
        row
        for chunk in task.stream(unlabelled_source(task.config, file), saved.sequencer)
        for row in task.kind.predictions(saved.model.logits(chunk, task), chunk)
    ]


def test_several_tasks_answer_as_each_does_alone(run, table, capsys):
    output = printed(capsys, run, table, *flags(TABLE_TASKS), "--set", "train.max_tokens=30")
    rows = [json.loads(line) for line in output.out.splitlines()]
    assert [list(row) for row in rows] == [TABLE_TASKS] * len(TEXTS)
    for name in TABLE_TASKS:
        assert [row[name] for row in rows] == nearly(as_evaluated(run, name, table))
    assert len({row["regression"]["prediction"] for row in rows}) == 5
    assert "'regression': 1 of 7 rows were cut" in output.err and "'tagging'" not in output.err


def test_one_task_gives_plain_lines_and_python_the_same(run, table, capsys):
    lines = printed(capsys, run, table, "--task", "classification").out
    rows = [json.loads(line) for line in lines.splitlines()]
    assert [list(row) for row in rows] == [["prediction", "probabilities"]] * len(TEXTS)
    loaded = api.load_run(run)
    assert list(loaded.predict(Dataset.from_dict({"text": TEXTS}), "classification")) == rows
    assert list(loaded.predict(table, ["classification"])) == [{"classification": row} for row in rows]
    for _ in range(2):  # earlier predictions are replaced, also beside the run's own files
        loaded.write_predictions(table, run / "answers.jsonl", "classification")
    assert (run / "answers.jsonl").read_text() == lines
    with pytest.raises(api.InputError, match="Did you mean 'regression'"):
        loaded.predict(table, "regresion")


def test_the_encoder_sees_each_text_once_and_chunks_keep_their_order(run, tmp_path, monkeypatch):
    for module in ("rows", "tagging"):
        monkeypatch.setattr(f"wcacl_fast.kinds.readers.{module}.CHUNK_ROWS", 8)
    (tmp_path / "new.csv").write_text("text\n" + "".join(f"{'ab' * (n % 5)} {n}\n" for n in range(21)))
    expected = as_evaluated(run, "regression", tmp_path / "new.csv")
    seen, forward = [], Bert.forward
    monkeypatch.setattr(Bert, "forward", lambda *a: seen.append(a[1].shape.sequences) or forward(*a))
    rows = api.load_run(run).predict(tmp_path / "new.csv", TABLE_TASKS)
    first = next(rows)
    assert seen == [8]
    assert [row["regression"] for row in (first, *rows)] == nearly(expected) and seen == [8, 8, 5]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("one.csv", "text\na\n\nb\n\n\n"),
        ("quoted.csv", 'text\r\na\r\n""\r\nb'),
        ("two.csv", "text,note\na,\n\n,\nb,\n"),
        ("two.tsv", 'text\tnote\na\t"\n\t\nb\t\n'),
        ("null.jsonl", '{"text": "a"}\n{"text": null}\n\n{"text": "b"}\n'),
        ("sheet.xlsx", [["text"], ["a"], [], ["b"], [" "]]),
    ],
)
def test_a_row_without_text_keeps_its_line(run, tmp_path, name, content):
    if isinstance(content, str):
        (tmp_path / name).write_text(content, newline="")
    else:
        book = openpyxl.Workbook()
        for row in content:
            book.active.append(row)
        book.save(tmp_path / name)
    loaded, names = api.load_run(run), ["regression", "tagging"]
    expected = list(loaded.predict(Dataset.from_dict({"text": ["a", "", "b"]}), names))
    assert list(loaded.predict(tmp_path / name, names)) == expected and len(expected) == 3


def test_a_chunk_may_hold_no_word_and_a_file_no_row(run, tmp_path):
    loaded = api.load_run(run)
    assert list(loaded.predict(Dataset.from_dict({"text": [""]}), "tagging")) == [{"prediction": []}]
    (tmp_path / "new.csv").write_text("text\n")
    assert list(loaded.predict(tmp_path / "new.csv", TABLE_TASKS)) == []


def test_columns_of_other_names_are_set(run, table, tmp_path):
    (tmp_path / "other.csv").write_text(table.read_text().replace("text", "body"))
    renamed = api.load_run(run, ["task.ranking.text=body"]).predict(tmp_path / "other.csv", "ranking")
    assert list(renamed) == list(api.load_run(run).predict(table, "ranking"))


def test_tasks_that_would_find_other_rows_are_refused(run, table, tmp_path, capsys):
    (tmp_path / "new.txt").write_text("text\na\n")
    assert "'tagging' reads it as text without a header" in refusal(
        capsys, run, tmp_path / "new.txt", *flags(["regression", "tagging"])
    )
    assert "one by one" in refusal(capsys, run, table, *flags(["regression", "qa"]))
    (tmp_path / "two.csv").write_text("body\ntext\na\n")
    assert "different rows" in refusal(
        capsys,
        run,
        tmp_path / "two.csv",
        *flags(["regression", "ranking"]),
        "--set",
        "task.ranking.text=body",
    )


def test_a_bad_out_is_one_error_and_loses_nothing(run, table, tmp_path, capsys):
    (tmp_path / "link.csv").symlink_to(table)
    os.mkfifo(tmp_path / "pipe")
    before = contents(tmp_path), contents(run.parent)
    for out, words in {
        table: "would overwrite the input",
        tmp_path / "link.csv": "would overwrite the input",
        run / "results.json": "the run",
        run / "model" / "config.json": "the run",
        run.parent / "rows.jsonl": "its data",
        tmp_path: "is a folder",
        tmp_path / "absent" / "a": "there is no folder",
        table / "a": "there is no folder",
        tmp_path / ("a" * 300): "cannot be written",
        tmp_path / "pipe": "a device or a pipe",
    }.items():
        assert words in refusal(capsys, run, table, "--task", "regression", "--out", out)
    assert "cannot be read twice" in refusal(capsys, run, tmp_path / "pipe", "--task", "regression")
    assert (contents(tmp_path), contents(run.parent)) == before


def test_a_late_mistake_leaves_the_earlier_predictions(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("wcacl_fast.kinds.readers.rows.CHUNK_ROWS", 2)
    (tmp_path / "new.csv").write_text("text\na\nb\nc\nd,e\n")
    (tmp_path / "out").write_text("earlier")
    before = contents(tmp_path)
    assert "line 5" in refusal(
        capsys, run, tmp_path / "new.csv", "--task", "ranking", "--out", tmp_path / "out"
    )
    assert contents(tmp_path) == before


def test_squads_file(run, tmp_path, capsys):
    file, options = tmp_path / "new.json", ["--task", "qa", "--format", "squad"]
    file.write_text(squad(("a b x " * 9, question('é"1'), question("2")), ("", question("3"))))
    expected = {row["id"]: row["prediction"] for row in as_evaluated(run, "qa", file)}
    assert json.loads(printed(capsys, run, file, *options).out) == expected
    assert list(expected) == ['é"1', "2", "3"] and expected["2"] and not expected["3"]
    assert "is for `qa`" in refusal(capsys, run, file, "--task", "ranking", "--format", "squad")
    assert "--task once" in refusal(capsys, run, file, "--task", "ranking", *options)
    assert "is for GLUE's tasks" in refusal(capsys, run, file, "--task", "qa", "--format", "glue")
    file.write_text(squad(("a", question("1"), question("1"))))
    assert "two questions have the id '1'" in refusal(capsys, run, file, *options, "--out", tmp_path / "out")
    file.write_text(squad())
    assert json.loads(printed(capsys, run, file, *options).out) == {}


PAIR = ["index", "sentence1", "sentence2"]
NLI = {"entailment", "neutral", "contradiction"}
SUBMISSION = {
    "CoLA.tsv": ("CoLA/test.tsv", ["index", "sentence"], {"0", "1"}),
    "SST-2.tsv": ("SST-2/test.tsv", ["index", "sentence"], {"0", "1"}),
    "MRPC.tsv": ("MRPC/test.tsv", ["index", "#1 ID", "#2 ID", "#1 String", "#2 String"], {"0", "1"}),
    "STS-B.tsv": ("STS-B/test.tsv", PAIR, {"5.000"}),
    "QQP.tsv": ("QQP/test.tsv", ["id", "question1", "question2"], {"0", "1"}),
    "MNLI-m.tsv": ("MNLI/test_matched.tsv", PAIR, NLI),
    "MNLI-mm.tsv": ("MNLI/test_mismatched.tsv", PAIR, NLI),
    "QNLI.tsv": ("QNLI/test.tsv", ["index", "question", "sentence"], {"entailment", "not_entailment"}),
    "RTE.tsv": ("RTE/test.tsv", PAIR, {"entailment", "not_entailment"}),
    "WNLI.tsv": ("WNLI/test.tsv", PAIR, {"0"}),
    "AX.tsv": ("diagnostic/diagnostic.tsv", PAIR, NLI),
}


def write_tsv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))


@pytest.fixture(scope="module")
def glue_run(tmp_path_factory):
    """Its STS-B is a task of its own, with scores far above the leaderboard's range."""
    folder, tasks = tmp_path_factory.mktemp("glue"), []
    for name in GLUE_TASKS:
        preset = PRESETS[name.lower()]
        labels = (100, 101) if name == "STS-B" else preset.labels
        rows = [(*preset.text, preset.label), *((*["a"] * len(preset.text), label) for label in labels)]
        for file in preset.files.values():
            write_tsv(folder / name / file, rows)
        own = {"kind": "regression", "train": "STS-B/train.tsv", "text": PAIR[1:], "label": "score"}
        tasks.append({"name": name} | (own if name == "STS-B" else {"preset": name, "path": name}))
    return quick_run(folder, tasks)


@pytest.fixture
def glue(tmp_path):
    """Each file has a number of rows of its own, and they are numbered from 7."""
    for rows, (file, header, _) in enumerate(SUBMISSION.values(), 2):
        cells = [[7 + row, *[f'"{"xyz"[row % 3]} {row}'] * (len(header) - 1)] for row in range(rows)]
        write_tsv(tmp_path / "glue" / file, [header, *cells])
    return tmp_path / "glue"


def test_glues_archive(glue_run, glue, tmp_path, capsys):
    output = printed(capsys, glue_run, glue, "--format", "glue", "--out", tmp_path / "all.zip")
    assert "WNLI.tsv answers 0" in output.err and "the leaderboard expects 1063" in output.err
    with ZipFile(tmp_path / "all.zip") as archive:
        files = {name: archive.read(name).decode() for name in archive.namelist()}
    assert list(files) == list(SUBMISSION)
    for n_rows, (name, (_, _, labels)) in enumerate(SUBMISSION.items(), 2):
        header, *rows = csv.reader(files[name].splitlines(), delimiter="\t")
        assert header == ["index", "prediction"] and {label for _, label in rows} <= labels
        assert [int(index) for index, _ in rows] == list(range(7, 7 + n_rows))
    file = glue / "diagnostic" / "diagnostic.tsv"
    assert printed(capsys, glue_run, file, "--task", "MNLI", "--format", "glue").out == files["AX.tsv"]
    assert files["AX.tsv"].split()[3::2] == [
        row["prediction"] for row in as_evaluated(glue_run, "MNLI", file)
    ]


def test_what_glues_archive_lacks_is_named(run, glue_run, glue, tmp_path, capsys):
    options = ["--format", "glue", "--out", tmp_path / "some.zip"]
    assert "--out submission.zip" in refusal(capsys, glue_run, glue, *options[:2])
    assert "would overwrite" in refusal(capsys, glue_run, glue, *options[:3], glue / "RTE" / "test.tsv")
    for file in ("QQP/test.tsv", "WNLI/test.tsv"):
        (glue / file).unlink()
    message = refusal(capsys, run, glue, *options)
    assert "lacks QQP/test.tsv, WNLI/test.tsv" in message and ", ".join(GLUE_TASKS) in message
    assert "not trained" not in refusal(capsys, glue_run, glue, *options)
    assert not (tmp_path / "some.zip").exists()
    assert (
        "lacks CoLA.tsv, SST-2.tsv" in printed(capsys, glue_run, glue, *options, *flags(["RTE", "MNLI"])).err
    )
    with ZipFile(tmp_path / "some.zip") as archive:
        assert archive.namelist() == ["MNLI-m.tsv", "MNLI-mm.tsv", "RTE.tsv", "AX.tsv"]


def test_labels_that_the_leaderboard_does_not_know_are_refused_until_mapped(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("text,label\na,yes\nb,no\n")
    run = quick_run(tmp_path, [{"name": "cola", "train": "a.csv", "dev": "a.csv"}])
    arguments = run, tmp_path / "a.csv", "--format", "glue"
    assert "label_map" in refusal(capsys, *arguments)
    lines = printed(capsys, *arguments, "--set", 'task.cola.label_map={1="yes", 0="no"}').out.splitlines()
    answers = [int(row["prediction"] == "yes") for row in as_evaluated(run, "cola", tmp_path / "a.csv")]
    assert lines == ["index\tprediction", f"0\t{answers[0]}", f"1\t{answers[1]}"]


def test_top_keeps_the_likeliest_classes_and_changes_nothing_else(run):
    opened = api.load_run(run)
    whole, cut = (list(opened.predict(TEXTS, TABLE_TASKS, top=top)) for top in (None, 1))
    for name in ("classification", "multilabel"):
        for row in whole:
            row[name]["probabilities"] = dict([max(row[name]["probabilities"].items(), key=lambda p: p[1])])
    assert cut == whole
    for row in opened.predict(TEXTS, "multilabel", top=99):
        assert len(falling := list(row["probabilities"].values())) == 3 and falling == sorted(falling)[::-1]


def test_top_has_the_same_columns_for_every_row(run, table, capsys):
    lines = printed(capsys, run, table, "--task", "multilabel", "--top", 2, "--format", "csv").out
    header, *rows = csv.reader(lines.splitlines())
    assert header == ["prediction", "top.1.label", "top.1.probability", "top.2.label", "top.2.probability"]
    for row, answer in zip(rows, api.load_run(run).predict(table, "multilabel", top=2), strict=True):
        assert row[1:] == [str(part) for pair in answer["probabilities"].items() for part in pair]
    assert "1 or more" in refusal(capsys, run, table, "--task", "multilabel", "--top", 0)
    assert "not 'ranking'" in refusal(capsys, run, table, "--task", "ranking", "--top", 1)
