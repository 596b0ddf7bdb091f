"""An ONNX graph in int8, by ONNX Runtime's own tools, and what that does to its scores."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from wcacl_fast.batching.passes import plan_passes
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.engine.evaluation import evaluate
from wcacl_fast.errors import InputError
from wcacl_fast.tasks import Task, Trained
from wcacl_fast.workflows.evaluate import with_dev_rows
from wcacl_fast.workflows.export.onnx_file import output_of, write_onnx
from wcacl_fast.workflows.export.probe import padded_inputs
from wcacl_fast.workflows.trained_model import TrainedModel

MOST_LOSS = 1.0  # points of a task's score

_TOKENS_AT_ONCE = 1024
_MOST_ROWS = 5000  # of a task, unless the run has a limit of its own


def write_quantised(
    run: TrainedModel, tasks: Sequence[Trained], path: Path, max_loss: float
) -> dict[str, Any]:
    """Returns each task's score before and after. With no limit on the loss, a run needs no dev rows."""
    try:
        scored = with_dev_rows(run, [task.name for task in tasks])
    except InputError as error:
        if max_loss < math.inf:
            raise InputError(
                f"{error} To quantise without scoring the result, add --max-loss inf."
            ) from error
        scored = []
    with TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        write_onnx(run, tasks, whole := Path(scratch, "fp32.onnx"))
        quantise(whole, path)
    graph, rows = Graph(run, path), run.experiment.train.eval_rows or _MOST_ROWS
    scores = {}
    for task in scored:
        before, after = (
            evaluate(logits, [task], rows)["average"] for logits in (run.logits, partial(graph.logits, task))
        )
        scores[task.name] = {"fp32": before, "int8": after}
        # An error in the labels' own unit has no points, so it may grow by so many percent.
        if (
            loss := (before - after) * (1 if task.is_scored_in_percent else 100 / (abs(before) or 1))
        ) > max_loss:
            raise InputError(
                f"In int8, task {task.name!r} scores {after:.4g} for {before:.4g}, and the limit on that "
                f"loss is {max_loss:g}. Export it without --quantize, or accept it with --max-loss "
                f"{math.ceil(loss)}."
            )
    return scores


def quantise(source: Path, target: Path) -> None:
    """Weights get 7 bits, since ONNX Runtime's products overflow on CPUs without VNNI."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    root = logging.getLogger()  # it advises there on steps that the exporter has taken already
    root.addFilter(quiet := lambda record: "onnxruntime" not in record.pathname)
    root.addHandler(stand_in := logging.NullHandler())  # or logging would set itself up for the whole process
    try:
        types = ["MatMul", "Gather"]
        quantize_dynamic(
            source, target, types, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8
        )
    finally:
        root.removeFilter(quiet)
        root.removeHandler(stand_in)


class Graph:
    """An exported graph, run as its users would: on padded batches of like lengths."""

    def __init__(self, run: TrainedModel, path: Path) -> None:
        import onnxruntime

        self._tokenizer = run.pretrained.tokenizer
        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def logits(self, task: Task, examples: Examples, head: Head) -> np.ndarray:
        """As the head would give them."""
        parts: dict[int, np.ndarray] = {}
        for sequences in plan_passes(examples.lengths.tolist(), 1, _TOKENS_AT_ONCE, pads=True)[0]:
            [outputs] = self._session.run(
                [output_of(task.name)], padded_inputs(examples, sequences, self._tokenizer)
            )
            for sequence, own in zip(sequences, outputs, strict=True):
                parts[sequence] = own[: examples.lengths[sequence]] if task.kind.per_token else own[None]
        return _in_the_heads_terms(
            np.concatenate([parts[number] for number in range(len(examples))]), task, head
        )


def _in_the_heads_terms(outputs: np.ndarray, task: Task, head: Head) -> np.ndarray:
    readout, logits = task.kind.readout(head), np.zeros((len(outputs), len(head.labels)), dtype=np.float32)
    logits[:, list(readout.names)] = (outputs - readout.shift) / readout.scale
    return logits
