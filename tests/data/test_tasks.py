import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_data import LETTERS, load, load_task, table, texts, to_answer, to_evaluate

from wcacl_fast.config import Experiment, TaskConfig
from wcacl_fast.data.examples import Head
from wcacl_fast.data.limits import LONGEST_FIELD
from wcacl_fast.errors import InputError
from wcacl_fast.scoring.measuring import measure
from wcacl_fast.tasks import IN_MEMORY


def labelled(task, examples):
    return dict(zip(texts(examples), (task.head.labels[int(t)] for t in examples.targets[:, 0]), strict=True))


def test_summary(tmp_path):
    task = load(tmp_path, "text,label\nabcdefgh,y\nb,x\nc,\nd,y\n", "text,label\nee,y\nf, \n", max_length=8)
    assert task.head == Head("toy", "classification", ("x", "y"))
    assert (task.config.max_length, task.config.dropout) == (8, 0.1)
    assert labelled(task, task.train) == {"abcdef": "y", "b": "x", "d": "y"}
    assert labelled(task, task.dev["dev"]) == {"ee": "y"}
    assert task.summary() == {
        "train": 3,
        "dev": 1,
        "skipped": 2,
        "labels": {"x": 1, "y": 2},
        "mean_length": (8 + 3 + 3 + 4) / 4,
        "max_length": 8,
        "truncated": 1,
    }


def test_a_stratified_tenth_is_held_out(tmp_path):
    labels = "a" * 140 + "b" * 59 + "c"
    task = load(tmp_path, table(labels))
    train, dev = labelled(task, task.train), labelled(task, task.dev["dev"])
    assert Counter(dev.values()) == {"a": 14, "b": 6}
    assert len(train) == 180 and train | dev == {str(row): label for row, label in enumerate(labels)}


@given(st.text("abcdefgh", min_size=1, max_size=40))
def test_every_label_stays_in_train(tmp_path_factory, labels):
    task = load(tmp_path_factory.getbasetemp(), table(labels + "zz"))
    assert min(task.summary()["labels"].values()) >= 1 and task.dev["dev"].n_rows >= 1


