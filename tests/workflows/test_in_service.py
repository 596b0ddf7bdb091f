"""What a finished run is asked in service: rows in memory, its mistakes, tables, cards and smaller graphs."""

import contextlib
import csv
import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from math import ceil

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn import metrics
from toy_data import byte_tokenizer, load
from toy_kinds import nearly, quick_run, write_tasks
from toy_run import assert_same_run, results, train, wcacl, write_experiment

from wcacl_fast import api
from wcacl_fast.scoring import evaluation
from wcacl_fast.scoring.measuring import measure
from wcacl_fast.workflows.destinations import file_at
from wcacl_fast.workflows.evaluate import with_dev_rows
from wcacl_fast.workflows.export.probe import AsTrained
from wcacl_fast.workflows.finished_run import FinishedRun

TEXTS = ["a x b", "y z c d", "e f x z"]
KINDS = ["classification", "regression", "multilabel", "tagging", "ranking", "qa"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    return api.load_run(quick_run(folder, write_tasks(folder)), ["train.eval_rows=1000"])


def test_every_form_of_rows_gets_the_answers_of_a_file(run, tmp_path):
    (tmp_path / "new.csv").write_text("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(TEXTS)))
    frame = pd.DataFrame({"id": range(3), "text": TEXTS}, index=[7, 7, 2])
    dicts = frame.to_dict("records")
    for task in ("classification", "tagging"):
        expected = list(run.predict(tmp_path / "new.csv", task))
        forms = [TEXTS, tuple(TEXTS), np.array(TEXTS), frame["text"], iter(TEXTS), dicts, iter(dicts), frame]
        for form in forms:
            assert list(run.predict(form, task)) == expected
    copies = [
        [row["id"] for row in run.predict(form, "regression", copy="id")]
        for form in (frame, iter(dicts), tmp_path / "new.csv")
    ]
    assert copies == [[0, 1, 2], [0, 1, 2], ["0", "1", "2"]]
    asked = [{"question": "?", "context": text} for text in TEXTS]
    assert list(run.predict([("?", text) for text in TEXTS], "qa")) == list(run.predict(asked, "qa"))
    assert next(run.predict([["a", "x"]], "tagging"))["tags"] and list(run.predict([], "qa")) == []


def test_a_generator_is_read_as_it_is_needed(run):
    taken = []
    answers = run.predict((taken.append(n) or "a" for n in range(10**9)), "classification")
    assert next(answers) and len(taken) <= 1024


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("I was charged twice." * 30, r"run\.predict\(\['I was charged"),
        ({"text": ["a"]}, "of type dict"),
        (["a"] * 1500 + [("a", "b", "c")], r"row 1501: this row has 3 part"),
        ([{"body": "a"}], "no column 'text'"),
    ],
)
def test_other_forms_get_a_message(run, data, message):
    with pytest.raises(api.InputError, match=message):
        list(run.predict(data, "classification"))


def test_a_frame_and_tuples_train_as_their_file_does(tmp_path):
    toy = write_experiment(tmp_path, ("moods",))
    train(toy, tmp_path / "files")
    frame, dev = (pd.read_csv(tmp_path / f"moods-{split}.csv") for split in ("train", "dev"))
    data = {"moods": {"train": frame, "dev": dev.itertuples(index=False, name=None)}}
    trained = api.train(api.load_experiment(toy), tmp_path / "memory", data=data)
    assert_same_run(trained.path, tmp_path / "files")
    assert trained.evaluate(data=iter(dev.to_dict("records")))["average"] == trained.results["average"]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_threads_share_a_run_and_no_answer_depends_on_its_neighbours(run, precision):
    texts, fresh = (
        [f"{text} {n}" for n in range(8) for text in TEXTS],
        api.load_run(run.path, [f"predict.precision={precision}"]),
    )

    def probability(row):
        return row["probabilities"]["true"]

    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda text: probability(next(fresh.predict([text], "classification"))), texts))
    together, exact = (list(map(probability, own.predict(texts, "classification"))) for own in (fresh, run))
    assert alone == pytest.approx(together, abs=1e-2 if precision == "bf16" else 1e-6)
    assert together == pytest.approx(exact, abs=0.02) and (together == exact) == (precision == "fp32")


