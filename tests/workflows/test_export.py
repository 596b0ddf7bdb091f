import json
import shlex
import sys
from functools import cache

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from datasets import Dataset
from tokenizers import Tokenizer
from toy_data import byte_tokenizer
from toy_kinds import nearly, quick_run, write_tasks
from toy_models import PACKED
from toy_run import contents, train, wcacl, write_experiment

from wcacl_fast import api, serving
from wcacl_fast.data.schemes import Scheme
from wcacl_fast.workflows.export.int8 import quantise

TEXTS = ["a x", "b y z c d e f", "", "f e " * 20]  # the last is cut, or read in windows
WORDS = [["a", "x"], ["b", "y", "z", "c", "d", "e", "f"], ["z"]]
QUESTIONS, CONTEXTS = ["a", "b c", "d"], ["a b x c", "x", "e f y z x a"]
BORROWERS = [
    {"name": "rescaled", "kind": "regression", "head": "regression", "label_map": {"0": 7000, "1": 3000}},
    {"name": "fewer", "kind": "multilabel", "head": "multilabel", "label_map": {"1": "z", "0": "x"}},
    {"name": "whole", "kind": "regression", "head": "regression", "windows": 4},
]


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    @cache
    def run_of(family, pooling="first"):
        folder = tmp_path_factory.mktemp(family)
        tasks = write_tasks(folder) + [
            task | {"train": "rows.jsonl", "label": "ranking"} for task in BORROWERS
        ]
        settings = {"tokenizer": byte_tokenizer(), "type_vocab_size": 1} if family == "roberta" else {}
        stock = "AutoModelForMaskedLM" if family == "modernbert" else "AutoModel"  # it has a pooler then
        return api.load_run(quick_run(folder, tasks, family, pooling=pooling, kind=stock, **settings))

    return run_of


def inputs_for(kind):
    """As `predict` takes them, and as a tokeniser does."""
    if kind == "qa":
        return {"question": QUESTIONS, "context": CONTEXTS}, list(zip(QUESTIONS, CONTEXTS, strict=True))
    if kind == "tagging":
        return {"words": WORDS}, [" ".join(words) for words in WORDS]
    return {"text": TEXTS}, TEXTS


def assert_same_answers(run, name, kind, labels, logits, encodings):
    """Decodes the logits as a user of the exported model would."""
    columns, texts = inputs_for(kind)
    answers, logits = run.predict(Dataset.from_dict(columns), name), torch.as_tensor(logits).double()
    for answer, row, encoding, text in zip(answers, logits, encodings, texts, strict=True):
        if kind == "regression":
            assert [answer["prediction"]] == nearly(row.tolist())
        elif kind == "tagging":
            best = row[[encoding.char_to_token(start) for start in range(0, len(text), 2)]].softmax(1).max(1)
            tags = [labels[tag] for tag in best.indices]
            scores = [
                best.values[entity.start : entity.stop].mean().item()
                for entity in Scheme(tags).entities(tags)
            ]
            assert [answer["tags"], [one["score"] for one in answer["prediction"]]] == nearly([tags, scores])
        elif kind == "qa":
            inside = [token for token, part in enumerate(encoding.sequence_ids) if part == 1]
            score, first, last = max((row[a, 0] + row[b, 1], a, b) for a in inside for b in inside if a <= b)
            span = text[1][encoding.offsets[first][0] : encoding.offsets[last][1]]
            assert [answer["prediction"], answer["score"]] == nearly([span, score.item()])
        else:
            probabilities = row.sigmoid() if kind == "multilabel" else row.softmax(0)
            assert answer["probabilities"] == nearly(dict(zip(labels, probabilities.tolist(), strict=True)))