def test_samples_are_fixed_and_come_from_all_over_the_file(tmp_path):
    rows = table("a" * 100 + "b" * 100)
    task = load(tmp_path, rows, rows, max_rows=20)
    sample = labelled(task, task.train)
    assert len(sample) == 20 and all(label == "ab"[int(row) // 100] for row, label in sample.items())
    assert min(Counter(sample.values())[label] for label in "ab") >= 5
    assert labelled(task, task.dev["dev"].sample_rows(20)) == sample
    assert task.dev["dev"].sample_rows(20).rows.tolist() == list(range(20))


def test_an_earlier_head_keeps_its_order_and_its_kind(tmp_path):
    heads = {"toy": Head("toy", "classification", ("c", "b"))}
    task = load(tmp_path, table("ba"), table("cab"), heads=heads)
    assert task.head.labels == ("c", "b", "a")
    assert labelled(task, task.dev["dev"]) == {"0": "c", "1": "a", "2": "b"}
    with pytest.raises(InputError, match="head 'toy' is of kind 'classification'"):
        load(tmp_path, table("1234"), heads=heads, kind="regression")


@pytest.mark.parametrize(
    ("train", "dev", "message"),
    [
        (table([]), None, "train.csv: there are no labelled rows"),
        (table("ab"), table(["", ""]), "dev.csv: there are no labelled rows. Skipped for no label: 2"),
        (table("aaa"), None, "every row has the label 'a'"),
        (table("abc"), None, "no row can be spared"),
        (table(["yes", "no"]), table(["no", "yess"]), "dev.csv, line 3: .* 'yess'.*Did you mean 'yes'"),
    ],
)
def test_unusable_tasks_are_refused(tmp_path, train, dev, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, train, dev)


def test_leaks_and_heavy_truncation_are_warned_of(tmp_path):
    task = load(tmp_path, table("abab"), "text,label\n1,b\nx,a\nabcdefgh,a\n", test=table("ab"), max_length=8)
    truncation, dev = task.warnings()
    assert (
        "1 of 3 dev rows" in dev
        and "all its test rows, so their score is a training score" in task.notices[0]
    )
    assert "1 of 9 rows are truncated to fit 8 tokens" in truncation
    assert load(tmp_path, table("ab" * 10)).warnings() == []


def test_a_row_of_totals_is_skipped_and_counted(tmp_path, caplog):
    task = load(tmp_path, table("123") + ",6\n", table("12"), kind="regression")
    assert (task.head.mean, task.skipped) == (2, 1)
    assert "1 row(s) with no text, the first at line 5" in caplog.text


def test_a_test_file_is_kept_apart_from_the_held_out_rows(tmp_path):
    task = load(tmp_path, table("ab" * 10), test=table("bba"))
    assert [task.summary()[split] for split in ("train", "dev", "test")] == [18, 2, 3]
    assert labelled(task, task.test["test"]) == {"0": "b", "1": "b", "2": "a"}
    again = to_evaluate(task.config, LETTERS, 32, task.head)
    assert (again.dev["dev"].n_rows, again.test["test"].n_rows) == (2, 3)
    assert load(tmp_path, table("ab" * 10)).test == {}


def test_fractions_follow_their_seed(tmp_path):
    task = load(tmp_path, table("ab" * 100), table("ab"))
    samples = [tuple(texts(task.with_fraction(0.1, seed).train)) for seed in (0, 1, 2**62, 1)]
    assert {len(sample) for sample in samples} == {20}
    assert len(set(samples)) == 3 and samples[1] == samples[3]
    assert [task.with_fraction(part, 0).train.n_rows for part in (1e-9, 1)] == [1, 200]
    with pytest.raises(InputError, match="above 0"):
        task.with_fraction(0, 0)


def test_data_sets_in_memory(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": list("abcd"), "label": [0, 1, 1, -1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["z", "y"]))
    config = TaskConfig(name="toy", train=IN_MEMORY)
    task = load_task(config, LETTERS, 32, {}, in_memory={"train": rows, "dev": rows.select([2, 0])})
    assert (labelled(task, task.train), task.skipped) == ({"a": "z", "b": "y", "c": "y"}, 1)
    assert texts(task.dev["dev"]) == ["c", "a"]
    other = to_evaluate(config, LETTERS, 32, task.head, in_memory={"dev": rows.select([1, 0])})
    assert texts(other.dev["dev"]) == ["b", "a"]
    (chunk,) = to_answer(config, LETTERS, 32, task.head, rows.with_format("numpy"))
    assert texts(chunk) == list("abcd")
    with pytest.raises(InputError, match="given in memory"):
        to_evaluate(config.replace(train=str(tmp_path / IN_MEMORY)), LETTERS, 32, task.head)
    with pytest.raises(InputError, match="is of type DatasetDict"):
        load_task(config, LETTERS, 32, {}, in_memory={"train": datasets.DatasetDict(train=rows)})
    with pytest.raises(InputError, match="no split 'validation'"):
        load_task(config, LETTERS, 32, {}, in_memory={"validation": rows})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group": "query"}, r"`group` is for the kinds \['ranking', 'tagging'\]"),
        ({"kind": "regression", "class_weights": "balanced"}, "`class_weights` is for"),
        ({"metric": "macro-f1"}, "Did you mean 'macro_f1'"),
        ({"metric": "f1", "positive": "c"}, "no label 'c'. Name one as `positive`"),
        ({"class_weights": {"aa": 2}}, "names no label in 'aa'. Did you mean 'a'"),
        ({"class_weights": {"a": 0}}, "positive numbers"),
        ({"kind": "ranking"}, "needs `group`"),
        ({"label": ["a", "b"]}, "multilabel"),
        ({"text": "label"}, "both `text` and `label`"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, table("ab"), table("ab"), **settings)


def test_limits_are_refused_at_the_row_that_passes_them(tmp_path):
    with pytest.raises(InputError, match="line 10002: there are more classes than the limit of 10,000"):
        load(tmp_path, table(range(10_001)))
    with pytest.raises(ValueError, match="1,001 tasks, and the limit is 1,000"):
        Experiment(task=[TaskConfig(name=str(number), train="a.csv") for number in range(1001)])
    long = "a" * (LONGEST_FIELD + 2)
    for suffix, content in (
        (".csv", f"text,label\n{long},a"),
        (".jsonl", f'\n{{"text":"{long}","label":1}}'),
    ):
        with pytest.raises(InputError, match="line 2: a text is longer than the limit of 10,000,000"):
            load(tmp_path, content, suffix=suffix)


def test_evaluation_finds_the_same_held_out_rows(tmp_path):
    task = load(tmp_path, table("ab" * 20))
    again = to_evaluate(task.config, LETTERS, 32, task.head)
    assert labelled(again, again.dev["dev"]) == labelled(task, task.dev["dev"])


def test_evaluation_needs_no_training_file(tmp_path):
    task = load(tmp_path, table("ab"), table("b"))
    (tmp_path / "train.csv").unlink()
    again = to_evaluate(task.config, LETTERS, 32, task.head)
    assert (len(again.train), labelled(again, again.dev["dev"])) == (0, {"0": "b"})
    (tmp_path / "other.jsonl").write_text('{"text": "x", "label": "b"}')
    other = to_evaluate(task.config, LETTERS, 32, task.head, str(tmp_path / "other.jsonl"))
    assert measure(other, {"dev": np.array([[0, 1]], dtype=np.float32)}, other.dev)["score"] == 100


def test_prediction_streams_every_row_in_order(tmp_path):
    task = load(tmp_path, table("ab"), table("b"))
    (tmp_path / "new.csv").write_text("id,text\n" + "".join(f"x,{row}\n" for row in range(2100)))
    chunks = list(to_answer(task.config, LETTERS, 32, task.head, str(tmp_path / "new.csv")))
    assert len(chunks) > 1
    assert [text for chunk in chunks for text in texts(chunk)] == [str(row) for row in range(2100)]


def test_prediction_needs_no_more_memory_for_more_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("wcacl_fast.kinds.readers.rows.CHUNK_ROWS", 50)
    task = load(tmp_path, table("ab"), table("b"))

    def peak(rows):
        (tmp_path / "new.csv").write_text("text\n" + "abc def ghi jkl mno pqr stu\n" * rows)
        tracemalloc.start()
        chunks = to_answer(task.config, LETTERS, 32, task.head, tmp_path / "new.csv")
        assert sum(map(len, chunks)) == rows
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(2000) < 1.5 * peak(200)
