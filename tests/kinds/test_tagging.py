import json
from math import log

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_data import LETTERS, byte_tokenizer, load, load_task, to_answer

from wcacl_fast.batching.packing import Item, Shape, pack
from wcacl_fast.config import TaskConfig
from wcacl_fast.data.examples import Head
from wcacl_fast.data.schemes import Scheme
from wcacl_fast.errors import InputError
from wcacl_fast.model.objectives import OBJECTIVES
from wcacl_fast.scoring.measuring import measure

SENTENCES = [
    (["Ann", "Lee", "is", "in", "Rio"], ["B-PER", "I-PER", "O", "O", "B-LOC"]),
    (["#", "Bo"], ["O", "B-PER"]),
]


def entities(tags):
    return Scheme(tags).entities(tags)


def conll(sentences, between=" "):
    return "\n".join("".join(f"{w}{between}{t}\n" for w, t in zip(*one, strict=True)) for one in sentences)


def tagging(folder, content, suffix=".conll", **settings):
    return load(folder, content, content, suffix=suffix, kind="tagging", **settings)


def perfect_logits(examples, head):
    return 9 * np.eye(len(head.labels), dtype=np.float32)[examples.token_extras["targets"][:, 0].astype(int)]


@pytest.mark.parametrize(
    ("tags", "found"),
    [
        ("B-X I-X B-X O I-X I-Y", [("X", 0, 2), ("X", 2, 3), ("X", 4, 5), ("Y", 5, 6)]),
        ("S-X B-X I-X E-X I-X", [("X", 0, 1), ("X", 1, 4), ("X", 4, 5)]),
        ("U-X B-X-Y L-X-Y", [("X", 0, 1), ("X-Y", 1, 3)]),
        ("X X O O B I B", [("X", 0, 2), ("entity", 4, 6), ("entity", 6, 7)]),
    ],
)
def test_entities_in_every_scheme(tags, found):
    assert entities(tags.split()) == found


def test_all_formats_give_the_same_examples(tmp_path):
    task = tagging(tmp_path, conll(SENTENCES))
    assert task.summary()["labels"] == {"B-LOC": 1, "B-PER": 2, "I-PER": 1, "O": 3, "I-LOC": 0}
    rows = "".join(f"{' '.join(words)}\t{' '.join(tags)}\n" for words, tags in SENTENCES)
    for suffix, content in (
        (
            ".txt",
            "\ufeff-DOCSTART- -X- O\n\n# sent_id = 1\n" + conll(SENTENCES, " NN ").replace("\n", "\r\n"),
        ),
        (".tsv", conll(SENTENCES, "\t") + "\n\n"),
        (".conll", conll(SENTENCES, "\tNoun Prop\tNom Sg\t")),
        (".tsv", "text\tlabel\n" + rows),
        (".csv", "text,label\n" + "".join(f'"{words}","{tags}"\n' for words, tags in SENTENCES)),
        (".jsonl", "\n".join(json.dumps({"text": words, "label": tags}) for words, tags in SENTENCES)),
    ):
        assert tagging(tmp_path, content, suffix).fingerprint == task.fingerprint


@pytest.mark.parametrize("suffix", [".tsv", ".txt", ".conll"])
def test_whole_sentences_are_not_taken_for_words_that_hold_spaces(tmp_path, suffix):
    with pytest.raises(InputError, match=r"whole sentences.*with a header"):
        tagging(tmp_path, "Ann Lee is here\tB-PER I-PER O O\nBo left\tB-PER O\n", suffix)


def test_a_data_sets_numbered_tags_take_its_names():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": [["a", "b", "c"]], "label": [[1, 0, 0]]})
    rows = rows.cast_column("label", datasets.Sequence(datasets.ClassLabel(names=["O", "X"])))
    task = load_task(
        TaskConfig(name="a", kind="tagging", train="x"), LETTERS, 16, {}, {"train": rows, "dev": rows}
    )
    assert task.summary()["labels"] == {"O": 2, "X": 1}


