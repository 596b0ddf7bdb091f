"""A batch on which to compare an export with its run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.sequencer import Collector, Sequencer
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.workflows.trained_model import TrainedModel

_PAIRS = [("Which way is the old harbour?", "Go left at the mill, 20 yards on."), ("Yes", "No"), ("a b", "c")]
_TOLERANCE = 1e-3  # of a logit


class Probe:
    """Pairs of texts of unequal lengths, so that padding and token types both matter."""

    def __init__(self, run: TrainedModel) -> None:
        tokenizer, collector = run.pretrained.tokenizer, Collector()
        for sequence in Sequencer.of(tokenizer).encode(_PAIRS, run.pretrained.encoder.max_length):
            collector.add(sequence)
        self._run, self._examples = run, collector.examples(np.zeros((len(_PAIRS), 1)))
        inputs = padded_inputs(self._examples, range(len(_PAIRS)), tokenizer)
        self.inputs, self._real = (
            {name: torch.from_numpy(rows) for name, rows in inputs.items()},
            inputs["attention_mask"] > 0,
        )

    def agrees(self, task: TaskSpec, logits: np.ndarray) -> bool:
        """Whether these, an export's for `inputs`, are the run's."""
        readout = task.kind.readout()
        ours = self._run.logits(self._examples, task.head)[:, list(readout.names)].astype(np.float64)
        theirs = logits[self._real] if task.kind.per_token else logits
        expected = readout.scale * ours + readout.shift
        return np.allclose(theirs, expected, rtol=1e-5, atol=_TOLERANCE * abs(readout.scale))


def padded_inputs(examples: Examples, sequences: Sequence[int], tokenizer: Any) -> dict[str, np.ndarray]:
    """As the tokeniser would give them."""
    lengths, starts = examples.lengths[list(sequences)], examples.offsets[list(sequences)]
    real = np.arange(lengths.max()) < lengths[:, None]
    places = (starts[:, None] + np.arange(lengths.max())) * real
    inputs = {
        "input_ids": np.where(real, examples.tokens[places], tokenizer.pad_token_id or 0),
        "attention_mask": real,
    }
    if "token_type_ids" in tokenizer.model_input_names:
        inputs["token_type_ids"] = examples.segments[places] * real
    return {name: rows.astype(np.int64) for name, rows in inputs.items()}
