"""Tags are decoded under their scheme. The reference tries every sequence, and reads it as a pattern."""

import itertools
import re

import numpy as np
import pytest
from toy_data import load
from toy_kinds import quick_run
from toy_run import planned

from wcacl_fast import api
from wcacl_fast.data.schemes import Scheme
from wcacl_fast.kinds.paths import Paths
from wcacl_fast.kinds.readers.tagging import first_tokens
from wcacl_fast.scoring.measuring import measure

BIO = ["O", "B-x", "I-x", "B-y", "I-y"]


@pytest.mark.parametrize(
    ("scheme", "names", "entity"),
    [
        ("bio", BIO, r"B-(.)(I-\2)*"),
        ("iob1", BIO, r"I-(.)([BI]-\2)*"),
        ("bioes", ["O", "B-x", "I-x", "L-x", "U-x", "B-y", "L-y"], r"B-(.)(I-\2)*L-\2|U-."),
        ("bioes", ["B", "M", "E", "S"], "BM*E|S"),
    ],
)
def test_the_path_is_the_best_of_all_that_the_scheme_allows(scheme, names, entity):
    paths, random = Paths(list(Scheme(names).tags.values()), scheme), np.random.default_rng(0)
    allowed = {}
    for length in range(5):
        every = list(itertools.product(range(len(names)), repeat=length))
        allowed[length] = [p for p in every if re.fullmatch(f"(O|{entity})*", "".join(names[n] for n in p))]
        broken = paths.broken(np.array(every, int).ravel(), np.arange(len(every) + 1) * length)
        assert list(itertools.compress(every, ~broken.reshape(len(every), length).any(1))) == allowed[length]
    starts = np.cumsum([0, *random.integers(5, size=60)])
    scores = random.normal(size=(starts[-1], len(names))).astype(np.float32)
    expected = [
        max(allowed[len(row)], key=lambda path, row=row: row[range(len(row)), path].sum())
        for row in np.split(scores, starts[1:-1])
    ]
    assert (
        paths.best(scores, starts).tolist() == list(itertools.chain(*expected)) != scores.argmax(1).tolist()
    )


@pytest.mark.parametrize(("scheme", "roles"), [("bio", "BI"), ("iob1", "BI"), ("bioes", "BIES")])
def test_the_pruned_search_of_a_long_row_equals_one_over_all_pairs_of_tags(scheme, roles):
    tags = list(Scheme(["O", *(f"{role}-{label}" for label in "abcdef" for role in roles)]).tags.values())
    paths, scores = Paths(tags, scheme), np.random.default_rng(0).normal(size=(3000, len(tags)))
    scores[500:2500, 2] += 3  # one entity that is far longer than Python's stack is deep
    continues = np.array([[a.role in "BI" and a.label == b.label for b in tags] for a in tags])
    may_follow = np.where(paths.must_continue, continues, ~paths.must_be_continued[:, None])
    totals = np.where(paths.must_continue, -np.inf, scores[0])
    for word in scores[1:]:
        totals = np.where(may_follow, totals[:, None], -np.inf).max(axis=0) + word
    best = paths.best(scores, starts := np.array([0, len(scores)]))
    assert not paths.broken(best, starts).any()
    assert scores[range(len(scores)), best].sum() == pytest.approx(totals[~paths.must_be_continued].max())


def test_of_tied_tags_the_first_wins_on_any_processor():
    paths = Paths(list(Scheme(["I-c", "B-c", "I-b", "I-a", "B-b", "O", "B-a"]).tags.values()), "iob1")
    assert paths.best(np.float32([[-1, 2, -2, 1, -1, 1, 2]]), np.array([0, 1])).tolist() == [3]


def test_a_row_without_scores_gets_tags_and_spoils_no_other():
    paths = Paths(list(Scheme(BIO).tags.values()), "bio")
    scores = np.array([[0, 0, np.nan, 0, 0], [np.nan] * 5, [0, 1, 2, 0, 0], [0, 0, 2, 0, 0]])
    assert paths.best(scores, np.array([0, 2, 2, 4])).tolist() == [2, 0, 1, 2]


