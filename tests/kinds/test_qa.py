import gzip
import json
from itertools import pairwise
from math import inf, log

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_data import (
    LETTERS,
    byte_tokenizer,
    letter_tokenizer,
    load,
    question,
    sequences,
    squad,
    to_answer,
    to_evaluate,
)

from wcacl_fast.batching.packing import Item, Shape, pack
from wcacl_fast.config import TaskConfig
from wcacl_fast.data.examples import Head
from wcacl_fast.data.records import lookup
from wcacl_fast.data.windows import windows
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS
from wcacl_fast.kinds.qa import question_scores
from wcacl_fast.model.objectives import OBJECTIVES
from wcacl_fast.scoring.measuring import measure

HEAD = Head("qa", "qa", ("start", "end"))
CONTEXT = "A b c d É f g h i j"  # a token per letter; with a one-letter question, windows of 10 hold 6


def qa(folder, content, max_length=10, overlap=2, **settings):
    return load(
        folder, content, content, suffix="", kind="qa", max_length=max_length, overlap=overlap, **settings
    )


def perfect_logits(examples):
    logits = np.zeros((len(examples.tokens), 2), dtype=np.float32)
    for start, (first, last) in zip(examples.offsets, examples.targets.astype(int), strict=False):
        logits[start + first, 0] = logits[start + last, 1] = 5 if first else 1
    return logits


@given(st.integers(0, 200), st.integers(1, 20), st.integers(0, 20))
def test_every_token_is_in_some_window(n_tokens, step, overlap):
    found = windows(n_tokens, step + overlap, overlap)
    assert found and {token for window in found for token in window} == set(range(n_tokens))
    for before, after in pairwise(found):
        assert (len(before), before.stop - after.start) == (step + overlap, overlap)
        assert after.stop > before.stop


@pytest.mark.parametrize("tokenizer", [letter_tokenizer(), byte_tokenizer()])
def test_windows_equal_those_of_the_tokenizers_library(tmp_path, tokenizer):
    """The tokenisers are its own, since a call with `truncation` leaves that on in a shared one."""
    context = " ".join(f"w{number}" for number in range(300))
    content = squad((context, question("why not", ("w7", 21))))
    task = qa(tmp_path, content, max_length=384, overlap=None, tokenizer=tokenizer)
    asked, passage = (
        tokenizer.backend_tokenizer.encode(t, add_special_tokens=False) for t in ("why not", context)
    )
    passage.truncate(384 - len(asked) - tokenizer.num_special_tokens_to_add(pair=True), stride=128)
    stock = [
        tokenizer.backend_tokenizer.post_process(asked, part).ids for part in (passage, *passage.overflowing)
    ]
    assert [window[: len(ids)] for window, ids in zip(sequences(task.train), stock, strict=True)] == stock
    assert task.train.lengths.tolist() == [len(ids) for ids in stock] and len(stock) > 3
    assert task.kind.predictions(perfect_logits(task.train), task.train)[0]["prediction"] == "w7"


def test_a_window_without_the_whole_answer_points_at_the_first_token(tmp_path):
    task = qa(tmp_path, squad((CONTEXT, question("x", ("f g", 10)), question("y", ("É f", 8)))))
    assert task.head == HEAD
    assert task.train.rows.tolist() == [0, 0, 1, 1]  # a to f, then e to j
    assert task.train.targets.tolist() == [[0, 0], [4, 5], [7, 8], [3, 4]]
    assert task.train.segments[:10].tolist() == [0] * 3 + [1] * 7
    assert task.kind.prior_loss(task.train) == pytest.approx(log(10))


def test_misplaced_answers_are_realigned_or_counted(tmp_path, caplog):
    asked = question("x", ("c d", 6)), question("y", ("c d", 60)), question("z", (" ", 1)), question("w")
    task = qa(tmp_path, squad((CONTEXT, *asked)))
    assert task.train.targets.tolist() == [[5, 6], [0, 0]]
    assert (task.dev["dev"].n_rows, task.skipped) == (3, 4)
    assert "2 row(s) with an answer that is not where the file says" in caplog.text
    assert "the first at data[0].paragraphs[0].qas[1]" in caplog.text


