"""`wcacl init` guesses rightly, says what it guessed, asks where it cannot tell, and `check` accepts it."""

import csv
import json
import random
import shutil
import tomllib

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from toy_data import question, squad
from toy_run import wcacl, write_encoder

from wcacl_fast.config.file import DEMO

WORDS = [a + b + c for a in "bcdfghjklm" for b in "aeiou" for c in "nprstvwz"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture
def init(tmp_path, encoder, capsys, monkeypatch):
    """The tasks of the experiment by name, without their names; and under None, what was printed."""
    monkeypatch.chdir(tmp_path)

    def init(*arguments, out="experiment.toml"):
        assert wcacl("init", *arguments, "--out", out) == 0, capsys.readouterr().err
        printed, written = capsys.readouterr().out, tomllib.loads((tmp_path / out).read_text())
        assert written["train"] == {"recipe": "auto"}
        assert wcacl("check", out, "--set", f"model.encoder={encoder}") == 0, capsys.readouterr().err
        return {task.pop("name"): task for task in written["task"]} | {None: printed}

    return init


def rows(count=60, seed=0, **columns):
    rng = random.Random(seed)
    makers = {
        "sentence": lambda n: " ".join(rng.choices(WORDS, k=rng.randint(4, 12))),
        "class": lambda n: rng.choice(["red", "dark green", "blue"]),
        "date": lambda n: f"2024-{rng.randint(1, 12):02}-{rng.randint(1, 28):02} 10:{n % 60:02}",
    }
    return [{name: makers.get(make, make)(n) for name, make in columns.items()} for n in range(count)]


def write(path, records, **options):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for line in ["An export"], list(records[0]), *(list(record.values()) for record in records):
            book.active.append(line)
        book.save(path)
    else:
        with path.open("w", newline="", encoding=options.pop("encoding", "utf-8-sig")) as file:
            table = csv.DictWriter(file, list(records[0]), delimiter="\t" if path.suffix == ".tsv" else ";")
            table.writeheader()
            table.writerows(records)
    return path


def test_the_demos_files_give_the_demos_tasks(tmp_path, init):
    others = shutil.ignore_patterns("*.md", "*.toml", "inbox.csv")  # the last is only the tutorial's
    shutil.copytree(DEMO.parent, tmp_path / "data", ignore=others)
    guessed = init(*sorted((tmp_path / "data").iterdir()), out="data/guessed.toml")
    expected = [
        {"kind": "classification", "text": "text", "label": "label"}
        | task
        | ({"texts": "pair"} if "text" in task else {})
        for task in tomllib.loads(DEMO.read_text())["task"]
    ]
    assert {name: task for name, task in guessed.items() if name} == {
        task["label"]: {key: task[key] for key in task if key != "name"} for task in expected
    }


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet", ".xlsx"])
def test_a_wide_export_in_any_format(tmp_path, init, suffix):
    records = rows(
        **{"Ticket No": lambda n: 1000 + 3 * n, "customerId": lambda n: n % 7, "Opened": "date"},
        hash=lambda n: f"{n * 7919:x}q",
        source=lambda n: "web",
        Nachricht="sentence",
        team="class",
        spam=lambda n: n % 3 == 0,
        minutes=lambda n: n * 37 % 101 / 4,
        stars=lambda n: n * n % 5 + 1,
        code=lambda n: n % 4 if n % 5 else None,
        tags=lambda n: "|".join(tag for bit, tag in enumerate(["late", "broken", "rude"]) if n >> bit & 1),
    )
    guessed = init(write(tmp_path / f"export{suffix}", records))
    printed = guessed.pop(None)
    assert {name: task["kind"] for name, task in guessed.items()} == {
        **dict.fromkeys(["team", "spam", "code"], "classification"),
        **dict.fromkeys(["minutes", "stars"], "regression"),
        "tags": "multilabel",
    }
    assert {task["text"] for task in guessed.values()} == {"Nachricht"} and guessed["tags"][
        "separator"
    ] == "|"
    assert "'Ticket No' (an id), 'customerId' (an id), 'Opened' (a date)" in printed
    assert "numbers in 'code' are taken as classes" in printed
    assert "split_by = 'customerId'" in (tmp_path / "experiment.toml").read_text()


@pytest.mark.parametrize(
    "names",
    [
        ("mail.csv", "mail_val.tsv", "mail.TEST.jsonl"),
        ("mail/train.csv", "mail/validation.csv", "mail/test.csv"),
        ("train/mail.csv", "dev/mail.csv", "test/mail.csv"),
        ("trainMail.csv", "devMail.csv", "testMail.csv"),
    ],
)
def test_files_are_paired_and_tasks_that_share_a_columns_name_take_their_files(tmp_path, init, names):
    files = [
        write(tmp_path / name, rows(seed=n, text="sentence", label="class")) for n, name in enumerate(names)
    ]
    other = write(tmp_path / "chat.csv", rows(seed=9, text="sentence", genre="class", label="class"))
    guessed = init(*files[::-1], other, out="plans/experiment.toml")
    assert "'genre' (not named as the label)" in guessed.pop(None)
    mail, chat = guessed.values()
    assert [name.lower() for name in guessed] == ["mail", "chat"] and "dev" not in chat
    assert [mail[split] for split in ("train", "dev", "test")] == [f"../{name}" for name in names]


def test_a_test_file_without_labels_is_left_out(tmp_path, init):
    files = (
        write(tmp_path / "train.csv", rows(a="sentence", y="class")),
        write(tmp_path / "test.csv", rows(a="sentence")),
    )
    guessed = init(*files)
    assert "test" not in guessed["y"] and "test.csv has no labels in 'y'" in guessed[None]


def test_the_labels_own_words_are_no_text_and_a_placeholder_is_no_label(tmp_path, init):
    names = ["lost or stolen card", "top up has failed", "where is my transfer"]
    columns = {"text": "sentence", "intent": lambda n: n % 3, "intent_text": lambda n: names[n % 3]}
    train = write(tmp_path / "train.csv", rows(**columns, split=lambda n: ["train", "test"][n % 2]))
    guessed = init(train, write(tmp_path / "test.csv", rows(text="sentence", intent=lambda n: -1)))
    assert "'split' (the name of a split)" in guessed.pop(None)
    assert all(task["text"] == "text" and "test" not in task for task in guessed.values())


def test_a_long_file_that_is_sorted_by_its_label(tmp_path, init):
    records = rows(12_000, text="sentence", mood=lambda n: "sad" if n < 11_000 else "glad")
    assert list(init(write(tmp_path / "sorted.csv", records))) == ["mood", None]


def test_texts_without_spaces_and_names_that_would_break_a_file(tmp_path, init):
    name = 'a "b"\n[train]\x1b[2J'
    records = rows(
        **{"评论": lambda n: "".join(chr(0x4E00 + n * k % 997) for k in range(1, 15)), name: "class"}
    )
    guessed = init(write(tmp_path / "reviews.jsonl", records))
    assert guessed[name]["text"] == "评论" and "\x1b" not in guessed[None]


def test_tagged_words_and_questions(tmp_path, init):
    sentences = [record["text"].split() for record in rows(text="sentence")]
    tagged = [
        {"tokens": words, "ner": ["B-X" if "a" in word else "O" for word in words]} for words in sentences
    ]
    (tmp_path / "names.txt").write_text(
        "".join("".join(f"{w} {t}\n" for w, t in zip(*own.values(), strict=True)) + "\n" for own in tagged)
    )
    (tmp_path / "faq.json").write_text(
        squad(*((" ".join(own), question("?", (own[0], 0), id=own[1])) for own in sentences))
    )
    guessed = init(write(tmp_path / "words.jsonl", tagged), "names.txt", "faq.json")
    assert {name: task["kind"] for name, task in guessed.items() if name} == {
        "ner": "tagging",
        "names": "tagging",
        "faq": "qa",
    }


def test_flags_settle_it(tmp_path, init):
    records = rows(a="sentence", b="sentence", c="sentence", n=lambda n: n % 4, m=lambda n: "ßé"[n % 2])
    flags = "--text", "C", "--text", "a", "--label", "n", "--kind", "n=regression", "--encoding", "cp1252"
    guessed = init(write(tmp_path / "t.csv", records, encoding="cp1252"), *flags)
    assert guessed["n"] == {
        "kind": "regression",
        "train": "t.csv",
        "text": ["c", "a"],
        "texts": "pair",
        "label": "n",
        "encoding": "cp1252",
    }


GOOD = {"a": "sentence", "y": "class"}


@pytest.mark.parametrize(
    ("files", "flags", "words"),
    [
        (
            {"t.csv": GOOD | {"b": "sentence", "c": "sentence"}},
            [],
            "'a', 'b', 'c' could all be the text. Name it with --text",
        ),
        ({"t.csv": {"x": "class", "y": "class"}}, [], "no column looks like a text"),
        ({"t.csv": {"a": "sentence", "id": lambda n: n}}, [], "Name one with --label"),
        ({"t.csv": GOOD}, ["--label", "z"], "no file has a column 'z'"),
        ({"t.csv": GOOD}, ["--kind", "y=regresion"], "Did you mean 'regression'"),
        ({"t.csv": GOOD, "u-dev.csv": GOOD}, [], "no file has the training rows"),
        ({"t.csv": GOOD, "t.tsv": GOOD}, [], "the same split"),
        ({}, ["absent.csv"], "there is no such file"),
    ],
)
def test_what_it_cannot_tell_is_asked(tmp_path, capsys, files, flags, words):
    paths = [write(tmp_path / name, rows(**columns)) for name, columns in files.items()]
    assert wcacl("init", *paths, *flags, "--out", tmp_path / "out.toml") == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out.toml").exists()


@pytest.mark.parametrize("first", [("it was a very good film and I liked it", "pink"), ("call me", "red")])
def test_a_first_line_that_is_a_row_is_read_as_one(init, tmp_path, first):
    found = init(write(tmp_path / "t.csv", rows(**dict(zip(first, ("sentence", "class"), strict=True)))))
    assert (found["t"]["text"], found["t"]["label"]) == (1, 2) and "looks like a row" in found[None]


def test_a_header_that_comes_twice_is_not_taken_for_a_row(tmp_path, capsys):
    file = write(tmp_path / "t.csv", rows(**GOOD))
    file.write_text(2 * file.read_text())
    assert wcacl("init", file, "--out", tmp_path / "out.toml") == 2
    assert "line 62: the header is repeated" in capsys.readouterr().err


def test_nothing_is_overwritten(tmp_path, capsys):
    file = write(tmp_path / "t.csv", rows(**GOOD))
    before = file.read_bytes()
    assert wcacl("init", file, "--out", file) == 2
    assert "exists already" in capsys.readouterr().err and file.read_bytes() == before


@pytest.mark.parametrize(
    ("task", "text", "kind"),
    [
        ("SST-2", "sentence", "classification"),
        ("QQP", ["question1", "question2"], "classification"),
        ("QNLI", ["question", "sentence"], "classification"),
        ("STS-B", ["sentence1", "sentence2"], "regression"),
    ],
)
def test_real_files(real_data, tmp_path, capsys, task, text, kind):
    files = sorted((real_data / "glue" / task).glob("*.tsv"))
    assert wcacl("init", *files, "--out", tmp_path / "out.toml", "--json") == 0
    *others, guessed = json.loads(capsys.readouterr().out)["tasks"]
    assert [other["name"] for other in others] == ["genre", "filename", "source1", "source2"] * (
        task == "STS-B"
    )
    assert (guessed["text"], guessed["kind"], "dev" in guessed, "test" in guessed) == (
        text,
        kind,
        True,
        False,
    )
