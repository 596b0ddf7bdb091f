"""`task.prefix`: the encoder sees it before every text, and no label, answer or offset does."""

import json
import shutil
import string

import numpy as np
import onnxruntime
import pytest
from toy_data import (
    LETTERS,
    letter_tokenizer,
    load,
    load_task,
    question,
    sequences,
    squad,
    table,
    texts,
    to_answer,
    to_evaluate,
)
from toy_kinds import nearly, quick_run, write_tasks
from toy_run import write_encoder, write_experiment
from transformers import AutoConfig, RobertaTokenizer

from wcacl_fast import api
from wcacl_fast.config import Experiment, ModelConfig, TaskConfig
from wcacl_fast.data.cache import cache_folder
from wcacl_fast.errors import InputError
from wcacl_fast.fitting import make_plan
from wcacl_fast.inference.unlabelled import load_in_step, portions
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.tasks import warn_of_forgotten_prefixes
from wcacl_fast.tasks.prefixes import expected_prefix
from wcacl_fast.training.ranks import single

PREFIX = "q: "


def merging_tokenizer(**options):
    """Byte-level BPE, in which a space merges with the letter after it."""
    merges = [("Ġ", letter) for letter in string.ascii_lowercase]
    names = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", ":", *string.ascii_lowercase]
    names += map("".join, merges)
    return RobertaTokenizer(vocab={name: n for n, name in enumerate(names)}, merges=merges, **options)


both_tokenizers = pytest.mark.parametrize(
    "tokenizer", [LETTERS, merging_tokenizer()], ids=["pieces", "bytes"]
)


def rows(*cells):
    return "text,other,label\n" + "".join(f"{a},{b},{n % 2}\n" for n, (a, b) in enumerate(cells))


@both_tokenizers
@pytest.mark.parametrize("columns", [["text"], ["text", "other"]])
def test_tokens_are_the_stock_tokenisers_in_training_evaluation_and_prediction(tmp_path, tokenizer, columns):
    cells = [("ab c", "d"), ("e", ""), ("abcdefghijklmnop", "qr st"), ("abcdefghij", "klmnopqrstu")]
    settings = {"max_length": 16, "tokenizer": tokenizer, "text": columns, "prefix": PREFIX}
    task = load(tmp_path, rows(*cells), rows(*cells), **settings)
    prefixed = [[PREFIX + row[column] for row in cells] for column in range(len(columns))]
    stock = tokenizer(*prefixed, truncation=True, max_length=16)["input_ids"]
    trained = task.config, tokenizer, 16, task.head
    assert sequences(task.train) == stock
    assert sequences(to_evaluate(*trained).dev["dev"]) == stock
    assert sequences(next(to_answer(*trained, tmp_path / "dev.csv"))) == stock


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (letter_tokenizer, ["q : g h i j k l m q : z", "q : j k l m q : w x y z"]),
        (merging_tokenizer, ["q: h i j k l mq: z", "q: k l mq: w x y z"]),
    ],
)
def test_cutting_from_the_left_spares_it(tmp_path, make, expected):
    tokenizer, long = make(truncation_side="left"), " ".join("abcdefghijklm")
    content = rows((long, "z"), (long, " ".join("nopqrstuvwxyz")))
    settings = {"max_length": 15, "tokenizer": tokenizer, "text": ["text", "other"], "prefix": PREFIX}
    train = load(tmp_path, content, content, **settings).train
    assert tokenizer.batch_decode(sequences(train), skip_special_tokens=True) == expected
    assert train.lengths.tolist() == [15, 15] and train.n_truncated == 2


def test_a_row_without_text_is_still_skipped(tmp_path):
    task = load(tmp_path, "text,label\na,0\n ,1\nb,1\n", table("01"), prefix=PREFIX)
    assert (texts(task.train), task.skipped) == (["q : a", "q : b"], 1)


def test_a_preset_takes_one(tmp_path):
    for split in ("train", "dev"):
        (tmp_path / f"{split}.tsv").write_text("sentence\tlabel\na\t0\nb\t1\n")
    config = TaskConfig(name="sst", preset="sst-2", path=str(tmp_path), prefix=PREFIX)
    task = load_task(config, LETTERS, 16, {})
    assert texts(task.train) == texts(task.dev["dev"]) == ["q : a", "q : b"]


