"""One class per row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from wcacl_fast.batching.packing import Batch
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.errors import suggest
from wcacl_fast.kinds.base import FileLabels, Loss, Tallies, Verdicts
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.classes import (
    RANKING_METRICS,
    ClassKind,
    as_gist,
    class_scores,
    entropy,
    f1_scores,
    is_gist,
    ranking_metric,
)
from wcacl_fast.kinds.thresholds import MERITS, best_threshold, has_enough


class Classification(ClassKind):
    """A target is the class, then its weight less 1: an absent column is then a weight of 1."""

    name = "classification"
    targets = 2
    keys: ClassVar[tuple[str, ...]] = ("label_map", "class_weights", "positive", "split_by")
    known_metrics: ClassVar[tuple[str, ...]] = ("accuracy", "macro_f1", "f1", "matthews", *RANKING_METRICS)
    default_metrics: ClassVar[tuple[str, ...]] = ("accuracy", "macro_f1")
    problem_type = "single_label_classification"

    def check(self, head: Head) -> None:
        super().check(head)
        if len(names := list(self.names(head).values())) < 2:
            raise self.refusal(
                f"every row has the label {names[0]!r}. Add rows of another class, or check that "
                f"{self.config.label!r} is the column of labels."
            )
        if self.config.positive or "f1" in (self.config.metric or ()):
            self.positive(head)

    def positive(self, head: Head) -> int:
        label, outputs = self.config.positive or "1", self.outputs(head)
        if label not in outputs:
            raise self.refusal(
                f"there is no label {label!r}. Name one as `positive`. {suggest(label, outputs)}"
            )
        return outputs[label]

    def aligned(self, examples: Examples, labels: FileLabels, head: Head) -> Examples:
        outputs = self.renumbering(labels, head).astype(np.float32)
        return replace(examples, targets=outputs[classes_of(examples), None])

    def weighted(self, train: Examples, head: Head) -> Examples:
        weights = self.row_weights(classes_of(train), head)
        return replace(train, targets=np.column_stack([train.targets, weights - 1]).astype(np.float32))

    def label_counts(self, examples: Examples, head: Head) -> dict[str, int]:
        return self.counted(classes_of(examples), head)

    def losses(self, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        losses = torch.nn.functional.cross_entropy(logits, targets[:, 0].long(), reduction="none")
        return losses * (1 + targets[:, 1])

    def losses_by(self, loss: Loss, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        return loss(logits, targets[:, 0].long()) * (1 + targets[:, 1])

    def prior_loss(self, examples: Examples, head: Head) -> float:
        return entropy(classes_of(examples), 1 + examples.targets[:, 1:].sum(axis=1))

    def probabilities(self, logits: np.ndarray, head: Head) -> np.ndarray:
        return torch.tensor(self.masked(logits, head), dtype=torch.float64).softmax(dim=1).numpy()

    def predictions(self, logits: np.ndarray, examples: Examples, head: Head) -> list[dict[str, Any]]:
        names = self.names(head)
        labels, probabilities = list(names.values()), self.probabilities(logits, head)
        pairs = zip(
            self._decided(probabilities, head).tolist(), probabilities[:, list(names)].tolist(), strict=True
        )
        return [
            {"prediction": names[best], "probabilities": dict(zip(labels, row, strict=True))}
            for best, row in pairs
        ]

    def _decided(self, probabilities: np.ndarray, head: Head) -> np.ndarray:
        """Only a task with two classes has a threshold, for one of them."""
        for label, threshold in self.calibration.thresholds.items():
            yes = self.outputs(head)[label]
            return np.where(probabilities[:, yes] > threshold, yes, sum(self.names(head)) - yes)
        return probabilities.argmax(axis=1)

    def gist(self, logits: np.ndarray, head: Head) -> np.ndarray:
        if is_gist(logits):
            return logits
        probabilities = self.probabilities(logits, head)
        best = self._decided(probabilities, head)
        ranked = {"probabilities": probabilities} if self.ranks_rows else {}
        return as_gist(best=best, confidence=probabilities[np.arange(len(best)), best], **ranked)

    def truths(self, examples: Examples, head: Head) -> list[Any]:
        return list(map(self.names(head).get, classes_of(examples).tolist()))

    def verdicts(self, logits: np.ndarray, examples: Examples, head: Head) -> Verdicts:
        gist = self.gist(logits, head)
        answers = list(map(self.names(head).get, gist["best"].tolist()))
        return Verdicts(answers, gist["best"] == classes_of(examples), gist["confidence"])

    def fitted(self, logits: np.ndarray, examples: Examples, head: Head) -> tuple[Calibration, list[str]]:
        """The threshold serves the metrics that make up the task's score."""
        names, merits = self.names(head), [MERITS[name] for name in self.scored if name in MERITS]
        if len(names) > 2 or not merits:
            return self.calibration, []
        yes, masked = self._of_interest(head), self.masked(logits, head)
        if not has_enough(gold := classes_of(examples) == yes):
            return self.calibration, [names[yes]]
        odds = masked[:, yes] - masked[:, sum(names) - yes]
        threshold = best_threshold(
            odds, gold, lambda *counts: np.mean([merit(*counts) for merit in merits], axis=0)
        )
        return replace(
            self.calibration, thresholds={names[yes]: float(expit(threshold))} if threshold else {}
        ), []

    def _of_interest(self, head: Head) -> int:
        """Of two classes: the positive one, or else the last."""
        outputs = self.outputs(head)
        return outputs.get(self.config.positive or "1", max(outputs.values()))

    def _ranking_metric(self, name: str, logits: np.ndarray, examples: Examples, head: Head) -> float:
        names = self.names(head)
        columns = [self._of_interest(head)] if len(names) == 2 else list(names)
        gold = classes_of(examples)[:, None] == np.array(columns)
        return ranking_metric(name, gold, self.gist(logits, head)["probabilities"][:, columns])

    def metrics(
        self, logits: np.ndarray, examples: Examples, head: Head, names: Sequence[str]
    ) -> dict[str, float]:
        tallies = self.tallies(logits, examples, head)
        right, predicted, gold = np.array(list(tallies.values()), dtype=np.float64).T
        rows = gold.sum()
        spread = np.sqrt((rows**2 - predicted @ predicted) * (rows**2 - gold @ gold))
        formulas = {
            "accuracy": lambda: 100 * (right.sum() / rows),
            "f1": lambda: class_scores(tallies[self.names(head)[self.positive(head)]])["f1"],
            "macro_f1": lambda: f1_scores(tallies)["macro_f1"],
            "matthews": lambda: spread and 100 * (right.sum() * rows - predicted @ gold) / spread,
        }
        return {
            name: float(formulas[name]())
            if name in formulas
            else self._ranking_metric(name, logits, examples, head)
            for name in names
        }

    def ideal_logits(self, examples: Examples, head: Head) -> np.ndarray:
        return (classes_of(examples)[:, None] == np.arange(len(head.labels))).astype(np.float32)

    def only_answer(self, logits: np.ndarray, head: Head) -> str | None:
        first, *others = np.unique(self.gist(logits, head)["best"])
        return None if others else self.names(head)[first]

    def tallies(self, logits: np.ndarray, examples: Examples, head: Head) -> Tallies:
        gold, predicted = classes_of(examples), self.gist(logits, head)["best"]
        counted = gold[gold == predicted], predicted, gold
        counts = np.column_stack([np.bincount(part, minlength=len(head.labels)) for part in counted])
        return {name: counts[number] for number, name in self.names(head).items()}


def classes_of(examples: Examples) -> np.ndarray:
    return examples.targets[:, 0].astype(np.int64)
