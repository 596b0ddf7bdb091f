"""What is written keeps its permissions, leaves no drafts behind, and fails with one message."""

import gc
import io
import os
import pty
import resource
import signal
import stat
import sys

import pytest
from toy_data import load, table

from wcacl_fast.errors import InputError
from wcacl_fast.files import write_text
from wcacl_fast.workflows.destinations import file_at, new_file_at, new_folder_at
from wcacl_fast.workflows.row_files import write_rows, write_text_rows


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o666, 0o400], ids=oct)
def test_a_replaced_file_keeps_its_mode_and_its_draft_is_private(tmp_path, wanted):
    (out := tmp_path / "out.csv").touch()
    out.chmod(wanted)
    os.utime(out, (0, 0))
    with file_at(out, ()) as draft:
        draft.write_text("new")
        assert mode(draft.parent) == 0o700
    assert (mode(out), out.read_text()) == (wanted, "new") and out.stat().st_mtime > 0


def test_a_replaced_folder_keeps_its_mode_and_a_new_file_has_the_usual_one(tmp_path):
    (out := tmp_path / "model").mkdir(0o700)
    with new_folder_at(out) as draft:
        write_text(draft / "new", "")
    (tmp_path / "usual").touch()
    assert (mode(out), mode(out / "new")) == (0o700, mode(tmp_path / "usual"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("writing", [new_file_at, new_folder_at])
def test_a_retry_removes_the_draft_of_a_killed_writer(tmp_path, writing):
    out = tmp_path / "model[1]"
    if not (child := os.fork()):
        try:
            with writing(out):
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    os.waitpid(child, 0)
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    with writing(out):
        pass
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("has_other_files", [False, True])
def test_the_token_cache_is_private_even_if_it_was_not(tmp_path, monkeypatch, has_other_files):
    monkeypatch.setenv("WCACL_CACHE", str(cache := tmp_path / "cache"))
    load(tmp_path, table("ab"), table("ab"))
    assert {mode(path) for path in (cache, *cache.rglob("*")) if path.is_dir()} == {0o700}
    for folder in (cache, cache / "tokens"):
        folder.chmod(0o755)
    if has_other_files:
        (cache / "notes.txt").touch()
    load(tmp_path, table("ab"), table("ab"))
    assert (mode(cache), mode(cache / "tokens")) == (0o755 if has_other_files else 0o700, 0o700)


def test_control_characters_reach_a_file_but_not_a_terminal():
    rows = [{"id\x1b": "\x1b]0;title\x07\x9b2J"}]
    write_text_rows(rows, file := io.StringIO(), "csv")
    assert file.getvalue().split() == ["id\x1b", "\x1b]0;title\x07\x9b2J"]
    screen, keys = pty.openpty()
    with os.fdopen(screen, "rb", buffering=0) as shown, os.fdopen(keys, "w") as terminal:
        write_text_rows(rows, terminal, "csv")
        terminal.flush()
        assert [shown.readline().strip() for _ in range(2)] == [rb"id\x1b", rb"\x1b]0;title\x07\x9b2J"]


@pytest.mark.parametrize("rows", [1, 40, 3000], ids=["in the archive", "closing the sheet", "in the sheet"])
def test_a_workbook_on_a_full_disk_is_one_error(tmp_path, monkeypatch, rows):
    monkeypatch.setattr(sys, "unraisablehook", (ignored := []).append)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with (
            pytest.raises(InputError, match=r"cannot be written \(File too large\)"),
            file_at(tmp_path / "out.xlsx", ()) as draft,
        ):
            write_rows([{"prediction": "a"}] * rows, draft, "xlsx")
        gc.collect()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not ignored and not list(tmp_path.iterdir())
