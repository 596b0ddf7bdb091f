"""What a kind of task provides, once its rows are examples."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.data.presets import preset_of
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.readers.base import Reader

if TYPE_CHECKING:
    from wcacl_fast.config import TaskConfig

# By label: how often it was predicted rightly, predicted at all, and in the gold labels.
Tallies = dict[str, np.ndarray]
Rated = tuple[list[dict[str, Any]], np.ndarray]  # each row's answer, and its confidence


class FileLabels(NamedTuple):
    """A file's labels, in the order in which its examples number them."""

    file: str
    places: Mapping[str, str]  # label -> where it first stands, such as "line 7"


class Readout(NamedTuple):
    """From a head's outputs to a task's own: those that it names, times `scale`, plus `shift`."""

    names: dict[int, str]
    scale: float = 1.0
    shift: float = 0.0
    positive: str | None = None  # the label to rank by


class Verdicts(NamedTuple):
    """What a model answers for each row, whether that is right, and how sure the model is."""

    answers: Sequence[Any]  # in the form of `Kind.truths`
    right: np.ndarray
    confidences: np.ndarray  # the model's probability that the whole answer is right; NaN if it has none


@dataclass(frozen=True, eq=False)
class Kind(ABC):
    """Decodes one head's logits into one task's label names and units.

    Logits are float32, of the head's width: [N, width], or [total tokens, width] if `per_token`. Whatever
    scores logits takes their `gist` too.
    """

    config: TaskConfig
    head: Head
    calibration: Calibration = field(default_factory=Calibration)
    top: int | None = None  # answers give the probabilities of only so many classes, the likeliest

    name: ClassVar[str]
    head_kind: ClassVar[str]  # the objective that trains it. Kinds that have the same can share a head
    reader: ClassVar[type[Reader]]
    per_token: ClassVar[bool] = False  # whether the head reads every token, or only the first
    lists_classes: ClassVar[bool] = False  # whether `top` applies to its answers
    has_close_calls: ClassVar[bool] = False  # whether an answer is many decisions, so that one is often close
    default_max_length: ClassVar[int] = 512
    keys: ClassVar[tuple[str, ...]] = ()  # of a task's settings, those that not every kind has
    known_metrics: ClassVar[tuple[str, ...]]
    default_metrics: ClassVar[tuple[str, ...]]  # reported
    scored_metrics: ClassVar[tuple[str, ...]] = ()  # averaged into the score, if not all that are reported
    least_rows_to_calibrate: ClassVar[int] = 50
    # What `transformers` loads an export as, and what that model's configuration calls the task.
    stock_class: ClassVar[str] = "AutoModelForSequenceClassification"
    problem_type: ClassVar[str | None] = None

    @classmethod
    def default_head(cls, config: TaskConfig) -> str:
        return config.name

    @classmethod
    @abstractmethod
    def new_head(
        cls, config: TaskConfig, known: Mapping[str, Head], labels: Sequence[str], train: Examples
    ) -> Head:
        """The task's own head, given those that the model has and the labels of the training file."""

    def calibrated(self, calibration: Calibration) -> Self:
        return replace(self, calibration=calibration)

    @property
    def usual_metrics(self) -> Sequence[str]:
        """The metrics that are always reported."""
        return preset.metrics if (preset := preset_of(self.config)) else self.default_metrics

    @property
    def scored(self) -> Sequence[str]:
        """The metrics whose mean is the task's score."""
        return self.config.metric or self.scored_metrics or self.usual_metrics

    def refusal(self, message: str) -> InputError:
        return refusal(self.config, message)

    def doubts(self) -> Iterator[str]:
        """What is allowed in its labels, but probably a mistake."""
        return iter(())

    def check(self) -> None:
        """Refuses a head that does not fit the task."""
        if self.head.kind != self.head_kind:
            raise InputError(
                f"task {self.config.name!r} is of kind {self.name!r}, but the saved head {self.head.name!r} "
                f"is of kind {self.head.kind!r}. Give the task another name or `head`, or that kind."
            )

    def aligned(self, examples: Examples, labels: FileLabels) -> Examples:
        """A reader's examples, with targets in the head's terms."""
        return examples

    def weighted(self, train: Examples) -> Examples:
        """Aligned examples with the task's `class_weights` in their targets."""
        return train

    def label_counts(self, examples: Examples) -> dict[str, int]:
        return {}

    @abstractmethod
    def prior_loss(self, examples: Examples) -> float:
        """The loss of the best prediction that ignores the text."""

    @abstractmethod
    def predictions(self, logits: np.ndarray, examples: Examples) -> list[dict[str, Any]]:
        """Each row's answer, as JSON data."""

    def rated_predictions(self, logits: np.ndarray, examples: Examples) -> Rated:
        """Gives `predictions` and `confidences`. A kind may find both in one go."""
        return self.predictions(logits, examples), self.confidences(logits, examples)

    def masked(self, logits: np.ndarray) -> np.ndarray:
        """The logits at the task's temperature, and with -inf for what it has no label for.

        It may return `logits` itself, so do not write to the result.
        """
        temperature = self.calibration.temperature
        return logits if temperature == 1 else logits / np.float32(temperature)

    def gist(self, logits: np.ndarray) -> np.ndarray:
        """All that scoring needs of the logits, row for row. With many classes it is far smaller."""
        return logits

    def gist_of_rows(self, logits: np.ndarray, examples: Examples) -> np.ndarray:
        """The `gist` of these examples' logits, which may be smaller still since their rows are known."""
        return self.gist(logits)

    def decided_by(self, other: Calibration, logits: np.ndarray, examples: Examples) -> np.ndarray:
        """Gives what this kind scores as it would score the logits under the other's thresholds."""
        return self.calibrated(other).gist_of_rows(logits, examples)

    @property
    def chance(self) -> float:
        """The lowest probability that the likeliest answer can have."""
        return 0.0

    @abstractmethod
    def truths(self, examples: Examples) -> list[Any]:
        """Each row's label, as JSON data."""

    @abstractmethod
    def verdicts(self, logits: np.ndarray, examples: Examples) -> Verdicts: ...

    def confidences(self, logits: np.ndarray, examples: Examples) -> np.ndarray:
        """The confidences of `verdicts`, before any map. Rows need no labels for them."""
        raise NotImplementedError  # numbers have none

    def close_calls(self, logits: np.ndarray, examples: Examples, margin: float) -> np.ndarray:
        """Says of each row whether its answer would change if the logits that chose it fell by `margin`."""
        raise NotImplementedError

    def fitted(self, logits: np.ndarray, examples: Examples) -> tuple[Calibration, list[str]]:
        """Its calibration with thresholds that suit these rows, and the labels that have too few for one."""
        return self.calibration, []

    def ideal_logits(self, examples: Examples) -> np.ndarray | None:
        """[N, width] that would answer every row rightly, for baselines to fit. None if there are none."""
        return None

    def only_answer(self, logits: np.ndarray) -> str | None:
        """The class that every row gets, if they all get the same."""
        return None

    def readout(self) -> Readout:
        """What an exported model has to do to the head, so that it needs no decoding of ours."""
        return Readout(dict(enumerate(self.head.labels)), 1 / self.calibration.temperature)

    @abstractmethod
    def metrics(self, logits: np.ndarray, examples: Examples, names: Sequence[str]) -> dict[str, float]:
        """The values of these metrics, on a scale that ends at 100, but for ERRORS."""

    def tallies(self, logits: np.ndarray, examples: Examples) -> Tallies:
        """What the scores per class are made of."""
        return {}


def refusal(config: TaskConfig, message: str) -> InputError:
    return InputError(f"task {config.name!r}: {message}")
