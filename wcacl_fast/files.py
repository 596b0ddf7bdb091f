"""Writing so that a kill or a full disk leaves the old file or the new one, never a part of either."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from typing import Any

from wcacl_fast.errors import InputError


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


def write_versioned(path: Path, version: int, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": version} | content, indent=2, ensure_ascii=False) + "\n")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        found = content["format"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({error}). Restore it from a copy.") from error
    require_format(path, found, version)
    return content


def require_format(path: Path, found: object, version: int) -> None:
    """`version` is the newest. A reader takes all earlier ones too."""
    if found not in range(1, version + 1):
        raise InputError(
            f"{path} has format {found}, and this release reads up to {version}. Upgrade wcacl-fast."
        )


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
