import io
import json
import os
import pty
import re
import subprocess
import sys
from contextlib import redirect_stdout, suppress

import pytest
from toy_run import results, train, wcacl, write_experiment


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_experiment(tmp_path_factory.mktemp("toy"), train={"precision": "auto"})


@pytest.fixture(scope="module")
def run(toy):
    train(toy, toy.parent / "run")
    return toy.parent / "run"


def printed(capsys, *arguments):
    capsys.readouterr()
    assert wcacl(*arguments) == 0
    return capsys.readouterr().out


def test_the_demo_clearly_beats_chance_and_shows_a_bar_on_a_terminal(tmp_path):
    ours, terminal = pty.openpty()
    command = [sys.executable, "-m", "wcacl_fast", "train", "--json"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=terminal
    ) as demo:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how a terminal says that the other side has closed
            while chunk := os.read(ours, 4096):
                shown += chunk
        found = json.loads(demo.stdout.read())
    assert re.search(r"━.*step \d+/\d+ +loss [\d.]+ +[\d,]+ tokens/s +[\d:]+ left", shown.decode())
    (folder,) = (tmp_path / "runs").iterdir()
    assert demo.returncode == 0 and found == results(folder)
    chance = {"tickets": 25, "reviews": 50, "paraphrases": 50, "urgency": 0}
    assert all(found["tasks"][name]["score"] > chance[name] + 15 for name in chance), found["tasks"]


def test_a_log_file_gets_plain_lines_and_standard_output_the_table(toy, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert wcacl("train", toy) == wcacl("train", toy) == 0
    output = capsys.readouterr()
    assert re.search(r"^step 12/12  loss [\d.]+  [\d,]+ tokens/s  0:00:00 left$", output.err, re.MULTILINE)
    assert not re.search("[\x1b\r]", output.err + output.out)
    first, _ = sorted((tmp_path / "runs").iterdir())
    assert re.search(rf"^average +{results(first)['average']:.1f}", output.out, re.MULTILINE)


def test_evaluate_gives_the_runs_own_results(run, capsys):
    assert json.loads(printed(capsys, "evaluate", run, "--json")) == results(run)


def test_evaluate_takes_another_file(toy, run, capsys):
    other = toy.parent / "moods-train.csv"
    found = json.loads(printed(capsys, "evaluate", run, "--task", "moods", "--data", other, "--json"))
    assert {name: task["examples"] for name, task in found["tasks"].items()} == {"moods": 27}


def test_check_counts_rows_and_labels(toy, capsys):
    moods = json.loads(printed(capsys, "check", toy, "--json"))["tasks"]["moods"]
    sad = (toy.parent / "moods-train.csv").read_text().count(",sad")
    assert moods.items() >= {"train": 27, "dev": 19, "skipped": 0}.items()
    assert moods["labels"] == {"glad": 27 - sad, "sad": sad}


def test_check_warns_and_its_table_keeps_text_as_text(tmp_path, capsys):
    toy = write_experiment(tmp_path, ("moods",))
    for split in ("train", "dev"):
        (tmp_path / f"moods-{split}.csv").write_text("text,label\na,[red]x\nb,[RED]x\nc,\x1b[2J\n")
    assert wcacl("check", toy) == 0
    output = capsys.readouterr()
    assert "[RED]x 2" in output.out and "\\x1b[2J 1" in output.out
    assert "read '[red]x' as '[RED]x'" in output.err and "is a training score" in output.err


def test_a_terminal_that_cannot_show_a_label_gets_its_escape(tmp_path):
    toy = write_experiment(tmp_path, ("moods",))
    for split in ("train", "dev"):
        (tmp_path / f"moods-{split}.csv").write_text("text,label\na,café\nb,tea\n", encoding="utf-8")
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        assert wcacl("check", toy) == 0
    assert b"caf\\xe9 1" in terminal.buffer.getvalue()


def test_info_agrees_with_torch(capsys):
    import torch

    found = json.loads(printed(capsys, "info", "--json"))
    assert (found["torch"], found["threads"]) == (torch.__version__, torch.get_num_threads())
    assert found["vector_instructions"] in printed(capsys, "info")


def test_report_is_written_again(run, capsys):
    page = (run / "report.html").read_bytes()
    (run / "report.html").unlink()
    assert printed(capsys, "report", run).strip() == str(run / "report.html")
    assert (run / "report.html").read_bytes() == page


def test_help_imports_nothing_heavy():
    trace = subprocess.run(
        [sys.executable, "-Ximporttime", "-m", "wcacl_fast", "--help"], capture_output=True, text=True
    )
    assert "evaluate" in trace.stdout and "argparse" in trace.stderr
    assert not re.search(r"\| +(torch|transformers|pydantic)$", trace.stderr, re.MULTILINE)


def test_a_run_of_no_steps_has_an_empty_log(toy, tmp_path):
    assert wcacl("train", toy, "--set", "train.steps=0", "--out", tmp_path) == 0
    assert (tmp_path / "metrics.jsonl").read_text() == ""
