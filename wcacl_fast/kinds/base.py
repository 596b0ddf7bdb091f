"""What a kind of task provides, once its rows are examples."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast.batching.packing import Batch
from wcacl_fast.config import TaskConfig
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.calibration import Calibration

# By label: how often it was predicted rightly, predicted at all, and in the gold labels.
Tallies = dict[str, np.ndarray]
Loss = Callable[[Tensor, Tensor], Tensor]  # a user's: outputs and targets -> a loss for each row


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
    """For each row."""

    answers: Sequence[Any]  # in the form of `Kind.truths`
    right: np.ndarray
    confidences: np.ndarray  # the model's probability that the whole answer is right; NaN if it has none


class Kind(ABC):
    """NumPy logits are float32, of the head's width: [N, width], or [total tokens, width] if `per_token`.

    An instance answers in the label names and units of its task. One without a task uses the head's.
    Whatever scores logits takes their `gist` too.
    """

    name: ClassVar[str]
    per_token: ClassVar[bool] = False  # whether the head reads every token, or only the first
    targets: ClassVar[int] = 1  # the columns of `Batch.targets` that the loss needs
    default_max_length: ClassVar[int] = 512
    keys: ClassVar[tuple[str, ...]] = ()  # of a task's settings, those that not every kind has
    known_metrics: ClassVar[tuple[str, ...]]
    default_metrics: ClassVar[tuple[str, ...]]  # reported
    scored_metrics: ClassVar[tuple[str, ...]] = ()  # averaged into the score, if not all that are reported
    stock_class: ClassVar[str] = (
        "AutoModelForSequenceClassification"  # what `transformers` loads an export as
    )
    problem_type: ClassVar[str | None] = None  # in that model's configuration

    def __init__(self, config: TaskConfig | None = None, usual_metrics: Sequence[str] = ()) -> None:
        """`usual_metrics` are a preset's, which are reported in place of the kind's."""
        self.config = config or TaskConfig.model_construct(name=self.name)
        self.calibration = Calibration()
        self.usual_metrics = tuple(usual_metrics) or self.default_metrics

    def calibrated(self, calibration: Calibration) -> Self:
        kind = copy.copy(self)
        kind.calibration = calibration
        return kind

    @property
    def head_kind(self) -> str:
        """The kind whose `losses` trains this one."""
        return self.name

    @property
    def own_head(self) -> str:
        """The name of the head that the task gets unless it borrows one."""
        return self.config.name

    @property
    def scored(self) -> Sequence[str]:
        """The metrics whose mean is the task's score."""
        return self.config.metric or self.scored_metrics or self.usual_metrics

    def refusal(self, message: str) -> InputError:
        return InputError(f"task {self.config.name!r}: {message}")

    @abstractmethod
    def new_head(self, known: Mapping[str, Head], labels: Sequence[str], train: Examples) -> Head:
        """The task's own head, given those that the model has and the labels of the training file."""

    def doubts(self, head: Head) -> Iterator[str]:
        """What is allowed in its labels, but probably a mistake."""
        return iter(())

    def check(self, head: Head) -> None:
        """Refuses a head that does not fit the task."""
        if head.kind != self.head_kind:
            raise InputError(
                f"task {self.config.name!r} is of kind {self.name!r}, but the saved head {head.name!r} "
                f"is of kind {head.kind!r}. Give the task another name or `head`, or that kind."
            )

    def aligned(self, examples: Examples, labels: FileLabels, head: Head) -> Examples:
        """A reader's examples, with targets in the head's terms."""
        return examples

    def weighted(self, train: Examples, head: Head) -> Examples:
        """Aligned examples with the task's `class_weights` in their targets."""
        return train

    def label_counts(self, examples: Examples, head: Head) -> dict[str, int]:
        return {}

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        """[S] from fp32 logits [S, W], or [T, W] if `per_token`, and targets [S, `targets` or more].

        Columns beyond the head's width are -inf. Sequences of other kinds are in the batch too, with zero
        targets; their results are discarded but have to be finite. Nothing here may wait for the device.
        """

    def mean_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """For a batch that holds this kind alone."""
        targets = F.pad(batch.targets, (0, max(self.targets - batch.shape.targets, 0)))
        return self.losses(logits, targets, batch).mean()

    def losses_by(self, loss: Loss, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        """`losses` with a user's function. The logits have just the head's width."""
        raise InputError(
            f"losses: the kind {self.name!r} takes no other loss than its own. Leave the task out."
        )

    @abstractmethod
    def prior_loss(self, examples: Examples, head: Head) -> float:
        """The loss of the best prediction that ignores the text."""

    @abstractmethod
    def predictions(self, logits: np.ndarray, examples: Examples, head: Head) -> list[dict[str, Any]]:
        """One per row, as JSON data."""

    def masked(self, logits: np.ndarray, head: Head) -> np.ndarray:
        """As they are decoded: at its temperature, and with -inf for what the task has no label for."""
        return logits / np.float32(self.calibration.temperature)

    def gist(self, logits: np.ndarray, head: Head) -> np.ndarray:
        """All that scoring needs of the logits, row for row. With many classes it is far smaller."""
        return logits

    @abstractmethod
    def truths(self, examples: Examples, head: Head) -> list[Any]:
        """Each row's label, as JSON data."""

    @abstractmethod
    def verdicts(self, logits: np.ndarray, examples: Examples, head: Head) -> Verdicts: ...

    def confidences(self, logits: np.ndarray, examples: Examples, head: Head) -> np.ndarray:
        """Those of `verdicts`, for which rows need no labels."""
        return self.gist(logits, head)["confidence"]

    def fitted(self, logits: np.ndarray, examples: Examples, head: Head) -> tuple[Calibration, list[str]]:
        """Its calibration with thresholds that suit these rows, and the labels that have too few for one."""
        return self.calibration, []

    def ideal_logits(self, examples: Examples, head: Head) -> np.ndarray | None:
        """[N, width] that would answer every row rightly, for baselines to fit. None if there are none."""
        return None

    def only_answer(self, logits: np.ndarray, head: Head) -> str | None:
        """The class that every row gets, if they all get the same."""
        return None

    def readout(self, head: Head) -> Readout:
        """What an exported model has to do to the head, so that it needs no decoding of ours."""
        return Readout(dict(enumerate(head.labels)), 1 / self.calibration.temperature)

    @abstractmethod
    def metrics(
        self, logits: np.ndarray, examples: Examples, head: Head, names: Sequence[str]
    ) -> dict[str, float]:
        """On a scale that ends at 100, but for ERRORS."""

    def tallies(self, logits: np.ndarray, examples: Examples, head: Head) -> Tallies:
        """What the scores per class are made of."""
        return {}
