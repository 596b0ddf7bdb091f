"""One class per row."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.errors import suggest
from wcacl_fast.kinds.base import FileLabels, Rated, Tallies, Verdicts
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.classes import (
    RANKING_METRICS,
    ClassKind,
    class_scores,
    entropy,
    f1_scores,
    ranking_metric,
)
from wcacl_fast.kinds.logistic import sigmoid, softmax
from wcacl_fast.kinds.readers.classification import ClassificationReader, classes_of
from wcacl_fast.kinds.thresholds import MERITS, best_threshold, has_enough


class Classification(ClassKind):
    """A target is the class, then its weight less 1: an absent column is then a weight of 1."""

    name = head_kind = "classification"
    reader = ClassificationReader
    lists_classes = True
    keys: ClassVar[tuple[str, ...]] = ("label_map", "class_weights", "positive", "descriptions")
    known_metrics: ClassVar[tuple[str, ...]] = ("accuracy", "macro_f1", "f1", "matthews", *RANKING_METRICS)
    default_metrics: ClassVar[tuple[str, ...]] = ("accuracy", "macro_f1")
    problem_type = "single_label_classification"

    def check(self) -> None:
        super().check()
        if len(names := list(self.names.values())) < 2:
            raise self.refusal(
                f"every row has the label {names[0]!r}. Add rows of another class, or check that "
                f"{self.config.label!r} is the column of labels."
            )
        if self.config.positive or ("f1" in (self.config.metric or ()) and len(names) > 2):
            self.positive()

    def positive(self) -> int:
        label, outputs = self.config.positive or "1", self.outputs
        if label not in outputs:
            raise self.refusal(
                f"there is no label {label!r}. Name one as `positive`. {suggest(label, outputs)}"
            )
        return outputs[label]

    def aligned(self, examples: Examples, labels: FileLabels) -> Examples:
        outputs = self.renumbering(labels).astype(np.float32)
        return replace(examples, targets=outputs[classes_of(examples), None])

    def weighted(self, train: Examples) -> Examples:
        weights = self.row_weights(classes_of(train))
        return replace(train, targets=np.column_stack([train.targets, weights - 1]).astype(np.float32))

    def prior_loss(self, examples: Examples) -> float:
        return entropy(classes_of(examples), 1 + examples.targets[:, 1:].sum(axis=1))

    def predictions(self, logits: np.ndarray, examples: Examples) -> list[dict[str, Any]]:
        return self.rated_predictions(logits, examples)[0]

    def rated_predictions(self, logits: np.ndarray, examples: Examples) -> Rated:
        best = self._decided(tempered := softmax(self.masked(logits), axis=1))
        rows = zip(best.tolist(), self.by_name(self.used(self._mapped(tempered))), strict=True)
        answers = [{"prediction": self.names[output], "probabilities": row} for output, row in rows]
        return answers, tempered[np.arange(len(best)), best]

    def _decided(self, probabilities: np.ndarray) -> np.ndarray:
        """Only a task with two classes has a threshold, for one of them."""
        for label, threshold in self.calibration.thresholds.items():
            yes = self.outputs[label]
            other = next(number for number in self.names if number != yes)
            return np.where(probabilities[:, yes] > threshold, yes, other)
        return probabilities.argmax(axis=1)

    def _mapped(self, probabilities: np.ndarray) -> np.ndarray:
        """Gives the likeliest class its mapped confidence, and keeps the order of the classes.

        A row is mixed with certainty to raise it, and with even odds to lower it.
        """
        if not self.calibration.confidence_map:
            return probabilities
        top, possible = probabilities.max(axis=1, keepdims=True), probabilities > 0
        wanted = self.calibration.mapped(top)
        goal = np.where(wanted > top, probabilities == top, possible)
        goal = goal / np.maximum(goal.sum(axis=1, keepdims=True), 1)
        reach = goal.max(axis=1, keepdims=True) - top
        share = np.divide(wanted - top, reach, out=np.zeros_like(top), where=reach != 0).clip(0, 1)
        return probabilities + share * (goal - probabilities)

    @property
    def chance(self) -> float:
        return 1 / len(self.names)

    def condensed(self, masked: np.ndarray) -> dict[str, np.ndarray]:
        best = self._decided(probabilities := softmax(masked, axis=1))
        ranked = {"probabilities": self._mapped(probabilities)} if self.ranks_rows else {}
        return {"best": best, "confidence": probabilities[np.arange(len(best)), best], **ranked}

    def truths(self, examples: Examples) -> list[Any]:
        return list(map(self.names.get, classes_of(examples).tolist()))

    def verdicts(self, logits: np.ndarray, examples: Examples) -> Verdicts:
        gist = self.gist(logits)
        answers = list(map(self.names.get, gist["best"].tolist()))
        return Verdicts(answers, gist["best"] == classes_of(examples), gist["confidence"])

    def fitted(self, logits: np.ndarray, examples: Examples) -> tuple[Calibration, list[str]]:
        """The threshold serves the metrics that make up the task's score."""
        names, merits = self.names, [MERITS[name] for name in self.scored if name in MERITS]
        if len(names) > 2 or not merits:
            return self.calibration, []
        yes, masked = self._of_interest(list(names)), self.masked(logits)
        if not has_enough(gold := classes_of(examples) == yes):
            return self.calibration, [names[yes]]
        odds = masked[:, yes] - masked[:, sum(names) - yes]
        threshold = best_threshold(
            odds, gold, lambda *counts: np.mean([merit(*counts) for merit in merits], axis=0)
        )
        thresholds = {names[yes]: float(sigmoid(threshold))} if threshold else {}
        return replace(self.calibration, thresholds=thresholds), []

    def _of_interest(self, classes: Sequence[int]) -> int:
        """Gives the positive class, or else the last of these."""
        return self.positive() if self.config.positive or "1" in self.outputs else max(classes)

    def _ranking_metric(self, name: str, logits: np.ndarray, examples: Examples) -> float:
        probabilities = self.gist(logits)["probabilities"]
        learnt = [number for number in self.names if probabilities[:, number].any()]
        columns = [self._of_interest(learnt)] if len(learnt) == 2 else learnt
        gold = classes_of(examples)[:, None] == np.array(columns)
        return ranking_metric(name, gold, probabilities[:, columns])

    def metrics(self, logits: np.ndarray, examples: Examples, names: Sequence[str]) -> dict[str, float]:
        tallies = self.tallies(logits, examples)
        right, predicted, gold = np.array(list(tallies.values()), dtype=np.float64).T
        rows = gold.sum()
        spread = np.sqrt((rows**2 - predicted @ predicted) * (rows**2 - gold @ gold))
        formulas = {
            "accuracy": lambda: 100 * (right.sum() / rows),
            "f1": lambda: class_scores(tallies[self.names[self._of_interest(list(self.names))]])["f1"],
            "macro_f1": lambda: f1_scores(tallies)["macro_f1"],
            "matthews": lambda: spread and 100 * (right.sum() * rows - predicted @ gold) / spread,
        }
        formulas |= {name: partial(self._ranking_metric, name, logits, examples) for name in RANKING_METRICS}
        return {name: float(formulas[name]()) for name in names}

    def ideal_logits(self, examples: Examples) -> np.ndarray:
        return (classes_of(examples)[:, None] == np.arange(self.head.width)).astype(np.float32)

    def only_answer(self, logits: np.ndarray) -> str | None:
        first, *others = np.unique(self.gist(logits)["best"])
        return None if others else self.names[first]

    def tallies(self, logits: np.ndarray, examples: Examples) -> Tallies:
        gold, predicted = classes_of(examples), self.gist(logits)["best"]
        return self.tallied(gold[gold == predicted], predicted, gold)
