"""Any number of classes per row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from wcacl_fast.batching.packing import Batch
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.kinds.base import FileLabels, Tallies
from wcacl_fast.kinds.classes import ClassKind, f1_scores


class Multilabel(ClassKind):
    """A row's targets are pairs of a class and its weight, filled up with pairs of weight 0."""

    name = "multilabel"
    targets = 2
    keys = ("label_map", "class_weights", "separator", "split_by")
    known_metrics = ("f1", "macro_f1", "exact_match")
    default_metrics = ("f1", "macro_f1")
    problem_type = "multi_label_classification"

    def check(self, head: Head) -> None:
        super().check(head)
        if not head.labels:
            raise self.refusal(f"no row has a label. Check that {self.config.label!r} holds the labels.")

    def aligned(self, examples: Examples, labels: FileLabels, head: Head) -> Examples:
        rows, classes, _ = unpaired(examples)
        outputs = self.renumbering(labels, head)[classes]
        return replace(examples, targets=paired(rows, outputs, len(examples)))

    def weighted(self, train: Examples, head: Head) -> Examples:
        """A weight counts where its label is present. Balanced, presence and absence weigh the same."""
        counts = np.bincount(unpaired(train)[1], minlength=len(head.labels))
        weights = self.class_weights(np.maximum(len(train) - counts, 1) / np.maximum(counts, 1), head)
        targets = train.targets.copy()
        targets[:, 1::2] *= weights[targets[:, ::2].astype(np.int64)]
        return replace(train, targets=targets)

    def label_counts(self, examples: Examples, head: Head) -> dict[str, int]:
        return self.counted(unpaired(examples)[1], head)

    def losses(self, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        """Binary cross-entropy, averaged over the labels: all as if absent, then those present put right."""
        weights = targets[:, 1::2]
        present = logits.gather(1, targets[:, ::2][:, : weights.shape[1]].long())
        corrections = weights * softplus(-present) - (weights > 0) * softplus(present)
        return (softplus(logits).sum(dim=1) + corrections.sum(dim=1)) / (logits != -torch.inf).sum(dim=1)

    def prior_loss(self, examples: Examples, head: Head) -> float:
        _, classes, weights = unpaired(examples)
        width = len(head.labels)
        absent = len(examples) - np.bincount(classes, minlength=width)
        masses = np.stack([np.bincount(classes, weights, minlength=width), absent])
        surprise = np.log(masses.sum(axis=0) / np.where(masses > 0, masses, 1))
        return float((masses * surprise).sum() / width / len(examples))

    def ideal_logits(self, examples: Examples, head: Head) -> np.ndarray:
        logits = np.full((len(examples), len(head.labels)), -1, dtype=np.float32)
        logits[unpaired(examples)[:2]] = 1
        return logits

    def predictions(self, logits: np.ndarray, examples: Examples, head: Head) -> list[dict[str, Any]]:
        names = self.names(head)
        rows = torch.tensor(logits[:, list(names)], dtype=torch.float64).sigmoid().tolist()
        named = (dict(zip(names.values(), row, strict=True)) for row in rows)
        return [{"prediction": [x for x in row if row[x] > 0.5], "probabilities": row} for row in named]

    def metrics(
        self, logits: np.ndarray, examples: Examples, head: Head, names: Sequence[str]
    ) -> dict[str, float]:
        gold, predicted = self._decisions(logits, examples, head)
        values = f1_scores(self.tallies(logits, examples, head))
        values["exact_match"] = 100 * float((gold == predicted).all(axis=1).mean())
        return {name: values[name] for name in names}

    def tallies(self, logits: np.ndarray, examples: Examples, head: Head) -> Tallies:
        gold, predicted = self._decisions(logits, examples, head)
        counts = np.column_stack([part.sum(axis=0) for part in (gold & predicted, predicted, gold)])
        return {name: counts[number] for number, name in self.names(head).items()}

    def _decisions(self, logits: np.ndarray, examples: Examples, head: Head) -> tuple[np.ndarray, np.ndarray]:
        gold = np.zeros(logits.shape, dtype=bool)
        gold[unpaired(examples)[:2]] = True
        return gold, self.masked(logits, head) > 0


def paired(rows: np.ndarray, classes: np.ndarray, n_rows: int) -> np.ndarray:
    """A class that is given twice in a row counts once."""
    rows, classes = np.divmod(np.unique(rows << 32 | classes), 1 << 32)
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
    targets = np.zeros((n_rows, 2 * slots.max(initial=0) + 2), dtype=np.float32)
    targets[rows, 2 * slots], targets[rows, 2 * slots + 1] = classes, 1
    return targets


def unpaired(examples: Examples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, the class and the weight of every label that is present."""
    rows, slots = np.nonzero(examples.targets[:, 1::2])
    return rows, examples.targets[rows, 2 * slots].astype(np.int64), examples.targets[rows, 2 * slots + 1]