@pytest.mark.parametrize("kind", KINDS)
def test_the_errors_are_the_wrong_rows_with_the_most_confident_first(run, tmp_path, kind):
    file = run.path.parent / ("qa.json" if kind == "qa" else "rows.jsonl")
    run.evaluate(kind, file, errors=tmp_path / "errors.jsonl")
    errors = [json.loads(line) for line in (tmp_path / "errors.jsonl").read_text().splitlines()]
    assert errors and all(row["answer"] != row["truth"] for row in errors)
    gravity = [abs(row["error"]) if kind == "regression" else row["confidence"] for row in errors]
    assert gravity == sorted(gravity, reverse=True)
    rows = [("?", row["context"]) if kind == "qa" else row["text"] for row in errors]
    answers = [row["prediction"] for row in run.predict(rows, kind)]
    if kind == "tagging":
        answers = [[{key: one[key] for key in one if key != "score"} for one in row] for row in answers]
    assert answers == nearly([row["answer"] for row in errors])
    if kind == "classification":
        assert all(row["truth"] == str("x" in row["text"]).lower() for row in errors)
        assert len(errors) == round(
            2 * (100 - run.evaluate(kind, file)["tasks"][kind]["metrics"]["accuracy"])
        )


def test_errors_of_held_out_rows_name_their_lines(run, tmp_path):
    assert (
        wcacl("evaluate", run.path, "--errors", tmp_path / "errors.csv", "--set", "train.eval_rows=1000") == 0
    )
    lines = (run.path.parent / "rows.jsonl").read_text().splitlines()
    rows = [row for row in csv.DictReader((tmp_path / "errors.csv").open()) if row["text"]]
    assert rows and all(
        json.loads(lines[int(row["place"].split()[1]) - 1])["text"] == row["text"] for row in rows
    )


def test_scoring_in_parts_changes_no_score(run, monkeypatch):
    whole = run.evaluate()
    monkeypatch.setattr(evaluation, "MOST_LOGITS", 1)
    monkeypatch.setattr(evaluation, "_LEAST_ROWS", 3)
    assert run.evaluate() == nearly(whole)


def test_the_new_metrics_equal_scikit_learns(tmp_path):
    random = np.random.default_rng(0)
    gold, logits = random.integers(3, size=90), random.normal(size=(90, 3)).astype(np.float32)
    probabilities, hot = np.exp(logits) / np.exp(logits).sum(1, keepdims=True), np.eye(3)[gold]

    def measured(labels, outputs, **keys):
        table = "text,label\n" + "".join(f"{n},{label}\n" for n, label in enumerate(labels))
        task = load(tmp_path, table, table, **keys)
        found = measure(task, {"dev": outputs}, task.dev)
        return [found["metrics"][name] for name in keys["metric"]], found["score"]

    def expected(truth, scores):
        return pytest.approx(
            [100 * own(truth, scores) for own in (metrics.roc_auc_score, metrics.average_precision_score)]
        )

    ranked = {"metric": ["roc_auc", "average_precision"]}
    assert measured(gold, logits, **ranked)[0] == expected(hot, probabilities)
    assert measured(gold, logits, kind="multilabel", **ranked)[0] == expected(hot, logits)
    assert measured(gold % 2, logits[:, :2], positive="0", **ranked)[0] == expected(
        gold % 2 == 0, logits[:, 0] - logits[:, 1]
    )
    errors, score = measured(
        gold, logits[:, :1], kind="regression", standardise=False, metric=["mae", "rmse"]
    )
    assert errors == pytest.approx(
        [own(gold, logits[:, 0]) for own in (metrics.mean_absolute_error, metrics.root_mean_squared_error)]
    )
    assert score == pytest.approx(-np.mean(errors))


def test_keep_best_keeps_the_lowest_error(tmp_path):
    toy = write_experiment(tmp_path, ("shares",), train={"eval_every": 1, "keep_best": "shares", "lr": 0.05})
    found = train(toy, tmp_path / "run", "task.shares.metric=mae")
    errors = [-json.loads(line)["dev"]["average"] for line in (tmp_path / "run" / "metrics.jsonl").open()]
    assert found["tasks"]["shares"]["metrics"]["mae"] == pytest.approx(min(errors), rel=1e-3) and min(
        errors
    ) < max(errors)


def snippet_of(folder):
    card = (folder / "README.md").read_text()
    with contextlib.chdir(folder):
        exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names := {})
    return card, names["answer"]


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cards_snippet_gives_the_runs_answers(run, tmp_path, kind, calibrated):
    shutil.copytree(run.path, path := tmp_path / "run")
    if calibrated:
        thresholds = {"classification": {"true": 0.9}, "multilabel": {"x": 0.02, "y": 0.98}}.get(kind, {})
        stored = {"format": 1, "tasks": {kind: {"temperature": 2.5, "thresholds": thresholds}}}
        (path / "calibration.json").write_text(json.dumps(stored))
    own = api.load_run(path)
    own.export(tmp_path / "export", kind)
    card, answer = snippet_of(tmp_path / "export")
    assert "/tmp" not in card and str(run.path.parent) not in card and f"`{kind}`" in card
    for text in [*TEXTS, "xy, z. a-b", "x北京y z"]:
        row = ("?", text) if kind == "qa" else (text,)
        expected = next(own.predict([row], kind))["prediction"]
        if kind == "tagging":
            expected = [{key: one[key] for key in one if key != "score"} for one in expected]
        assert answer(*row) == nearly(expected)