@given(
    st.lists(
        st.tuples(st.text("abC", min_size=1, max_size=9), st.sampled_from(["O", "B-X", "I-X"])), max_size=20
    ),
    st.integers(0, 5),
    st.sampled_from([LETTERS, byte_tokenizer()]),
)
def test_every_word_counts_once_however_the_windows_fall(tmp_path_factory, pairs, overlap, tokenizer):
    words, tags = map(list, zip(*pairs, ("a", "O"), ("b", "B-X"), strict=True))
    settings = {"max_length": 8, "overlap": overlap, "tokenizer": tokenizer}
    task = tagging(tmp_path_factory.getbasetemp(), conll([(words, tags)] * 2), **settings)
    assert task.train.lengths.max() <= 8 and task.train.token_extras["targets"][:, 1].sum() == 2 * len(words)
    _, second = task.kind.predictions(perfect_logits(task.train, task.head), task.train)
    assert second["tags"] == tags
    assert [one["text"] for one in second["prediction"]] == [
        " ".join(words[a:b]) for _, a, b in entities(tags)
    ]


def test_a_word_without_tokens_shifts_no_tag(tmp_path):
    task = tagging(tmp_path, "a B-X\n\u00ad O\nb B-Y\n")
    (row,) = task.kind.predictions(perfect_logits(task.train, task.head), task.train)
    assert row["tags"] == ["B-X", "O", "B-Y"]


def test_an_entity_is_right_only_as_a_whole(tmp_path):
    task = tagging(tmp_path, conll(SENTENCES), metric=["f1", "accuracy"])
    logits = perfect_logits(task.train, task.head)
    logits[4, task.head.labels.index("O")] = 99  # "Lee"
    result = measure(task, {"dev": logits}, task.dev)
    assert result["metrics"] == pytest.approx({"f1": 200 / 3, "accuracy": 600 / 7})
    assert result["classes"]["PER"] == {"precision": 50, "recall": 50, "f1": 50, "examples": 2}


