import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from toy_data import letter_tokenizer, load, sequences, table, texts

from wcacl_fast.data.cache import cache_folder, cached
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.sources import FileSource
from wcacl_fast.errors import InputError

ROWS = table("ab" * 10)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WCACL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_warm_start_parses_nothing_wherever_the_file_lies(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("wcacl_fast.data.cache.MAPPED_FROM", 0)
    cold = load(tmp_path, ROWS + "x,\n")
    monkeypatch.setattr(FileSource, "rows", lambda *args, **options: pytest.fail("parsed again"))
    (tmp_path / "moved").mkdir()
    warm = load(tmp_path / "moved", ROWS + "x,\n")
    assert (warm.fingerprint, warm.summary()) == (cold.fingerprint, cold.summary())
    assert "moved/train.csv: skipped 1 row(s) with no label, the first at line 22" in caplog.text
    assert type(warm.train.tokens) is np.ndarray and isinstance(warm.train.tokens.base, np.memmap)


def test_small_tasks_keep_no_file_open(tmp_path):
    load(tmp_path, ROWS, max_length=16)  # opens the one file in which a process says what it uses
    before = len(list(Path("/dev/fd").iterdir()))
    task = load(tmp_path, ROWS)
    assert len(list(Path("/dev/fd").iterdir())) <= before and task.train.n_rows == 18


def test_content_tokeniser_and_settings_are_all_in_the_key(tmp_path):
    rows = "text,label,other\nAbcdefghi,a,x\nb,b,y\n"
    tasks = [
        load(tmp_path, rows, rows),
        load(tmp_path, rows.replace("b,b", "c,b"), rows),
        load(tmp_path, rows, rows, tokenizer=letter_tokenizer(do_lower_case=False)),
        load(tmp_path, rows, rows, max_length=8),
        load(tmp_path, rows, rows, label="other"),
        load(tmp_path, rows, rows, text="other"),
        load(tmp_path, rows, rows, max_rows=1),
    ]
    assert len({task.fingerprint for task in tasks}) == len(tasks)
    assert texts(tasks[1].train) == ["abcdefghi", "c"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("train.tokens.npy", lambda content: content[:-4]),
        ("train.tokens.npy", lambda content: content[:-1] + b"\x01"),
        ("index.json", lambda content: b""),
        ("index.json", lambda content: content.replace(b'"a"', b'"z"')),
        ("index.json", lambda content: content.replace(b'"format": ', b'"format": 9')),
    ],
)
def test_a_damaged_entry_is_built_again(tmp_path, cache, caplog, name, damage):
    expected = sequences(load(tmp_path, ROWS).train)
    for path in cache.rglob(name):  # of the whole file, and of its division
        path.write_bytes(damage(path.read_bytes()))
    task = load(tmp_path, ROWS)
    assert (sequences(task.train), task.head.labels) == (expected, ("a", "b"))
    assert "is damaged" in caplog.text


def test_one_of_several_callers_builds(tmp_path):
    examples, builds = load(tmp_path, ROWS).train, []

    def build():
        builds.append(time.sleep(0.1))
        return {"train": examples}, Notes()

    with ThreadPoolExecutor(3) as pool:
        entries = list(pool.map(lambda _: cached("key", build), range(3)))
    assert len(builds) == 1
    assert all(sequences(entry.parts["train"]) == sequences(examples) for entry in entries)


def test_the_folder_follows_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("WCACL_CACHE", str(tmp_path / "train.csv"))
    with pytest.raises(InputError, match="Set WCACL_CACHE"):
        load(tmp_path, ROWS)
    monkeypatch.delenv("WCACL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "wcacl-fast"
