"""What the kinds whose experts can be blended need besides: spans and classes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from wcacl_fast.batching.packing import Batch, pack_all
from wcacl_fast.data.examples import Examples
from wcacl_fast.inference.blend import blended
from wcacl_fast.kinds import Kind, TaskSpec, qa
from wcacl_fast.model.objectives import mean_loss


@dataclass(frozen=True)
class Experts:
    """What several models say of the same examples. A gate's `scores` are [rows, experts]."""

    logits: Sequence[np.ndarray]
    examples: Examples
    task: TaskSpec

    def blend(self, scores: Tensor, mode: str = "soft") -> np.ndarray:
        return blended(self.logits, self.examples, self.task, scores, mode).numpy()

    def loss(self, scores: Tensor) -> Tensor:
        """Gives the mean training loss of the soft blend."""
        return mean_loss(self.task.head, blended(self.logits, self.examples, self.task, scores), self._batch)

    @cached_property
    def _batch(self) -> Batch:
        return pack_all(self.examples)


class Blending(NamedTuple):
    measure: str  # the metric that is a mean over rows, and so can be resampled
    row_scores: Callable[[Kind, np.ndarray, Examples], Sequence[float]]


def _f1(kind: Kind, logits: np.ndarray, examples: Examples) -> Sequence[float]:
    return qa.question_scores(kind.predictions(logits, examples), examples)["f1"]


def _accuracy(kind: Any, logits: np.ndarray, examples: Examples) -> Sequence[float]:
    return 100.0 * kind.verdicts(logits, examples).right


BLENDINGS = {"qa": Blending("f1", _f1), "classification": Blending("accuracy", _accuracy)}