@pytest.mark.parametrize(("weights", "factors"), [(None, (1, 1)), ({"X": 3}, (1.5, 0.5))])
def test_the_loss_by_hand_in_a_batch_with_empty_fillers(tmp_path, weights, factors):
    task = tagging(tmp_path, "ab X\nc O\n", class_weights=weights)  # [CLS] a ##b c [SEP]
    batch = pack([Item(task.train, 0, 5, 0)] * 2, lambda shape: Shape(11, 5, 5, 2))
    logits = torch.tensor([[0, 0, -torch.inf]]).repeat(11, 1)
    logits[1, 1], logits[2, 0] = log(3), 50
    losses = OBJECTIVES[task.head.kind].losses(logits.requires_grad_(), batch.targets, batch)
    first = (factors[0] * log(4 / 3) + factors[1] * log(2)) / 2
    assert losses.tolist() == pytest.approx([first, log(2), 0, 0, 0])
    losses.sum().backward()
    assert logits.grad.abs().sum(dim=1).nonzero().flatten().tolist() == [1, 3, 6, 8]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("new.txt", " Zoë,  ok\n\n"),
        ("new.csv", 'id,text\n1," Zoë,  ok"\n2,\n'),
        ("new.jsonl", '{"tokens": " Zoë,  ok"}\n{"tokens": ""}'),
    ],
)
def test_plain_text_is_answered_in_its_own_characters(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    task = tagging(tmp_path, "a B-X\nb O\n", text="tokens")
    (chunk,) = to_answer(task.config, LETTERS, 32, task.head, tmp_path / name)
    first, second = task.kind.predictions(perfect_logits(chunk, task.head), chunk)  # all B-X
    found = [(one["text"], one["start"], one["end"]) for one in first["prediction"]]
    assert (found, second) == ([("Zoë", 1, 4), (",", 4, 5), ("ok", 7, 9)], {"prediction": []})


@pytest.mark.parametrize(("name", "content"), [("new.txt", conll(SENTENCES)), ("new.conll", "a\nb\n\nc\n")])
def test_prediction_reads_conll_too(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    task = tagging(tmp_path, conll(SENTENCES))
    assert [c.n_rows for c in to_answer(task.config, LETTERS, 32, task.head, tmp_path / name)] == [2]


def test_prediction_takes_a_printed_list_for_words_as_training_does(tmp_path):
    task = tagging(tmp_path, "text,label\n\"['a', 'b']\",\"['B-X', 'O']\"\n", ".csv")
    (chunk,) = to_answer(task.config, LETTERS, 32, task.head, tmp_path / "train.csv")
    assert chunk.tokens.tolist() == task.train.tokens.tolist() == LETTERS("a b")["input_ids"]


def test_a_hub_models_tags_are_extended_if_they_are_related(tmp_path):
    heads = {"classifier": Head("classifier", "tagging", ("O", "B-X", "I-X"))}
    assert tagging(tmp_path, "a B-X\nb Y\n", heads=heads).head.labels == ("O", "B-X", "I-X", "Y")
    assert tagging(tmp_path, "a O\nb Y\n", heads=heads).head.labels == ("O", "Y")


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".conll", "a O\n\nb O\nc\n", "line 4: expected 2 fields but found 1"),
        (".conll", "a\nb\n", "line 1: expected 2 fields"),
        (".conll", "a O\nb O\n", "every word has the tag 'O'"),
        (".jsonl", '{"text": ["a", "b"], "label": ["O"]}', "line 1: there are 2 words but 1 tags"),
        (".csv", "text,label\na,O\nb,B-X\n", "every row holds one word"),
    ],
)
def test_errors_name_the_place(tmp_path, suffix, content, message):
    with pytest.raises(InputError, match=message):
        tagging(tmp_path, content, suffix)


@pytest.mark.parametrize(
    ("tags", "label_map", "found"),
    [
        ("B-MISC B-PER B-PER O", {"B-MISC": "O", "B-PER": "B-PER", "O": "O"}, [("PER", "b"), ("PER", "c")]),
        ("0 1 1 0", {"0": "O", "1": "B-PER"}, [("PER", "b"), ("PER", "c")]),
        ("O B-WHO I-WHO O", {"O": "O", "B-WHO": "B-PER", "I-WHO": "I-PER"}, [("WHO", "b c")]),
        ("O B-A I-B O", {"O": "O", "B-A": "B-PER", "I-B": "I-PER"}, [("PER", "b c")]),
    ],
)
def test_a_label_map_decides_what_an_entity_is(tmp_path, tags, label_map, found):
    task = tagging(tmp_path, conll([("abcd", tags.split())]), label_map=label_map)
    logits = perfect_logits(task.train, task.head)
    (answer,) = task.kind.predictions(logits, task.train)
    assert [(entity["label"], entity["text"]) for entity in answer["prediction"]] == found
    assert measure(task, {"dev": logits}, task.dev)["classes"].keys() == {found[0][0]}


def test_numbers_mark_no_entities(tmp_path):
    content = conll([("abc", "010")])
    with pytest.raises(InputError, match=r"tags are numbers.*`label_map`"):
        tagging(tmp_path, content)
    assert tagging(tmp_path, content, metric="accuracy").head.labels == ("0", "1")


def test_holding_out_leaves_every_tag_in_training(tmp_path):
    sentences = [(f"{number:040}", ["O"] * 39 + [f"S-{number // 2}"]) for number in range(60)]
    sentences += [([f"a{number}"], [f"S-rare{number}"]) for number in range(40)]
    task = load(tmp_path, conll(sentences), suffix=".conll", kind="tagging")
    assert 0 < task.dev["dev"].n_rows < 10 and min(task.summary()["labels"].values()) > 0
