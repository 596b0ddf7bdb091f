"""A batch on which to compare an export with its run."""

import numpy as np
import torch

from wcacl_fast.inference.onnx import padded_inputs
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.model.precision import examples_of
from wcacl_fast.workflows.finished_run import FinishedRun

_PAIRS = [("Which way is the old harbour?", "Go left at the mill, 20 yards on."), ("Yes", "No"), ("a b", "c")]
_TOLERANCE = 1e-3  # of a logit


class Probe:
    """Pairs of texts of unequal lengths, so that padding and token types both matter."""

    def __init__(self, run: FinishedRun) -> None:
        self._run, self.examples = run, examples_of(_PAIRS, run.sequencer, run.base.encoder.max_length)
        inputs = padded_inputs(self.examples, range(len(_PAIRS)), run.base.tokenizer)
        self.inputs = {name: torch.from_numpy(rows) for name, rows in inputs.items()}

    def agrees(self, task: TaskSpec, logits: np.ndarray) -> bool:
        """Says whether an export's logits for the `examples`, in the head's terms, are the run's."""
        readout = task.kind.readout()
        labels, expected = list(readout.names), self._run.model.logits(self.examples, task)
        rounding = 1e-5 * abs(readout.shift / readout.scale)  # of an output in the task's units
        return np.allclose(logits[:, labels], expected[:, labels], rtol=1e-5, atol=_TOLERANCE + rounding)
