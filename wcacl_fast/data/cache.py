"""The token cache: a folder of flat arrays per entry, written once and memory-mapped ever after."""

import hashlib
import json
import logging
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from wcacl_fast.data import eviction
from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import IDENTITY
from wcacl_fast.data.notes import Notes
from wcacl_fast.errors import InputError

log = logging.getLogger(__name__)

FORMAT = 8  # part of every key: raise it when the layout changes, or when a file would be read differently

MAPPED_FROM = 2**20  # bytes. A mapping keeps its file open, which many small tasks could not afford

_OF_THE_MACHINE = "machine"
_OF_OTHERS = stat.S_IRWXG | stat.S_IRWXO

Parts = Mapping[str, Examples]


class Entry(NamedTuple):
    parts: Parts
    notes: Notes
    digest: str  # of the arrays that training reads. Runs store it, so it must never change
    name: str  # follows from the key


_in_memory: ContextVar[dict[str, Entry] | None] = ContextVar("entries", default=None)


@contextmanager
def in_memory_only() -> Iterator[None]:
    """Within it, this thread's entries never reach a disk. They are dropped at its end."""
    before = _in_memory.set({})
    try:
        yield
    finally:
        _in_memory.reset(before)


def cache_folder() -> Path:
    if chosen := os.environ.get("WCACL_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "wcacl-fast")


def cached(key: object, build: Callable[[], tuple[Parts, Notes]]) -> Entry:
    """The entry for `repr(key)`. Of several processes that want it at once, one builds it."""
    name = _name_of(key)
    if (entries := _in_memory.get()) is not None:
        if name not in entries:
            parts, notes = build()
            entries[name] = Entry(parts, notes, _digests(dict(_arrays(parts)), notes)[0], name)
        return entries[name]
    folder = cache_folder() / "tokens" / name
    _keep_private(folder.parent)
    with suppress(Exception):  # a whole entry needs no lock, so a read-only cache serves too
        return _load(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        _keep_private(folder.parent)
        with FileLock(folder.with_suffix(".lock")):
            if folder.exists():
                try:
                    return _load(folder)
                except Exception as error:  # damage can take any form, and the remedy is always the same
                    log.warning("%s is damaged (%s), and is built again", folder, error)
                    shutil.rmtree(folder)
            _save(folder, *build())
            entry = _load(folder)
        eviction.shrink(folder.parent)
        return entry
    except OSError as error:
        raise InputError(
            f"{cache_folder()}: the token cache cannot be written ({error}). "
            "Set WCACL_CACHE to a writable folder with free space."
        ) from None


def remembered(key: object, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    """Figures about the machine, which are measured anew wherever they cannot be kept."""
    path = cache_folder() / _OF_THE_MACHINE / f"{_name_of(key)}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    figures = measure()
    if _in_memory.get() is None:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(figures), encoding="utf-8")
    return figures


def _name_of(key: object) -> str:
    return hashlib.sha256(repr((FORMAT, key)).encode()).hexdigest()[:32]


def _keep_private(entries: Path) -> None:
    """Entries hold users' texts. The folder around them is left alone if it serves anything else."""
    with suppress(OSError):  # it is not there yet, or is read-only
        beside = [path for path in entries.parent.iterdir() if path.name != _OF_THE_MACHINE]
        serves_only_them = beside == [entries]
        for folder in (entries, *[entries.parent] * serves_only_them):
            if (status := folder.stat()).st_uid == os.geteuid() and status.st_mode & _OF_OTHERS:
                folder.chmod(status.st_mode & stat.S_IRWXU)


def _arrays(parts: Parts) -> Iterator[tuple[str, np.ndarray]]:
    for part, examples in parts.items():
        for field in fields(examples):
            value = getattr(examples, field.name)
            if isinstance(value, np.ndarray):
                yield f"{part}.{field.name}", value
            else:
                yield from ((f"{part}.{field.name}.{name}", array) for name, array in value.items())


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, array in arrays.items():
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _digests(arrays: Mapping[str, np.ndarray], notes: Notes) -> tuple[str, str]:
    """The entry's digest, and a seal over all of it."""
    identities = {name: array for name, array in arrays.items() if f".{IDENTITY}" in name}
    digest = _digest({name: array for name, array in arrays.items() if name not in identities})
    return digest, hashlib.sha256(f"{digest} {_digest(identities)} {notes}".encode()).hexdigest()


def _save(folder: Path, parts: Parts, notes: Notes) -> None:
    draft = folder.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
    draft.mkdir(stat.S_IRWXU)  # also within someone else's cache
    arrays = dict(_arrays(parts))
    for name, array in arrays.items():
        np.save(draft / f"{name}.npy", array, allow_pickle=False)
    _, seal = _digests(arrays, notes)
    index = {"format": FORMAT, "arrays": list(arrays), "notes": asdict(notes), "seal": seal}
    (draft / "index.json").write_text(json.dumps(index), encoding="utf-8")
    draft.rename(folder)


def _load_array(path: Path) -> np.ndarray:
    """A plain view, because slicing a np.memmap is several times slower."""
    return np.asarray(np.load(path, mmap_mode="r" if path.stat().st_size >= MAPPED_FROM else None))


def _load(folder: Path) -> Entry:
    index = json.loads((folder / "index.json").read_text(encoding="utf-8"))
    if index["format"] != FORMAT:
        raise ValueError(f"its format is {index['format']}, not {FORMAT}")
    arrays = {name: _load_array(folder / f"{name}.npy") for name in index["arrays"]}
    notes = Notes(**index["notes"])
    digest, seal = _digests(arrays, notes)
    if seal != index["seal"]:
        raise ValueError("its content does not match its checksum")
    eviction.mark_in_use(folder, [array for name, array in arrays.items() if name.endswith(".tokens")])
    parts: dict[str, dict[str, Any]] = {}
    for name, array in arrays.items():
        part, field, *key = name.split(".")
        values = parts.setdefault(part, {})
        values[field] = values.get(field, {}) | {key[0]: array} if key else array
    return Entry({part: Examples(**values) for part, values in parts.items()}, notes, digest, folder.name)
