"""What GLUE's leaderboard takes: a table of index and prediction per test set, all in one ZIP archive."""

import logging
from collections.abc import Iterator, Mapping
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile

from wcacl_fast.config import TaskConfig
from wcacl_fast.config.tasks import GLUE_TASKS
from wcacl_fast.data.formats.columns import MissingColumn
from wcacl_fast.data.presets import PRESETS
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.new_rows import unlabelled_source
from wcacl_fast.workflows.destinations import file_at
from wcacl_fast.workflows.finished_run import FinishedRun, Names

log = logging.getLogger(__name__)


class _TestSet(NamedTuple):
    task: str
    file: str  # within the GLUE folder
    rows: int


_TEST_SETS = {
    "CoLA.tsv": _TestSet("CoLA", "CoLA/test.tsv", 1063),
    "SST-2.tsv": _TestSet("SST-2", "SST-2/test.tsv", 1821),
    "MRPC.tsv": _TestSet("MRPC", "MRPC/test.tsv", 1725),
    "STS-B.tsv": _TestSet("STS-B", "STS-B/test.tsv", 1379),
    "QQP.tsv": _TestSet("QQP", "QQP/test.tsv", 390_965),
    "MNLI-m.tsv": _TestSet("MNLI", "MNLI/test_matched.tsv", 9796),
    "MNLI-mm.tsv": _TestSet("MNLI", "MNLI/test_mismatched.tsv", 9847),
    "QNLI.tsv": _TestSet("QNLI", "QNLI/test.tsv", 5463),
    "RTE.tsv": _TestSet("RTE", "RTE/test.tsv", 3000),
    "WNLI.tsv": _TestSet("WNLI", "WNLI/test.tsv", 146),
    "AX.tsv": _TestSet("MNLI", "diagnostic/diagnostic.tsv", 1104),
}
_LABELS = {name: PRESETS[name.lower()].labels for name in GLUE_TASKS} | {"WNLI": ("0", "1")}
_HEADER = "index\tprediction\n"
_WNLI = TaskConfig(name="WNLI", train="train.tsv", text=["sentence1", "sentence2"])
_WNLI_MAJORITY = "0"


def write_archive(run: FinishedRun, names: Names, folder: Path, out: Path | None) -> None:
    """All eleven files, or those of the named tasks."""
    if out is None:
        raise InputError("GLUE's submission is a ZIP archive. Name it, as in --out submission.zip.")
    of_glue = [name for name, record in run.records.items() if _glue_name(record.config)]
    asked = run.tasks(names) if names else list(map(run.task, of_glue))
    tasks = {_checked_name(task): task for task in asked}
    if len(tasks) < len(asked):
        raise InputError(f"{run.folder.path} has two tasks for one of GLUE's. Choose among them with --task.")
    sets = {name: each for name, each in _TEST_SETS.items() if each.task in tasks or not names}
    _require_complete(run, folder, sets, set(tasks))
    needed = [*folder.glob("*/*.tsv"), *run.needed_files()]
    with file_at(out, needed) as draft, ZipFile(draft, "w", ZIP_DEFLATED) as archive:
        for name, each in sets.items():
            log.info("Predicting %s", name)
            path = folder / each.file
            table = list(lines(run, tasks[each.task], path) if each.task in tasks else _majority(path))
            if len(table) - 1 != each.rows:
                log.warning(
                    "%s has %d rows, and the leaderboard expects %d.", path, len(table) - 1, each.rows
                )
            archive.writestr(name, "".join(table))
    if absent := [name for name in _TEST_SETS if name not in sets]:
        log.warning("%s lacks %s, which the leaderboard also needs.", out, ", ".join(absent))


def lines(run: FinishedRun, task: TaskSpec, data: Any) -> Iterator[str]:
    scores = _checked_name(task) == "STS-B"
    answers = (row["prediction"] for row in run.predict(task.config.name, data))
    cells = (f"{min(max(answer, 0), 5):.3f}" if scores else answer for answer in answers)
    table = (f"{index}\t{cell}\n" for cell, index in zip(cells, _indices(task.config, data), strict=False))
    first = list(islice(table, 1))  # so that a file that cannot be read prints no header
    return chain([_HEADER], first, table)


def _majority(path: Path) -> list[str]:
    log.warning("The run has no task WNLI, so WNLI.tsv answers %s throughout.", _WNLI_MAJORITY)
    rows = unlabelled_source(_WNLI, path).rows(labelled=False)
    indices = (index for _, index in zip(rows, _indices(_WNLI, path), strict=False))
    return [_HEADER, *(f"{index}\t{_WNLI_MAJORITY}\n" for index in indices)]


def _indices(config: TaskConfig, data: Any) -> Iterator[object]:
    """The file's own, under the name that most test files, QQP's or the hub's give them. Else from 0."""
    try:
        numbered = unlabelled_source(config, data).with_texts(("index",), ("id",), ("idx",))
    except MissingColumn:
        return count()
    return (row.cells[0] for row in numbered.rows(labelled=False))


def _glue_name(config: TaskConfig) -> str | None:
    return next((name for name in _LABELS if name.lower() == (config.preset or config.name).lower()), None)


def _checked_name(task: TaskSpec) -> str:
    kind, name = task.kind, _glue_name(task.config)
    if name is None:
        raise kind.refusal(f"--format glue is for GLUE's tasks, {', '.join(_LABELS)}. Leave out --format.")
    wanted, labels = "regression" if name == "STS-B" else "classification", kind.readout().names
    if kind.name != wanted:
        raise kind.refusal(f"GLUE's {name} is of kind {wanted!r}, not {kind.name!r}. Leave out --format.")
    if wanted == "classification" and not set(labels.values()) <= set(_LABELS[name]):
        raise kind.refusal(
            f"the leaderboard's labels are {list(_LABELS[name])}, and its own are {list(labels.values())}. "
            "Map the leaderboard's to its own, with --set and the task's `label_map`."
        )
    return name


def _require_complete(
    run: FinishedRun, folder: Path, sets: Mapping[str, _TestSet], trained: set[str]
) -> None:
    files = [each.file for each in sets.values() if not (folder / each.file).is_file()]
    tasks = list(dict.fromkeys(each.task for each in sets.values() if each.task not in (*trained, "WNLI")))
    lacks = [f"{folder} lacks {', '.join(files)} (from gluebenchmark.com)"] * bool(files)
    lacks += [f"{run.folder.path} is not trained on {', '.join(tasks)}"] * bool(tasks)
    if lacks:
        raise InputError(
            f"The submission would be incomplete: {', and '.join(lacks)}. Add what is missing, or write "
            "only some tasks' files with --task."
        )
