"""A batch on which to compare an export with its run."""

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.data.splits import Collector
from wcacl_fast.data.tokeniser import Tokeniser
from wcacl_fast.tasks import Trained
from wcacl_fast.workflows.trained_model import TrainedModel

_PAIRS = [("Which way is the old harbour?", "Go left at the mill, 20 yards on."), ("Yes", "No"), ("a b", "c")]
_TOLERANCE = 1e-3  # of a logit


class Probe:
    """Pairs of texts of unequal lengths, so that padding and token types both matter."""

    def __init__(self, run: TrainedModel) -> None:
        tokenizer, collector = run.pretrained.tokenizer, Collector()
        for sequence in Tokeniser.of(tokenizer).encode(_PAIRS, run.pretrained.encoder.max_length):
            collector.add(sequence)
        self._run, self._examples = run, collector.examples(np.zeros((len(_PAIRS), 1)))
        lengths = self._examples.lengths
        self._real = np.arange(lengths.max()) < lengths[:, None]
        self.inputs = {
            "input_ids": self._padded(self._examples.tokens, tokenizer.pad_token_id or 0),
            "attention_mask": self._padded(1, 0),
        }
        if "token_type_ids" in tokenizer.model_input_names:
            self.inputs["token_type_ids"] = self._padded(self._examples.segments, 0)

    def agrees(self, task: Trained, logits: np.ndarray) -> bool:
        """Whether these, an export's for `inputs`, are the run's."""
        readout = task.kind.readout(task.head)
        ours = self._run.logits(self._examples, task.head)[:, list(readout.names)].astype(np.float64)
        theirs = logits[self._real] if task.kind.per_token else logits
        expected = readout.scale * ours + readout.shift
        return np.allclose(theirs, expected, rtol=1e-5, atol=_TOLERANCE * abs(readout.scale))

    def _padded(self, values: np.ndarray | int, fill: int) -> Tensor:
        grid = np.full(self._real.shape, fill, dtype=np.int64)
        grid[self._real] = values
        return torch.from_numpy(grid)
