"""Opening users' files, so that every way in which that fails is an InputError."""

import codecs
import gzip
import hashlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from wcacl_fast.data import limits
from wcacl_fast.errors import InputError, suggest

BYTE_ORDER_MARK = "\ufeff"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        if path.is_fifo() or path.is_char_device():
            raise InputError(f"{path}: a pipe or a device cannot be read twice. Save its content as a file.")
        yield
    except FileNotFoundError:
        names = sorted(other.name for other in path.parent.glob("*"))
        remedy = suggest(path.name, names) if names else ""
        if not remedy.startswith("Did you mean") and not 0 < len(names) <= 10:
            remedy = "Check the path; in an experiment it is relative to the experiment file."
        raise InputError(f"{path}: there is no such file. {remedy}") from None
    except IsADirectoryError:
        raise InputError(
            f"{path}: this is a folder. Name a file in it, or give each class a folder in it."
        ) from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path}: the gzip file is damaged ({error}). Copy or download it again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error}). Check the file and its permissions.") from None


def matching(pattern: Path) -> list[Path]:
    """Lists the files that a pattern with `*` or `?` stands for. Any other path stands for itself."""
    if pattern.exists() or not {"*", "?"} & set(str(pattern)):
        return [pattern]
    folder = next(parent for parent in pattern.parents if parent.exists())  # whose name is no pattern
    found = sorted(folder.glob(str(pattern.relative_to(folder))))
    return [path for path in found if path.is_file() and not path.name.startswith((".", "~$"))] or [pattern]


def subfolders(path: Path) -> list[str]:
    return sorted(each.name for each in path.glob("[!._]*") if each.is_dir())


def file_digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_lines(path: Path, encoding: str, newline: str | None = None, marks: bool = False) -> Iterator[str]:
    """The lines of a text file, gzipped or not. Any may open with a byte-order mark, if files were joined.

    It is dropped, unless `marks` are wanted.
    """
    with reading(path):
        try:
            with _open_text(path, encoding, newline=newline) as file:
                yield from file if marks else (line.removeprefix(BYTE_ORDER_MARK) for line in file)
        except LookupError:
            raise InputError(
                f"{path}: there is no encoding {encoding!r}. Set `encoding` to one like 'utf-8' or 'cp1252'."
            ) from None
        except UnicodeError:
            raise InputError(
                f"{path}, line {_undecodable_line(path, encoding)}: this is not {encoding} text. Save it "
                "as UTF-8, or set the task's `encoding`, for example to 'cp1252' or 'utf-16'."
            ) from None


def _open_text(path: Path, encoding: str, **options: Any) -> IO[str]:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    if opener is gzip.open:
        _measure(path, path.stat().st_mtime_ns)
    return opener(
        path, "rt", encoding="utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding, **options
    )


@lru_cache(maxsize=1024)
def _measure(path: Path, modified: int) -> None:
    """A gzip file does not state its true size, so it is unpacked once with nothing kept."""
    with gzip.open(path) as file:
        limits.require_modest_growth(path, iter(lambda: len(file.read(2**20)), 0))


def _undecodable_line(path: Path, encoding: str) -> int:
    """The decoder reads ahead, so its own error cannot tell."""
    try:
        with _open_text(path, encoding, errors="replace") as file:
            return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)
    except UnicodeError:  # UTF-16 without its byte-order mark
        return 1
