"""Writing so that a kill or a full disk leaves the old file or the new one, never a part of either."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex


@contextmanager
def atomically(path: Path, contested: bool = False) -> Iterator[Path]:
    """Yields a place to write a file or a folder, which then takes the name `path`.

    A draft's fixed name lets the next attempt remove what a kill has left. Where no lock keeps other writers
    away, the path is `contested`, and each gets a draft of its own.
    """
    draft = path.with_name(f".{path.name}{f'.{token_hex(4)}' * contested}.partial")
    _remove(draft)
    try:
        yield draft
        for written in (*draft.rglob("*"), draft):
            _flush(written)
        if draft.is_dir():
            _remove(path)
        draft.replace(path)
        _flush(path.parent)
    finally:
        _remove(draft)


def write_text(path: Path, text: str, contested: bool = False) -> None:
    with atomically(path, contested) as draft:
        draft.write_text(text, encoding="utf-8")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
