"""An ONNX export in int8, and what that does to its scores."""

import math
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from wcacl_fast.errors import InputError
from wcacl_fast.inference.model import Model
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.scoring.evaluation import evaluate
from wcacl_fast.scoring.measuring import is_scored_in_percent
from wcacl_fast.tasks import InMemory, Task
from wcacl_fast.workflows.evaluate import with_dev_rows
from wcacl_fast.workflows.export.onnx_file import write_onnx
from wcacl_fast.workflows.export.probe import AsTrained
from wcacl_fast.workflows.finished_run import FinishedRun

MOST_LOSS = 1.0  # points of a task's score

_MOST_ROWS = 5000  # of a task, unless the run has a limit of its own
_COST_OF_A_CHANGE = 0.5  # the answers that change are close calls, of which about half were right
_SCORES, _AGREES = "scores {int8:.4g} for {fp32:.4g}", "has an agreement of {agreement:.4g}% with fp32"


def write_quantised(
    run: FinishedRun, tasks: Sequence[TaskSpec], path: Path, max_loss: float, in_memory: InMemory
) -> dict[str, Any]:
    """Returns each task's score before and after. With no limit on the loss, a run needs no dev rows.

    A task that has no rows which are new to the model is judged by agreement with fp32.
    """
    try:
        scored = with_dev_rows(run, [task.name for task in tasks], in_memory)
    except InputError as error:
        if max_loss < math.inf:
            raise InputError(
                f"{error} To quantise without scoring the result, add --max-loss inf."
            ) from error
        scored = []
    rows = run.experiment.train.eval_rows or _MOST_ROWS
    before = {task.name: _outcome(run.model, task, rows) for task in scored}
    with TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        write_onnx(run, tasks, whole := Path(scratch, "fp32.onnx"))
        from wcacl_fast.workflows.export.int8 import quantise  # whose libraries `write_onnx` has asked for

        quantise(whole, path)
    graph = AsTrained(path)
    figures = {task.name: _figures(task, before[task.name], _outcome(graph, task, rows)) for task in scored}
    for task in scored:
        if (loss := _loss(task, figures[name := task.name])) > max_loss:
            found = _AGREES if "agreement" in figures[name] else _SCORES
            raise InputError(
                f"In int8, task {name!r} {found.format(**figures[name])}, and the limit on that loss is "
                f"{max_loss:g}. Export it without --quantize, or accept it with --max-loss {math.ceil(loss)}."
            )
    return figures


def _has_new_rows(task: Task) -> bool:
    """A cross-validated task has none, and nor has its student."""
    return not (task.cross_validated or task.seen & task.dev.keys())


def _outcome(model: Model, task: Task, rows: int) -> Any:
    """Gives its score, or without new rows its answers."""
    if _has_new_rows(task):
        return evaluate(model, [task], rows)["average"]
    examples = max(task.dev.values(), key=len).sample_rows(rows)
    return task.kind.verdicts(model.logits(examples, task), examples).answers


def _figures(task: Task, before: Any, after: Any) -> dict[str, Any]:
    """Agreement is the percentage of equal answers, or for numbers that of the variance which is kept."""
    if _has_new_rows(task):
        return {"fp32": before, "int8": after}
    if task.kind.name == "regression":
        share = 1 - np.square(np.subtract(before, after)).mean() / (np.var(before) or 1)
    else:
        share = np.mean([ours == theirs for ours, theirs in zip(before, after, strict=True)])
    return {"fp32": None, "int8": None, "agreement": 100 * float(share)}


def _loss(task: Task, figures: dict[str, Any]) -> float:
    """In points. An error in the labels' own unit has none, so its growth is counted in percent."""
    if not _has_new_rows(task):
        return _COST_OF_A_CHANGE * (100 - figures["agreement"])
    before, after = figures["fp32"], figures["int8"]
    return (before - after) * (1 if is_scored_in_percent(task) else 100 / (abs(before) or 1))
