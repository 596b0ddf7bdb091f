"""All of a long text is read: by the recipe, in training, in answers and in an ONNX export."""

import gzip
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tomli_w
from scipy.special import softmax
from tokenizers import Tokenizer
from toy_data import byte_tokenizer
from toy_kinds import nearly, quick_run, write_tasks
from toy_run import PAIR, planned, train, write_experiment, write_pairs

from wcacl_fast import api
from wcacl_fast.errors import InputError

CASES = Path(__file__).parents[1] / "cases"
FILLER = "a b c d e f "
TEXTS = [
    FILLER * 9 + "x",
    "a x",
    FILLER * 9 + "y",
    "",
    FILLER * 4,
    FILLER * 99,
]  # the last is beyond the limit


@pytest.mark.parametrize(
    ("override", "windows"),
    [
        ("seed=1", [256, None]),
        ("model.pooling=first", [None, None]),
        ("model.max_length=32", [None, None]),
        ("task.one.max_length=32", [None, None]),
        ("train.recipe=paper", [None, None]),
    ],
)
def test_the_recipe_reads_one_text_whole_unless_told_where_to_cut(tmp_path, override, windows):
    write_pairs(tmp_path)
    tasks = [{"name": "one", "texts": "joined"}, {"name": "two"}]
    experiment = {
        "model": {"encoder": "encoder"},
        "task": [PAIR | {"label": "late"} | task for task in tasks],
    }
    (tmp_path / "toy.toml").write_text(tomli_w.dumps(experiment))
    assert [task.windows for task in planned(tmp_path / "toy.toml", override).settings.task] == windows


def test_a_pair_has_no_windows(tmp_path):
    with pytest.raises(InputError, match="`windows` is for a label of one whole text"):
        planned(write_pairs(tmp_path), "task.joint.windows=2")


def test_a_window_is_no_longer_than_the_encoder_was_trained_on_unless_that_cuts_a_pair(tmp_path):
    write_pairs(tmp_path)
    modules = [
        {"type": f"models.{kind}", "path": path} for kind, path in (("Transformer", ""), ("Pooling", "1"))
    ]
    (tmp_path / "encoder/modules.json").write_text(json.dumps(modules))
    (tmp_path / "encoder/sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    task = PAIR | {"name": "toy", "label": "late"}
    experiment = {"model": {"encoder": "encoder", "pooling": "mean"}, "task": [task]}
    (tmp_path / "toy.toml").write_text(tomli_w.dumps(experiment))
    plans = [planned(tmp_path / "toy.toml", f"task.toy.texts={texts}") for texts in ("joined", "pair")]
    assert [plan.tasks[0].config.max_length for plan in plans] == [20, 64]


def test_the_last_sentence_of_600_words_is_learnt_with_nothing_set(tmp_path):
    header, *rows = gzip.decompress((CASES / "last-sentence.csv.gz").read_bytes()).splitlines(keepends=True)
    (tmp_path / "train.csv").write_bytes(b"".join([header, *rows[:96]]))
    (tmp_path / "dev.csv").write_bytes(b"".join([header, *rows[96:]]))
    task = {"name": "team", "train": "train.csv", "dev": "dev.csv", "label": "team"}
    experiment = {"model": {"encoder": "google/bert_uncased_L-2_H-128_A-2"}, "task": [task]}
    (tmp_path / "toy.toml").write_text(tomli_w.dumps(experiment))
    result = train(tmp_path / "toy.toml", tmp_path / "run")["tasks"]["team"]
    assert result["score"] >= 85 and result["examples"] == 24


def test_training_says_of_a_single_row_that_it_is_beyond_the_last_window(tmp_path, capsys):
    toy = write_experiment(tmp_path, ("moods",), train={"steps": 2})
    with (tmp_path / "moods-train.csv").open("a") as file:
        file.write(f"{'j ' * 60},sad\n{'k ' * 61},sad\n")
    train(toy, tmp_path / "run", "task.moods.windows=2")
    assert "1 of 48 rows are truncated to fit 2 windows of 32 tokens" in capsys.readouterr().err


def test_an_onnx_graph_makes_the_windows_itself(tmp_path, caplog):
    tasks = {task["name"]: task for task in write_tasks(tmp_path)}
    chosen = [
        tasks["classification"] | {"windows": 8, "prefix": "q "},
        tasks["regression"] | {"max_length": 30},  # which cannot share the other's states
        tasks["tagging"] | {"prefix": "q "},  # which can
    ]
    run = api.load_run(quick_run(tmp_path, chosen, "roberta", byte_tokenizer(), type_vocab_size=1))
    answers = list(run.predict(TEXTS, "classification"))
    assert answers[0] != answers[2] and "1 of 6 rows were cut to fit its `windows`" in caplog.text
    rows, names = [{"text": text, "words": text} for text in TEXTS], list(run.results["tasks"])
    alone = zip(*(run.predict(rows, name) for name in names), strict=True)
    assert [list(row.values()) for row in run.predict(rows, names)] == nearly(list(map(list, alone)))

    run.export(tmp_path / "all.onnx", format="onnx")
    session = onnxruntime.InferenceSession(tmp_path / "all.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    tokenizer = Tokenizer.from_str(metadata["tokenizer"])
    tokenizer.enable_truncation(json.loads(metadata["tasks"])["classification"]["max_length"])
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    for batch in ([0, 1, 2, 3, 4, 5], [0], [1], [1, 3]):
        rows = tokenizer.encode_batch(["q " + TEXTS[row] for row in batch])
        feed = {i.name: [getattr(row, fields[i.name]) for row in rows] for i in session.get_inputs()}
        logits, tags = session.run(["classification.logits", "tagging.logits"], feed)
        expected = [list(answers[row]["probabilities"].values()) for row in batch]
        np.testing.assert_allclose(softmax(logits, axis=1), expected, atol=1e-5)
        assert tags.shape[1] == min(len(rows[0]), 24)  # so a short text is not filled up to a window

    run.export(tmp_path / "stock", "classification")
    assert "a transformers model cuts a text at 24 tokens" in caplog.text
    with (tmp_path / "rows.jsonl").open("a") as file:
        file.write("".join(f'\n{{"text": "{FILLER * 9}", "classification": "x"}}' for _ in range(5)))
    with pytest.raises(InputError, match=r"% of its rows have over 24 tokens.*--format onnx"):
        run.export(tmp_path / "cut", "classification")
    assert not (tmp_path / "cut").exists()
