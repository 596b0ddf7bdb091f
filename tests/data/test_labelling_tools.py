"""Files as labelling tools and corpora have them: each is read rightly, or refused with the key that settles
it."""

import csv
import io
import json
from collections import Counter
from pathlib import Path

import datasets
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_data import LETTERS, byte_tokenizer, load, load_task, texts, to_answer
from toy_run import wcacl, write_encoder

from wcacl_fast.config import TaskConfig
from wcacl_fast.config.file import load_experiment
from wcacl_fast.errors import InputError

CASES = Path(__file__).with_name("cases")
ENTITIES = [("PER", "Ines de Brito"), ("LOC", "Port Alder"), ("PER", "Tom van Dael"), ("LOC", "Oslo")]
TAGGED = {
    **{f"{name}.conll": {} for name in ("bmes", "underscore", "zero", "tag-first")},
    "numbered.conll": {"text": 2, "label": 3},
    "doccano-spans.jsonl": {},
    "prodigy-spans.jsonl": {"label": "spans"},
}
LISTED = {"label-studio.csv": {}, "doccano-labels.csv": {"separator": "#"}, "fasttext.txt": {}}


def case(path, tokenizer=LETTERS, **keys):
    config = TaskConfig(name="case", train=str(CASES / path), dev=str(CASES / path), **keys)
    return load_task(config, tokenizer, 64, {})


def truths(task):
    return task.kind.truths(task.train)


def entities(task):
    return [(one["label"], one["text"]) for row in truths(task) for one in row]


def written(folder, name, content):
    (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder / name


@pytest.mark.parametrize("name", TAGGED)
def test_entities(name):
    task = case(name, kind="tagging", **TAGGED[name])
    assert entities(task) == ENTITIES and not task.label_warnings()
    [chunk] = to_answer(task.config, LETTERS, 64, task.head, CASES / name)
    assert texts(chunk) == texts(task.train)


@pytest.mark.parametrize("name", LISTED)
def test_several_labels(name):
    task = case(name, kind="multilabel", **LISTED[name])
    assert task.summary()["labels"] == {"damaged": 3, "late": 3} and not task.label_warnings()
    assert task.example()["text"] == "the parcel is late and damaged"


@pytest.mark.parametrize("name", ["wrapped-header.csv", "semicolon-in-header.csv"])
def test_awkward_headers(name):
    assert truths(case(name)) == ["damaged", "late"]


def test_columns_by_position(tmp_path):
    task = case("no-header.tsv", text=2, label=1)
    assert truths(task) == ["late", "late", "damaged", "late"]
    rows = [line.split("\t") for line in (CASES / "no-header.tsv").read_text().splitlines()]
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "rows.xlsx")
    for separator in ",;":
        csv.writer(table := io.StringIO(), delimiter=separator).writerows(rows)
        assert (
            case(written(tmp_path, "rows.csv", table.getvalue()), text=2, label=1).fingerprint
            == task.fingerprint
        )
    assert case(tmp_path / "rows.xlsx", text=2, label=1).fingerprint == task.fingerprint
    for file in (
        CASES / "no-header.tsv",
        written(tmp_path, "new.txt", "".join(f"{text}\n" for _, text in rows)),
    ):
        assert texts(next(to_answer(task.config, LETTERS, 64, task.head, file))) == texts(task.train)


def test_universal_dependencies():
    task = case("parts.conllu", kind="tagging", label="upos")
    assert entities(task) == [
        ("NOUN", "Dogs"),
        ("AUX", "do"),
        ("PART", "n't"),
        ("VERB", "sing"),
        ("PUNCT", "."),
    ]


