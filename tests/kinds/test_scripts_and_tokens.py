"""Answers that depend on a tokeniser or on a script: each was once silently wrong."""

import json

import numpy as np
import pytest
import torch
from toy_data import LETTERS, letter_tokenizer, load, question, squad, to_answer
from toy_kinds import nearly, quick_run
from toy_models import random_model, save
from toy_run import train, write_experiment
from transformers import AutoTokenizer

from wcacl_fast import api
from wcacl_fast.kinds.qa import question_scores


def pointing_at(examples, first, last):
    logits = np.zeros((len(examples.tokens), 2), dtype=np.float32)
    logits[first, 0] = logits[last, 1] = 9
    return logits


def qa_task(folder, context, *answers, **keys):
    content = squad(
        *(
            (context, question("?", *answer, is_impossible=not answer, id=str(n)))
            for n, answer in enumerate(answers)
        )
    )
    return load(folder, content, content, ".json", kind="qa", **{"max_length": 96} | keys)


@pytest.mark.parametrize(("trained_on", "answer"), [([("b", 2)], "a"), ([], "")])
def test_whether_a_model_may_abstain_belongs_to_its_head(tmp_path, trained_on, answer):
    task = qa_task(tmp_path, "a b", [("b", 2)], trained_on)
    [rows] = to_answer(task.config, LETTERS, 96, task.head, [("?", "a b")])
    assert task.kind.predictions(pointing_at(rows, 0, 0), rows)[0]["prediction"] == answer


@pytest.mark.parametrize(("keys", "reachable"), [({}, True), ({"max_answer_length": 30}, False)])
def test_the_longest_training_answer_can_be_given(tmp_path, keys, reachable):
    task = qa_task(tmp_path, "x " + (long := " ".join("a" * 45)), [(long, 2)], **keys)
    logits = pointing_at(task.train, *task.train.targets[0].astype(int))
    assert (task.kind.predictions(logits, task.train)[0]["prediction"] == long) == reachable


@pytest.mark.parametrize(
    ("gold", "answer", "f1"),
    [("上海", "上海火车站", 400 / 7), ("上海。", "上海", 100), ("Shanghai", "Shanghai station", 200 / 3)],
)
def test_scripts_without_spaces_are_compared_by_character(tmp_path, gold, answer, f1):
    task = qa_task(tmp_path, gold, [(gold, 0)])
    assert question_scores([{"prediction": answer}], task.dev["dev"])["f1"] == [pytest.approx(f1)]


@pytest.fixture(scope="module")
def xlm_r():
    return AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base")


def test_an_answer_is_trimmed_where_a_token_holds_its_space(tmp_path):
    task = qa_task(tmp_path, "a  b c", [("b", 3)])
    first, last = task.train.targets[0].astype(int)
    characters = task.train.token_extras["characters"].copy()
    characters[first] = 1, 5  # as DeBERTa's tokeniser counts, and then some
    rows = task.train.__class__(
        **vars(task.train.take_rows(np.array([0]))) | {"token_extras": {"characters": characters}}
    )
    [answer] = task.kind.predictions(pointing_at(rows, first, last), rows)
    assert (answer["prediction"], answer["start"], answer["end"]) == ("b", 3, 4)


def test_unspaced_chinese_is_tagged_at_the_characters_that_were_trained(tmp_path, xlm_r):
    text, tags = "我住在北京市", ["O", "O", "O", "B-LOC", "I-LOC", "O"]
    content = "".join(f"{word} {tag}\n" for word, tag in zip(text, tags, strict=True))
    task = load(tmp_path, content, content, ".conll", tokenizer=xlm_r, kind="tagging")
    [rows] = to_answer(task.config, xlm_r, 32, task.head, [text])
    assert rows.tokens.tolist() == task.train.tokens.tolist()
    logits = np.eye(len(task.head.labels), dtype=np.float32)[
        task.train.token_extras["targets"][:, 0].astype(int)
    ]
    [entity] = task.kind.predictions(logits, rows)[0]["prediction"]
    assert (entity["text"], entity["start"], entity["end"]) == ("北京", 3, 5)


@pytest.fixture
def task(tmp_path):
    (tmp_path / "rows.csv").write_text(
        "text,label\n" + "".join(f"{n} [SEP] zebra,{n % 2}\n" for n in range(20))
    )
    return {"name": "toy", "train": "rows.csv"}


def test_a_special_token_in_a_text_stays_text_in_new_runs_alone(tmp_path, task):
    path = quick_run(tmp_path, [task])

    def is_text():
        written, spelt = api.load_run(path).predict(["a [SEP] b", "a [ SEP ] b"])
        return written == nearly(spelt)

    assert is_text()
    settings = path / "model" / "tokenizer_config.json"  # as earlier releases stored it
    settings.write_text(
        json.dumps({k: v for k, v in json.loads(settings.read_text()).items() if k != "split_special_tokens"})
    )
    assert not is_text()


def test_a_tokeniser_with_more_tokens_than_embeddings_gets_rows_for_them(tmp_path, task, caplog):
    (tokenizer := letter_tokenizer()).add_tokens(["zebra"])
    run = api.load_run(quick_run(tmp_path, [task], tokenizer=tokenizer))
    assert "1 tokens more than" in caplog.text and len(list(run.predict(["zebra"]))) == 1


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("big_bird", {"block_size": 2, "num_random_blocks": 1}),
        ("fnet", {}),
        ("convbert", {"width": 48, "heads": 4}),
    ],
)
def test_an_answer_depends_on_no_other_row(tmp_path, family, settings):
    toy = write_experiment(
        tmp_path, ("moods",), train={"steps": 0}, model={"pooling": "mean", "max_length": 64}
    )
    torch.manual_seed(0)
    train(toy, tmp_path / "run", f"model.encoder={save(random_model(family, **settings), tmp_path / family)}")
    long, short, longer = " ".join("abc" * 10), "a", " ".join("de" * 25)
    first, after = api.load_run(tmp_path / "run"), api.load_run(tmp_path / "run")
    list(after.predict([short]))
    assert next(after.predict([long, longer])) == nearly(next(first.predict([long])))
