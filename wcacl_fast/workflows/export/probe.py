"""A batch on which to compare an export with its run."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.data.examples import Examples
from wcacl_fast.inference.onnx import OnnxModel, padded_inputs
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.model.precision import examples_of
from wcacl_fast.serving.metadata import Metadata
from wcacl_fast.workflows.finished_run import FinishedRun

_PAIRS = [("Which way is the old harbour?", "Go left at the mill, 20 yards on."), ("Yes", "No"), ("a b", "c")]
_TOLERANCE = 1e-3  # of a logit


class AsTrained(OnnxModel):
    """An export as a stand-in for its run's network, which the run's own tasks can score."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._exported = Metadata(self.metadata, path).tasks()

    def logits(self, examples: Examples, task: TaskSpec) -> np.ndarray:
        return in_the_heads_terms(super().logits(examples, self._exported[task.name]), task)


def in_the_heads_terms(outputs: np.ndarray, task: TaskSpec) -> np.ndarray:
    """An export has only the task's labels, and its units and temperature built in. This undoes that."""
    readout, logits = task.kind.readout(), np.zeros((len(outputs), len(task.head.labels)), dtype=np.float32)
    logits[:, list(readout.names)] = (outputs - readout.shift) / readout.scale
    return logits


class Probe:
    """Pairs of texts of unequal lengths, so that padding and token types both matter."""

    def __init__(self, run: FinishedRun, tasks: Sequence[TaskSpec]) -> None:
        self._run, self._windowed = run, [task for task in tasks if task.reader.window(run.sequencer)]
        sizes = [task.reader.max_length for task in self._windowed]
        self.examples = examples_of(_PAIRS, run.sequencer, min(sizes, default=run.base.encoder.max_length))
        self.inputs = self._padded(self.examples)

    def long_rows(self, task: TaskSpec) -> Examples | None:
        """Makes texts of three windows and of one, for a task that pools them."""
        if (window := task.reader.window(self._run.sequencer)) is None:
            return None
        texts = [(_PAIRS[0][0] + " " + _PAIRS[0][1] * window.size,), _PAIRS[0][:1]]
        return examples_of(texts, self._run.sequencer, window.longest_in(3) - 1).read_in(window)

    def to_trace(self) -> dict[str, Tensor]:
        """Gives inputs of another shape than any that is checked, which then shows that no size was fixed."""
        candidates = [self.examples, *filter(None, map(self.long_rows, self._windowed))]
        longest = self._padded(max(candidates, key=lambda examples: examples.lengths.max()))
        return {name: rows[[0, 1, 0, 1], :-1] for name, rows in longest.items()}

    def _padded(self, examples: Examples) -> dict[str, Tensor]:
        typed = "token_type_ids" in self._run.base.tokenizer.model_input_names
        inputs = padded_inputs(examples, range(len(examples)), typed)
        return {name: torch.from_numpy(rows) for name, rows in inputs.items()}

    def agrees(self, task: TaskSpec, logits: np.ndarray, examples: Examples) -> bool:
        """Says whether an export's logits for these examples, in the head's terms, are the run's."""
        readout = task.kind.readout()
        labels, expected = list(readout.names), self._run.model.logits(examples, task)
        rounding = 1e-5 * abs(readout.shift / readout.scale)  # of an output in the task's units
        return np.allclose(logits[:, labels], expected[:, labels], rtol=1e-5, atol=_TOLERANCE + rounding)
