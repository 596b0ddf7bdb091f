"""No task trains on what any task holds out."""

import json
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_data import LETTERS, question, squad, texts, write

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.identity import Identities, keys_of
from wcacl_fast.errors import InputError
from wcacl_fast.tasks import leaks_between, leaks_of_held_out, load_tasks


def load(*tasks, **options):
    configs = [
        TaskConfig(name=f"t{number}", **task).replace(max_length=64) for number, task in enumerate(tasks)
    ]
    return load_tasks(configs, LETTERS, {}, **options)


def coins(numbers, seed=0, **more):
    rng = random.Random(seed)
    return [
        {"text": f"{n}", "label": rng.choice("ab"), "other": rng.choice("xyz"), "value": rng.random()}
        | {column: make(n) for column, make in more.items()}
        for n in numbers
    ]


def dev(task):
    return texts(task.dev["dev"])


def assert_apart(tasks):
    held = {text for task in tasks if task.holds_out for text in dev(task)}
    assert held and not held.intersection(text for task in tasks for text in texts(task.train))


def test_columns_of_one_file_hold_out_the_same_rows(tmp_path):
    file = write(tmp_path / "rows.csv", coins(range(200)))
    columns = {}, {"label": "other"}, {"label": "value", "kind": "regression"}, {"kind": "multilabel"}
    tasks = load(*({"train": file} | column for column in columns))
    assert all(dev(task) == dev(tasks[0]) and task.train.n_rows == 180 for task in tasks)
    assert_apart(tasks)


def test_tasks_that_share_nothing_keep_the_split_of_the_first_release(tmp_path):
    files = [
        write(tmp_path / f"{n}.csv", coins(range(100 * n, 100 * n + 73), n, q=lambda n: n // 3))
        for n in range(4)
    ]
    kinds = {}, {"kind": "regression", "label": "value"}, {"kind": "multilabel"}
    kinds += ({"kind": "ranking", "group": "q", "positive": "a"},)
    configs = [{"train": file} | kind for file, kind in zip(files, kinds, strict=True)]
    now, then = load(*configs), load(*configs, alone=True)
    assert [task.fingerprint for task in now] == [task.fingerprint for task in then]
    assert not list(leaks_of_held_out(then))


def test_duplicates_go_together_however_they_are_spelt_and_make_a_tenth(tmp_path):
    spellings = "word {}", "WORD  {}", " ｗord {} ", "Word\u00a0{}"
    rows = [{"text": form.format(n), "label": "ab"[n % 2]} for form in spellings for n in range(100)]
    [task] = load({"train": write(tmp_path / "rows.csv", rows)})
    assert Counter(Counter(text.split()[-1] for text in dev(task)).values()) == {4: 10}
    assert task.train.n_rows == 360
    [old] = load({"train": str(tmp_path / "rows.csv")}, alone=True)
    assert "held-out rows are training rows of 't0'" in next(leaks_of_held_out([old]))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.lists(st.integers(0, 60), min_size=30, max_size=80), st.booleans()), max_size=3))
def test_files_that_overlap_in_any_way(tmp_path_factory, files):
    folder = tmp_path_factory.getbasetemp()
    given_dev = write(folder / "dev.csv", coins(range(900, 905)))
    tasks = load(
        *(
            {"train": write(folder / f"{n}.csv", coins([*numbers, *range(70 + n * 9, 100 + n * 9)], n))}
            | ({"dev": given_dev} if has_dev else {})
            for n, (numbers, has_dev) in enumerate([(range(50), False), *files])
        )
    )
    assert_apart(tasks)
    assert not list(leaks_between(tasks))
    assert all(len(dev(task)) and min(task.summary()["labels"].values()) for task in tasks)


def test_a_part_of_a_larger_file_loses_no_row(tmp_path):
    large, small = (write(tmp_path / f"{n}.csv", coins(range(n))) for n in (1000, 100))
    tasks = load({"train": large}, {"train": small})
    assert [(task.train.n_rows, len(dev(task))) for task in tasks] == [(900, 100), (90, 10)]
    assert_apart(tasks)


