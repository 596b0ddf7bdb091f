"""Writing so that a kill or a full disk leaves the old file or the new one, never a part of either."""

import fcntl
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

_LOCK = "lock"


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a place to write a file or a folder, which then takes the name and the permissions of `path`."""
    remove_abandoned(path.parent, f".{glob.escape(path.name)}.*.partial")
    with _workspace(path) as workspace:
        yield (draft := workspace / "draft")
        for written in (*draft.rglob("*"), draft):
            _flush(written)
        if path.exists():
            _copy_permissions(path, draft)
        if draft.is_dir():
            _remove(path)
        draft.replace(path)
        _flush(path.parent)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8")


def remove_abandoned(folder: Path, pattern: str) -> None:
    """Removes the drafts of writers that were killed, and leaves those that are still being written."""
    for workspace in folder.glob(pattern):
        with suppress(OSError):  # it is locked, or someone else's
            if (workspace / _LOCK).exists():
                with (workspace / _LOCK).open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(workspace)


@contextmanager
def _workspace(path: Path) -> Iterator[Path]:
    """A folder beside `path` that only its owner can read. It gets its name once it is locked."""
    folder = Path(mkdtemp(prefix=f".{path.name}.", dir=path.parent))
    try:
        with (folder / _LOCK).open("w") as lock:
            with suppress(OSError):  # where there are no locks, nobody removes it either
                fcntl.flock(lock, fcntl.LOCK_EX)
            folder = folder.rename(f"{folder}.partial")
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _copy_permissions(old: Path, new: Path) -> None:
    """The mode and any access list; and the owner and the group, as far as this user may give them."""
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, owner, group)
    shutil.copystat(old, new)
    os.utime(new)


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
