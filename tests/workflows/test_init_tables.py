"""Tables as helpdesks, surveys and notebooks save them: `init` finds the task, and its keys read it."""

import csv
import json
import random
from datetime import datetime, timedelta
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from toy_data import LETTERS, question, squad, texts, to_answer

from wcacl_fast.config.file import load_experiment
from wcacl_fast.errors import InputError
from wcacl_fast.tasks.loading import Splitting, load_tasks
from wcacl_fast.workflows.init import Hints, init

CASES = Path(__file__).parents[1] / "cases"
TEAMS = ("billing", "delivery", "technical")
WORDS = [a + b + c for a in "bcdfghjklm" for b in "aeiou" for c in "nprstvwz"]


@pytest.fixture
def guess(tmp_path):
    """Loads the tasks that `init` writes, by name. Unless it is to `split`, all rows are scored."""

    def guess(*files, split=False, **hints):
        (out := tmp_path / "guessed.toml").unlink(missing_ok=True)
        guess.result = init(files, out, Hints(**hints))
        configs = [task.replace(max_length=64) for task in load_experiment(out).task]
        configs = configs if split else [task.replace(dev=task.dev or task.train) for task in configs]
        return {
            task.name: task
            for task in load_tasks(configs, LETTERS, {}, splitting=Splitting(keeps_files=not split))
        }

    return guess


def truths(task):
    return task.kind.truths(task.dev["dev"])


def sentence(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(4, 9)))