def test_a_list_of_squads_paragraphs():
    task = case("qa-list.json", kind="qa")
    assert truths(task) == [["at nine"], [""]] and task.head.abstains


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        (
            "numbered.conll",
            {"kind": "tagging"},
            "numbers the words.*2: 'Ines de Brito left'.*text = 2 and label = 3",
        ),
        ("parts.conllu", {"kind": "tagging"}, "`label`.*'upos'"),
        ("no-header.tsv", {}, "text = 2 and label = 1"),
        ("thousands.csv", {"kind": "regression"}, "line 2: the point in '1.200' .*`decimal`"),
        ("doccano-spans.jsonl", {}, 'line 1: .*kind = "tagging"'),
        ("label-studio.csv", {}, 'line 2: .*kind = "multilabel"'),
        ("fasttext.txt", {}, 'line 1: .*kind = "multilabel"'),
    ],
)
def test_what_is_ambiguous_names_the_key(name, keys, message):
    with pytest.raises(InputError, match=message):
        case(name, **keys)


def test_decimal_marks(tmp_path):
    assert truths(case("thousands.csv", kind="regression", decimal=",")) == [1200, 12500, 900]
    assert truths(case("thousands.csv", kind="regression", decimal=".")) == [1.2, 12.5, 900]
    mixed = written(tmp_path, "a.csv", "text;label\na;1.234.567,5\nb;-1 200\nc;0,25\n")
    assert truths(case(mixed, kind="regression", decimal=",")) == [1234567.5, -1200, 0.25]
    with pytest.raises(InputError, match="line 2"):
        case(written(tmp_path, "b.csv", "text;label\na;1.5\n"), kind="regression", decimal=",")
    scores = written(tmp_path, "c.csv", "text,label\na,3.800\nb,5.000\n")
    assert truths(case(scores, kind="regression")) == [3.8, 5]


@pytest.mark.parametrize(
    ("content", "keys", "warning"),
    [
        ("doccano-labels.csv", {}, "kind = \"multilabel\" and `separator` = '#'"),
        ("a B-X\nb I-X\nc X\nd O\ne B-Y\n", {"kind": "tagging"}, "the tags ['X'] do not fit"),
    ],
)
def test_what_is_doubtful_is_named(tmp_path, content, keys, warning):
    name = "a.conll" if keys.get("kind") == "tagging" else "a.csv"
    task = case(written(tmp_path, name, content) if "\n" in content else content, **keys)
    assert warning in task.label_warnings()[0]


@pytest.mark.parametrize(
    "opening", ["word tag", "# exported", "Token\tNER", "# exported on Monday", "#comment"]
)
@pytest.mark.parametrize("suffix", [".conll", ".tsv"])
def test_a_first_line_that_is_no_word_is_left_out(tmp_path, opening, suffix):
    path = written(tmp_path, f"a{suffix}", f"{opening}\n# O\n#tag O\nOslo B-LOC\n\nin O\n")
    task = case(path, kind="tagging")
    assert texts(task.train) == ["# # tag oslo", "in"] and entities(task) == [("LOC", "Oslo")]


def test_where_two_columns_could_be_the_tags_all_are_shown(tmp_path):
    with pytest.raises(InputError, match=r"unclear.*1: 'B-X O'; 2: 'O B-Y'; 3: 'a b'"):
        case(written(tmp_path, "a.conll", "B-X O a\nO B-Y b\n"), kind="tagging")


def test_spans_in_one_word_and_rejected_rows_are_counted(tmp_path, caplog):
    spans = [{"start": 0, "end": 4, "label": "LOC"}, {"start": 4, "end": 7, "label": "ORG"}]
    rows = [
        {"text": "OsloBus", "spans": spans, "answer": "accept"},
        {"text": "nothing here", "answer": "accept", "_input_hash": 1},
        {"text": "Bergen", "spans": [{"start": 0, "end": 3, "label": "X"}], "answer": "reject"},
    ]
    path = written(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match=r"line 1: 1 span.s. share a word.*`layer = 1`"):
        case(path, kind="tagging", label="spans")
    task = case(path, kind="tagging", label="spans", layer=1)
    assert entities(task) == [("LOC", "OsloBus")] and task.train.n_rows == 2
    assert "line 1: 1 span(s) share a word" in task.label_warnings()[0]
    assert "1 row(s) with Prodigy's mark reject or ignore, the first at line 3" in caplog.text


def label_studio(text, *values):
    results = [{"from_name": "marks", "to_name": "text", "value": value} for value in values]
    return {"id": 7, "data": {"text": text}, "annotations": [{"was_cancelled": False, "result": results}]}


