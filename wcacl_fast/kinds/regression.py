"""One number per row."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from wcacl_fast.batching.packing import Batch
from wcacl_fast.config.tasks import ERRORS
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.kinds.base import FileLabels, Kind, Loss, Readout, Verdicts


class Regression(Kind):
    """The targets are in the head's units, and the extra `value` in the task's."""

    name = "regression"
    keys = ("label_map", "split_by", "standardise", "decimal")
    known_metrics = ("pearson", "spearman", *sorted(ERRORS))
    default_metrics = ("pearson", "spearman")
    problem_type = "regression"

    def new_head(self, known: Mapping[str, Head], labels: Sequence[str], train: Examples) -> Head:
        """A user's numbers are standardised, so that their unit does not decide the size of the loss."""
        if self.own_head in known:  # its weights were learnt in its units
            return known[self.own_head]
        config = self.config
        names = tuple(labels) if config.preset else (str(config.label),)
        standardises = not config.preset if config.standardise is None else config.standardise
        if not standardises:
            return Head(self.own_head, self.name, names)
        values = np.polyval(self._line(), train.extras["value"])
        deviation = float(values.std()) if np.ptp(values) else 1.0
        return Head(self.own_head, self.name, names, float(values.mean()), deviation)

    def _line(self) -> tuple[float, float]:
        """The slope and the intercept that take the task's numbers to the head's."""
        try:
            points = (self.config.label_map or {"0": "0", "1": "1"}).items()
            (x0, y0), (x1, y1) = ((float(x), float(y)) for x, y in points)
            if (slope := (y1 - y0) / (x1 - x0)) and np.isfinite(slope):
                return slope, y0 - slope * x0
        except (ValueError, ZeroDivisionError):
            pass
        raise self.refusal(
            "a regression's `label_map` takes two different numbers of the task to two of the head. "
            "Write it like { 1 = 0, 5 = 5 }."
        )

    def aligned(self, examples: Examples, labels: FileLabels, head: Head) -> Examples:
        outputs = (np.polyval(self._line(), examples.extras["value"]) - head.mean) / head.deviation
        return replace(examples, targets=outputs[:, None].astype(np.float32))

    def readout(self, head: Head) -> Readout:
        slope, intercept = self._line()
        return Readout({0: head.labels[0]}, head.deviation / slope, (head.mean - intercept) / slope)

    def _values(self, logits: np.ndarray, head: Head) -> np.ndarray:
        readout = self.readout(head)
        return readout.scale * logits[:, 0].astype(np.float64) + readout.shift

    def losses(self, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        return (logits[:, 0] - targets[:, 0]).square()

    def losses_by(self, loss: Loss, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        return loss(logits[:, 0], targets[:, 0])

    def truths(self, examples: Examples, head: Head) -> list[Any]:
        return examples.extras["value"].tolist()

    def verdicts(self, logits: np.ndarray, examples: Examples, head: Head) -> Verdicts:
        values = self._values(logits, head)
        return Verdicts(values.tolist(), values == examples.extras["value"], np.full(len(values), np.nan))

    def prior_loss(self, examples: Examples, head: Head) -> float:
        return float(examples.targets.var(dtype=np.float64))

    def ideal_logits(self, examples: Examples, head: Head) -> np.ndarray:
        return examples.targets

    def predictions(self, logits: np.ndarray, examples: Examples, head: Head) -> list[dict[str, Any]]:
        return [{"prediction": value} for value in self._values(logits, head).tolist()]

    def metrics(
        self, logits: np.ndarray, examples: Examples, head: Head, names: Sequence[str]
    ) -> dict[str, float]:
        from scipy.stats import pearsonr, spearmanr

        gold, predicted = examples.extras["value"], self._values(logits, head)
        values = {"mae": np.abs(predicted - gold).mean(), "rmse": np.square(predicted - gold).mean() ** 0.5}
        is_defined = np.isfinite(predicted).all() and np.ptp(gold) > 0 and np.ptp(predicted) > 0
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # about nearly constant input
            for name, formula in {"pearson": pearsonr, "spearman": spearmanr}.items():
                values[name] = 100 * formula(gold, predicted).statistic if is_defined else 0.0
        return {name: float(values[name]) for name in names}
