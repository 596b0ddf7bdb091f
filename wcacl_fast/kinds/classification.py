"""One class per row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.batching.packing import Batch
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.errors import suggest
from wcacl_fast.kinds.base import FileLabels, Tallies
from wcacl_fast.kinds.classes import ClassKind, class_scores, entropy, f1_scores


class Classification(ClassKind):
    """A target is the class, then its weight less 1: an absent column is then a weight of 1."""

    name = "classification"
    targets = 2
    keys: ClassVar[tuple[str, ...]] = ("label_map", "class_weights", "positive", "split_by")
    known_metrics: ClassVar[tuple[str, ...]] = ("accuracy", "macro_f1", "f1", "matthews")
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

    def prior_loss(self, examples: Examples, head: Head) -> float:
        return entropy(classes_of(examples), 1 + examples.targets[:, 1:].sum(axis=1))

    def probabilities(self, logits: np.ndarray, head: Head) -> np.ndarray:
        return torch.tensor(self.masked(logits, head), dtype=torch.float64).softmax(dim=1).numpy()

    def predictions(self, logits: np.ndarray, examples: Examples, head: Head) -> list[dict[str, Any]]:
        names = self.names(head)
        labels, probabilities = list(names.values()), self.probabilities(logits, head)[:, list(names)]
        return [
            {"prediction": labels[best], "probabilities": dict(zip(labels, row, strict=True))}
            for best, row in zip(probabilities.argmax(axis=1).tolist(), probabilities.tolist(), strict=True)
        ]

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
        return {name: float(formulas[name]()) for name in names}

    def ideal_logits(self, examples: Examples, head: Head) -> np.ndarray:
        return (classes_of(examples)[:, None] == np.arange(len(head.labels))).astype(np.float32)

    def only_answer(self, logits: np.ndarray, head: Head) -> str | None:
        first, *others = np.unique(self.masked(logits, head).argmax(axis=1))
        return None if others else self.names(head)[first]

    def tallies(self, logits: np.ndarray, examples: Examples, head: Head) -> Tallies:
        gold, predicted = classes_of(examples), self.masked(logits, head).argmax(axis=1)
        counted = gold[gold == predicted], predicted, gold
        counts = np.column_stack([np.bincount(part, minlength=len(head.labels)) for part in counted])
        return {name: counts[number] for number, name in self.names(head).items()}


def classes_of(examples: Examples) -> np.ndarray:
    return examples.targets[:, 0].astype(np.int64)