@pytest.mark.parametrize(("text", "span"), [("c d", [6, 8]), ("C-D.", [4, 6])])
def test_mrqa_spans_are_checked_against_their_text(tmp_path, text, span):
    asked = {"question": "x", "answers": [text], "detected_answers": [{"text": text, "char_spans": [span]}]}
    task = qa(tmp_path, json.dumps({"context": CONTEXT, "qas": [asked]}))
    assert task.train.targets.tolist() == [[5, 6], [0, 0]]


def test_long_questions_are_cut(tmp_path):
    task = qa(tmp_path, squad((CONTEXT, question("x" * 50, ("j", 18)))))
    assert (task.summary()["truncated"], task.summary()["max_length"]) == (2, 10)
    assert measure(task, {"dev": perfect_logits(task.dev["dev"])}, task.dev)["score"] == 100


def test_the_loss_by_hand_in_a_batch_with_empty_fillers(tmp_path):
    train = qa(tmp_path, squad(("a b", question("x", ("a b", 0))))).train  # [CLS] x [SEP] a b [SEP]
    batch = pack([Item(train, 0, 6, 0)] * 2, lambda shape: Shape(13, 5, 6, 3))
    logits = torch.full((13, 3), -inf)
    logits[:, :2] = 0
    logits[3, 0], logits[6:12, :2] = log(5), -1000
    logits.requires_grad_()
    losses = OBJECTIVES["qa"].losses(logits, batch.targets, batch)
    assert losses[:2].tolist() == pytest.approx([(log(2) + log(6)) / 2, log(6)])
    (losses * torch.tensor([2, 0, 0, 0, 0])).sum().backward()
    assert losses.isfinite().all() and logits.grad.isfinite().all()
    assert logits.grad[:7, 0].tolist() == pytest.approx([0.1, 0.1, 0.1, -0.5, 0.1, 0.1, 0])


def test_the_answer_is_the_best_span_of_any_window_in_its_original_characters(tmp_path):
    task = qa(tmp_path, squad((CONTEXT, question("x", ("b", 2)))))
    dev = task.dev["dev"]
    logits = np.zeros((20, 2), dtype=np.float32)
    logits[[0, 1, 9, 10]] = 9  # not in the passage
    logits[13, 0], logits[15, 1] = 2, 3
    expected = {"id": "x", "prediction": "É f g", "start": 8, "end": 13, "score": 5}
    assert KINDS["qa"](task.config, HEAD).predictions(logits, dev) == [expected]
    logits[4] = 2.5  # a tie goes to the earlier window
    assert KINDS["qa"](task.config, HEAD).predictions(logits, dev)[0]["prediction"] == "b"


@pytest.mark.parametrize(("lowest", "answer"), [(1.5, ""), (0.5, "b")])
def test_no_answer_wins_by_its_lowest_score(tmp_path, lowest, answer):
    task = qa(tmp_path, squad((CONTEXT, question("x", is_impossible=True)), version="v2.0"))
    logits = np.zeros((20, 2), dtype=np.float32)
    logits[0], logits[10], logits[4] = 9, lowest, 1
    assert task.train.targets.tolist() == [[0, 0], [0, 0]]
    assert task.kind.predictions(logits, task.train)[0]["prediction"] == answer
    assert measure(task, {"dev": logits}, task.dev)["score"] == (0 if answer else 100)


def test_exact_match_and_f1_by_hand(tmp_path):
    asked = question("x", ("The red fox", 0), ("fox", 8))
    train = qa(tmp_path, squad(("The red fox", *[asked] * 4))).train
    predictions = [{"prediction": text} for text in ("a RED fox!", "red red dog", "fox den", "")]
    assert question_scores(predictions, train) == {
        "exact_match": [100, 0, 0, 0],
        "f1": pytest.approx([100, 40, 200 / 3, 0]),
    }


def test_all_formats_give_the_same_examples(tmp_path):
    spans = [{"text": "c d", "char_spans": [[4, 6]]}]
    mrqa = {
        "context": CONTEXT,
        "qas": [{"qid": "x", "question": "x", "answers": ["c d"], "detected_answers": spans}],
    }
    flat = {"id": "x", "question": "x", "context": CONTEXT, "answers": {"text": ["c d"], "answer_start": [4]}}
    document = squad((CONTEXT, question("x", ("c d", 4))))
    task = qa(tmp_path, document)
    for content in json.dumps(json.loads(document), indent=1), json.dumps(mrqa), json.dumps(flat):
        assert qa(tmp_path, "\ufeff" + content).fingerprint == task.fingerprint
    for record in mrqa, flat:
        assert qa(tmp_path, json.dumps([record], indent=1)).fingerprint == task.fingerprint
    pq.write_table(pa.Table.from_pylist([flat]), tmp_path / "a.parquet")
    dev = to_evaluate(task.config, LETTERS, 10, HEAD, str(tmp_path / "a.parquet")).dev["dev"]
    assert dev.targets.tolist() == [[5, 6], [0, 0]]
    (tmp_path / "dev").write_bytes(gzip.compress(f'{{"header": {{}}}}\n{json.dumps(mrqa)}\n'.encode()))
    assert to_evaluate(task.config, LETTERS, 10, HEAD).dev["dev"].targets.tolist() == [[5, 6], [0, 0]]


