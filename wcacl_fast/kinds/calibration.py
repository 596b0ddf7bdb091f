"""What turns a head's logits into probabilities and decisions that can be trusted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import numpy as np

NEVER_SURE = 2.0  # a least confidence that no answer reaches


@dataclass(frozen=True)
class Calibration:
    """The default changes nothing."""

    temperature: float = 1.0  # divides the logits
    thresholds: Mapping[str, float] = field(default_factory=dict)  # above this probability, a label is given
    no_answer_threshold: float = 0.0  # by how much "no answer" has to outscore the best span
    # Rising points [confidence at the temperature, share of right answers], joined by straight lines.
    confidence_map: Sequence[Sequence[float]] = field(default_factory=list)
    least_confidence: float | None = None  # after the map. Below it, an answer is marked as not sure
    centres: str = ""  # of the training classes, as `Centres.as_text` gives them
    most_distance: float | None = None  # from those. Beyond it, a row is unfamiliar, and not sure either
    # For scoring the rows that chose the thresholds: each fold's `rows`, as hashes, with the `thresholds`
    # and the `no_answer_threshold` that the other folds chose.
    folds: Sequence[Mapping[str, Any]] = field(default_factory=list)

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        return cls(**{key.name: entry[key.name] for key in fields(cls) if key.name in entry})

    @property
    def decisions(self) -> dict[str, Any]:
        """The fields that change which answer is given."""
        return {"thresholds": dict(self.thresholds), "no_answer_threshold": self.no_answer_threshold}

    @property
    def has_thresholds(self) -> bool:
        return any(self.decisions.values())

    def is_sure(self, confidences: np.ndarray, distances: np.ndarray | None) -> np.ndarray:
        """Takes mapped confidences, and the same rows' distances if it has a limit on those."""
        assert self.least_confidence is not None and (distances is None) == (self.most_distance is None)
        is_confident = confidences.astype(np.float64, copy=False) >= self.least_confidence
        return is_confident if distances is None else is_confident & (distances <= self.most_distance)

    def mapped(self, confidences: np.ndarray) -> np.ndarray:
        return np.interp(confidences, *self._points) if self.confidence_map else confidences

    def unmapped(self, confidence: float) -> float:
        """Finds the confidence at the temperature that the map takes to this one."""
        if not self.confidence_map:
            return confidence
        tempered, shares = self._points
        return float(np.interp(confidence, shares, tempered, right=confidence))

    @cached_property
    def _points(self) -> tuple[np.ndarray, np.ndarray]:
        tempered, shares = np.transpose(self.confidence_map).copy()
        return tempered, shares