def test_label_studios_full_export_and_its_offsets_after_an_emoji(tmp_path):
    rows = [label_studio("\U0001f600 in Oslo", {"start": 6, "end": 10, "text": "Oslo", "labels": ["LOC"]})]
    rows += [label_studio("nothing"), {"data": {"text": "not done"}, "annotations": []}]
    task = case(written(tmp_path, "a.json", rows), kind="tagging")
    assert (entities(task), task.train.n_rows, task.skipped) == ([("LOC", "Oslo")], 2, 2)
    rows = [label_studio(text, {"choices": [text.upper()]}) for text in "ab"]
    assert truths(case(written(tmp_path, "b.json", rows), label="marks")) == ["A", "B"]


def test_classes_in_parquet_take_their_names_unless_the_task_calls_them_by_number(tmp_path):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"])
    )
    datasets.Dataset.from_dict({"text": list("abc"), "label": [1, -1, 0]}, features).to_parquet(
        path := tmp_path / "a.parquet"
    )
    assert truths(case(path)) == ["good", "bad"]
    assert truths(case(path, label_map={"0": "no", "1": "yes", "-1": "no"}, class_names=False)) == [
        "1",
        "0",
        "0",
    ]
    assert truths(case(path, metric="f1")) == ["1", "-1", "0"]


WORDS = st.text("abcdé", min_size=1, max_size=5)
SENTENCES = st.lists(
    st.lists(
        st.tuples(
            st.lists(WORDS, min_size=1, max_size=4), st.sampled_from([None, "PER", "LOC", "WORK_OF-ART"])
        ),
        min_size=1,
        max_size=5,
    ),
    min_size=1,
    max_size=4,
).map(lambda rows: [[(["x", "y", "z"], "PER"), (["w"], None), (["v"], "LOC")], *rows])
SCHEMES = {
    "BIO": "BIIB",
    "BIOES": "BIES",
    "BMES": "BMES",
    "BILOU": "BILU",
    "BMEWO": "BMEW",
}  # first, middle, last, alone
SPELLINGS = ["{role}-{label}", "{role}_{label}", "{label}-{role}", "{lower}-{label}"]


def marked(sentences):
    return [(label, " ".join(words)) for sentence in sentences for words, label in sentence if label]


@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=15)
@given(
    SENTENCES,
    st.sampled_from(SPELLINGS),
    st.sampled_from("O0o"),
    st.sampled_from(["{w} {t}", "{t}\t{w}", "{w} NN {t}"]),
)
def test_random_entities_come_back_from_every_scheme(
    tmp_path_factory, scheme, sentences, spelling, outside, line
):
    first, middle, last, alone = SCHEMES[scheme]

    def lines(words, label):
        roles = [first, *middle * (len(words) - 2), last] if len(words) > 1 else [alone]
        tags = [
            spelling.format(role=role, lower=role.lower(), label=label) if label else outside
            for role in roles
        ]
        return "".join(line.format(w=word, t=tag) + "\n" for word, tag in zip(words, tags, strict=True))

    content = "\n".join("".join(lines(*part) for part in sentence) for sentence in sentences)
    assert entities(
        case(written(tmp_path_factory.mktemp("scheme"), "a.conll", content), kind="tagging")
    ) == marked(sentences)


SPAN_FORMS = {
    "doccano": lambda text, spans: {"text": text, "label": spans},
    "doccano's relations": lambda text, spans: {
        "text": text,
        "label": [{"start_offset": a, "end_offset": b, "label": label} for a, b, label in spans],
    },
    "spaCy": lambda text, spans: {"text": text, "label": {"entities": spans}},
    "Prodigy": lambda text, spans: {
        "text": text,
        "label": [{"start": a, "end": b, "label": c} for a, b, c in spans],
    },
    "Label Studio": lambda text, spans: label_studio(
        text, *({"start": a, "end": b, "labels": [c]} for a, b, c in spans)
    ),
}