def assert_exports_to_transformers(run, name, kind, folder):
    run.export(folder, name)
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    suffix = {"qa": "QuestionAnswering", "tagging": "TokenClassification"}.get(kind, "SequenceClassification")
    model, report = getattr(transformers, f"AutoModelFor{suffix}").from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()) and model.config.architectures == [type(model).__name__]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(inputs_for(kind)[1], padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        outputs = model(**inputs)
    logits = torch.stack([outputs.start_logits, outputs.end_logits], -1) if kind == "qa" else outputs.logits
    assert_same_answers(run, name, kind, list(model.config.id2label.values()), logits, inputs.encodings)


@pytest.mark.parametrize(
    ("family", "pooling"), [*((family, "first") for family in PACKED), ("modernbert", "mean")]
)
def test_every_kind_answers_in_transformers_as_it_does_here(run_of, tmp_path, family, pooling):
    run = run_of(family, pooling)
    for task in api.load_experiment(run.path / "experiment.toml").tasks:
        if not task.windows:
            assert_exports_to_transformers(run, task.name, task.kind, tmp_path / task.name)


def test_a_pipeline_knows_the_labels_and_what_to_do_with_the_logits(run_of, tmp_path):
    run = run_of("bert")
    for name in ("classification", "fewer", "regression"):
        assert wcacl("export", run.path, "--task", name, "--out", tmp_path / "new" / name) == 0
        pipeline = transformers.pipeline("text-classification", str(tmp_path / "new" / name), device="cpu")
        (answer,) = run.predict(Dataset.from_dict({"text": ["a x"]}), name)
        expected = answer.get("probabilities", {"regression": answer["prediction"]})
        assert {one["label"]: one["score"] for one in pipeline("a x", top_k=None)} == nearly(expected)


@pytest.mark.parametrize(
    ("family", "pooling", "words"),
    [
        ("roformer", "first", "no roformer model for classification"),
        ("bert", "mean", "reads the mean"),
        ("modernbert", "mean", "reads the mean"),  # this one comes without a pooler, and gets no new one
    ],
)
def test_a_head_that_transformers_builds_otherwise_is_refused(tmp_path, family, pooling, words):
    sizes = {"width": 48, "heads": 4, "embedding_size": 48}
    run = api.load_run(quick_run(tmp_path, write_tasks(tmp_path), family, pooling=pooling, **sizes))
    with pytest.raises(api.InputError, match=f"{words}.*--format onnx"):
        run.export(tmp_path / "out", "classification")
    assert not list(tmp_path.glob("*out*"))
    assert_exports_to_transformers(run, "tagging", "tagging", tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "pooling"),
    [*((family, "first") for family in PACKED), ("bert", "mean"), ("modernbert", "mean")],
)
def test_one_onnx_file_answers_every_task_on_its_own(run_of, tmp_path, capsys, family, pooling):
    run, file = run_of(family, pooling), tmp_path / "all.onnx"
    capsys.readouterr()
    assert wcacl("export", run.path, "--format", "onnx", "--out", file) == 0
    assert capsys.readouterr().out == f"{file}\n" and list(tmp_path.iterdir()) == [file]
    assert b"site-packages" not in file.read_bytes()
    session = onnxruntime.InferenceSession(file)
    metadata = session.get_modelmeta().custom_metadata_map
    tasks, tokenizer = json.loads(metadata["tasks"]), Tokenizer.from_str(metadata["tokenizer"])
    assert metadata["format"] == "1" and list(tasks) == list(run.results["tasks"])
    assert tasks["ranking"]["positive"] == "1" and tasks["fewer"]["labels"] == ["0", "1"]
    assert {tuple(given.shape) for given in session.get_inputs()} == {("batch", "length")}

    def ask(encodings, output):
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        feed = {i.name: [getattr(one, fields[i.name]) for one in encodings] for i in session.get_inputs()}
        return session.run([output], feed)[0]

    for name, task in tasks.items():
        tokenizer.enable_truncation(task["max_length"])
        texts = inputs_for(task["kind"])[1]
        encodings = tokenizer.encode_batch(texts)
        logits = ask(encodings, task["output"])
        assert_same_answers(run, name, task["kind"], task["labels"], logits, encodings)
        (alone,) = ask(tokenizer.encode_batch(texts[:1]), task["output"])
        np.testing.assert_allclose(alone, logits[0, : len(alone)], rtol=1e-4, atol=1e-5)

    quantise(file, tmp_path / "int8.onnx")
    whole, small = serving.load(file), serving.load(tmp_path / "int8.onnx")
    session = onnxruntime.InferenceSession(small.path)  # which `ask` now uses, with all the padding
    for name in ("multilabel", "whole"):
        tokenizer.enable_truncation(tasks[name]["max_length"])
        alone = [ask(tokenizer.encode_batch([text]), f"{name}.logits")[0] for text in TEXTS]
        np.testing.assert_allclose(ask(tokenizer.encode_batch(TEXTS), f"{name}.logits"), alone, 1e-6, 1e-5)
    exact, rounded = (
        np.array([list(row["probabilities"].values()) for row in export.predict(TEXTS, "multilabel")])
        for export in (whole, small)
    )
    assert 0 < np.abs(rounded - exact).max() < 0.2 * np.ptp(exact, axis=0).max()


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert wcacl("export", *arguments) == 2
    output = capsys.readouterr()
    assert output.out == "" and output.err.startswith("error: ") and output.err.count("\n") == 1
    return output.err