@both_tokenizers
def test_it_opens_every_window_of_a_question_and_is_never_the_answer(tmp_path, tokenizer):
    content = squad((" ".join("abcdefghijklmnop"), question("w", ("n o", 26))))
    settings = {"kind": "qa", "overlap": 2, "tokenizer": tokenizer, "prefix": PREFIX}
    task = load(tmp_path, content, content, ".json", 16, **settings)
    train, asked = task.train, tokenizer(PREFIX + "w")["input_ids"]
    assert len(train) > 1 and all(window[: len(asked)] == asked for window in sequences(train))
    logits = np.zeros((len(train.tokens), 2), dtype=np.float32)
    logits[train.offsets[:-1, None] + np.arange(1, len(asked))] = 9
    logits[train.offsets[:-1, None] + train.targets.astype(int), [0, 1]] = 5
    (answer,) = task.kind.predictions(logits, train)
    assert (answer["prediction"], answer["start"], answer["end"]) == ("n o", 26, 29)


@both_tokenizers
@pytest.mark.parametrize("n_words", [3, 6, 7, 14])
def test_it_opens_every_window_of_a_sentence_and_is_never_tagged(tmp_path, tokenizer, n_words):
    words = list("abcdefghijklmn"[:n_words])
    content = json.dumps({"text": words, "label": [f"B-{word}" for word in words]})
    settings = {"kind": "tagging", "overlap": 2, "tokenizer": tokenizer, "prefix": PREFIX}
    task = load(tmp_path, content, content, ".jsonl", 10, **settings)
    shown = [words[start : start + 6] for start in range(0, n_words - 2, 4)]
    assert sequences(task.train) == tokenizer([PREFIX + " ".join(part) for part in shown])["input_ids"]
    tags, weights = task.train.token_extras["targets"].T
    assert [tokenizer.decode([token]).strip() for token in task.train.tokens[weights > 0]] == words

    (tmp_path / "new.txt").write_text(" ".join(words) + "\n\n")
    (new,) = to_answer(task.config, tokenizer, 10, task.head, tmp_path / "new.txt")
    logits = np.eye(len(task.head.labels), dtype=np.float32)[np.resize(tags, len(new.tokens)).astype(int)]
    full, empty = (row["prediction"] for row in task.kind.predictions(logits, new))
    expected = [(word, word, 2 * number) for number, word in enumerate(words)]
    assert [(one["label"], one["text"], one["start"]) for one in full] == expected and not empty


def test_a_word_that_shares_a_token_with_it_keeps_its_tag_and_place(tmp_path):
    tokenizer = letter_tokenizer()
    tokenizer.add_tokens(["q:a"])
    content = "a B-x\nb O\n"
    task = load(tmp_path, content, content, ".conll", tokenizer=tokenizer, kind="tagging", prefix="q:")
    assert task.train.token_extras["words"].tolist() == [[0, 0, 0], [0, 0, 1], [1, 2, 3], [0, 0, 0]]


@pytest.mark.parametrize(
    ("content", "suffix", "settings"),
    [
        (rows("ab", "cd"), ".csv", {"text": ["text", "other"], "prefix": "abcd: "}),
        (squad(("a b", question("w", ("b", 2)))), ".json", {"kind": "qa", "prefix": "abc: "}),
        ("a B-x\nb O\n", ".conll", {"kind": "tagging", "prefix": "abcdefghijk: "}),
    ],
    ids=["pair", "qa", "tagging"],
)
def test_one_that_leaves_no_room_is_refused(tmp_path, content, suffix, settings):
    with pytest.raises(InputError, match=r"the `prefix` .* takes \d+ tokens.* raise `max_length`"):
        load(tmp_path, content, content, suffix, 14, **settings)


def test_the_cache_and_the_fingerprint_tell_prefixes_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("WCACL_CACHE", str(tmp_path / "cache"))
    none, empty, one, other = (load(tmp_path, table("ab" * 10), prefix=x) for x in (None, "", "a ", "b "))
    assert none.fingerprint == empty.fingerprint
    assert len({none.fingerprint, one.fingerprint, other.fingerprint}) == 3
    assert len(list(cache_folder().glob("tokens/*/index.json"))) == 6  # each whole, and divided