def test_a_roberta_taggers_card_parts_words_as_predict_does(tmp_path):
    (tmp_path / "a.conll").write_text("".join(f"in O\nP{n} B-LOC\nx I-LOC\n\n" for n in range(30)))
    task = {"name": "`tags`", "kind": "tagging", "train": "a.conll", "prefix": "q "}
    (tokenizer := byte_tokenizer()).add_tokens(["."])
    run = api.load_run(quick_run(tmp_path, [task], "roberta", tokenizer))
    run.export(tmp_path / "export")
    card, answer = snippet_of(tmp_path / "export")
    for text in ("in Paris.", "Paris. in  Rome x."):
        assert answer(text) == [
            {key: one[key] for key in one if key != "score"}
            for one in next(run.predict([text]))["prediction"]
        ]
    assert "`pipeline`" in card and "# `` `tags` ``" in card


def test_a_quantised_graph_is_scored_and_a_loss_is_refused(tmp_path, monkeypatch):
    toy = write_experiment(
        tmp_path,
        ("colours", "early"),
        train={"steps": 60, "optimizer": "adamw"},
        sampler={"strategy": "uniform"},
    )
    trained, run = train(toy, tmp_path / "run"), api.load_run(tmp_path / "run")
    scores = run.export(tmp_path / "small.onnx", format="onnx", quantize="int8", max_loss=6)["quantised"]
    assert {name: own["fp32"] for name, own in scores.items()} == {
        name: own["score"] for name, own in trained["tasks"].items()
    }
    assert scores["colours"]["int8"] > 70
    (tmp_path / "colours-dev.csv").rename(tmp_path / "gone.csv")
    run.export(tmp_path / "unscored.onnx", format="onnx", quantize="int8", max_loss=float("inf"))
    (tmp_path / "gone.csv").rename(tmp_path / "colours-dev.csv")
    [task] = with_dev_rows(saved := FinishedRun(run.path), "colours")
    logits = AsTrained(tmp_path / "unscored.onnx").logits(task.dev["dev"], task)
    np.testing.assert_allclose(logits, saved.model.logits(task.dev["dev"], task), atol=0.15)

    class Contrary(AsTrained):
        def logits(self, examples, task):
            return -super().logits(examples, task)

    monkeypatch.setattr("wcacl_fast.workflows.export.quantised.AsTrained", Contrary)
    with pytest.raises(
        api.InputError, match=rf"'colours' scores 0 .*--max-loss {ceil(scores['colours']['fp32'])}\."
    ):
        run.export(tmp_path / "bad.onnx", "colours", format="onnx", quantize="int8")
    assert not list(tmp_path.glob("*bad*"))


def test_answers_take_the_format_of_their_name_and_text_stays_text(run, tmp_path):
    rows = [{"text": "a", "note": "=1+1"}, {"text": "x", "note": "-3"}]
    for name in ("out.csv", "out.xlsx", "out.txt"):
        run.write_predictions(rows, tmp_path / name, "classification", copy="note")
    run.write_predictions(rows, tmp_path / "lines.csv", "classification", format="jsonl", copy="note")
    table = list(csv.reader((tmp_path / "out.csv").open()))
    assert table[0] == ["note", "prediction", "probabilities.false", "probabilities.true"]
    assert [row[0] for row in table[1:]] == ["'=1+1", "-3"]
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
    assert (tmp_path / "lines.csv").read_text() == (tmp_path / "out.txt").read_text()
    experiment = run.path.parent / "quick.toml"
    for out, format, message in [
        (tmp_path / "a.parquet", None, "cannot be written"),
        (experiment, "jsonl", "an experiment"),
    ]:
        with pytest.raises(api.InputError, match=message):
            run.write_predictions(rows, out, "classification", format=format)
    assert api.load_experiment(experiment)


def test_two_writers_of_one_file_each_leave_a_whole_one(tmp_path):
    with file_at(out := tmp_path / "out.jsonl", ()) as slow:
        slow.write_text("slow's half")
        with file_at(out, ()) as quick:
            quick.write_text("quick's whole")
        assert out.read_text() == "quick's whole"
        slow.write_text("slow's whole")
    assert out.read_text() == "slow's whole" and len(list(tmp_path.iterdir())) == 1