@pytest.mark.parametrize("form", SPAN_FORMS)
@settings(max_examples=15)
@given(SENTENCES, st.sampled_from([json.dumps, repr, None]), st.sampled_from([LETTERS, byte_tokenizer()]))
def test_random_entities_come_back_from_every_span_format(
    tmp_path_factory, form, sentences, in_a_cell, tokenizer
):
    sentences = [
        [([word.replace("é", "e") for word in words], label) for words, label in own] for own in sentences
    ]
    rows = []
    for sentence in sentences:
        text, spans = "", []
        for words, label in sentence:
            start, text = len(text), text + " ".join(words) + " "
            spans += [[start, len(text) - 1, label]] * bool(label)
        rows.append(SPAN_FORMS[form](text, spans))
    name, content = "a.json", rows
    if in_a_cell and form != "Label Studio":
        csv.writer(table := io.StringIO()).writerows(
            [("text", "label"), *((row["text"], in_a_cell(row["label"])) for row in rows)]
        )
        name, content = "a.csv", table.getvalue()
    task = case(written(tmp_path_factory.mktemp("spans"), name, content), tokenizer, kind="tagging")
    assert entities(task) == marked(sentences)


@pytest.mark.parametrize("name", [*TAGGED, *LISTED, "no-header.tsv", "parts.conllu", "qa-list.json"])
def test_init_knows_the_format_and_check_shows_a_row(tmp_path, capsys, name):
    path, experiment = CASES / name, tmp_path / "guessed.toml"
    if path.suffix in (".csv", ".tsv"):  # so few rows do not show which column is the label
        header, rows = ("", path.read_text()) if name == "no-header.tsv" else path.read_text().split("\n", 1)
        more = (
            rows.replace(" the ", f" the {n} ").replace(" it", f" it {n}").replace("box", f"box {n}")
            for n in range(9)
        )
        path = written(tmp_path, name, f"{header}\n{''.join(more)}".lstrip())
    assert wcacl("init", path, "--out", experiment) == 0
    [task] = load_experiment(experiment).task
    keys = f"model.encoder={write_encoder(tmp_path / 'encoder')}", f"task.{task.name}.dev={path}"
    capsys.readouterr()
    assert wcacl("check", experiment, "--json", *(f"--set={key}" for key in keys)) == 0
    [truth] = (own["example"]["truth"] for own in json.loads(capsys.readouterr().out)["tasks"].values())
    if name in TAGGED:
        assert [(one["label"], one["text"]) for one in truth] == ENTITIES[:2]
    elif name == "parts.conllu":
        assert Counter(one["label"] for one in truth) == Counter(["NOUN", "AUX", "PART", "VERB", "PUNCT"])
    else:
        assert truth == {"no-header.tsv": "late", "qa-list.json": ["at nine"]}.get(name, ["damaged", "late"])


@pytest.mark.parametrize("kind", ["classification", "qa"])
def test_json_nested_a_thousand_deep_is_one_message(tmp_path, kind):
    with pytest.raises(InputError, match=r"train\.jsonl"):
        load(tmp_path, '{"text": ' + "[" * 5000 + "]" * 5000 + "}", suffix=".jsonl", kind=kind)


def flat_export(folder, suffix, control, cells):
    """Label Studio's JSON-MIN or CSV. The last row has no annotation, and the first has three."""
    rows = [
        {"id": n, "text": f"a b {n}", control: cell, "annotator": 1, "annotation_id": n + 10}
        for n, cell in enumerate(cells)
    ]
    rows[1:1] = [rows[0] | {control: cells[1], "annotator": 2}, rows[0] | {"annotator": 3}]
    rows.append({"id": 99, "text": "c d", "annotator": "", "annotation_id": None})
    if suffix == "json":
        return written(folder, "a.json", rows)
    (writer := csv.DictWriter(table := io.StringIO(), rows[0])).writeheader()
    writer.writerows(
        {key: json.dumps(own) if isinstance(own, list | dict) else own for key, own in row.items()}
        for row in rows
    )
    return written(folder, "a.csv", table.getvalue())


