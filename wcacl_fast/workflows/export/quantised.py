"""An ONNX graph in int8, by ONNX Runtime's own tools, and what that does to its scores."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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

log = logging.getLogger(__name__)

MOST_LOSS = 1.0  # points of a task's score

_BLOCK, _IN_INT8 = 128, 4  # the second is ONNX Runtime's `accuracy_level` for that
_MOST_ROWS = 5000  # of a task, unless the run has a limit of its own
_COST_OF_A_CHANGE = 0.5  # the answers that change are close calls, of which about half were right
_SCORES, _AGREES = "scores {int8:.4g} for {fp32:.4g}", "has an agreement of {agreement:.4g}% with fp32"


def write_quantised(
    run: FinishedRun, tasks: Sequence[TaskSpec], path: Path, max_loss: float, in_memory: InMemory
) -> dict[str, Any]:
    """Returns each task's score before and after. With no limit on the loss, a run needs no dev rows.

    A cross-validated task has no rows that are new to the model, so it is judged by agreement with fp32.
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
        for in_blocks in (False, True) if scored else (True,):
            quantise(whole, path, in_blocks)
            graph = AsTrained(path)
            figures = {
                task.name: _figures(task, before[task.name], _outcome(graph, task, rows)) for task in scored
            }
            losses = {task.name: _loss(task, figures[task.name]) for task in scored}
            if in_blocks or max(losses.values()) <= min(max_loss, MOST_LOSS):
                break
            log.info(
                "The fastest int8 loses up to %.1f points. Trying a more exact one.", max(losses.values())
            )
    for name, loss in losses.items():
        if loss > max_loss:
            found = _AGREES if "agreement" in figures[name] else _SCORES
            raise InputError(
                f"In int8, task {name!r} {found.format(**figures[name])}, and the limit on that loss is "
                f"{max_loss:g}. Export it without --quantize, or accept it with --max-loss {math.ceil(loss)}."
            )
    return figures


def _outcome(model: Model, task: Task, rows: int) -> Any:
    """Gives its score, or for a cross-validated task its answers."""
    if not task.cross_validated:
        return evaluate(model, [task], rows)["average"]
    examples = task.dev["dev"].sample_rows(rows)
    return task.kind.verdicts(model.logits(examples, task), examples).answers


def _figures(task: Task, before: Any, after: Any) -> dict[str, Any]:
    """Agreement is the percentage of equal answers, or for numbers that of the variance which is kept."""
    if not task.cross_validated:
        return {"fp32": before, "int8": after}
    if task.kind.name == "regression":
        share = 1 - np.square(np.subtract(before, after)).mean() / (np.var(before) or 1)
    else:
        share = np.mean([ours == theirs for ours, theirs in zip(before, after, strict=True)])
    return {"fp32": None, "int8": None, "agreement": 100 * float(share)}


def _loss(task: Task, figures: dict[str, Any]) -> float:
    """In points. An error in the labels' own unit has none, so its growth is counted in percent."""
    if task.cross_validated:
        return _COST_OF_A_CHANGE * (100 - figures["agreement"])
    before, after = figures["fp32"], figures["int8"]
    return (before - after) * (1 if is_scored_in_percent(task) else 100 / (abs(before) or 1))


def quantise(source: Path, target: Path, in_blocks: bool = False) -> None:
    """Weights get 7 bits, since ONNX Runtime's products overflow on CPUs without VNNI.

    Its fastest products have one scale for a whole input. That fails where the feed-forward block narrows
    again, since a few channels there are huge. `in_blocks` gives those inputs a scale for each block.
    """
    import onnx

    with _silenced():
        from onnxruntime.quantization import QuantType, quantize_dynamic
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        model = onnx.load(source)
        if in_blocks:
            shapes = {weight.name: weight.dims for weight in model.graph.initializer if len(weight.dims) == 2}
            narrowing = {name for name, (inputs, outputs) in shapes.items() if inputs > outputs}
            others = [node.name for node in model.graph.node if narrowing.isdisjoint(node.input)]
            settings = {"bits": 8, "block_size": _BLOCK, "is_symmetric": True, "accuracy_level": _IN_INT8}
            (quantiser := MatMulNBitsQuantizer(model, nodes_to_exclude=others, **settings)).process()
            model = quantiser.model.model
        settings = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}
        # The heads are small, and their features differ too much in size. Each becomes a MatMul of this name.
        heads = [f"{node.name}_MatMul" for node in model.graph.node if node.op_type == "Gemm"]
        quantize_dynamic(model, target, ["MatMul", "Gather"], nodes_to_exclude=heads, **settings)


@contextmanager
def _silenced() -> Iterator[None]:
    """ONNX Runtime's tools log every node, and would set up logging for the whole process."""
    root, theirs = logging.getLogger(), logging.getLogger("onnxruntime")
    root.addFilter(quiet := lambda record: "onnxruntime" not in record.pathname)
    root.addHandler(stand_in := logging.NullHandler())
    propagated, theirs.propagate = theirs.propagate, False
    try:
        yield
    finally:
        theirs.propagate = propagated
        root.removeFilter(quiet)
        root.removeHandler(stand_in)
