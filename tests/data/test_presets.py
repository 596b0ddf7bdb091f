import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from toy_data import LETTERS, load_task, texts, to_answer, to_evaluate

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.examples import Head
from wcacl_fast.data.presets import PRESETS
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.scoring.measuring import measure
from wcacl_fast.tasks import head_name

ROWS = {
    "CoLA": [8151, 1043],
    "SST-2": [30000, 872],
    "MRPC": [3668, 408],
    "STS-B": [5749, 1500],
    "QQP": [20000, 4000],
    "MNLI": [14859, 3000, 3000],
    "QNLI": [9599, 5463],
    "RTE": [2190, 277],
}

# The classes are in the opposite order to the preset's, so that only matching by name gets them right.
CARD = """---
dataset_info:
- config_name: mrpc
  features:
  - {name: sentence1, dtype: string}
  - {name: sentence2, dtype: string}
  - {name: label, dtype: {class_label: {names: {'0': equivalent, '1': not_equivalent}}}}
configs:
- config_name: mrpc
  data_files:
  - {split: train, path: mrpc/train-*}
  - {split: validation, path: mrpc/validation-*}
---
"""


def preset(name, folder, *heads):
    known = {head.name: head for head in heads}
    return load_task(TaskConfig(name=name, preset=name, path=str(folder)), LETTERS, 16, known)


@pytest.mark.parametrize("name", ROWS)
def test_the_original_files_lose_no_row(real_data, name):
    known = PRESETS[name.lower()]
    sources = known.sources(str(real_data / "glue" / name), "utf-8")
    labels = [[row.cells[-1] for row in source.rows(labelled=True)] for source in sources.values()]
    assert [len(split) for split in labels] == ROWS[name]
    for split in labels:
        assert max(map(float, split)) == 5 if name == "STS-B" else set(split) == set(known.labels)


@pytest.mark.parametrize(
    ("name", "folder", "rows"),
    [
        ("imdb", "IMDB", [2500, 1200]),
        ("imdb", "IMDB/aclImdb_sample", [10, 10]),
        ("yelp", "Yelp", [3618, 1594]),
        ("sick-r", "SICK", [4100, 4927]),
        ("sick-e", "SICK", [4100, 4927]),
        ("snli", "SNLI", [9999, 10000]),
        ("scitail", "SciTail", [2347, 1304]),
        ("wikiqa", "WikiQA", [10003, 6165]),
    ],
)
def test_the_transfer_sets_lose_no_row(real_data, name, folder, rows):
    known = PRESETS[name]
    sources = known.sources(str(real_data / "transfer" / folder), "utf-8")
    splits = [[row.cells for row in source.rows(labelled=True)] for source in sources.values()]
    assert [len(split) for split in splits] == rows
    for split in splits:
        labels = {cells[-1] for cells in split} - {"-"}
        assert min(map(float, labels)) == 1 if name == "sick-r" else labels == set(known.labels)
        assert all(cells[0].strip() and "<br />" not in cells[0] for cells in split)


def test_every_preset_fits_the_head_that_it_borrows():
    for name, known in PRESETS.items():
        if known.head:
            lender = PRESETS[known.head.lower()]
            head = Head(known.head, lender.kind, lender.labels)
            config = TaskConfig(name=name, preset=name, path="unread")
            assert head_name(config, [head.name]) == head.name
            assert head_name(config, [head.name, name]) == head_name(config, []) == name
            assert TaskSpec.of(config, head).config.label_map == known.label_map


def test_yelps_escapes_and_labels(tmp_path):
    for name in ("train.csv", "test.csv"):
        (tmp_path / name).write_text('"2","a\\nb \\""c\\"""\n"1","d, e"\n')
    task = preset("yelp", tmp_path, Head("SST-2", "classification", ("1", "0")))
    assert (texts(task.train), task.train.targets.tolist()) == (['a b " c "', "d, e"], [[0], [1]])


def test_imdbs_folders(tmp_path):
    for file in ("train/pos/1_9", "train/neg/1_2", "train/unsup/1_0", "test/pos/1_9", "test/neg/1_2"):
        (tmp_path / "aclImdb" / file).parent.mkdir(parents=True)
        (tmp_path / "aclImdb" / f"{file}.txt").write_text(f"{file[-1]}<br />x")
    task = preset("imdb", tmp_path)
    assert (texts(task.train), task.train.targets.tolist()) == (["2 x", "9 x"], [[0], [1]])
    (tmp_path / "aclImdb/train/pos/1_9.txt").write_text("changed")
    assert texts(preset("imdb", tmp_path / "aclImdb").train) == ["2 x", "changed"]


def test_sick_r_is_mapped_to_the_scale_of_sts_b_and_back(tmp_path):
    for name in ("SICK_train.txt", "SICK_trial.txt"):
        rows = "".join(f"a\tb\t{score}\n" for score in (1, 3, 5))
        (tmp_path / name).write_text("sentence_A\tsentence_B\trelatedness_score\n" + rows)
    assert preset("sick-r", tmp_path).train.targets.tolist() == [[1], [3], [5]]
    task = preset("sick-r", tmp_path, Head("STS-B", "regression", ("score",)))
    assert task.train.targets.tolist() == [[0], [2.5], [5]]
    predictions = task.kind.predictions(task.train.targets, task.train)
    assert [row["prediction"] for row in predictions] == [1, 3, 5]