def test_only_tasks_with_the_same_prefix_share_a_reading(tmp_path):
    task = load(tmp_path, table("ab"), table("ab"))
    tasks = [
        TaskSpec(task.config.replace(prefix=x, max_length=16), task.head) for x in (None, "a ", "b ", "a ")
    ]
    (chunks,) = load_in_step(tasks, *portions(tasks, tmp_path / "dev.csv"), LETTERS)
    assert [texts(chunk)[0] for chunk in chunks] == ["0", "a 0", "b 0", "a 0"]
    assert chunks[1] is chunks[3]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    return quick_run(folder, [task | {"prefix": PREFIX} for task in write_tasks(folder)])


@pytest.mark.parametrize("task", ["classification", "regression", "multilabel", "ranking"])
def test_a_saved_run_applies_it(run, tmp_path, task):
    (tmp_path / "bare.csv").write_text("text\na x\n")
    (tmp_path / "by_hand.csv").write_text(f"text\n{PREFIX}a x\n")
    without = api.load_run(run, [f'task.{task}.prefix=""'])
    answer = next(api.load_run(run).predict(tmp_path / "bare.csv", task))
    assert answer == nearly(next(without.predict(tmp_path / "by_hand.csv", task)))
    assert answer != nearly(next(without.predict(tmp_path / "bare.csv", task)))


def test_exports_name_it(run, tmp_path, caplog):
    api.load_run(run).export(tmp_path / "model.onnx", "classification", format="onnx")
    metadata = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["tasks"])["classification"]["prefix"] == PREFIX
    api.load_run(run).export(tmp_path / "stock", "classification")
    assert AutoConfig.from_pretrained(tmp_path / "stock").text_prefix == PREFIX
    assert caplog.text.count(f"put {PREFIX!r} before each text") == 1


def prefixes(encoder, *tasks, **train):
    experiment = Experiment(model=ModelConfig(encoder=str(encoder)), train=train, task=[*tasks])
    return [task.config.prefix for task in make_plan(experiment, single()).tasks if task.name == "new"]


@pytest.mark.parametrize(
    ("recipe", "given", "used"), [("auto", None, PREFIX), ("auto", "", ""), ("paper", None, None)]
)
def test_a_task_gets_the_prefix_of_the_head_that_it_borrows(run, caplog, recipe, given, used):
    data = {"train": str(run.parent / "rows.jsonl"), "label": "classification"}
    new = TaskConfig(name="new", head="classification", prefix=given, **data)
    assert prefixes(run, new, recipe=recipe) == prefixes(run / "model", new, recipe=recipe) == [used]
    assert ("'new' has no `prefix`, but its head 'classification' is" in caplog.text) == (used is None)


def test_e5s_prefix_outlasts_generations_and_the_files_of_their_runs(tmp_path):
    toy, encoder = write_experiment(tmp_path, ("moods",)), write_encoder(tmp_path / "e5-small-v2")
    task, settings = api.load_experiment(toy).task[0], {"steps": 1, "precision": "fp32"}
    for name, given, used in [("first", None, "query: "), ("bare", "", ""), ("third", None, "query: ")]:
        tasks = [task.replace(name=name, prefix=given)]
        experiment = Experiment(model=ModelConfig(encoder=str(encoder)), train=settings, task=tasks)
        encoder = api.train(experiment, tmp_path / name).path
        assert api.load_experiment(encoder / "experiment.toml").task[-1].prefix == used
    alone = shutil.copytree(encoder / "model", tmp_path / "alone")
    with pytest.raises(InputError, match=r"lacks the files of its finished run.*train.replay = false"):
        prefixes(alone, task.replace(name="third"))
    assert prefixes(alone, task.replace(name="new"), replay=False) == ["query: "]
    for name, used in [("bare", None), ("third", "query: ")]:
        api.load_run(encoder).export(tmp_path / f"{name}-export", name)
        assert prefixes(tmp_path / f"{name}-export", task.replace(name="new")) == [used]


def test_a_head_lends_its_prefix_within_an_experiment(caplog):
    lender = TaskConfig(name="lender", train="unread", prefix=PREFIX)
    others = [TaskConfig(name="apart", train="unread"), TaskConfig(name="new", train="unread", head="lender")]
    assert [expected_prefix(task, [lender, *others], [], [], None) for task in others] == [None, PREFIX]
    warn_of_forgotten_prefixes([lender, *others])
    assert [message.split()[1] for message in caplog.messages] == ["'new'"]
