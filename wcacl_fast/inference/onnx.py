"""An exported graph as a `Model`, run on padded batches of like lengths."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from wcacl_fast.batching.passes import padded_passes
from wcacl_fast.data.examples import Examples
from wcacl_fast.errors import InputError
from wcacl_fast.inference.model import Answer, Model
from wcacl_fast.kinds import TaskSpec

PRECISE = "precise"  # the input that switches an int8 graph to its slower branch, if it has one
MARGINS = "margins"  # in such a graph's metadata, by task: the lead in logits below which a call is close

_TOKENS_A_PASS = 512
_PADDING_FOR_A_THREAD = 4  # tokens that it computes in the time that starting a pass takes
_ERRORS_ONLY = 3


class OnnxModel(Model):
    """Its logits are the graph's: of a task's own labels, in its units and at its temperature."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        import onnxruntime
        from onnxruntime.capi import onnxruntime_pybind11_state as failures

        if not path.is_file():
            raise InputError(f"{path} is no file. Give one that `wcacl export --format onnx` wrote.")
        options = onnxruntime.SessionOptions()
        # Left to itself, it would take every core of the machine, also those that the process is denied.
        options.intra_op_num_threads = threads or len(os.sched_getaffinity(0))
        self._most_padding = _PADDING_FOR_A_THREAD * options.intra_op_num_threads
        options.log_severity_level = _ERRORS_ONLY
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except (
            failures.InvalidProtobuf,
            failures.InvalidGraph,
            failures.InvalidArgument,
            failures.Fail,
        ) as error:
            raise InputError(
                f"{path} cannot be opened ({error}). Copy or export it again, or upgrade ONNX Runtime."
            ) from error
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.takes_types = any(given.name == "token_type_ids" for given in self._session.get_inputs())
        self._margins: dict[str, float] = json.loads(self.metadata.get(MARGINS, "{}"))

    def logits(self, examples: Examples, task: TaskSpec) -> np.ndarray:
        [logits] = self._outputs(examples, outputs_of(task)[:1])
        self._settle({task: logits}, examples)
        return logits

    def answers(self, chunks: Sequence[Examples], tasks: Sequence[TaskSpec]) -> list[list[Answer]]:
        """Tasks that have the same chunk share its passes."""
        found = {}
        for chunk in dict.fromkeys(chunks):
            readers = {
                task: outputs_of(task) for task, its in zip(tasks, chunks, strict=True) if its is chunk
            }
            outputs = iter(self._outputs(chunk, [name for names in readers.values() for name in names]))
            logits, distances = {}, {}
            for task, names in readers.items():
                logits[task], distances[task] = next(outputs), next(outputs) if names[1:] else None
            self._settle(logits, chunk)
            for task in readers:
                found[task] = task.answers(logits[task], chunk, distances[task])
        return [found[task] for task in tasks]

    def run(
        self, names: list[str], examples: Examples, sequences: Sequence[int], precise: bool = False
    ) -> list[np.ndarray]:
        """Gives the graph's outputs of these names, for one padded batch."""
        inputs = padded_inputs(examples, sequences, self.takes_types)
        return self._session.run(names, inputs | {PRECISE: np.array(True)} if precise else inputs)

    def _settle(self, logits: Mapping[TaskSpec, np.ndarray], examples: Examples) -> None:
        """Overwrites, with precise logits, the rows whose answers rounding to 8 bits may have changed.

        A task takes only its own close rows, so that its answers do not depend on the other tasks.
        """
        close = {}
        for task, values in logits.items():
            margin = self._margins.get(task.name)
            if margin and (is_close := task.close_calls(values, examples, margin)).any():
                close[task] = is_close
        if not close:
            return
        is_asked = np.any(list(close.values()), axis=0)
        names = [outputs_of(task)[0] for task in close]
        outputs = self._outputs(examples.take_rows(np.flatnonzero(is_asked)), names, precise=True)
        for (task, is_close), precise in zip(close.items(), outputs, strict=True):
            rows = examples.rows.repeat(examples.lengths) if task.kind.per_token else examples.rows
            logits[task][is_close[rows]] = precise[is_close[rows][is_asked[rows]]]

    def _outputs(self, examples: Examples, names: list[str], precise: bool = False) -> list[np.ndarray]:
        """Each has a row for each sequence, or for each token."""
        if len(examples) == 1:
            outputs = self.run(names, examples, [0], precise)
            return [output[0] if output.ndim == 3 else output for output in outputs]
        lengths, parts = examples.lengths.tolist(), [[np.empty(0)] * len(examples) for _ in names]
        for sequences in padded_passes(lengths, _TOKENS_A_PASS, self._most_padding):
            outputs = self.run(names, examples, sequences, precise)
            for rows, output in zip(parts, outputs, strict=True):
                for sequence, row in zip(sequences, output, strict=True):
                    rows[sequence] = row[: lengths[sequence]] if output.ndim == 3 else row[None]
        return list(map(np.concatenate, parts))


def outputs_of(task: TaskSpec) -> list[str]:
    """Names its logits and any distances. A task's bare name could be that of a value inside the graph."""
    parts = ["logits"] if task.calibration.most_distance is None else ["logits", "distance"]
    return [f"{task.name}.{part}" for part in parts]


def padded_inputs(examples: Examples, sequences: Sequence[int], typed: bool) -> dict[str, np.ndarray]:
    """Lays these sequences out as a tokeniser would. The mask hides which token pads."""
    if len(examples) == 1:
        ids, types = examples.tokens[None], examples.segments[None]
        real = np.ones(ids.shape, np.int64)
    else:
        places, real = examples.padded_places(sequences)
        ids, types = examples.tokens[places] * real, examples.segments[places] * real
    inputs = {"input_ids": ids.astype(np.int64), "attention_mask": real.astype(np.int64, copy=False)}
    return inputs | {"token_type_ids": types.astype(np.int64)} if typed else inputs
