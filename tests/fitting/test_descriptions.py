"""Class names and `descriptions`, which a solved head learns as further rows."""

import random

import pytest
from toy_run import planned, train, write_experiment

from wcacl_fast import api
from wcacl_fast.errors import InputError
from wcacl_fast.tasks.descriptions import class_texts

LETTERS = "abcdefghijkl"
SOLVED = {"fit_heads": True, "steps": 0}


def write_letters(folder, name_of=lambda letter: str(LETTERS.index(letter))):
    """A text has its class's letter twice, among four others. A class has three rows to learn that from."""
    toy, rng = write_experiment(folder, ("moods",), model={"pooling": "mean"}, train=SOLVED), random.Random(0)
    for split, repeats in (("train", 3), ("dev", 30)):
        rows = [
            f"{' '.join(rng.sample([letter] * 2 + rng.choices(LETTERS, k=4), 6))},{name_of(letter)}\n"
            for letter in LETTERS * repeats
        ]
        (folder / f"moods-{split}.csv").write_text("text,label\n" + "".join(rows))
    return toy


def described(letters):
    pairs = (f'{number} = "{" ".join(letter * 6)}"' for number, letter in enumerate(letters))
    return f"task.moods.descriptions={{{', '.join(pairs)}}}"


@pytest.mark.parametrize("kind", ["classification", "multilabel"])
def test_true_ones_help_and_false_ones_do_no_harm(tmp_path, kind):
    toy, keys = write_letters(tmp_path), [f"task.moods.kind={kind}", "task.moods.metric=roc_auc"]
    without, true, false = (
        train(toy, tmp_path / name, *keys, *more)["average"]
        for name, more in {"a": [], "b": [described(LETTERS)], "c": [described(LETTERS[::-1])]}.items()
    )
    assert true > without and false == without


def test_a_run_that_has_them_can_be_given_other_names_for_its_labels(tmp_path):
    train(write_letters(tmp_path), tmp_path / "run", described(LETTERS))
    names = ", ".join(f'{letter} = "{number}"' for number, letter in enumerate(LETTERS))
    [plain], [renamed] = (
        api.load_run(tmp_path / "run", keys).predict(["a a b"])
        for keys in ([], [f"task.moods.label_map={{{names}}}"])
    )
    assert renamed["prediction"] == LETTERS[int(plain["prediction"])]


def test_names_are_read_as_words_and_codes_are_not(tmp_path):
    names = {"a": "lost_card", "b": "AddToPlaylist", "c": "alarm/set-alarm", "d": "T1", "e": "Größe"}
    toy = write_letters(tmp_path, lambda letter: names.get(letter, "7"))
    task = planned(toy, 'task.moods.descriptions={7 = "the rest", lost_card = "or stolen"}').tasks[0]
    assert {task.head.labels[output]: text for output, text in class_texts(task).items()} == {
        "7": "the rest",
        "AddToPlaylist": "Add To Playlist",
        "Größe": "Größe",
        "alarm/set-alarm": "alarm set alarm",
        "lost_card": "lost card: or stolen",
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (['task.moods.descriptions={12 = "m"}'], "`descriptions` names no label in '12'"),
        ([described("ab"), "task.moods.kind=regression"], "`descriptions` is for the kinds"),
        ([described("ab"), "train.fit_heads=false"], "guide a head that is solved first"),
    ],
)
def test_those_that_would_do_nothing_are_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        planned(write_letters(tmp_path), *keys)