def test_whole_passages_are_held_out(tmp_path):
    paragraphs = [(f"{n} {CONTEXT}", question("x", (str(n), 0))) for n in range(20)] * 2
    task = load(tmp_path, squad(*paragraphs), kind="qa", max_length=10, overlap=2)
    train, dev = (
        {lookup(part, "context", w) for w in range(len(part))} for part in (task.train, task.dev["dev"])
    )
    assert (len(train), len(dev), len(train | dev), task.dev["dev"].n_rows) == (18, 2, 20, 4)
    sample = task.train.sample_rows(5)
    result = measure(task, {"dev": perfect_logits(sample)}, {"dev": sample})
    assert result == {"score": 100, "metrics": {"exact_match": 100, "f1": 100}, "examples": 5}


def test_prediction_needs_no_answers_and_no_passage(tmp_path):
    task = qa(tmp_path, squad((CONTEXT, question("x", ("b", 2)))))
    (tmp_path / "new").write_text(squad(("k", {"id": 7, "question": "x"}), ("", question("y"))))
    (chunk,) = to_answer(task.config, LETTERS, 10, HEAD, str(tmp_path / "new"))
    found = task.kind.predictions(perfect_logits(chunk), chunk)
    assert [(answer["id"], answer["prediction"]) for answer in found] == [("7", "k"), ("y", "")]


@pytest.mark.parametrize(
    ("content", "id"), [("Question;Context\nx;k\n", "line 2"), ("context,id,question\nk,007,x\n", "007")]
)
def test_prediction_reads_a_spreadsheet_of_questions(tmp_path, content, id):
    task = qa(tmp_path, squad((CONTEXT, question("x", ("b", 2)))))
    (tmp_path / "new.csv").write_text(content)
    (chunk,) = to_answer(task.config, LETTERS, 10, HEAD, tmp_path / "new.csv")
    (answer,) = task.kind.predictions(perfect_logits(chunk), chunk)
    assert (answer["id"], answer["prediction"]) == (id, "k")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "train: the file is empty"),
        ("text,label\n", "train: Invalid JSON.*line 1"),
        ('{"question": "a"}\n{"question": "b"}', "train, line 1, context: this needs a text"),
        ('{"data": []}', "train: there are no labelled rows"),
        (squad(("a", {"id": "x"})), r"train, data\[0\]\.paragraphs\[0\]\.qas\[0\]\.question: Field required"),
        ('{"header": {}}\n\n{"context": "a"}', "train, line 3, qas: Field required"),
    ],
)
def test_errors_name_the_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        qa(tmp_path, content)


def test_an_overlap_that_fills_the_window_is_refused(tmp_path):
    with pytest.raises(InputError, match="Lower it to 5 or less"):
        qa(tmp_path, squad(), overlap=6)


@pytest.mark.parametrize(
    ("name", "questions"), [("mrqa_SQuAD_dev_sample.jsonl.gz", 263), ("squad_v2_dev_sample.json", 766)]
)
def test_the_targets_of_real_files_decode_to_their_answers(real_data, name, questions):
    config = TaskConfig(name="real", kind="qa", train="unused", dev=str(real_data / "qa" / "samples" / name))
    task = to_evaluate(config, LETTERS, 384, HEAD)
    dev = task.dev["dev"]
    assert (dev.n_rows, task.skipped) == (questions, 0)
    # Letters are tokens here, so many answers are longer than a span may be.
    short = dev.take_rows(np.setdiff1d(dev.rows, dev.rows[np.ptp(dev.targets, axis=1) >= 30]))
    assert short.n_rows > questions / 2
    assert measure(task, {"dev": perfect_logits(short)}, {"dev": short})["metrics"]["exact_match"] == 100
