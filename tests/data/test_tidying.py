"""Rows that are no examples are left out and counted, and labels are what their annotators meant."""

import json
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_data import LETTERS, load, load_task, table, to_evaluate
from toy_run import in_format, train, write_experiment

from wcacl_fast import api
from wcacl_fast.config import TaskConfig
from wcacl_fast.data.examples import Head
from wcacl_fast.errors import InputError

CASES = Path(__file__).parents[1] / "cases"


def whole(path, **keys):
    """All rows of the file are both the task's training rows and its dev rows."""
    return load_task(TaskConfig(name="case", train=str(path), dev=str(path), **keys), LETTERS, 64, {})


def truths(task):
    return task.kind.truths(task.dev["dev"])


def entities(task):
    return [[(one["label"], one["text"]) for one in row] for row in truths(task)]


def skipped(task):
    return sum(task.files["dev"].entry.notes.skipped.values())


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", **keys):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return whole(tmp_path / name, **keys)

    return read


def test_a_total_and_a_spreadsheets_errors(caplog):
    task = whole(CASES / "total.csv", kind="regression", label="amount")
    assert (len(truths(task)), skipped(task)) == (600, 1) and max(truths(task)) < 101
    assert "1 row(s) with a total, the first at line 602" in caplog.text
    task = whole(CASES / "na.csv", label="team")
    assert (task.head.labels, skipped(task)) == (("billing", "delivery", "technical"), 255)


@pytest.mark.parametrize(
    "more",
    [
        "Grand Total:,21",
        "合计,21",
        "all flats,21",
        "all flats,21.01\nAverage,3.5",
        "x,NaN",
        "x,n/a",
        "x,#DIV/0!",
    ],
)
def test_other_rows_without_a_number_of_their_own(read, more):
    task = read(table("654321") + more, kind="regression")
    assert truths(task) == pytest.approx([6, 5, 4, 3, 2, 1]) and skipped(task) == 1 + more.count("\n")


def test_the_word_total_may_be_a_text_and_a_count_is_no_class(read):
    task = read(table("0101") + "total,1\nmean,0\nTotal,312\n#NAME?,1\n")
    assert (truths(task), skipped(task)) == (list("010110"), 2)


def test_errors_in_a_workbook_and_among_several_labels(read, tmp_path):
    book = openpyxl.Workbook()
    for row in ["text", "label"], ["a", "x"], ["b", "#N/A"], ["c", "y"]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert truths(whole(tmp_path / "a.xlsx")) == ["x", "y"]
    assert truths(read(table(["x", "#NV", "", "y"]), kind="multilabel")) == [["x"], [], ["y"]]
    flags = read("text,x,y\na,1,0\nb,#REF!,1\nc,0,1\n", kind="multilabel", label=["x", "y"])
    assert truths(flags) == [["x"], ["y"]]


def test_a_second_line_of_the_header_is_asked_about(read):
    content = table(["Team name", *"ab" * 5])
    with pytest.raises(InputError, match=r"line 2: .*not_labels = \['Team name'\]"):
        read(content)
    assert read(content, not_labels=["Team name"]).head.labels == ("a", "b")
    assert read(content, not_labels=[]).head.labels == ("Team name", "a", "b")


@pytest.mark.parametrize(("name", "kind"), [("unannotated", "multilabel"), ("unannotated-spans", "tagging")])
def test_rows_that_nobody_has_reached(name, kind, caplog):
    task = whole(CASES / f"{name}.jsonl", kind=kind)
    assert len(truths(task)) == 40 and all(truths(task))
    assert "skipped 80 row(s) with no label, in a block" in caplog.text and "first at line 41" in caplog.text
    assert len(truths(whole(CASES / f"{name}.jsonl", kind=kind, tidy=False))) == 120


@pytest.mark.parametrize(
    ("labels", "kept"),
    [
        ([""] * 30 + ["x", "y", ""] * 9 + ["x"], 28),  # the newest rows stand first
        (["x", "", "", "", "y"] * 20 + [""] * 8, 108),  # most rows have no label anyway
        (["x", "y"] * 20 + [""] * 2, 42),
    ],
)
def test_scattered_empty_rows_are_true_negatives(read, labels, kept):
    assert len(truths(read(table(labels), kind="multilabel"))) == kept