def sentences(*rows):
    return "text,label\n" + "".join(f"{' '.join('a' * len(row.split()))},{row}\n" for row in rows)


@pytest.mark.parametrize(
    ("rows", "scheme"),
    [
        (["B-x I-x O B-y"] * 30 + ["O I-x"], "bio"),
        (["B-x I-x O B-y"] * 30 + ["O I-x"] * 5, None),
        (["I-x I-x B-x O I-y"], "iob1"),
        (["B-x L-x O U-y"], "bioes"),
        (["B M E S"], "bioes"),
        (["I-x I-x O I-y"], None),
        (["NOUN VERB DET NOUN"], None),
    ],
)
def test_the_scheme_is_the_one_that_the_labels_keep_to(tmp_path, rows, scheme):
    task = load(tmp_path, sentences(*rows), sentences(*rows), kind="tagging")
    assert task.kind.scheme_followed_by(task.dev["dev"]) == scheme


@pytest.mark.parametrize("scheme", [None, "bio"])
def test_scores_and_answers_mend_an_entity_across_windows(tmp_path, scheme):
    rows = sentences("B-y I-y", " ".join(["O", "B-x", *["I-x"] * 9, "O"]))
    task = load(tmp_path, rows, rows, kind="tagging", max_length=8, overlap=0, scheme=scheme)
    dev, number = task.dev["dev"], task.head.labels.index
    words, logits = first_tokens(dev), np.zeros((len(dev.tokens), task.head.width), np.float32)
    logits[words, dev.token_extras["targets"][words, 0].astype(int)] = 8
    logits[words[8], number("I-y")] = 9  # the first word of the second window
    assert len(dev) == 3 and words[8] == dev.offsets[2] + 1
    for outputs in (logits, task.kind.gist(logits), task.kind.gist_of_rows(logits, dev)):
        assert (measure(task, {"dev": outputs}, {"dev": dev})["score"] == 100) == bool(scheme)
    found = task.answers(logits, dev)[1]["prediction"]
    assert [entity["label"] for entity in found] == (["x"] if scheme else ["x", "y", "x"])
    expected = [1, 1 / (1 + np.e ** (1 if scheme else -1))]
    np.testing.assert_allclose(task.kind.confidences(logits, dev), expected, atol=0.02)


def test_the_recipe_sets_the_scheme_and_an_exports_card_follows_it(tmp_path, monkeypatch):
    rows = "".join(f"{n} a b c,B-x E-x O S-y\n{n} d e,B-y I-y E-y\n" for n in range(10))
    (tmp_path / "rows.csv").write_text("text,label\n" + rows)
    task = {"name": "tags", "kind": "tagging", "train": "rows.csv", "scheme": "bioes"}
    run = api.load_run(quick_run(tmp_path, [task]))
    (tmp_path / "open.toml").write_text(
        (tmp_path / "quick.toml").read_text().replace(', scheme = "bioes"', "")
    )
    plan = planned(tmp_path / "open.toml", "train.recipe=auto")
    assert plan.tasks[0].kind.paths and plan.settings.task[0].scheme == "bioes"
    assert not planned(tmp_path / "open.toml").tasks[0].kind.paths

    run.export(tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.S)[1], card := {})
    texts = ["a b c d", "e", "", "xy, z. 1 2 3 d e", "d e f g h"]
    answers = [[one | {"score": 0} for one in row["prediction"]] for row in run.predict(texts)]
    assert [[one | {"score": 0} for one in card["answer"](text)] for text in texts] == answers
    free = api.load_run(run.path, overrides=["task.tags.scheme=none"]).predict(texts)
    assert [[one | {"score": 0} for one in row["prediction"]] for row in free] != answers
