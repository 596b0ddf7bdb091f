"""`wcacl predict`: a run's answers as JSON Lines, as a table, or as a leaderboard wants them."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from wcacl_fast.data.memory import is_path
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.workflows.destinations import file_at, is_standard_output
from wcacl_fast.workflows.finished_run import FinishedRun, Names
from wcacl_fast.workflows.predict import glue
from wcacl_fast.workflows.row_files import FORMATS, format_of, write_rows, write_text_rows


def write_predictions(
    run: FinishedRun,
    names: Names,
    data: Any,
    out: Path | None,
    format: str | None,
    copy: Sequence[str] = (),
    top: int | None = None,
) -> None:
    """Without `out`, to standard output. Without `format`, in the one that its name says."""
    format = format or (format_of(out, "--out") if out else "jsonl")
    out = None if out and is_standard_output(out) else out
    if format not in (*FORMATS, *_LEADERBOARDS):
        raise InputError(f"There is no format {format!r}. {suggest(format, (*FORMATS, *_LEADERBOARDS))}")
    if copy and format in _LEADERBOARDS:
        raise InputError(f"A file of --format {format} has no place for other columns. Leave out --copy.")
    if top is not None and format in _LEADERBOARDS:
        raise InputError(f"A file of --format {format} has no place for probabilities. Leave out --top.")
    needed = [Path(data), *run.needed_files()] if is_path(data) else run.needed_files()
    data = list(data) if format == "glue" and isinstance(data, Iterator) else data  # it is read twice
    if format == "glue" and is_path(data) and Path(data).is_dir():
        glue.write_archive(run, names, Path(data), out)
    elif format in _LEADERBOARDS and out:
        with file_at(out, needed) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(_LEADERBOARDS[format](run, _only(run, names, format), data))
    elif format in _LEADERBOARDS:
        sys.stdout.writelines(_LEADERBOARDS[format](run, _only(run, names, format), data))
    elif out:
        with file_at(out, needed) as draft:
            write_rows(run.predict(names, data, copy, top), draft, format)
    elif format == "xlsx":
        raise InputError("A workbook cannot go to standard output. Name it, as in --out answers.xlsx.")
    else:
        write_text_rows(run.predict(names, data, copy, top), sys.stdout, format)


def _squad(run: FinishedRun, task: TaskSpec, data: Any) -> Iterator[str]:
    """One object, from each question's id to its answer."""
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


def _only(run: FinishedRun, names: Names, format: str) -> TaskSpec:
    task, *others = run.tasks(names)
    if others:
        raise InputError(f"A file of --format {format} holds the answers of one task. Give --task once.")
    return task


_LEADERBOARDS = {"squad": _squad, "glue": glue.lines}
