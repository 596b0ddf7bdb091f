"""What turns a head's logits into probabilities and decisions that can be trusted."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Calibration:
    """The default changes nothing."""

    temperature: float = 1.0  # divides the logits
    thresholds: Mapping[str, float] = field(default_factory=dict)  # above this probability, a label is given
    no_answer_threshold: float = 0.0  # by how much "no answer" has to outscore the best span
    least_confidence: float | None = None  # below it, an answer is marked as not sure