@pytest.mark.parametrize("order", [sorted, lambda labels: sorted(labels, reverse=True)])
def test_the_empty_rows_of_a_sorted_file_are_asked_about(read, order):
    content = table(order(["x", "x;y", "y", "", ""] * 10))
    with pytest.raises(InputError, match=r"sorted by its labels, and 20 rows.*`not_labels = \[\]`"):
        read(content, kind="multilabel", separator=";")
    assert truths(read(content, kind="multilabel", separator=";", not_labels=[])).count([]) == 20


def test_a_label_that_is_others_joined_is_asked_about_unless_it_stands_in_a_list(read):
    content = table(["x", "y", "x#y"])
    with pytest.raises(InputError, match=r"line 4: 'x#y' could be one label or several.*'#'"):
        read(content, kind="multilabel")
    assert truths(read(content, kind="multilabel", separator="#"))[-1] == ["x", "y"]
    assert truths(read(content, kind="multilabel", separator=","))[-1] == ["x#y"]
    assert truths(read(table(["['x']", "['y']", "['x#y']"]), kind="multilabel"))[-1] == ["x#y"]


def test_a_block_of_rows_that_say_that_no_label_applies_stays(read):
    zeros = read(
        "text,x\n" + "a,1\n" * 20 + "b,0\n" * 20 + "c,\n" * 30, kind="multilabel", label="x", flags=True
    )
    assert len(truths(zeros)) == 40
    seen = [annotated("a", *[[choices("x")] if n < 20 else []]) for n in range(40)]
    assert len(truths(read(seen, "a.json", kind="multilabel"))) == 40


def test_seven_and_seven_point_zero():
    assert whole(CASES / "seven.csv").kind.label_counts(whole(CASES / "seven.csv").dev["dev"]) == {
        "7": 40,
        "8": 40,
    }


def test_spellings_are_one_class_under_the_commonest(read):
    labels = [
        "Café",
        "cafe\u0301 ",
        "CAFÉ",
        "CAFÉ",
        "no reply",
        "No  Reply.",
        "01",
        "1",
        "1.10",
        "1.1",
        "NA",
        "None",
    ]
    assert truths(read(table(labels))) == [*["CAFÉ"] * 4, *["no reply"] * 2, *labels[6:]]
    assert truths(read(table(labels), tidy=False)) == labels
    assert truths(read(table("aAb"), label_map={"a": "x", "A": "y", "b": "z"})) == list("aAb")
    assert truths(read(table(['"A,a"', "a", "B"]), kind="multilabel")) == [["a"], ["a"], ["B"]]


@given(st.lists(st.sampled_from([str.upper, str.title, "{} ".format, str]), min_size=4, max_size=4))
def test_spellings_agree_between_files_and_with_a_stored_head(tmp_path_factory, ways):
    folder = tmp_path_factory.mktemp("spellings")
    files = [
        table(map(way, ["late", "lost", "rude"])).replace("\n0", f"\n{n}x") for n, way in enumerate(ways)
    ]
    heads = {"toy": Head("toy", "classification", ("Lost", "LATE"))}
    task = load(folder, files[0], files[1], test=files[2], heads=heads, positive="late")
    expected = ["LATE", "Lost", ways[0]("rude")]
    assert sorted(task.head.labels) == sorted(expected) and task.kind.positive() == 1
    (folder / "later.csv").write_text(files[3])
    later = to_evaluate(task.config, LETTERS, 32, task.head, str(folder / "later.csv"))
    assert truths(task) == truths(later) == task.kind.truths(task.test["test"]) == expected


def test_an_entity_is_spelt_alike_in_all_its_tags(read):
    task = read("a B-Per\nb I-Per\n\nc B-PER\n\nd B-PER\n\ne B-PER\n", "a.conll", kind="tagging")
    assert entities(task)[0] == [("PER", "a b")] and task.head.labels == ("B-PER", "I-PER")


