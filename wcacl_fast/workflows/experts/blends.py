"""What the kinds whose experts can be blended need besides: spans and classes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.batching.packing import Batch, pack_all
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.kinds import KINDS, Kind, qa
from wcacl_fast.kinds.spans import Spans
from wcacl_fast.model.objectives import mean_loss
from wcacl_fast.ops import blend_logits, blend_spans

Predictions = list[dict[str, Any]]


@dataclass(frozen=True)
class Experts:
    """What several models say of the same examples."""

    logits: Sequence[np.ndarray]  # one per expert, as `Kind.predictions` takes them
    examples: Examples
    head: Head

    def blend(self, gate: Tensor, mode: str = "soft") -> np.ndarray:
        """`gate` is [rows, experts]: one set of scores serves all windows of a question."""
        return self._blended(gate, mode).numpy()

    def loss(self, gate: Tensor) -> Tensor:
        """The mean training loss of the soft blend."""
        return mean_loss(self.head, self._blended(gate, "soft"), self.batch)

    @cached_property
    def batch(self) -> Batch:
        return pack_all(self.examples)

    def _blended(self, gate: Tensor, mode: str) -> Tensor:
        rows = self.examples.rows
        owners = np.repeat(rows, self.examples.lengths) if KINDS[self.head.kind].per_token else rows
        return blend_logits(gate[torch.tensor(owners)], torch.from_numpy(np.stack(self.logits)), mode)


class Blending(NamedTuple):
    predictions: Callable[[Kind, Experts, Tensor, str], Predictions]
    measure: str  # the metric that is a mean over rows, and so can be resampled
    row_scores: Callable[[Kind, np.ndarray, Examples], Sequence[float]]


def _spans(kind: Any, experts: Experts, gate: Tensor, mode: str) -> Predictions:
    examples, gate = experts.examples, gate[torch.tensor(experts.examples.rows)]
    positions = np.arange(examples.lengths.max())
    padded = np.zeros((len(experts.logits), len(examples), len(positions), 2), dtype=np.float32)
    padded[:, positions < examples.lengths[:, None]] = experts.logits
    start, end = torch.from_numpy(padded).unbind(dim=3)
    opening, closing = (examples.extras[key][:, None] for key in ("context_start", "context_end"))
    in_passage = torch.from_numpy((opening <= positions) & (positions < closing))
    spans = blend_spans(gate, start, end, in_passage, mode, kind.longest_answer)
    no_answer = blend_logits(gate, start[..., :1] + end[..., :1], mode)[:, 0]
    return kind.quoted(Spans(*(part.detach().numpy() for part in (*spans, no_answer))), examples)


def _f1(kind: Kind, logits: np.ndarray, examples: Examples) -> Sequence[float]:
    return qa.question_scores(kind.predictions(logits, examples), examples)["f1"]


def _classes(kind: Kind, experts: Experts, gate: Tensor, mode: str) -> Predictions:
    return kind.predictions(experts.blend(gate, mode), experts.examples)


def _accuracy(kind: Any, logits: np.ndarray, examples: Examples) -> Sequence[float]:
    return 100.0 * kind.verdicts(logits, examples).right


BLENDINGS = {"qa": Blending(_spans, "f1", _f1), "classification": Blending(_classes, "accuracy", _accuracy)}
