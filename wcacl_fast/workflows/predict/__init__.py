"""`wcacl predict`: a run's answers as JSON Lines, or as a leaderboard wants them."""

import json
import sys
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from wcacl_fast.errors import InputError, suggest
from wcacl_fast.tasks import Trained
from wcacl_fast.workflows.destinations import file_at
from wcacl_fast.workflows.predict import glue
from wcacl_fast.workflows.trained_model import Names, TrainedModel


def write_predictions(run: TrainedModel, names: Names, data: Any, out: Path | None, format: str) -> None:
    """Without `out`, to standard output."""
    if format not in _FORMATS:
        raise InputError(f"There is no format {format!r}. {suggest(format, _FORMATS)}")
    inputs = [Path(data)] if isinstance(data, str | PathLike) else []
    if format == "glue" and inputs and inputs[0].is_dir():
        glue.write_archive(run, names, inputs[0], out)
    elif out is None:
        sys.stdout.writelines(_FORMATS[format](run, names, data))
    else:
        with file_at(out, [*inputs, *run.own_files()]) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(_FORMATS[format](run, names, data))


def _json_lines(run: TrainedModel, names: Names, data: Any) -> Iterator[str]:
    return (json.dumps(row) + "\n" for row in run.predict(names, data))


def _squad(run: TrainedModel, names: Names, data: Any) -> Iterator[str]:
    """One object, from each question's id to its answer."""
    task = _only(run, names, "squad")
    if task.kind.name != "qa":
        raise task.kind.refusal(f"--format squad is for `qa`, not {task.kind.name!r}. Leave out --format.")
    seen: set[str] = set()
    for row in run.predict(task.config.name, data):
        if row["id"] in seen:
            raise InputError(
                f"{data}: two questions have the id {row['id']!r}, and SQuAD's file holds one answer for "
                "each id. Give each its own, or leave out --format."
            )
        yield f"{',' if seen else '{'}\n{json.dumps(row['id'])}: {json.dumps(row['prediction'])}"
        seen.add(row["id"])
    yield "\n}\n" if seen else "{}\n"


def _glue(run: TrainedModel, names: Names, data: Any) -> Iterator[str]:
    return glue.lines(run, _only(run, names, "glue"), data)


def _only(run: TrainedModel, names: Names, format: str) -> Trained:
    task, *others = run.tasks(names)
    if others:
        raise InputError(f"A file of --format {format} holds the answers of one task. Give --task once.")
    return task


_FORMATS = {"jsonl": _json_lines, "squad": _squad, "glue": _glue}