def choices(*names):
    return {"choices": list(names)}


def span(start, end, label):
    return {"start": start, "end": end, "labels": [label]}


def annotated(text, *annotations, truth=None):
    """A row of Label Studio's full export. An annotation is a list of values."""
    given = [
        {"ground_truth": n == truth, "result": [{"from_name": "label", "value": value} for value in values]}
        for n, values in enumerate(annotations)
    ]
    return {"id": text, "data": {"text": text}, "annotations": given}


def flat(tasks):
    def cell(results):
        values = [result["value"] for result in results]
        names = values[0].get("choices") if values else None
        return values if names is None else names[0] if len(names) == 1 else values[0]

    return [
        {"id": task["id"], **task["data"], "annotator": n, "annotation_id": n, "label": cell(one["result"])}
        for task in tasks
        for n, one in enumerate(task["annotations"])
    ]


@pytest.mark.parametrize("export", [list, flat])
def test_every_annotator_has_a_vote(read, export, caplog):
    def voted(kind, **ballots):
        rows = [annotated(text.replace("_", " "), *given) for text, given in ballots.items()]
        return read(export(rows), "a.json", kind=kind)

    x, y, z = ([choices(name)] for name in "xyz")
    assert truths(voted("classification", a=[x, y, y], b=[x, y], c=[x, y, z], d=[x])) == ["y", "x"]
    assert "2 row(s) with annotations of which none has a majority" in caplog.text
    assert truths(voted("multilabel", a=[z, [choices("x", "y")], [choices("y", "x")]], b=[x, [], []])) == [
        ["x", "y"],
        [],
    ]
    ratings = [[{"rating": n}] for n in (1, 4, 5)]
    assert truths(voted("regression", a=ratings, b=ratings[1:])) == pytest.approx([4, 4.5])
    marks = [[span(0, 2, "X")], [span(3, 5, "Y")], [span(0, 2, "Z"), span(3, 5, "Y")]]
    assert entities(voted("tagging", ab_cd=marks)) == [[("Y", "cd")]]


def test_the_ground_truth_overrules_the_others(read):
    x, y = [choices("x")], [choices("y")]
    rows = [annotated("a", x, x, y, truth=2), annotated("b", x)]
    assert truths(read(rows, "a.json")) == ["y", "x"]
    assert truths(read([*rows, annotated("c", y)], "a.json", tidy=False)) == ["x", "x", "y"]


def test_a_span_that_prodigy_marks_as_rejected(read):
    spans = [{"start": 0, "end": 2, "label": "X", "answer": "reject"}, {"start": 3, "end": 5, "label": "Y"}]
    task = read(
        [{"text": "ab cd", "spans": spans, "answer": "accept"}], "a.json", kind="tagging", label="spans"
    )
    assert entities(task) == [[("Y", "cd")]]


def test_overlapping_spans_are_learnt_in_layers(read):
    rows = [{"text": "Bank of Oslo or Rome", "label": [[8, 12, "LOC"], [0, 12, "ORG"], [16, 20, "LOC"]]}]
    with pytest.raises(InputError, match=r"record 1: spans overlap.*`layer = 2`"):
        read(rows, "a.json", kind="tagging")
    outer, inner = (entities(read(rows, "a.json", kind="tagging", layer=layer)) for layer in (1, 2))
    assert (outer, inner) == ([[("ORG", "Bank of Oslo"), ("LOC", "Rome")]], [[("LOC", "Oslo")]])


def test_an_earlier_run_reads_its_files_as_it_did(tmp_path):
    toy = write_experiment(tmp_path, ("moods",), train={"steps": 1})
    for split in "train", "dev":
        with (tmp_path / f"moods-{split}.csv").open("a") as file:
            file.write(f"{split} one,#N/A\n{split} two,SAD\n")
    with in_format(5):
        then = train(toy, tmp_path / "run")["tasks"]["moods"]
    now = api.load_run(tmp_path / "run").evaluate()["tasks"]["moods"]
    assert {"#N/A", "SAD", "sad"} <= now["classes"].keys() and now["examples"] == then["examples"]
