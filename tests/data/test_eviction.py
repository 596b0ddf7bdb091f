"""The token cache's limit."""

import gc
import os
import subprocess
import sys

import pytest
from toy_data import load, table

from wcacl_fast.data import cache, eviction
from wcacl_fast.errors import InputError
from wcacl_fast.workflows.info import info


@pytest.fixture(autouse=True)
def tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("WCACL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


def entries(tokens):
    return {entry for entry in tokens.glob("*") if entry.is_dir()}


def use(folder, tokens, length):
    """The task, and the entries that it added. Its train and dev rows make one each."""
    before, rows = entries(tokens), table([0, 1] * 50)
    return load(folder, rows, rows, max_length=length), entries(tokens) - before


def test_what_has_gone_unused_for_longest_goes_but_nothing_in_use(tmp_path, tokens, monkeypatch):
    held, in_use = use(tmp_path, tokens, 10)
    used_again, unused = (use(tmp_path, tokens, length)[1] for length in (11, 12))
    for age, own in enumerate((unused, used_again, in_use), 1):
        for entry in own:
            os.utime(entry, (1000 - age, 1000 - age))
    use(tmp_path, tokens, 11)
    gc.collect()
    size = eviction.size_of(tokens)
    assert info()["cache_bytes"] == size > 0
    monkeypatch.setenv("WCACL_CACHE_GB", str(size * 1.01 / 1e9))
    newest = use(tmp_path, tokens, 13)[1]
    assert entries(tokens) == in_use | used_again | newest and held.train.n_rows == 100


def test_another_process_drops_nothing_that_this_one_uses(tmp_path, tokens):
    _, dropped = use(tmp_path, tokens, 11)
    del _
    gc.collect()
    held, in_use = use(tmp_path, tokens, 10)
    (tokens / "dead.lease").write_text(
        " ".join(entry.name for entry in dropped)
    )  # of a process that was killed
    code = (
        "import pathlib; from wcacl_fast.data import eviction; "
        f"eviction.shrink(pathlib.Path({str(tokens)!r}))"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"WCACL_CACHE_GB": "0"}, check=True)
    assert entries(tokens) == in_use and held.train.n_rows == 100


def test_a_filled_cache_needs_no_writing(tmp_path, tokens, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    first, _ = use(tmp_path, tokens, 10)
    monkeypatch.setattr(cache, "FileLock", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert use(tmp_path, tokens, 10)[0].fingerprint == first.fingerprint
    with pytest.raises(InputError, match="WCACL_CACHE"):
        use(tmp_path, tokens, 11)