def test_a_pair_is_one_input_in_either_order_and_gives_away_its_halves(tmp_path):
    file = write(tmp_path / "rows.csv", coins(range(100), body=lambda n: f"b{n}", topic=lambda n: "same"))
    columns = ["text", "body"], ["body", "text"], "body"
    pairs, swapped, bodies = load(*({"train": file, "text": text} for text in columns))
    assert [text.split() for text in dev(pairs)] == [text.split()[::-1] for text in dev(swapped)]
    assert dev(bodies) == [text.split()[1] for text in dev(pairs)]
    [sharing_a_half] = load({"train": file, "text": ["topic", "text"]})
    assert sharing_a_half.train.n_rows == 90


def test_an_empty_half_costs_no_other_row(tmp_path):
    rows = coins(range(200), topic=lambda n: "abc"[n % 3])
    rows = [row | {"text": "" if n % 4 == 0 else row["text"]} for n, row in enumerate(rows)]
    for seed in range(8):
        random.Random(seed).shuffle(rows)
        [task] = load({"train": write(tmp_path / "rows.csv", rows), "text": ["topic", "text"]})
        assert task.train.n_rows + len(dev(task)) == 200


def test_a_duplicate_that_leaked_nothing_changes_no_split(tmp_path):
    rows = coins(range(200))
    [old] = load({"train": write(tmp_path / "rows.csv", rows)}, alone=True)
    first, second = map(int, texts(old.train)[:2])
    rows[second]["text"] = rows[first]["text"]
    assert dev(load({"train": write(tmp_path / "rows.csv", rows)})[0]) == dev(old)


def test_a_task_with_one_text_a_class_trains_on_every_row_and_has_no_score(tmp_path):
    [task] = load(
        {"train": write(tmp_path / "rows.csv", [{"text": text, "label": text} for text in "ab" * 20])}
    )
    assert (task.summary()["train"], task.summary()["dev"], task.has_score) == (40, 0, False)
    assert "too few rows to score" in task.notices[0]


def test_other_kinds_of_file_give_a_text_away_too(tmp_path):
    sentences = [f"{n} is here ." for n in range(100)]
    (tmp_path / "tags.conll").write_text(
        "".join("".join(f"{word} O\n" for word in text.split()) + "x B-X\n\n" for text in sentences)
    )
    (tmp_path / "qa.json").write_text(
        squad(*((f"{text} x", question("?", ("is", text.index("is")), id=text)) for text in sentences))
    )
    table = write(
        tmp_path / "rows.csv", [{"text": f"{n} is here. x", "label": "ab"[n % 2]} for n in range(100)]
    )
    tasks = load(
        {"train": table, "prefix": "q: ", "max_length": 8},
        {"train": str(tmp_path / "tags.conll"), "kind": "tagging"},
        {"train": str(tmp_path / "qa.json"), "kind": "qa"},
    )
    numbers = [["".join(filter(str.isdigit, text)) for text in dev(task)] for task in tasks]
    assert numbers[0] == numbers[1] == numbers[2] and len(numbers[0]) == 10


def test_split_by_keeps_groups_together_in_every_file_that_has_them(tmp_path):
    files = [
        write(tmp_path / f"{n}.csv", coins(range(n, n + 200), n, customer=lambda n: n % 40)) for n in (0, 200)
    ]
    tasks = load(
        {"train": files[0], "label": "other"}, *({"train": file, "split_by": "Customer"} for file in files)
    )
    held = [{int(text) % 40 for text in dev(task)} for task in tasks]
    assert held[0] == held[1] == held[2] and len(held[0]) == 4
    assert not any(int(text) % 40 in held[0] for task in tasks for text in texts(task.train))


def test_a_text_that_every_group_has_neither_leaks_nor_merges_them(tmp_path):
    rows = coins(range(200), customer=lambda n: n % 40)
    rows += [row | {"text": "thanks"} for row in rows[:40]]
    [task] = load({"train": write(tmp_path / "rows.csv", rows), "split_by": "customer"})
    assert (task.train.n_rows, len(dev(task))) == (180, 24)
    assert_apart([task])


def tagged(number, who):
    return {"text": [f"{number}", "here"], "label": ["B-X", "O"], "who": who}