@pytest.mark.parametrize("suffix", ["json", "csv"])
@pytest.mark.parametrize(
    ("kind", "cells", "expected"),
    [
        ("regression", [[{"rating": 4}], [{"number": 1.5}]], [4, 1.5]),
        ("classification", [[{"taxonomy": [["A", "b"]]}], [{"taxonomy": [["C"]]}]], ["A / b", "C"]),
        ("multilabel", [{"choices": ["x", "y"]}, "x", ""], [["x", "y"], ["x"], []]),
        ("tagging", [[{"start": "2.0", "end": 3, "labels": ["X"]}], ""], [[{"label": "X", "text": "b"}], []]),
    ],
)
def test_label_studios_flat_exports_give_each_annotated_text_once(tmp_path, suffix, kind, cells, expected):
    found = truths(case(flat_export(tmp_path, suffix, "own", cells), kind=kind, label="own"))
    if kind == "tagging":
        found = [[{key: one[key] for key in ("label", "text")} for one in row] for row in found]
    assert found == (pytest.approx(expected) if kind == "regression" else expected)


def guessed(path):
    out = path.with_suffix(".toml")
    assert wcacl("init", path, "--out", out) == 0
    return [(task.label, task.kind) for task in load_experiment(out).task]


def test_an_optional_control_is_not_taken_for_the_only_one(tmp_path):
    def row(n):
        choices = {"mood": "ab"[n % 2]} | ({"topic": "xy"[n % 2]} if n % 3 == 1 else {})
        result = [{"from_name": name, "value": {"choices": [own]}} for name, own in choices.items()]
        return {"id": n, "data": {"text": f"this is text number {n}"}, "annotations": [{"result": result}]}

    path = written(tmp_path, "a.json", list(map(row, range(30))))
    assert guessed(path) == [("mood", "classification"), ("topic", "classification")]
    with pytest.raises(InputError, match="no column 'label'"):
        case(path)


def test_prodigys_yes_and_no_and_doccanos_single_classes(tmp_path):
    rows = [{"text": f"this is text number {n}"} for n in range(30)]
    answers = [
        own | {"_input_hash": n, "label": "RUDE", "answer": ("accept", "reject", "ignore")[n % 3]}
        for n, own in enumerate(rows)
    ]
    path = written(tmp_path, "a.json", answers)
    assert guessed(path) == [("answer", "classification")]
    assert Counter(truths(case(path, label="answer"))) == {"accept": 10, "reject": 10}
    classes = [own | {"label": (["good"], ["bad"], [])[n % 3]} for n, own in enumerate(rows)]
    assert guessed(written(tmp_path, "b.json", classes)) == [("label", "classification")]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("to\tO\nNew York\tB-LOC\n", [("LOC", "New York")]),
        ("to -X- _ O\nAl -X- _ B-First Name\n", [("First Name", "Al")]),
        ("to TO B-NP O\nAl NNP I-NP B-PER\n", [("PER", "Al")]),
        ("to O O\nAl O B-PER\n", [("PER", "Al")]),
    ],
)
def test_conll_with_spaces_in_a_field_or_more_tags(tmp_path, content, expected):
    task = case(written(tmp_path, "a.conll", content), kind="tagging")
    assert entities(task) == expected and not task.label_warnings()


def test_a_second_column_of_entities_is_asked_about(tmp_path):
    path = written(tmp_path, "a.conll", "Al B-PER O\nCo I-PER B-ORG\n")
    with pytest.raises(InputError, match=r"columns 2 and 3 both have tags.*text = 1 and label = 3"):
        case(path, kind="tagging")
    assert entities(case(path, kind="tagging", text=1, label=2)) == [("PER", "Al Co")]
    assert entities(case(path, kind="tagging", tidy=False)) == [("ORG", "Co")]


def test_a_span_that_cuts_a_word_is_named(tmp_path):
    task = case(written(tmp_path, "a.json", [{"text": "to Oslo", "label": [[4, 7, "LOC"]]}]), kind="tagging")
    assert entities(task) == [("LOC", "Oslo")] and "within a word" in task.label_warnings()[0]
