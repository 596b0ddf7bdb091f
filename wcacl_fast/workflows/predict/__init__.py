"""`wcacl predict`: answers as JSON Lines, as a table, or as a leaderboard wants them."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from wcacl_fast.data.memory import is_path
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.inference.model import Answer
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.serving.export import Export, Names
from wcacl_fast.workflows.destinations import file_at, is_standard_output
from wcacl_fast.workflows.opening import Opened
from wcacl_fast.workflows.row_files import FORMATS, format_of, write_rows, write_text_rows

_LEADERBOARDS = ("squad", "glue")


def write_predictions(
    opened: Opened,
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
    predict = opened.stream if isinstance(opened, Export) else opened.predict
    needed = [opened.path] if isinstance(opened, Export) else opened.needed_files()
    needed += [Path(data)] if is_path(data) else []
    if format == "glue":
        _write_glue(opened, names, data, out, needed)
    elif format == "squad":
        task = _only(opened, names, format)
        _write_lines(_squad(task, predict(task.name, data), data), out, needed)
    elif out:
        with file_at(out, needed) as draft:
            write_rows(predict(names, data, copy, top), draft, format)
    elif format == "xlsx":
        raise InputError("A workbook cannot go to standard output. Name it, as in --out answers.xlsx.")
    else:
        write_text_rows(predict(names, data, copy, top), sys.stdout, format)


def _write_glue(run: Opened, names: Names, data: Any, out: Path | None, needed: list[Path]) -> None:
    if isinstance(run, Export):
        raise InputError(f"--format glue does not take an export. Give the run in place of {run.path}.")
    from wcacl_fast.workflows.predict import glue

    if is_path(data) and Path(data).is_dir():
        glue.write_archive(run, names, Path(data), out)
    else:
        data = list(data) if isinstance(data, Iterator) else data  # it is read twice
        _write_lines(glue.lines(run, _only(run, names, "glue"), data), out, needed)


def _write_lines(lines: Iterator[str], out: Path | None, needed: list[Path]) -> None:
    if out is None:
        sys.stdout.writelines(lines)
    else:
        with file_at(out, needed) as draft, draft.open("w", encoding="utf-8") as file:
            file.writelines(lines)


def _squad(task: TaskSpec, answers: Iterator[Answer], data: Any) -> Iterator[str]:
    """One object, from each question's id to its answer."""
    if task.kind.name != "qa":
        raise task.kind.refusal(f"--format squad is for `qa`, not {task.kind.name!r}. Leave out --format.")
    seen: set[str] = set()
    for row in answers:
        if row["id"] in seen:
            raise InputError(
                f"{data}: two questions have the id {row['id']!r}, and SQuAD's file holds one answer for "
                "each id. Give each its own, or leave out --format."
            )
        yield f"{',' if seen else '{'}\n{json.dumps(row['id'])}: {json.dumps(row['prediction'])}"
        seen.add(row["id"])
    yield "\n}\n" if seen else "{}\n"


def _only(opened: Opened, names: Names, format: str) -> TaskSpec:
    task, *others = opened.tasks(names)
    if others:
        raise InputError(f"A file of --format {format} holds the answers of one task. Give --task once.")
    return task
