"""`wcacl init`: from data files to an experiment that `train` accepts."""

import os
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import tomli_w

from wcacl_fast.config.file import validated
from wcacl_fast.errors import InputError
from wcacl_fast.files import write_text
from wcacl_fast.workflows.init.guessing import Guess, Guesser, Hints
from wcacl_fast.workflows.init.pairing import paired

__all__ = ["Hints", "init"]

_OPENING = """\
# Written by `wcacl init`. Check its guesses below; `wcacl check` shows how the files are read.

[train]
recipe = "auto"  # decides every setting that is left out here, and logs why
# minutes = 5    # to train for a set time
"""


def init(files: Sequence[Path], out: Path, hints: Hints) -> dict[str, Any]:
    if out.exists():
        raise InputError(f"{out} exists already. Give another --out.")
    guesser = Guesser(hints)
    guesses = [guess for data_set in paired(files) for guess in guesser.tasks_of(data_set)]
    guesser.require_all_hints_used()
    tasks = [_table(guess, name, out) for guess, name in zip(guesses, _names(guesses), strict=True)]
    validated({"task": deepcopy(tasks)}, "the guessed experiment")  # refuses what `train` would
    comments = ("".join(f"# {line}\n" for line in guess.comments) for guess in guesses)
    tables = (f"\n{comment}[[task]]\n{_keys(task)}" for comment, task in zip(comments, tasks, strict=True))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_text(out, _OPENING + "".join(tables))
    except OSError as error:
        raise InputError(f"{out} cannot be written ({error.strerror}). Give another --out.") from error
    return {"experiment": str(out), "tasks": tasks, "notes": guesser.notes}


def _names(guesses: Sequence[Guess]) -> list[str]:
    """After the label's column; where files share that name, after the file."""
    labels = Counter(guess.keys.get("label") for guess in guesses)
    per_file = Counter(guess.data_set for guess in guesses)
    names: list[str] = []
    for guess in guesses:
        label, file = guess.keys.get("label"), guess.data_set.name
        if isinstance(label, str) and labels[label] == 1:
            name = label
        else:
            name = file if per_file[guess.data_set] == 1 else f"{file}-{label}"
        while name in (*names, "average", "worst"):
            name += "_"
        names.append(name)
    return names


def _table(guess: Guess, name: str, out: Path) -> dict[str, Any]:
    """Paths are relative to the experiment's file."""
    paths = {
        split: os.path.relpath(path.resolve(), out.resolve().parent) for split, path in guess.files.items()
    }
    return {"name": name, "kind": guess.keys["kind"], **paths, **guess.keys}


def _keys(task: dict[str, Any]) -> str:
    """With a pair's columns on one line."""
    return tomli_w.dumps(task).replace("[\n    ", "[").replace(",\n    ", ", ").replace(",\n]", "]")
