"""`wcacl suggest`: the unlabelled rows that are most worth labelling next."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, repeat
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.locations import memory_source
from wcacl_fast.data.memory import is_path
from wcacl_fast.errors import InputError
from wcacl_fast.inference.unlabelled import portions, require_no_text
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.readers.base import NewRow
from wcacl_fast.run.progress import counted
from wcacl_fast.scoring.coverage import by_coverage, by_rare_labels, importances, uncertainties
from wcacl_fast.tasks.novelty import Labelled
from wcacl_fast.workflows.finished_run import FinishedRun
from wcacl_fast.workflows.row_files import rows_to

log = logging.getLogger(__name__)

MOST_ROWS = 10_000
_SHORTLIST, _FOR_EACH_PICK = 4096, 4  # rows, at least


class _Candidate(NamedTuple):
    priority: float
    uncertainty: float
    row: NewRow
    copied: dict[str, Any]


def suggest(
    run: FinishedRun, name: str | None, data: Any, rows: int, out: Path | None, copy: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Gives so many `rows` of the data, the most useful first, and writes them to `out`."""
    if not isinstance(rows, Integral) or not 1 <= rows <= MOST_ROWS:
        raise InputError(
            f"--rows is {rows!r}. Ask for 1 to {MOST_ROWS:,}; for more, label those, train, and ask again."
        )
    require_no_text(data)
    inputs = [Path(data)] if is_path(data) else []
    with rows_to(out, "--out", inputs + run.needed_files()) as write:
        if (task := run.task(name)).kind.name == "qa":
            raise task.kind.refusal("rows cannot be suggested for question answering. Name another task.")
        record = next(each for each in run.history if each.config.name == task.name)
        # Overrides may name other files, or columns that only the new rows have.
        labelled = Labelled(record._replace(replayed=(*record.replayed, task.config)), run.sequencer)
        if not labelled.to_train_on:
            log.warning("The training rows are in no file that can be read, so near copies may be picked.")
        size = max(_SHORTLIST, _FOR_EACH_PICK * rows)
        shortlist = _shortlist(_candidates(run, task, data, copy), labelled, size)
        picked = _picked(run, task, shortlist, labelled, rows) if shortlist else []
        if len(picked) < rows:
            log.warning("Only %s row(s) are neither labelled nor near copies.", f"{len(picked):,}")
        answers = run.predict(task.name, [_cells(each) for each in picked])
        suggested = [_described(task, *pair) for pair in zip(picked, answers, strict=True)]
        write(suggested)
    return suggested


def _candidates(run: FinishedRun, task: TaskSpec, data: Any, copy: Sequence[str]) -> Iterator[_Candidate]:
    """Rows with the highest priorities are a sample in which each one's chance follows its uncertainty.

    The most uncertain rows of a million would be its oddest ones, and teach little about the rest.
    """
    random = np.random.default_rng(run.experiment.seed)
    for [source] in portions([task], data):
        rows = task.reader.new_rows(source)
        copies = task.reader.copied(source, copy) if copy else repeat(("", dict[str, Any]()))
        for chunk in task.stream(source, run.sequencer):
            unsure = uncertainties(task.kind, run.model.logits(chunk, task), chunk)
            for uncertainty, wait in zip(unsure.tolist(), random.exponential(size=len(unsure)), strict=True):
                yield _Candidate(uncertainty / wait, uncertainty, next(rows), next(copies)[1])


def _shortlist(candidates: Iterator[_Candidate], labelled: Labelled, size: int) -> list[_Candidate]:
    """Keeps the new rows with the highest priorities, and never holds more than twice as many."""

    def best(some: list[_Candidate]) -> list[_Candidate]:
        return _new(sorted(some, key=lambda each: -each.priority), labelled)[:size]

    kept, least = list[_Candidate](), 0.0
    for candidate in counted(candidates, "Read %s rows"):
        if candidate.priority > least and any(map(str.strip, candidate.row.texts)):
            kept.append(candidate)
        if len(kept) == 2 * size:
            kept = best(kept)
            least = kept[-1].priority if len(kept) == size else least
    return best(kept)


def _picked(
    run: FinishedRun, task: TaskSpec, shortlist: Sequence[_Candidate], labelled: Labelled, rows: int
) -> list[_Candidate]:
    log.info("Comparing %s rows with each other and with the labelled ones", f"{len(shortlist):,}")
    order = _in_order(run, task, shortlist, labelled.to_train_on)
    # Among many near copies, what they share passes for a template. Among the few that are picked, they show.
    picked: list[_Candidate] = []
    while len(picked) < rows and (
        more := [shortlist[row] for row in counted(islice(order, rows), "Picked %s rows")]
    ):
        picked = _new(picked + more, labelled)
    return picked[:rows]


def _in_order(
    run: FinishedRun, task: TaskSpec, shortlist: Sequence[_Candidate], trained: Sequence[Examples]
) -> Iterator[int]:
    def both_sides(read: Callable[[Examples], np.ndarray]) -> list[np.ndarray]:
        source = memory_source(task.config, list(map(_cells, shortlist)), "new")
        new = np.concatenate([read(part) for part in task.stream(source, run.sequencer)])
        old = (read(examples.sample_rows(_SHORTLIST // len(trained))) for examples in trained)
        return [new, np.concatenate([new[:0], *old])]

    if task.kind.name == "multilabel":
        return by_rare_labels(*both_sides(lambda rows: task.kind.masked(run.model.logits(rows, task))))
    new, old = both_sides(lambda rows: run.network.mean_states(rows).numpy())
    return by_coverage(new, importances(np.array([each.uncertainty for each in shortlist])), old)


def _new(candidates: Sequence[_Candidate], labelled: Labelled) -> list[_Candidate]:
    return [candidates[row] for row in labelled.new_among([each.row.texts for each in candidates])]


def _cells(candidate: _Candidate) -> tuple[Any, ...]:
    return tuple(candidate.row.cells.values())


def _described(task: TaskSpec, candidate: _Candidate, answer: dict[str, Any]) -> dict[str, Any]:
    """It has the task's columns, so that it can be trained on once its empty labels are filled in."""
    row, config = candidate.row, task.config
    labels = config.label if isinstance(config.label, list) else [config.label]
    columns = candidate.copied | row.cells
    columns |= {name: None for name in labels if isinstance(name, str) and name not in columns}
    uncertainty = None if task.kind.head_kind == "regression" else candidate.uncertainty
    ours = {"prediction": answer["prediction"], "uncertainty": uncertainty, "place": row.place}
    return columns | {f"our {key}" if key in columns else key: value for key, value in ours.items()}