def test_a_shell_loses_nothing(run, tmp_path):
    toy = write_experiment(tmp_path, ("moods",))
    (tmp_path / "all.jsonl").write_text("earlier\n")
    command = f"{sys.executable} -m wcacl_fast"
    predict = f"{command} predict {run.path} moods-dev.csv --task regression"
    script = (
        f"{predict} --out /dev/stdout >> all.jsonl; {predict} > /dev/full; {command} train {toy} --out run "
        "2>&1 | head -1"
    )
    said = subprocess.run(script, shell=True, cwd=tmp_path, capture_output=True, text=True).stderr
    first, *others = (tmp_path / "all.jsonl").read_text().splitlines()
    assert (first, len(others)) == ("earlier", 19)
    assert (
        said.splitlines()[-1].startswith("error: standard output cannot be written")
        and "Traceback" not in said
    )
    assert results(tmp_path / "run")["train"]["steps"] == 12


def test_damaged_weights_are_named_and_replaced_ones_can_be_loaded(run, tmp_path):
    shutil.copytree(run.path, tmp_path / "run")
    file = tmp_path / "run" / "model" / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-2000] + bytes(2000))
    with pytest.raises(api.InputError, match=r"model\.safetensors is damaged.*delete .*SHA256SUMS"):
        api.load_run(tmp_path / "run").evaluate()
    file.with_name("SHA256SUMS").unlink()
    assert api.load_run(tmp_path / "run").evaluate()["tasks"]


def test_a_report_that_cannot_be_written_is_one_message(run, monkeypatch, capsys):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("pathlib.Path.write_text", refuse)
    assert wcacl("report", run.path) == 2
    assert "report.html cannot be written (Permission denied)" in capsys.readouterr().err


def test_no_repeated_flag_is_dropped_in_silence(tmp_path, capsys):
    toy = write_experiment(tmp_path, ("moods",), train={"steps": 1})
    flags = "--vary", "train.lr=0.1,0.2", "--vary", "train.warmup=0,1", "--seeds", 2, "--seeds", 1
    assert wcacl("compare", toy, "--out", tmp_path / "out", *flags) == 0
    assert list(results(tmp_path / "out")["strategies"]) == [
        f"train.lr={a}:train.warmup={b}" for a in (0.1, 0.2) for b in (0, 1)
    ]
    assert "warning: --seeds is given more than once" in capsys.readouterr().err


def test_a_task_that_names_positions_answers_rows_that_have_names(tmp_path):
    (tmp_path / "rows.tsv").write_text("".join(f"{n:b} a\t{'xy'[n % 2]}\n" for n in range(40)))
    run = api.load_run(quick_run(tmp_path, [{"name": "own", "train": "rows.tsv", "text": 1, "label": 2}]))
    (tmp_path / "new.csv").write_text("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(TEXTS)))
    (tmp_path / "import.json").write_text(json.dumps([{"data": {"text": text}} for text in TEXTS]))
    frames = pd.read_csv(tmp_path / "new.csv"), pd.DataFrame([(text, "x") for text in TEXTS])
    for rows in (tmp_path / "new.csv", tmp_path / "import.json", *frames):
        assert list(run.predict(rows)) == nearly(list(run.predict(TEXTS)))
    with pytest.raises(api.InputError, match="data=rows"):
        run.evaluate(frames[0])


def test_fasttexts_labels_can_be_copied(run, tmp_path):
    (tmp_path / "a.txt").write_text("__label__x a b\n")
    assert next(run.predict(tmp_path / "a.txt", "regression", copy="label"))["label"] == ["x"]


@pytest.mark.parametrize("heading", ["", "text\r\n"])
def test_a_txt_file_has_a_text_on_each_line(run, tmp_path, heading):
    texts = ["a x, b; c" if not heading else "a x", "", "e f x z" if heading else "call, text"]
    (tmp_path / "new.txt").write_bytes(("\ufeff" + heading + "\r\n".join(texts) + "\r\n").encode())
    assert list(run.predict(tmp_path / "new.txt", "classification")) == list(
        run.predict(texts, "classification")
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "id\tbody\n1\ta\n"), ("a.txt", "id,body\n1,a\n"), ("a.txt.csv", "body\na\n")],
)
def test_a_table_without_the_column_is_not_answered_line_by_line(run, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(api.InputError, match="no column 'text'"):
        list(run.predict(tmp_path / name, "classification"))
