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
from wcacl_fast.workflows.init.guessing import Guess, Guesser
from wcacl_fast.workflows.init.hints import Hints
from wcacl_fast.workflows.init.pairing import paired
from wcacl_fast.workflows.init.trial import by_layer, tried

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
    layered = [one for guess in guesser.tasks_of(paired(files)) for one in by_layer(guess, guesser.notes)]
    guesses, surveys = zip(*(tried(guess, guesser.notes) for guess in layered), strict=True)
    tasks = [_table(guess, name, out) for guess, name in zip(guesses, _names(guesses), strict=True)]
    validated({"task": deepcopy(tasks)}, "the guessed experiment")  # refuses what `train` would
    comments = ("".join(f"# {line}\n" for line in guess.comments) for guess in guesses)
    tables = (f"\n{comment}[[task]]\n{_keys(task)}" for comment, task in zip(comments, tasks, strict=True))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_text(out, _OPENING + "".join(tables))
    except OSError as error:
        raise InputError(f"{out} cannot be written ({error.strerror}). Give another --out.") from error
    examples = {
        task["name"]: {"texts": list(survey.texts), "label": survey.label}
        for task, survey in zip(tasks, surveys, strict=True)
    }
    return {"experiment": str(out), "tasks": tasks, "examples": examples, "notes": guesser.notes}


def _names(guesses: Sequence[Guess]) -> list[str]:
    """After the label's column; where files share that name, after the file."""
    outer = [guess for guess in guesses if guess.keys.get("layer", 1) == 1]
    labels, per_file = Counter(map(_label, outer)), Counter(guess.data_set for guess in outer)
    names: list[str] = []
    for guess in guesses:
        label, file, layer = _label(guess), guess.data_set.name, guess.keys.get("layer", 1)
        if isinstance(label, str) and labels[label] == 1:
            name = label
        else:
            name = file if per_file[guess.data_set] == 1 else f"{file}-{label}"
        name += f"-layer{layer}" if layer > 1 else ""
        while name in (*names, "average", "worst"):
            name += "_"
        names.append(name)
    return names


def _label(guess: Guess) -> str | int | None:
    label = guess.keys.get("label")
    return label[0] if isinstance(label, list) else label


def _table(guess: Guess, name: str, out: Path) -> dict[str, Any]:
    """Paths are relative to the experiment's file."""
    paths: dict[str, str | list[str]] = {}
    for split, files in guess.files.items():
        relative = [os.path.relpath(path.resolve(), out.resolve().parent) for path in files]
        paths[split] = relative if relative[1:] else relative[0]
    return {"name": name, "kind": guess.keys["kind"], **paths, **guess.keys}


def _keys(task: dict[str, Any]) -> str:
    """Puts each list on one line."""
    return tomli_w.dumps(task).replace("[\n    ", "[").replace(",\n    ", ", ").replace(",\n]", "]")
