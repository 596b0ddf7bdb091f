"""Writing to the place that `--out` names: wholly or not at all, and never over something that is needed."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from wcacl_fast.errors import InputError
from wcacl_fast.files import atomically

_DESCRIPTOR = re.compile(r"/dev/(std|fd/)|/proc/")


def is_standard_output(out: Path) -> bool:
    """Such as /dev/stdout. A shell may have opened a file there for appending, which must not be replaced."""
    with suppress(OSError):
        return os.path.samestat(out.stat(), os.fstat(1))
    return False


@contextmanager
def file_at(out: Path, needed: Iterable[Path], flag: str = "--out") -> Iterator[Path]:
    """Yields a draft. An earlier file is replaced, unless it is an experiment, or is in `needed`."""
    with _reporting(out, flag):
        if out.is_dir():
            raise InputError(f"{flag} {out} is a folder. Name a file in it.")
        if (
            (out.exists() and not out.is_file())
            or _DESCRIPTOR.match(str(out.absolute()))
            or is_standard_output(out)
        ):
            raise InputError(f"{flag} {out} is a device or a pipe. Name a file.")
        if not out.resolve().parent.is_dir():
            raise InputError(
                f"{flag} {out}: there is no folder {out.parent}. Create it, or give another {flag}."
            )
        places = [out, *out.resolve().parents] if out.exists() else []
        if any(place.samefile(path) for path in needed if path.exists() for place in places):
            raise InputError(
                f"{flag} {out} would overwrite the input, the run or its data. Give another {flag}."
            )
        if ".toml" in (out.suffix.lower(), out.resolve().suffix.lower()):
            raise InputError(f"{flag} {out} is the name of an experiment. Give another {flag}.")
        with atomically(out.resolve()) as draft:
            draft.touch()  # fails now, rather than after the work
            yield draft


@contextmanager
def new_file_at(out: Path) -> Iterator[Path]:
    with _reporting(out):
        if out.is_file():
            raise InputError(f"--out {out} already exists. Remove it, or give another --out.")
    with file_at(out, needed=()) as draft:
        yield draft


@contextmanager
def new_folder_at(out: Path) -> Iterator[Path]:
    """An empty folder is as good as none, unless it cannot make way for the draft."""
    with _reporting(out):
        folder = out.resolve()
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"--out {out} already exists. Remove it, or give another --out.")
        if folder.is_mount() or folder == Path.cwd():
            raise InputError(f"--out {out} is the current folder or a mount point. Name a new folder in it.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with atomically(folder) as draft:
            draft.mkdir()
            yield draft


@contextmanager
def _reporting(out: Path, flag: str = "--out") -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{flag} {out} cannot be written ({cause}). Give another {flag}.") from error
