"""An export gives its run's answers, with NumPy, `tokenizers` and ONNX Runtime alone."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock, patch

import numpy as np
import onnx
import pandas as pd
import pytest
from toy_kinds import nearly, quick_run, write_tasks

from wcacl_fast import api, serving
from wcacl_fast.kinds.calibration import NEVER_SURE
from wcacl_fast.kinds.new_rows import unlabelled_source
from wcacl_fast.run.folder import Run
from wcacl_fast.workflows.export.int8 import quantise

TEXTS = ["a x", "b y z c d e f", "", "f e z " * 30, "x [SEP] c", "d", "z z y a", "c x b z"]
ROWS = [{"text": text, "words": text, "more": TEXTS[-n], "id": n} for n, text in enumerate(TEXTS)]
QUESTIONS = [{"question": "a b", "context": text, "id": n} for n, text in enumerate(TEXTS)]
MAP = [[0, 0], [0.6, 0.4], [1, 1]]
CALIBRATIONS = {
    "classification": {"temperature": 0.3, "thresholds": {"true": 0.4}, "confidence_map": MAP},
    "multilabel": {"temperature": 2.0, "thresholds": {"x": 0.3, "z": 0.6}},
    "ranking": {"confidence_map": MAP},
    "tagging": {"temperature": 0.5},
    "qa": {"temperature": 3.0, "no_answer_threshold": 0.5},
    "pair": {"confidence_map": MAP, "least_confidence": NEVER_SURE},
}
NAMES = [*CALIBRATIONS, "regression", "joined", "rescaled", "san", "aligned"]

ALONE = """
import json, sys
before = set(sys.modules)
from wcacl_fast import serving
export, requests = serving.load(sys.argv[1]), json.load(sys.stdin)
answers = {name: export.predict(rows, name) for name, rows in requests.items()}
loaded = {name.partition(".")[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names)
print(json.dumps([answers, sorted(name for name in loaded if not name.startswith(("_", "cython")))]))
"""


def rows_for(name):
    return QUESTIONS if name == "qa" else ROWS


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """About half of each task's answers are sure."""
    folder = tmp_path_factory.mktemp("served")
    tasks = {task["name"]: task for task in write_tasks(folder)}
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    (folder / "rows.jsonl").write_text("\n".join(json.dumps(row | {"more": row["text"][2:]}) for row in rows))
    two = {"train": "rows.jsonl", "label": "classification", "text": ["text", "more"]}
    tasks["tagging"] |= {"scheme": "bio", "overlap": 3, "prefix": "q "}
    tasks["qa"] |= {"overlap": 2}
    others = [
        two | {"name": "pair"},
        *(two | {"name": head, "head_type": head} for head in ("san", "aligned")),
        two | {"name": "joined", "texts": "joined", "windows": 3, "prefix": "q "},
        tasks["regression"] | {"name": "rescaled", "head": "regression", "label_map": {"0": 7000, "1": 3000}},
    ]
    path = quick_run(folder, [*tasks.values(), *others])
    Run(path).save_calibrations({name: {"least_confidence": 0} | keys for name, keys in CALIBRATIONS.items()})
    fitted, run = {}, api.load_run(path)
    for name, keys in CALIBRATIONS.items():
        confidences = sorted(answer["confidence"] for answer in run.predict(rows_for(name), name))
        fitted[name] = {"least_confidence": sum(confidences[3:5]) / 2} | keys
    Run(path).save_calibrations(fitted)
    return api.load_run(path)


@pytest.fixture(scope="module")
def export(run):
    run.export(run.path.with_name("all.onnx"), format="onnx")
    return serving.load(run.path.with_name("all.onnx"))


@pytest.mark.parametrize("name", NAMES)
def test_every_kind_gets_the_runs_answers_together_and_alone(run, export, name):
    rows = rows_for(name)
    expected = list(run.predict(rows, name))
    assert export.predict(rows, name) == nearly(expected)
    assert [export.predict([row], name)[0] for row in rows] == nearly(expected)
    if name in CALIBRATIONS:
        assert {answer["sure"] for answer in expected} == {False, name != "pair"}


@pytest.fixture(scope="module")
def small(export):
    with patch("wcacl_fast.workflows.export.int8._LEAST_ROWS", 16):  # the toy's tables are rounded too
        quantise(export.path, path := export.path.with_name("small.onnx"))
    return serving.load(path)


@pytest.mark.parametrize("name", NAMES)
def test_in_int8_no_kind_of_row_depends_on_its_batch(export, small, name):
    rows = rows_for(name)
    together = small.predict(rows, name)
    assert [small.predict([row], name)[0] for row in rows] == nearly(together)
    assert together != export.predict(rows, name)


def with_margins(small, margins, path):
    model = onnx.load(small.path)
    onnx.helper.set_model_props(model, small.model.metadata | {"margins": json.dumps(margins)})
    onnx.save(model, path)
    return serving.load(path)


@pytest.mark.parametrize("name", ["multilabel", "tagging", "qa"])
def test_in_int8_close_calls_alone_are_computed_precisely(export, small, name, tmp_path):
    task = export.task(name)
    [examples] = task.stream(unlabelled_source(task.config, rows_for(name)), export.sequencer)
    exact = export.model.logits(examples, task)
    rough = with_margins(small, {}, tmp_path / "rough").model.logits(examples, task)
    precise = with_margins(small, {name: 1e3}, tmp_path / "precise").model.logits(examples, task)
    rows = examples.rows.repeat(examples.lengths) if task.kind.per_token else examples.rows
    has_text = np.array(TEXTS)[rows] != ""
    assert np.std((precise - exact)[has_text]) < np.std((rough - exact)[has_text]) / 8
    assert 2 < json.loads(small.model.metadata["margins"])[name] / np.std(rough - exact) < 10

    margins = np.geomspace(1e-4, 10, 40).tolist()
    margin = next(each for each in margins if task.close_calls(rough, examples, each).sum() >= 3)
    is_close = task.close_calls(rough, examples, margin)
    mixed = with_margins(small, {name: margin}, tmp_path / "mixed")
    expected = np.where(is_close[rows, None], precise, rough)
    assert not is_close.all()
    np.testing.assert_allclose(mixed.model.logits(examples, task), expected, atol=1e-6)
    assert mixed.predict(rows_for(name), name) == task.answers(mixed.model.logits(examples, task), examples)


def test_tasks_share_the_precise_pass_but_not_their_close_calls(tmp_path, monkeypatch):
    names = ["all", "half"]
    [labels] = [task for task in write_tasks(tmp_path) if task["name"] == "multilabel"]
    run = api.load_run(quick_run(tmp_path, [labels | {"name": name} for name in names]))
    run.export(tmp_path / "small", format="onnx", quantize="int8", max_loss=100)
    small = serving.load(tmp_path / "small")
    task = small.task("half")
    [examples] = task.stream(unlabelled_source(task.config, ROWS), small.sequencer)
    margin = float(np.median(np.abs(small.model.logits(examples, task)).min(axis=1)))
    mixed = with_margins(small, {"all": 1e3, "half": margin}, tmp_path / "mixed")
    apart = {name: mixed.predict(ROWS, name) for name in names}
    assert 0 < task.close_calls(mixed.model.logits(examples, task), examples, margin).sum() < len(ROWS)

    monkeypatch.setattr(mixed.model, "_outputs", passes := Mock(wraps=mixed.model._outputs))
    together = mixed.predict(ROWS, names)
    assert passes.call_count == 2
    for name in names:
        ours, alone = (
            [list(row["probabilities"].values()) for row in rows]
            for rows in ([row[name] for row in together], apart[name])
        )
        np.testing.assert_allclose(ours, alone, atol=1e-7)


@pytest.mark.parametrize("name", ["multilabel", "tagging", "qa"])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_small_error_changes_only_the_answers_of_close_calls(export, name, is_calibrated):
    task, rng, margin = export.task(name), np.random.default_rng(0), 0.1
    least = None if not is_calibrated else {"multilabel": 0.4, "tagging": 0.1, "qa": 0.2}[name]
    task = replace(task, calibration=replace(task.calibration, least_confidence=least))
    examples = next(task.stream(unlabelled_source(task.config, 100 * rows_for(name)), export.sequencer))
    logits = 2 * rng.standard_normal(export.model.logits(examples, task).shape, np.float32)
    moved = logits + rng.uniform(-margin / 2, margin / 2, logits.shape).astype(np.float32)

    def decided(answer):
        found = answer["prediction"]
        found = [one | {"score": None} for one in found] if name == "tagging" else found
        return found, answer.get("sure")

    before, after = (map(decided, task.answers(each, examples)) for each in (logits, moved))
    changed = np.array([one != other for one, other in zip(before, after, strict=True)])
    is_close = task.close_calls(logits, examples, margin)
    assert changed.any() and is_close[changed].all() and is_close.mean() < 0.5


def test_only_kinds_with_close_calls_pay_for_the_precise_branch(run, small, tmp_path):
    assert json.loads(small.model.metadata["margins"]).keys() == {"multilabel", "tagging", "qa"}
    onnx.checker.check_model(small.path)
    run.export(tmp_path / "classes.onnx", "classification", format="onnx", quantize="int8", max_loss=100)
    assert "If" not in {node.op_type for node in onnx.load(tmp_path / "classes.onnx").graph.node}


def test_nothing_else_is_imported(export):
    requests = {name: rows_for(name) for name in NAMES}
    printed = subprocess.check_output(
        [sys.executable, "-c", ALONE, export.path], input=json.dumps(requests), text=True
    )
    answers, libraries = json.loads(printed)
    assert libraries == ["numpy", "onnxruntime", "tokenizers", "wcacl_fast"]
    assert answers == nearly({name: export.predict(rows, name) for name, rows in requests.items()})


def test_rows_may_take_any_form(run, export, tmp_path):
    pairs, frame = [(row["text"], row["more"]) for row in ROWS], pd.DataFrame(ROWS)
    frame.to_csv(tmp_path / "new.csv")
    for form in (pairs, list(map(list, pairs)), iter(pairs), frame, tmp_path / "new.csv"):
        assert export.predict(form, "joined") == export.predict(ROWS, "joined")
    assert export.predict(TEXTS, "regression") == export.predict(ROWS, "regression")
    assert export.predict([["a", "x"]], "tagging") == nearly(list(run.predict([["a", "x"]], "tagging")))
    assert export.predict([], "qa") == []
    assert export.predict(TEXTS, "multilabel", top=2) == nearly(list(run.predict(TEXTS, "multilabel", top=2)))
    names = ["regression", "pair", "multilabel", "tagging"]
    assert export.predict(ROWS, names, copy="id") == nearly(list(run.predict(ROWS, names, copy="id")))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("texts", [TEXTS, ['["a", "x"]', " é\n"], ["a", "half \ud800"], ["a", None], []])
def test_a_list_of_texts_takes_a_short_way_to_the_same_outcome(run, export, caplog, name, texts):
    def outcome(model, rows):
        caplog.clear()
        try:
            return list(model.predict(rows, name)), caplog.messages
        except api.InputError as error:
            return str(error)

    for model in (run, export):
        assert outcome(model, texts) == outcome(model, iter(texts))


def test_threads_get_their_own_answers(export):
    requests = [([row], name) for name in NAMES for row in rows_for(name)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(export.predict, *zip(*requests, strict=True)))
    assert answers == [export.predict(*request) for request in requests]


@pytest.mark.parametrize(
    ("rows", "name", "message"),
    [
        (["a x"], "pair", r"row 1: this row has 1 part.*\(text, more\)"),
        (["a x"], "joined", "row 1: this row has 1 part"),
        ([{"text": "a x"}], "pair", "there is no column 'more'"),
        ([("7", "a x")], "regression", "stands where a label would"),
        (["a", "\ud83d"], "regression", "row 2: .* half of a character"),
        ([{"question": "a"}], "qa", "row 1, context: this needs a text"),
        ([("a", "\ud83d")], "qa", "half of a character"),
        ("a x", "regression", "put it in a list"),
        (["a x"], "regresion", "Did you mean 'regression'"),
        (["a x"], None, "has several tasks"),
    ],
)
def test_a_wrong_request_is_refused(export, rows, name, message):
    with pytest.raises(serving.InputError, match=message):
        export.predict(rows, name)


def test_a_wrong_file_is_refused(export, tmp_path):
    (tmp_path / "cut").write_bytes(export.path.read_bytes()[:2000])
    (tmp_path / "empty").touch()
    model = onnx.load(export.path)
    onnx.helper.set_model_props(model, export.model.metadata | {"format": "99"})
    onnx.save(model, tmp_path / "newer")
    onnx.helper.set_model_props(model, {})
    onnx.save(model, tmp_path / "foreign")
    messages = {"gone": "is no file", "newer": "format 99.*Upgrade", "foreign": "names no tasks"}
    for name, message in (messages | dict.fromkeys(["cut", "empty"], "cannot be opened")).items():
        with pytest.raises(serving.InputError, match=f"{name} .*{message}"):
            serving.load(tmp_path / name)


def test_an_export_names_no_file(export):
    assert not any(name in export.model.metadata["tasks"] for name in ("rows.jsonl", "qa.json", "served"))
