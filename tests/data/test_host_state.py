"""Reading changes no setting of the process, not even for a while."""

import csv
import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import openpyxl
import pytest
from toy_data import load, table

from wcacl_fast.data.formats.delimited import Layout
from wcacl_fast.data.formats.tables import read_header, read_table
from wcacl_fast.data.sources import FileSource

LONG = "a" * 200_000  # beyond the limit that `csv` starts with


@pytest.fixture
def small_limit():
    usual = csv.field_size_limit(3)
    yield 3
    csv.field_size_limit(usual)


def test_threads_read_long_cells_whatever_the_hosts_limit_and_leave_it(tmp_path, small_limit):
    (path := tmp_path / "long.csv").write_text("text,label\n" + f'"{LONG}",yes\n' * 3)

    def read(_):
        rows = read_table(path, ["text"], "utf-8", Layout())
        return [(row.cells == [LONG], csv.field_size_limit()) for row in rows]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(4))) == [[(True, small_limit)] * 3] * 4
    assert read_header(path, "utf-8", Layout()) == ["text", "label"]
    with pytest.raises(csv.Error, match="field limit"):
        next(csv.reader(["four"]))


def test_garbage_is_collected_while_rows_are_read(tmp_path, monkeypatch):
    rows, seen = FileSource.rows, []
    monkeypatch.setenv("WCACL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(FileSource, "rows", lambda *a, **k: seen.append(gc.isenabled()) or rows(*a, **k))
    load(tmp_path, table("ab" * 5))
    assert seen == [True] and gc.isenabled()


def test_the_hosts_warning_filters_hold_while_a_workbook_is_opened(tmp_path, monkeypatch):
    book, opened, seen = openpyxl.Workbook(), openpyxl.load_workbook, []
    book.active.append(["text", "label"])
    book.save(tmp_path / "rows.xlsx")
    monkeypatch.setattr(
        openpyxl, "load_workbook", lambda *a, **k: seen.append(warnings.filters[:]) or opened(*a, **k)
    )
    assert read_header(tmp_path / "rows.xlsx", "utf-8", Layout()) == ["text", "label"]
    assert seen == [warnings.filters]
