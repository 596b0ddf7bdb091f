import numpy as np
import pytest
from toy_data import load, table

from wcacl_fast.data.examples import Head
from wcacl_fast.errors import InputError
from wcacl_fast.scoring.measuring import measure

NLI = Head("nli", "classification", ("contradiction", "neutral", "entailment"))
STARS = Head("stars", "regression", ("stars",), mean=3, deviation=2)
HEADS = {head.name: head for head in (NLI, STARS)}


def borrow(folder, labels, **settings):
    return load(folder, table(labels), table(labels), heads=HEADS, **{"head": "nli"} | settings)


def test_labels_are_matched_by_name_and_answers_come_in_the_tasks_own(tmp_path):
    task = borrow(tmp_path, ["no", "yes", "yes"], label_map={"yes": "entailment", "no": "neutral"})
    assert (task.head, task.train.targets.tolist()) == (NLI, [[1], [2], [2]])
    assert task.summary()["labels"] == {"no": 1, "yes": 2}
    logits = np.log(np.array([[90, 3, 1], [90, 1, 3], [90, 1, 3]], dtype=np.float32))
    assert task.kind.predictions(logits, task.train)[0] == {
        "prediction": "no",
        "probabilities": pytest.approx({"no": 0.75, "yes": 0.25}),
    }
    assert measure(task, {"dev": logits}, task.dev)["score"] == 100


def test_equal_names_need_no_mapping(tmp_path):
    assert borrow(tmp_path, ["entailment", "contradiction"]).train.targets.tolist() == [[2], [0]]


def test_a_mapping_merges_labels_on_the_tasks_own_head(tmp_path):
    task = borrow(tmp_path, "aAb", head=None, label_map={"a": "a", "A": "a", "b": "b"})
    assert (task.head.labels, task.summary()["labels"]) == (("a", "b"), {"a": 2, "b": 1})


def test_numbers_are_mapped_along_a_line(tmp_path):
    task = borrow(tmp_path, [0, 50, 100], kind="regression", head="stars", label_map={"0": 1, "100": 5})
    assert task.train.targets.tolist() == [[-1], [0], [1]]
    predictions = task.kind.predictions(task.train.targets, task.train)
    assert [row["prediction"] for row in predictions] == pytest.approx([0, 50, 100])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "line 2: the label '0' has no mapping.*'0', '1', '2'.*'contradiction', 'neutral', 'entailment'"),
        ({"label_map": {"0": "neutral", "1": "entailment"}}, "line 4: the label '2' has no mapping"),
        (
            {"label_map": {"0": "neutral", "1": "entails"}},
            "takes '1' to 'entails'.*'0', '1' to 'contradiction'",
        ),
        ({"head": "NLI"}, "no head 'NLI'. Did you mean 'nli'"),
        ({"head": "stars"}, "head 'stars' is of kind 'regression'"),
        ({"head": "stars", "kind": "regression", "label_map": {"0": 1}}, "two different numbers"),
        ({"head": "stars", "kind": "regression", "label_map": {"0": 1, "1": 1}}, "two different numbers"),
    ],
)
def test_what_does_not_fit_the_head_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        borrow(tmp_path, "012", **settings)
