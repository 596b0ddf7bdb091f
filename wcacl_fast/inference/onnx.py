"""An exported graph as a `Model`, run as its users would: on padded batches of like lengths."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wcacl_fast.batching.passes import plan_passes
from wcacl_fast.data.examples import Examples
from wcacl_fast.inference.model import Model
from wcacl_fast.kinds import TaskSpec

_TOKENS_A_PASS = 1024


class OnnxModel(Model):
    def __init__(self, path: Path, tokenizer: Any) -> None:
        import onnxruntime

        self._tokenizer = tokenizer
        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def logits(self, examples: Examples, task: TaskSpec) -> np.ndarray:
        parts: dict[int, np.ndarray] = {}
        for sequences in plan_passes(examples.lengths.tolist(), 1, _TOKENS_A_PASS, pads=True)[0]:
            inputs = padded_inputs(examples, sequences, self._tokenizer)
            [outputs] = self._session.run([output_of(task.name)], inputs)
            for sequence, output in zip(sequences, outputs, strict=True):
                parts[sequence] = (
                    output[: examples.lengths[sequence]] if task.kind.per_token else output[None]
                )
        return in_the_heads_terms(np.concatenate([parts[number] for number in range(len(examples))]), task)


def in_the_heads_terms(outputs: np.ndarray, task: TaskSpec) -> np.ndarray:
    """An export has only the task's labels, and its units and temperature built in. This undoes that."""
    readout, logits = task.kind.readout(), np.zeros((len(outputs), len(task.head.labels)), dtype=np.float32)
    logits[:, list(readout.names)] = (outputs - readout.shift) / readout.scale
    return logits


def output_of(task: str) -> str:
    """A task's bare name could be that of an input, or of a value inside the graph."""
    return f"{task}.logits"


def padded_inputs(examples: Examples, sequences: Sequence[int], tokenizer: Any) -> dict[str, np.ndarray]:
    """Lays these sequences out as the tokeniser would."""
    places, real = examples.padded_places(sequences)
    inputs = {
        "input_ids": np.where(real, examples.tokens[places], tokenizer.pad_token_id or 0),
        "attention_mask": real,
    }
    if "token_type_ids" in tokenizer.model_input_names:
        inputs["token_type_ids"] = examples.segments[places] * real
    return {name: rows.astype(np.int64) for name, rows in inputs.items()}
