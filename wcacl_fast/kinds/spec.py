"""The one description of a task, which is all that it takes to read its rows and decode its logits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.data.sources import Source
from wcacl_fast.kinds.base import Kind
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.readers.base import Reader
from wcacl_fast.kinds.settings import KINDS, reading_head

if TYPE_CHECKING:
    from wcacl_fast.config import TaskConfig


@dataclass(frozen=True, eq=False)
class TaskSpec:
    config: TaskConfig  # with its kind, max_length and dropout filled in, and any head that it borrows
    head: Head
    calibration: Calibration = field(default_factory=Calibration)
    fingerprint: str = ""  # of its tokenised rows, wherever their files lie
    held_out: np.ndarray | None = None  # the keys of the dev rows in its training file, if keys tell them
    replayed: tuple[TaskConfig, ...] = ()  # each names a file of an earlier run, which it trains on too
    top: int | None = None  # as in `Kind`

    @classmethod
    def of(cls, config: TaskConfig, head: Head, **fields: Any) -> Self:
        """Fills in the settings as they were written, and refuses a head that does not fit them."""
        spec = cls(reading_head(config, head), head, **fields)
        spec.kind.check()
        return spec

    @property
    def name(self) -> str:
        return self.config.name

    @cached_property
    def kind(self) -> Kind:
        return KINDS[self.config.kind](self.config, self.head, self.calibration, self.top)

    @cached_property
    def reader(self) -> Reader:
        return self.kind.reader(self.config)

    def stream(self, source: Source, tokenizer: Any) -> Iterator[Examples]:
        """Reads every row, in chunks and in order. The rows need no labels."""
        return self.reader.stream(source, Sequencer.of(tokenizer))

    def close_calls(self, logits: np.ndarray, examples: Examples, margin: float) -> np.ndarray:
        """Says of each row whether an error of `margin` in its logits could change its answer, or `sure`."""
        is_close = self.kind.close_calls(logits, examples, margin)
        if (least := self.calibration.least_confidence) is not None:
            # Such an error changes the logarithm of a confidence by at most about that share of itself.
            bar, confidences = self.calibration.unmapped(least), self.kind.confidences(logits, examples)
            is_close |= (bar ** (1 + margin) < confidences) & (confidences < bar ** max(1 - margin, 0))
        return is_close

    def answers(
        self, logits: np.ndarray, examples: Examples, distances: np.ndarray | None = None
    ) -> list[dict[str, Any]]:
        """Decodes each row. A task that is calibrated for a precision also says whether it is sure."""
        if self.calibration.least_confidence is None:
            return self.kind.predictions(logits, examples)
        answers, confidences = self.kind.rated_predictions(logits, examples)
        sure = self.calibration.is_sure(confidences := self.calibration.mapped(confidences), distances)
        for answer, confidence, is_sure in zip(answers, confidences.tolist(), sure.tolist(), strict=True):
            answer["confidence"], answer["sure"] = confidence, is_sure
        return answers