def test_wikiqa_ranks_by_the_probability_of_entailment(real_data):
    qnli = Head("QNLI", "classification", ("entailment", "not_entailment"))
    config = TaskConfig(name="WikiQA", preset="wikiqa", path=str(real_data / "transfer" / "WikiQA"))
    task = to_evaluate(config, LETTERS, 8, qnli)
    dev = task.dev["dev"]
    entails = dev.targets[:, 0] == 0
    assert (len(set(dev.extras["group"])), len(set(dev.extras["group"][entails]))) == (633, 243)
    logits = np.column_stack([entails, ~entails]).astype(np.float32)
    assert measure(task, {"dev": logits}, task.dev)["metrics"] == {"map": 100, "mrr": 100}
    assert measure(task, {"dev": 0 * logits}, task.dev)["score"] < 48  # the file's own order scores 64


def test_cola_has_a_header_in_its_test_file_only(real_data):
    folder = real_data / "glue" / "CoLA"
    task = preset("cola", folder)
    assert (task.summary()["labels"], task.config.dropout) == ({"0": 2425, "1": 5726}, 0.05)
    (chunk,) = to_answer(task.config, LETTERS, 16, task.head, str(folder / "test.tsv"))
    assert (len(chunk), texts(chunk)[0]) == (50, "bill whistled pa")


@pytest.mark.parametrize(
    "content", ['sentence\tlabel\ra "b"\t0\rc\t1\r', '"sentence"\t"label"\n"a ""b"""\t"0"\n"c"\t"1"\n']
)
def test_a_presets_file_that_a_spreadsheet_saved_anew(tmp_path, content):
    (tmp_path / "a.tsv").write_text(content, newline="")
    rows = PRESETS["sst-2"].file(tmp_path / "a.tsv", "utf-8").rows(labelled=True)
    assert [row.cells for row in rows] == [['a "b"', "0"], ["c", "1"]]


def test_broken_rows_are_counted_in_the_original_files_only(tmp_path, caplog):
    header = "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n"
    for name in ("train.tsv", "dev.tsv"):
        (tmp_path / name).write_text(header + '0\t1\t2\t"a\tb\t1\n1\t3\t4\tc\t"d\n"\t0\n2\t5\t6\te\tf\t0\n')
    task = preset("qqp", tmp_path)
    assert (texts(task.train), task.skipped) == (['" a b', "e f"], 4)
    assert "skipped 2 row(s) with the wrong number of fields, the first at line 3" in caplog.text
    with pytest.raises(InputError, match="line 3: expected 6 fields"):
        to_evaluate(task.config, LETTERS, 16, task.head, str(tmp_path / "dev.tsv"))


def test_mnli_is_scored_on_both_dev_files(tmp_path):
    files = {"train": ["neutral", "-"], "dev_matched": ["neutral"] * 4, "dev_mismatched": ["entailment"]}
    for name, labels in files.items():
        rows = "".join(f"a\tb\t{label}\n" for label in labels)
        (tmp_path / f"{name}.tsv").write_text("sentence1\tsentence2\tgold_label\n" + rows)
    task = preset("mnli", tmp_path)
    assert (task.skipped, task.config.dropout) == (1, 0.3)
    logits = {"matched": np.eye(3)[[1, 1, 0, 2]], "mismatched": np.eye(3)[[0]]}
    metrics = {"accuracy": 75, "accuracy_matched": 50, "accuracy_mismatched": 100}
    result = measure(task, logits, task.dev)
    classes = result.pop("classes")
    assert classes["entailment"] == {"precision": 50, "recall": 100, "f1": 200 / 3, "examples": 1}
    assert result == {"score": 75, "metrics": metrics, "examples": 5, "scored_on": "training"}


def test_mistakes_in_presets_are_named(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'sst-2'"):
        preset("sst2", tmp_path)
    with pytest.raises(InputError, match="Give their folder as `path`"):
        load_task(TaskConfig(name="a", preset="snli"), LETTERS, 16, {})
    with pytest.raises(InputError, match=r"train\.tsv: there is no such file"):
        preset("sst-2", tmp_path)
    for name in ("train.tsv", "dev.tsv"):
        (tmp_path / name).write_text("sentence\tlabel\na\t0\nb\t2\n")
    with pytest.raises(InputError, match=r"train\.tsv, line 3: the label '2'"):
        preset("sst-2", tmp_path)


@pytest.fixture
def hub_copy(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    root = tmp_path / "glue"
    (root / "mrpc").mkdir(parents=True)
    (root / "README.md").write_text(CARD)
    rows = pa.table({"sentence1": list("abc"), "sentence2": list("def"), "label": [0, -1, 1]})
    for split in ("train", "validation"):
        pq.write_table(rows, root / "mrpc" / f"{split}-00000-of-00001.parquet")
    return root


def test_the_hub_gives_the_labels_of_the_original_files(hub_copy, monkeypatch):
    monkeypatch.setattr("wcacl_fast.data.presets.GLUE_ON_THE_HUB", str(hub_copy))
    for task in (
        preset("mrpc", hub_copy / "MRPC"),
        load_task(TaskConfig(name="m", preset="mrpc"), LETTERS, 16, {}),
    ):
        assert (task.head.labels, task.skipped) == (("0", "1"), 2)
        assert (texts(task.dev["dev"]), task.dev["dev"].targets.tolist()) == (["a d", "c f"], [[1], [0]])


def test_any_data_set_on_the_hub(hub_copy, monkeypatch):
    config = TaskConfig(name="m", dataset=str(hub_copy), subset="mrpc", dev="validation", text="sentence1")
    task = load_task(config, LETTERS, 16, {})
    assert (task.head.labels, task.train.targets.tolist()) == (("equivalent", "not_equivalent"), [[0], [1]])
    with pytest.raises(InputError, match=r"\(mrpc, dev\): the data set cannot be loaded.*validation"):
        load_task(config.replace(dev="dev"), LETTERS, 16, {})
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="pip install datasets"):
        load_task(config, LETTERS, 16, {})
