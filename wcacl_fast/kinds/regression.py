"""One number per row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.kinds.base import FileLabels, Kind, Readout, Verdicts, refusal
from wcacl_fast.kinds.readers.regression import RegressionReader
from wcacl_fast.terms import ERRORS

if TYPE_CHECKING:
    from wcacl_fast.config import TaskConfig


class Regression(Kind):
    """The targets are in the head's units, and the extra `value` in the task's."""

    name = head_kind = "regression"
    reader = RegressionReader
    keys = ("label_map", "standardise", "decimal", "unit")
    known_metrics = ("pearson", "spearman", *sorted(ERRORS))
    default_metrics = ("pearson", "spearman")
    problem_type = "regression"

    @classmethod
    def new_head(
        cls, config: TaskConfig, known: Mapping[str, Head], labels: Sequence[str], train: Examples
    ) -> Head:
        """A user's numbers are standardised, so that their unit does not decide the size of the loss."""
        if config.name in known:  # its weights were learnt in its units
            return known[config.name]
        head = Head(config.name, cls.name, tuple(labels) if config.preset else (str(config.label),))
        standardises = not config.preset if config.standardise is None else config.standardise
        if not standardises:
            return head
        values = np.polyval(_line(config), train.extras["value"])
        return replace(
            head, mean=float(values.mean()), deviation=float(values.std()) if np.ptp(values) else 1.0
        )

    def aligned(self, examples: Examples, labels: FileLabels) -> Examples:
        outputs = (
            np.polyval(_line(self.config), examples.extras["value"]) - self.head.mean
        ) / self.head.deviation
        return replace(examples, targets=outputs[:, None].astype(np.float32))

    def readout(self) -> Readout:
        head, (slope, intercept) = self.head, _line(self.config)
        return Readout({0: head.labels[0]}, head.deviation / slope, (head.mean - intercept) / slope)

    def _values(self, logits: np.ndarray) -> np.ndarray:
        readout = self.readout()
        return readout.scale * logits[:, 0].astype(np.float64) + readout.shift

    def truths(self, examples: Examples) -> list[Any]:
        return examples.extras["value"].tolist()

    def verdicts(self, logits: np.ndarray, examples: Examples) -> Verdicts:
        values = self._values(logits)
        return Verdicts(values.tolist(), values == examples.extras["value"], np.full(len(values), np.nan))

    def prior_loss(self, examples: Examples) -> float:
        return float(examples.targets.var(dtype=np.float64))

    def ideal_logits(self, examples: Examples) -> np.ndarray:
        return examples.targets

    def predictions(self, logits: np.ndarray, examples: Examples) -> list[dict[str, Any]]:
        return [{"prediction": value} for value in self._values(logits).tolist()]

    def metrics(self, logits: np.ndarray, examples: Examples, names: Sequence[str]) -> dict[str, float]:
        from scipy.stats import spearmanr

        gold, predicted = examples.extras["value"], self._values(logits)
        values = {"mae": np.abs(predicted - gold).mean(), "rmse": np.square(predicted - gold).mean() ** 0.5}
        is_defined = np.isfinite(predicted).all() and np.ptp(gold) > 0 and np.ptp(predicted) > 0
        values["pearson"] = 100 * np.corrcoef(gold, predicted)[0, 1] if is_defined else 0.0
        values["spearman"] = 100 * spearmanr(gold, predicted).statistic if is_defined else 0.0
        return {name: float(values[name]) for name in names}


def _line(config: TaskConfig) -> tuple[float, float]:
    """The slope and the intercept that take the task's numbers to the head's."""
    try:
        points = (config.label_map or {"0": "0", "1": "1"}).items()
        (x0, y0), (x1, y1) = ((float(x), float(y)) for x, y in points)
        if (slope := (y1 - y0) / (x1 - x0)) and np.isfinite(slope):
            return slope, y0 - slope * x0
    except (ValueError, ZeroDivisionError):
        pass
    raise refusal(
        config,
        "a regression's `label_map` takes two different numbers of the task to two of the head. "
        "Write it like { 1 = 0, 5 = 5 }.",
    )
