"""What scoring, calibration and answers ask of a network, a blend and an ONNX session alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.kinds import TaskSpec

Answer = dict[str, Any]


class Model(ABC):
    """A task's `TaskSpec` says how its rows become examples, and how its logits become answers."""

    has_features: ClassVar[bool] = False

    @abstractmethod
    def logits(self, examples: Examples, task: TaskSpec) -> np.ndarray:
        """Gives float32 [sequences, the head's labels], or [tokens, labels] for a head on every token."""

    def features(self, examples: Examples, task: TaskSpec) -> np.ndarray:
        """Gives [sequences, width]: what a head on single texts reads, if the model `has_features`."""
        raise NotImplementedError

    def answers(self, chunks: Sequence[Examples], tasks: Sequence[TaskSpec]) -> list[list[Answer]]:
        """Answers the same rows for several tasks. Each chunk is one task's reading of them."""
        pairs = zip(chunks, tasks, strict=True)
        return [task.answers(self.logits(chunk, task), chunk) for chunk, task in pairs]
