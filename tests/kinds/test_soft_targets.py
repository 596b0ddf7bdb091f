"""A teacher's logits reach the same words and characters under another tokeniser, and train as labels do."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from toy_data import LETTERS, byte_tokenizer, load, question, squad

from wcacl_fast.batching.packing import pack_all
from wcacl_fast.data.examples import SOFT
from wcacl_fast.kinds.soft_targets import taught
from wcacl_fast.model.objectives import mean_loss

_SURE = 40.0
_PASSAGES = ["one two three four five six seven eight", "nine ten eleven twelve thirteen"]
_TAGGED = [("ann met bob lee in rome", "B-P O B-P I-P O B-L"), ("rome is far from ann", "B-L O O O B-P")]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


FILES = {
    "classification": lines({"text": text, "label": text[0]} for text in ("ab", "bc", "cd", "ae")),
    "multilabel": lines({"text": text, "label": list(text)} for text in ("ab", "b", "cab")),
    "regression": lines({"text": text, "label": len(text)} for text in ("ab", "b", "cab")),
    "tagging": lines({"text": words.split(), "label": tags.split()} for words, tags in _TAGGED),
    "qa": squad(
        *(
            (text, *(question("q", (word, text.index(word)), id=word) for word in text.split()[1::2]))
            for text in _PASSAGES
        )
    ),
}


def read(folder, kind, tokenizer, max_length):
    suffix = ".json" if kind == "qa" else ".jsonl"
    return load(folder, FILES[kind], FILES[kind], suffix, max_length, tokenizer=tokenizer, kind=kind)


def perfect_logits(task):
    rows = task.train
    if not task.kind.per_token:
        ideal = task.kind.ideal_logits(rows)
        return ideal if task.kind.name == "regression" else ideal * _SURE
    logits = np.zeros((len(rows.tokens), task.head.width), np.float32)
    if task.kind.name == "qa":
        logits[rows.offsets[:-1, None] + rows.targets.astype(int), [0, 1]] = _SURE
    else:
        logits[range(len(logits)), rows.token_extras["targets"][:, 0].astype(int)] = _SURE
    return logits


def without_labels(rows):
    of_tokens = {name: x * (name != "targets") for name, x in rows.token_extras.items()}
    return replace(rows, targets=0 * rows.targets, token_extras=of_tokens)


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("kind", FILES)
def test_a_perfect_teacher_trains_as_the_labels_do(tmp_path, kind, labelled):
    """Only the teacher's rows have several windows, and only the student has tokens for spaces."""
    teacher, student = read(tmp_path, kind, LETTERS, 18), read(tmp_path, kind, byte_tokenizer(), 64)
    assert (len(teacher.train) > len(student.train)) == student.kind.per_token
    ours = student.train if labelled else without_labels(student.train)
    rows = taught(student.kind, ours, teacher.train, perfect_logits(teacher), labelled)
    logits = torch.randn(perfect_logits(student).shape, generator=torch.Generator().manual_seed(0))
    soft, hard = (mean_loss(student.head, logits, pack_all(each)) for each in (rows, student.train))
    assert soft.item() == pytest.approx(hard.item(), rel=1e-4)
    if kind != "qa":
        assert student.kind.prior_loss(rows) == pytest.approx(student.kind.prior_loss(student.train))


def test_a_window_that_lacks_the_answer_learns_no_answer(tmp_path):
    teacher, student = read(tmp_path, "qa", byte_tokenizer(), 64), read(tmp_path, "qa", LETTERS, 18)
    rows, targets = student.train, student.train.targets.astype(int)
    soft = taught(student.kind, rows, teacher.train, perfect_logits(teacher), False).token_extras[SOFT]
    best = np.array([each.argmax(0) for each in np.split(soft, rows.offsets[1:-1])])
    has_it = targets.any(1)
    assert (best[has_it] == targets[has_it]).all() and not best[~has_it].all(1).any()
    assert (~best.any(1)).sum() > 4 and np.add.reduceat(soft, rows.offsets[:-1]) == pytest.approx(1)


@pytest.mark.parametrize("kind", FILES)
def test_a_student_that_answers_as_its_teacher_has_nothing_to_learn(tmp_path, kind):
    task = read(tmp_path, kind, LETTERS, 64)
    logits = torch.randn(perfect_logits(task).shape, generator=torch.Generator().manual_seed(0))
    if kind == "qa":  # no answer lies outside the passage
        outside = ~task.train.token_extras["characters"].any(1)
        outside[task.train.offsets[:-1]] = False
        logits[outside] = -_SURE
    rows = taught(task.kind, task.train, task.train, logits.numpy(), labelled=False)
    loss = mean_loss(task.head, logits.requires_grad_(), pack_all(rows))
    loss.backward()
    assert abs(loss.item()) < 1e-6 and logits.grad.abs().max() < 1e-6