def save(path, header, rows, separator=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [dict(zip(header, row, strict=True)) for row in rows] if header else []
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in [header, *rows]:
            book.active.append(row)
        book.save(path)
    elif path.suffix == ".parquet":
        pd.DataFrame(records).to_parquet(path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif path.suffix == ".json":
        path.write_text(json.dumps({"export": {"count": len(rows), "tickets": records}}, indent=1))
    else:
        with path.open("w", newline="") as file:
            writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else separator)
            writer.writerows([header, *rows] if header else rows)
    return path


def tickets(path, count=60, seed=0, **columns):
    """Saves a text and these columns, each a function of the generator and the row's team."""
    rng = random.Random(seed)
    rows = [[sentence(rng), *(make(rng, TEAMS[n % 3]) for make in columns.values())] for n in range(count)]
    return save(path, ["text", *columns], rows)


def team(rng, name):
    return name


@pytest.mark.parametrize(
    ("name", "text", "label", "kind", "n_rows", "classes"),
    [
        ("emails.csv", "text", "team", "classification", 300, TEAMS),
        ("sparse-note.csv", "text", "label", "classification", 120, TEAMS),
        ("long-class-names.csv", "Customer narrative", "Product", "classification", 240, TEAMS),
        ("reply.csv", "text", "team", "classification", 300, TEAMS),
        ("date-as-text.csv", "Summary", "Issue Type", "classification", 120, TEAMS),
        ("id-newest-first.csv", "Subject", "Team", "classification", 120, TEAMS),
        ("header-is-class.csv", "message", "billing", "classification", 120, ("billing", "other")),
        ("question-header.csv", "What could we", "Team", "classification", 120, TEAMS),
        ("survey-three-headers.csv", "Q1", "Q2", "classification", 120, TEAMS),
        ("two-headers-b.csv", "text", "team", "classification", 100, TEAMS),
        ("repeated-labels.csv", "Summary", "Labels", "multilabel", 120, TEAMS),
        ("comma-ids.tsv", "text", "labels", "multilabel", 120, ("0", "12", "3")),
        ("codes.csv", "text", "category", "classification", 300, tuple(map(str, range(1010, 1301, 10)))),
        ("joined-labels.csv", "text", "labels", "multilabel", 120, TEAMS),
        ("bracketed-labels.csv", "text", "labels", "multilabel", 120, TEAMS),
        ("float-hot.csv", "text", "labels", "multilabel", 120, ("0", "1", "2")),
        ("multihot.csv", "text", "labels", "multilabel", 100, ("0", "1", "2", "3")),
        ("spacy-cats.jsonl", "text", "cats", "classification", 120, tuple(map(str.upper, TEAMS))),
        ("wrapped.json", "text", "intent", "classification", 60, TEAMS),
        ("word-per-row.csv", "words", "labels", "tagging", 60, ("B-LOC", "B-PER", "O", "I-LOC", "I-PER")),
        ("numbers-with-units.csv", "text", "refund", "regression", 400, ("refund",)),
        ("total.csv", "text", "amount", "regression", 600, ("amount",)),
        ("seven.csv", "text", "label", "classification", 80, ("7", "8")),
    ],
)
def test_a_file_gives_its_one_task(guess, name, text, label, kind, n_rows, classes):
    [task] = guess(CASES / name).values()
    [read] = task.config.text
    assert read.startswith(text) and (task.config.label, task.config.kind) == (label, kind)
    assert (len(truths(task)), task.head.labels) == (n_rows, classes)


def test_files_with_two_tasks(guess):
    found = guess(CASES / "two-headers.csv")
    assert (list(found), found["team"].head.labels, len(truths(found["team"]))) == (
        ["team", "urgency"],
        TEAMS,
        100,
    )
    found = guess(CASES / "rasa-entities.jsonl")
    assert (
        truths(found["entities"])[1][0]["text"] == "the yearly plan" and found["intent"].head.labels == TEAMS
    )
    assert truths(guess(CASES / "thousands.csv", labels=["cost"])["cost"])[:3] == pytest.approx(
        [75.73, 260.06, 1816]
    )
    assert guess.result["examples"]["cost"] == {
        "texts": ["The invoice the this this urgent team help"],
        "label": 75.73,
    }


def test_a_stray_separator_in_a_file_without_a_header(guess):
    for hints in {}, {"texts": ["2"], "labels": ["1"]}:
        with pytest.raises(InputError, match=r"line 31: expected 2 fields.*';'"):
            guess(CASES / "semicolon-no-header.csv", **hints)


def test_a_customers_rows_are_held_out_together(guess):
    [task] = guess(CASES / "customers.csv", split=True).values()
    frame = pd.read_csv(CASES / "customers.csv").groupby("text").customer_id.agg(set)
    trained, scored = (
        set().union(*(frame[row["text"]] for row in task.inputs("train", rows)))
        for rows in (task.train, task.dev["dev"])
    )
    assert task.config.split_by == "customer_id" and len(scored) > 5 and not trained & scored


@pytest.mark.parametrize(
    ("opening", "separator", "ending", "encoding"),
    [
        ("", ",", "\r\n", "utf-8-sig"),
        ("", ",", "\r", "utf-8"),
        ("sep=;\r\n", ";", "\r\n", "cp1252"),
        ("", "\t", "\r\n", "utf-16"),
    ],
    ids=["Excel's UTF-8", "Macintosh", "Windows", "Unicode text"],
)
def test_a_spreadsheets_ways_of_saving_give_the_same_rows(
    tmp_path, guess, opening, separator, ending, encoding
):
    rng = random.Random(0)
    rows = [[f'{sentence(rng)}, "café"; {sentence(rng)}', TEAMS[n % 3]] for n in range(60)]
    with (path := tmp_path / "saved.csv").open("w", encoding=encoding, newline="") as file:
        file.write(opening)
        writer = csv.writer(file, delimiter=separator, lineterminator=ending)
        writer.writerows([["Message", "Team"], *rows, ["", ""]])
    hints = {} if encoding.startswith("utf-8") else {"encoding": encoding}
    if hints:
        with pytest.raises(InputError, match="encoding"):
            guess(path)
    [task] = guess(path, **hints).values()
    read = [row["Message"] for row in task.inputs("dev", task.dev["dev"])]
    assert list(map(list, zip(read, truths(task), strict=True))) == rows


def test_a_cell_beyond_the_limit_of_pythons_csv(tmp_path, guess):
    rng = random.Random(0)
    rows = [[sentence(rng) if n else "long " * 28_000, TEAMS[n % 3]] for n in range(60)]
    [task] = guess(save(tmp_path / "long.csv", ["text", "team"], rows)).values()
    assert (task.config.text, truths(task)) == (["text"], [label for _, label in rows])


def moment(rng):
    return datetime(2024, 1, 1) + timedelta(minutes=rng.randrange(500_000))


def person(rng):
    return f"{rng.choice(WORDS[:5])} {rng.choice(WORDS[5:8])}".title()


DECOYS = {
    "Ticket Number": lambda rng, n, label: 90_000 - 3 * n,
    "x1": lambda rng, n, label: 48_000 + n * 37 % 101,
    "x2": lambda rng, n, label: f"OPS-{n * 7 % 500}",
    "x3": lambda rng, n, label: f"{rng.getrandbits(64):x}",
    "x4": lambda rng, n, label: moment(rng).strftime("%d/%b/%y %I:%M %p"),
    "x5": lambda rng, n, label: moment(rng).strftime("%A, %B %d, %Y at %H:%M"),
    "x6": lambda rng, n, label: f"{rng.randint(1, 28)}. {rng.choice(['März', 'Mai', 'Dezember'])} 2024",
    "x7": lambda rng, n, label: f"2024年{rng.randint(1, 3)}月{rng.randint(1, 5)}日",
    "x8": lambda rng, n, label: f"{rng.choice(WORDS[:9])}@example.com",
    "x9": lambda rng, n, label: f"+49 30 555 01{rng.randint(10, 25)}",
    "x10": lambda rng, n, label: f"(212) 555-01{rng.randint(10, 25)}",
    "x11": lambda rng, n, label: f"{rng.randint(1, 99)} {rng.choice(WORDS).title()} Street, Springfield",
    "Requester": lambda rng, n, label: person(rng),
    "source": lambda rng, n, label: "web",
    "x12": lambda rng, n, label: "",
    "x13": lambda rng, n, label: sentence(rng) if n % 17 == 5 else "",
    "x14": lambda rng, n, label: f"we have passed this to the {label} desk, ref {n}",
    "x16": lambda rng, n, label: 10_000 + n * 7919 % 89_989,
    "agent_comment": lambda rng, n, label: f"{sentence(rng)} so this is for {label}",
    "x15": lambda rng, n, label: f"stock phrase {len(label)}{label[0]} for case number {n} of ours",
}


def listed(form):
    def write(rng):
        names = rng.sample(TEAMS, rng.choice([1, 1, 2]))
        return form(names), sorted(names)

    return write


def flagged(form):
    def write(rng):
        flags = [rng.randint(0, 1) for _ in range(4)]
        return form(flags), [str(n) for n, flag in enumerate(flags) if flag]

    return write


def amount(form):
    def write(rng):
        value = rng.randrange(-20_000, 900_000) / 100
        return form(value), pytest.approx(value, abs=0.01)

    return write


def spelt(rng):
    name = rng.choice(TEAMS)
    return rng.choice([name] * 9 + [name.upper(), f"{name} "]), name


LABELS = {
    "classification": [spelt],
    "multilabel": [
        *(listed(mark.join) for mark in (",", "; ", "|", " ", "/", " + ", " and ", "\n")),
        *map(listed, (str, json.dumps, lambda names: str(tuple(names)), lambda names: str(set(names)))),
        listed(lambda names: f"[{', '.join(names)}]"),
        listed(lambda names: f"{{{','.join(names)}}}"),
        listed(lambda names: str({name: int(name in names) for name in TEAMS})),
        flagged(lambda flags: " ".join(map(str, flags))),
        flagged(lambda flags: str(list(map(bool, flags)))),
        flagged(lambda flags: f"[{' '.join(f'{flag}.' for flag in flags)}]"),
    ],
    "regression": [
        *(amount(form.format) for form in ("{:.2f}", "${:,.2f}", "{:.2f} kg", "{:.2f}%", "USD {:,.2f}")),
        amount(lambda value: f"{value:_.2f} €".replace(".", ",").replace("_", ".")),
        amount(lambda value: f"{value:_.2f}".replace(".", ",").replace("_", "\u202f")),
        amount(lambda value: "".join(chr(ord(mark) + 0xFEE0) for mark in f"{value:.2f}")),
        amount(lambda value: f"({-value:,.2f})" if value < 0 else f"{value:,.2f}"),
    ],
}
FORMS = [(kind, form) for kind, forms in LABELS.items() for form in forms * (18 if len(forms) == 1 else 2)]


@pytest.mark.parametrize("seed", range(len(FORMS)))
def test_a_random_table_with_decoys_gives_the_same_task(tmp_path, guess, seed):
    rng, (kind, write_label) = random.Random(seed), FORMS[seed]
    decoys = rng.sample(
        [name for name in DECOYS if kind == "classification" or name not in ("x14", "x15", "agent_comment")],
        5,
    )
    header = rng.sample([*decoys, "Anliegen", "y"], 7)
    suffix = (".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".parquet")[seed % 6]
    rows, expected = [], []
    for n in range(90):
        cell, truth = write_label(rng)
        if n in (20, 50) and seed % 2:
            cell = "n/a" if kind == "regression" else "#N/A"
        else:
            expected.append(truth)
        cells = {name: DECOYS[name](rng, n, truth) for name in decoys} | {
            "Anliegen": sentence(rng),
            "y": cell,
        }
        rows.append([cells[name] for name in header])
    if suffix in (".csv", ".tsv", ".xlsx") and rng.random() < 0.5 and kind == "classification":
        rows.insert(0, [f"What the column {name} is for" for name in header])
    found = guess(save(tmp_path / f"export{suffix}", header, rows, rng.choice(",;")))
    assert list(found) == ["y"]
    task = found["y"]
    assert (task.config.text, task.config.label, task.config.kind) == (["Anliegen"], "y", kind)
    assert truths(task) == expected


@pytest.mark.parametrize(
    ("columns", "words", "hints", "kind"),
    [
        (
            {"y": lambda rng, _: 1010 + 10 * rng.randrange(25)},
            "codes",
            {"kinds": ["y=regression"]},
            "regression",
        ),
        (
            {"y": lambda rng, _: rng.choice(["0", "3", "12", "0,3", "3,12"])},
            "lists",
            {"kinds": ["multilabel"]},
            "multilabel",
        ),
        (
            {"y": lambda rng, _: rng.choice(["900", f"{rng.randint(1, 9)}.{rng.randint(100, 999)}"])},
            "--decimal",
            {"decimal": ","},
            "regression",
        ),
        (
            {"reply": lambda rng, _: sentence(rng), "y": team},
            "'reply' may have been written",
            {"texts": ["text"]},
            "classification",
        ),
        (
            {"other": lambda rng, _: sentence(rng), "y": team},
            "--texts joined",
            {"combining": "joined"},
            "classification",
        ),
        (
            {"label": lambda rng, _: f"{rng.randrange(40)} {rng.choice(['kg', 'lb'])}"},
            "several units",
            {"kinds": ["classification"]},
            "classification",
        ),
    ],
)
def test_two_readings_are_asked_about_and_a_flag_settles_it(tmp_path, guess, columns, words, hints, kind):
    path = tickets(tmp_path / "a.csv", 120, **columns)
    with pytest.raises(InputError, match=words):
        guess(path)
    assert [task.config.kind for task in guess(path, **hints).values()] == [kind]


def test_a_gap_among_numbered_classes_is_none_of_them(tmp_path, guess):
    [task] = guess(
        tickets(tmp_path / "a.csv", y=lambda rng, _: rng.choice(["0", "1"] * 15 + ["NaN"]))
    ).values()
    assert task.head.labels == ("0", "1") and task.skipped
    [task] = guess(
        tickets(tmp_path / "a.csv", y=lambda rng, _: rng.choice(["01", "1", "NA", "None"]))
    ).values()
    assert task.head.labels == ("01", "1", "NA", "None")


@pytest.mark.parametrize(
    ("header", "classes", "way"),
    [
        (["Subject", "Description"], TEAMS, "joined"),
        (["title", "summary", "body"], TEAMS, "joined"),
        (["text_a", "text_b"], TEAMS, "pair"),
        (["query", "passage"], TEAMS, "pair"),
        (["one", "other"], ("entailment", "neutral"), "pair"),
    ],
)
def test_texts_are_one_document_or_a_pair(tmp_path, guess, header, classes, way):
    rng = random.Random(0)
    rows = [[*(sentence(rng) for _ in header), rng.choice(classes)] for _ in range(40)]
    [task] = guess(save(tmp_path / "a.csv", [*header, "y"], rows)).values()
    assert (task.config.text, task.config.texts) == (header, way)


def test_a_label_that_goes_with_the_words_in_common_is_of_a_pair(tmp_path, guess):
    rng = random.Random(0)
    rows = [[text := sentence(rng), f"{text} too" if n % 2 else sentence(rng), n % 2] for n in range(40)]
    assert guess(save(tmp_path / "a.csv", ["one", "other", "y"], rows))["y"].config.texts == "pair"


@pytest.mark.parametrize(("suffix", "form"), [(".jsonl", list), (".csv", str)])
def test_tokens_with_tags_and_an_intent(tmp_path, guess, suffix, form):
    rng = random.Random(0)
    sentences = [sentence(rng).split() for _ in range(40)]
    tags = [["B-X" if "a" in word else "O" for word in words] for words in sentences]
    rows = [[form(words), form(tags[n]), TEAMS[n % 3]] for n, words in enumerate(sentences)]
    found = guess(path := save(tmp_path / f"a{suffix}", ["tokens", "slots", "intent"], rows))
    intent = found["intent"]
    assert (found["slots"].config.kind, intent.head.labels) == ("tagging", TEAMS)
    for new in path, [sentences[0]], [" ".join(sentences[0])]:
        assert texts(next(to_answer(intent.config, LETTERS, 64, intent.head, new)))[0] == " ".join(
            sentences[0]
        )


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_a_word_on_each_row_with_its_sentence_named_once(tmp_path, guess, suffix):
    rng = random.Random(0)
    sentences = [sentence(rng).split() for _ in range(20)]
    rows = [
        [f"Sentence: {n}" * (not at), word, "B-X" if "a" in word else "O"]
        for n, words in enumerate(sentences)
        for at, word in enumerate(words)
    ]
    [task] = guess(save(tmp_path / f"a{suffix}", ["Sentence #", "Word", "Tag"], rows)).values()
    new = save(tmp_path / f"new{suffix}", ["Sentence #", "Word"], [row[:2] for row in rows])
    [chunk] = to_answer(task.config, LETTERS, 64, task.head, new)
    assert texts(task.dev["dev"]) == texts(chunk) == list(map(" ".join, sentences))


def test_labels_in_numbered_columns_unless_they_are_raters(tmp_path, guess):
    def second(rng, name):
        return rng.choice(["", TEAMS[TEAMS.index(name) - 1]])

    [task] = guess(tickets(tmp_path / "a.csv", **{"Labels": team, "Labels.1": second})).values()
    assert task.head.labels == TEAMS and set(map(len, truths(task))) == {1, 2}
    assert (
        len(guess(tickets(tmp_path / "a.csv", label1=team, label2=lambda rng, name: rng.choice(["", name]))))
        == 2
    )


def test_nested_entities_get_a_task_for_each_layer(tmp_path, guess):
    rng = random.Random(0)
    rows = [[f"bank of oslo {sentence(rng)}", [[0, 12, "ORG"], [8, 12, "LOC"]]] for _ in range(12)]
    found = guess(save(tmp_path / "a.jsonl", ["text", "label"], rows))
    assert {name: truths(task)[0][0]["text"] for name, task in found.items()} == {
        "label": "bank of oslo",
        "label-layer2": "oslo",
    }


def test_what_check_would_refuse_is_mended_or_refused(tmp_path, guess):
    train = tickets(tmp_path / "a.csv", y=team)
    dev = tickets(tmp_path / "a-dev.csv", seed=1, y=lambda rng, name: name.replace("billing", "-"))
    assert (
        len(truths(guess(train, dev)["y"])) == 40 and "no training row has ['-']" in guess.result["notes"][0]
    )
    with pytest.raises(InputError, match="too few different labels"):
        guess(tickets(train, label=lambda rng, _: rng.choice(["late", "Late"])))
    long = save(
        train, ["text", "y"], [[f"{WORDS[n]} is so " * (1 if n else 14_000), TEAMS[n % 3]] for n in range(30)]
    )
    assert len(truths(guess(long)["y"])) == 30


@pytest.mark.parametrize(
    ("names", "classes", "n_tasks"),
    [
        (("2026-11.csv", "2026-12.xlsx"), (TEAMS, TEAMS[1:]), 1),
        (("north.csv", "south.csv"), (TEAMS, TEAMS), 1),
        (("spam-November.csv", "spam-December.csv"), ("01", "01"), 1),
        (("train-00000-of-00002.parquet", "train-00001-of-00002.parquet"), ("01", "01"), 1),
        (("spam.csv", "irony.csv"), ("01", "01"), 2),
        (("2026-11.csv", "2026-12.csv"), (TEAMS, "ab"), 2),
    ],
)
def test_files_that_continue_each_other_are_one_task(tmp_path, guess, names, classes, n_tasks):
    files = [
        tickets(tmp_path / name, seed=n, label=lambda rng, _, n=n: rng.choice(classes[n]))
        for n, name in enumerate(names)
    ]
    assert [len(truths(task)) for task in guess(*files).values()] == [120 // n_tasks] * n_tasks


def test_series_of_tagged_sentences_and_of_questions(tmp_path, guess):
    for month, word in ("jan", "oslo"), ("feb", "rome"):
        (tmp_path / f"ner-{month}.conll").write_text(f"in O\n{word} B-LOC\n")
        (tmp_path / f"faq-{month}.json").write_text(squad((f"{word} it is", question("where?", (word, 0)))))
    found = guess(tmp_path / "ner-*.conll", tmp_path / "faq-*.json")
    assert (
        [row[0]["text"] for row in truths(found["ner"])]
        == [row[0] for row in truths(found["faq"])]
        == ["rome", "oslo"]
    )


def test_a_folder_for_each_class(tmp_path, guess):
    rng = random.Random(0)
    for split in "train", "test":
        for n in range(12):
            (folder := tmp_path / "mail" / split / TEAMS[n % 3]).mkdir(parents=True, exist_ok=True)
            (folder / (f"{n}.txt" if n % 2 else str(n))).write_text(sentence(rng))
            (folder / ".DS_Store").write_bytes(b"\xff")
    task = guess(tmp_path / "mail")["mail"]
    assert (sorted(truths(task)), task.test["test"].n_rows) == (sorted(TEAMS * 4), 12)


def test_customers_in_spans_and_in_a_scored_file(tmp_path, guess):
    def rows(seed, customers):
        rng = random.Random(seed)
        return [[f"c{n}@example.com", sentence(rng), TEAMS[n % 3]] for n in customers for _ in range(3)]

    header = ["from", "text", "label"]
    spans = [[customer, text, [[0, 3, label]]] for customer, text, label in rows(0, range(30))]
    assert guess(save(tmp_path / "a.jsonl", header, spans), split=True)["label"].config.split_by == "from"
    train = save(tmp_path / "b.csv", header, rows(0, range(30)))
    dev = save(tmp_path / "b-dev.csv", header, rows(1, range(27, 40)))
    assert guess(train, dev, split=True)["label"].train.n_rows == 81
    save(dev, header, rows(1, range(20)))
    with pytest.raises(InputError, match=r"67% of its rows share their 'from'.*--split-by"):
        guess(train, dev)
    assert [guess(train, dev, split=True, split_by=name)["label"].train.n_rows for name in ("from", "")] == [
        30,
        90,
    ]


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("title", [["Tickets", "May 2024"], ["Tickets", "May 2024", "", ""], ["Tickets"]])
def test_a_title_above_the_header_and_names_that_mislead(tmp_path, guess, suffix, title):
    rng, header = random.Random(0), ["id", "text", "product name", "Would you order again? Say yes or no"]
    rows = [[n, sentence(rng), WORDS[n % 5], rng.choice(["yes", "no"])] for n in range(40)]
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("rows")
    for row in title, header, *rows:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    save(tmp_path / "a.csv", [], [title, header, *rows])
    assert {
        name: len(truths(task)) for name, task in guess(tmp_path / f"a{suffix}").items()
    } == dict.fromkeys(header[2:], 40)


@pytest.mark.parametrize(
    "header",
    [["customer complaint", "billing"], ["Please describe the problem that you had today", "bereich"]],
)
def test_a_header_that_looks_like_a_row_is_not_trained_on(tmp_path, guess, header):
    rng = random.Random(0)
    rows = [[f"{sentence(rng)} {sentence(rng)}", TEAMS[n % 3]] for n in range(60)]
    [task] = guess(save(tmp_path / "a.csv", header, rows)).values()
    assert truths(task) == list(TEAMS * 20)


def test_stock_replies_are_no_classes(tmp_path, guess):
    path = tickets(tmp_path / "a.csv", sent=lambda rng, name: f"we have told the {name} desk, thanks", y=team)
    assert list(guess(path)) == ["y"]


@pytest.mark.parametrize("hint", ["document", None])
def test_words_on_rows_of_their_own_are_held_out_by_document(tmp_path, hint):
    rng = random.Random(0)
    rows = [
        [n // 10, n, word, "B-X" if "a" in word else "O"]
        for n in range(100)
        for word in sentence(rng).split()
    ]
    path = save(tmp_path / "a.csv", ["document", "sentence", "word", "tag"], rows)
    init([path], tmp_path / "a.toml", Hints(split_by=hint))
    [task] = load_tasks([load_experiment(tmp_path / "a.toml").task[0].replace(max_length=64)], LETTERS, {})
    assert task.dev["dev"].n_rows == 10 and (task.folds.reshape(10, 10).std(axis=1) == 0).all()


@pytest.mark.parametrize(
    ("name", "column"), [("a.parquet", "title"), ("a.jsonl", "customer_id"), ("a.json", None)]
)
def test_questions_are_held_out_by_article_or_customer(tmp_path, guess, name, column):
    rng, path = random.Random(0), tmp_path / name
    passages = [(f"x{n // 5}", f"a {sentence(rng)}") for n in range(100)]
    if column:
        answers = {"text": ["a"], "answer_start": [0]}
        rows = [[n, *passage, "what?", answers] for n, passage in enumerate(passages)]
        path = save(tmp_path / name, ["id", column, "context", "question", "answers"], rows)
    else:
        articles = [
            {"title": title, "paragraphs": [{"context": text, "qas": [question("what?", ("a", 0))]}]}
            for title, text in passages
        ]
        path.write_text(json.dumps({"data": articles}))
    [task] = guess(path, split=True).values()
    assert task.dev["dev"].n_rows == 10 and (task.folds.reshape(20, 5).std(axis=1) == 0).all()
    for hint in "", column or "title":
        assert [task.config.split_by or "" for task in guess(path, split_by=hint).values()] == [hint]


def test_a_company_is_a_customer_and_no_label(tmp_path, guess):
    rows = pd.read_csv(CASES / "customers.csv").assign(customer_id=lambda rows: rows.customer_id + " Ltd")
    path = save(tmp_path / "a.csv", ["Company name", "text", "mood"], rows.values)
    assert [task.config.split_by for task in guess(path).values()] == ["Company name"]


def test_the_body_of_a_thread_is_read_though_its_copies_share_a_label(tmp_path, guess):
    rows = pd.read_csv(CASES / "thread.csv")
    numbered = rows.assign(subject=[f"{subject} [#{n}]" for n, subject in enumerate(rows.subject)])
    for path in CASES / "thread.csv", save(tmp_path / "a.csv", list(rows), numbered.values):
        assert [task.config.text for task in guess(path).values()] == [["subject", "body"]]
