"""Several experts as one `Model`: a gate weighs their logits, row by row."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.data.examples import Examples
from wcacl_fast.inference.model import Answer, Model
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.ops import blend_logits


class Blend(Model):
    """`soft` weighs the experts by the softmax of the gate's scores. `hard` asks only the likeliest."""

    def __init__(
        self, experts: Mapping[str, Callable[[], Model]], gate: Callable[[Examples], Tensor], mode: str
    ) -> None:
        """An expert is fetched when a row needs it. `gate` gives scores [rows, experts]."""
        self._experts, self._gate, self._mode = experts, gate, mode

    def logits(self, examples: Examples, task: TaskSpec) -> np.ndarray:
        return self._logits(examples, task, self._gate(examples))

    def answers(self, chunks: Sequence[Examples], tasks: Sequence[TaskSpec]) -> list[list[Answer]]:
        return [self._with_weights(chunk, task) for chunk, task in zip(chunks, tasks, strict=True)]

    def _with_weights(self, examples: Examples, task: TaskSpec) -> list[Answer]:
        scores = self._gate(examples)
        answers = task.answers(self._logits(examples, task, scores), examples)
        weights = scores.softmax(1) if self._mode == "soft" else torch.eye(scores.shape[1])[scores.argmax(1)]
        return [
            answer | {"gate": dict(zip(self._experts, row, strict=True))}
            for answer, row in zip(answers, weights.tolist(), strict=True)
        ]

    def _logits(self, examples: Examples, task: TaskSpec, scores: Tensor) -> np.ndarray:
        experts = list(self._experts.values())
        if self._mode == "soft":
            each = [expert().logits(examples, task) for expert in experts]
            return blended(each, examples, task, scores).numpy()
        chosen = scores.argmax(1).numpy()
        owners = chosen[_row_of_each_output(examples, task)]
        logits = np.zeros((len(owners), len(task.head.labels)), dtype=np.float32)
        for number in np.unique(chosen):
            its_rows = examples.take_rows(np.flatnonzero(chosen == number))
            logits[owners == number] = experts[number]().logits(its_rows, task)
        return logits


def blended(
    logits: Sequence[np.ndarray], examples: Examples, task: TaskSpec, scores: Tensor, mode: str = "soft"
) -> Tensor:
    """Takes each expert's logits. One row of `scores` serves all windows and tokens of a row."""
    rows = torch.tensor(_row_of_each_output(examples, task))
    return blend_logits(scores[rows], torch.from_numpy(np.stack(logits)), mode)


def _row_of_each_output(examples: Examples, task: TaskSpec) -> np.ndarray:
    return np.repeat(examples.rows, examples.lengths) if task.kind.per_token else examples.rows