def test_nothing_is_overwritten(run_of, tmp_path, capsys, monkeypatch):
    run, empty = run_of("bert").path, tmp_path / "empty"
    empty.mkdir()
    monkeypatch.chdir(empty)
    (tmp_path / "file").write_text("mine")
    before = contents(tmp_path), contents(run)
    for out, format, words in [
        (tmp_path, "transformers", "already exists"),
        (run / "model", "transformers", "already exists"),
        (tmp_path / "file", "transformers", "already exists"),
        (tmp_path / "file" / "a", "transformers", "cannot be written"),
        (".", "transformers", "the current folder"),
        (tmp_path / "file", "onnx", "already exists"),
        (empty, "onnx", "is a folder"),
    ]:
        assert words in refusal(capsys, run, "--task", "qa", "--out", out, "--format", format)
    assert "name one with --task" in refusal(capsys, run, "--out", "a")
    assert "--task once" in refusal(capsys, run, "--out", "a", "--task", "qa", "--task", "fewer")
    assert "no head 'new'" in refusal(capsys, run, "--out", "a", "--task", "new", "--set", "task.0.name=new")
    monkeypatch.setattr("wcacl_fast.workflows.export.onnx_file._LARGEST", 1000)
    assert "one file holds 2" in refusal(capsys, run, "--out", "a", "--format", "onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "wcacl-fast[onnx]" in refusal(capsys, run, "--out", "a", "--format", "onnx")
    assert (contents(tmp_path), contents(run)) == before
    monkeypatch.chdir(tmp_path)
    assert wcacl("export", run, "--task", "qa", "--out", empty) == 0 and (empty / "config.json").is_file()


def test_experts_name_the_command_that_exports_one_of_them(tmp_path, capsys):
    meta = {"steps": 1, "inner_steps": 1}
    toy = write_experiment(tmp_path, ("moods", "tones"), train={"steps": None}, meta=meta)
    train(toy, tmp_path / "a run", command="experts")
    message = refusal(capsys, tmp_path / "a run", "--task", "tones", "--out", tmp_path / "out")
    assert wcacl(*shlex.split(message.partition(": wcacl ")[2])) == 0
    assert json.loads((tmp_path / "out" / "config.json").read_text())["label2id"] == {"glad": 0, "sad": 1}

    file, mixture = tmp_path / "tones-dev.csv", api.load_run(tmp_path / "a run", blend="hard")
    rows = list(mixture.predict(file, ["moods", "tones"]))
    assert [row["tones"] for row in rows] == list(mixture.predict(file, "tones"))
    assert sorted(rows[0]["moods"]["gate"].values()) == [0, 1]
    with pytest.raises(api.InputError, match="would overwrite"):
        mixture.write_predictions(file, mixture.path / "gate.safetensors", "tones")