def asked(number, who):
    answers = {"text": ["here"], "answer_start": [len(f"{number} ")]}
    return {"context": f"{number} here", "question": "?", "answers": answers, "who": who}


def articles(rows):
    paragraphs = {row["who"]: [] for row in rows}
    for row in rows:
        qas = [question("?", ("here", row["context"].index("here")))]
        paragraphs[row["who"]].append({"context": row["context"], "qas": qas})
    return json.dumps({"data": [{"title": who, "paragraphs": each} for who, each in paragraphs.items()]})


def a_word_a_row(rows):
    words = (
        {"text": word, "label": tag, "sentence": n, "who": row["who"]}
        for n, row in enumerate(rows)
        for word, tag in zip(row["text"], row["label"], strict=True)
    )
    return lines(words)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("kind", "row", "form", "column"),
    [
        ("tagging", tagged, lines, "who"),
        ("tagging", tagged, a_word_a_row, "who"),
        ("qa", asked, lines, "who"),
        ("qa", asked, articles, "title"),
    ],
)
def test_split_by_keeps_sentences_and_passages_together(tmp_path, kind, row, form, column):
    (tmp_path / "rows.json").write_text(form([row(n, f"user {n % 40}") for n in range(200)]))
    config = {"train": str(tmp_path / "rows.json"), "kind": kind}
    config |= {"group": "sentence"} if form is a_word_a_row else {}
    [task] = load(config | {"split_by": column})
    held, trained = (
        {int("".join(filter(str.isdigit, text))) % 40 for text in side}
        for side in (dev(task), texts(task.train))
    )
    assert (len(held), len(dev(task)), len(trained)) == (4, 20, 36)
    with pytest.raises(InputError, match="no column 'absent'"):
        load(config | {"split_by": "absent"})


def test_rankings_stay_whole_under_split_by(tmp_path):
    rows = coins(range(240), query=lambda n: n // 4, site=lambda n: "" if n < 40 else n // 12)
    file = write(tmp_path / "rows.csv", rows)
    [task] = load({"train": file, "kind": "ranking", "group": "query", "positive": "a", "split_by": "site"})
    for column in "query", "site":
        sides = [{rows[int(text)][column] for text in side} - {""} for side in (dev(task), texts(task.train))]
        assert not sides[0] & sides[1]
    assert 8 <= len(dev(task)) <= 36


def test_a_label_that_another_task_would_take_stays_in_training(tmp_path):
    rows = coins(range(100))
    [alone] = load({"train": write(tmp_path / "rows.csv", rows)})
    rows[int(dev(alone)[0])]["other"] = "rare"
    file = write(tmp_path / "rows.csv", rows)
    tasks = load({"train": file}, {"train": file, "label": "other"})
    assert tasks[1].summary()["labels"]["rare"] == 1
    assert_apart(tasks)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"split_by": "one"}, "no row can be spared.*values of `split_by`"),
        ({"split_by": "absent"}, "there is no column 'absent'"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(tmp_path, task, message):
    with pytest.raises(InputError, match=message):
        load({"train": write(tmp_path / "rows.csv", coins(range(40), one=lambda n: 1))} | task)


def test_given_dev_rows_that_another_task_trains_on_are_kept_and_named(tmp_path):
    first, second, third = (write(tmp_path / f"{n}.csv", coins(range(n, n + 20))) for n in (0, 17, 50))
    tasks = load({"train": third, "dev": first}, {"train": second, "dev": first, "test": third})
    assert [task.train.n_rows for task in tasks] == [20, 20]
    assert "'t0': 3 of 20 dev rows are training rows of 't1'" in "".join(leaks_between(tasks))
    assert tasks[1].seen == {"test"} and "training score" in tasks[1].notices[0]


def test_the_keys_that_runs_store_never_change(tmp_path):
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"a": "One", "b": f"{n}", "c": n, "label": n % 2}) + "\n" for n in range(4))
    )
    [task] = load({"train": str(tmp_path / "rows.jsonl"), "text": ["a", "b"], "split_by": "c"})
    assert keys_of(task.train)[0] == 9850469913792711445
    assert Identities.by_letters(task.train).inputs[0] == 1417127216294491399
