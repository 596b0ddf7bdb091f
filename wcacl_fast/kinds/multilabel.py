"""Any number of classes per row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import expit, log_expit, logit
from torch import Tensor
from torch.nn.functional import softplus

from wcacl_fast.batching.packing import Batch
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.kinds.base import FileLabels, Loss, Tallies, Verdicts
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.classes import RANKING_METRICS, ClassKind, as_gist, f1_scores, is_gist, ranking_metric
from wcacl_fast.kinds.thresholds import best_threshold, f1, has_enough

_ROW = 1 << 32  # a row and a class are one number, to be sorted and matched


class Multilabel(ClassKind):
    """A row's targets are pairs of a class and its weight, filled up with pairs of weight 0."""

    name = "multilabel"
    targets = 2
    keys = ("label_map", "class_weights", "separator", "split_by")
    known_metrics = ("f1", "macro_f1", "exact_match", *RANKING_METRICS)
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

    def losses_by(self, loss: Loss, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        present = (targets[:, 1::2] > 0).float()
        classes = targets[:, ::2][:, : present.shape[1]].long()
        return loss(logits, torch.zeros_like(logits).scatter_add(1, classes, present))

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
        rows = torch.tensor(self.masked(logits, head)[:, list(names)], dtype=torch.float64).sigmoid().tolist()
        pairs = zip(self._named(*self._chosen(logits, head), len(rows), head), rows, strict=True)
        return [
            {"prediction": own, "probabilities": dict(zip(names.values(), row, strict=True))}
            for own, row in pairs
        ]

    def gist(self, logits: np.ndarray, head: Head) -> np.ndarray:
        if is_gist(logits):
            return logits
        masked, outputs = self.masked(logits, head), self.outputs(head)
        thresholds = np.zeros(len(head.labels), dtype=np.float32)
        for label, probability in self.calibration.thresholds.items():
            thresholds[outputs[label]] = logit(probability)
        chosen = masked > thresholds
        confidence = np.exp(log_expit(np.where(chosen, masked, -masked)).sum(axis=1))
        ranked = {"scores": masked} if self.ranks_rows else {}
        return as_gist(chosen=np.packbits(chosen, axis=1), confidence=confidence, **ranked)

    def truths(self, examples: Examples, head: Head) -> list[Any]:
        return self._named(*unpaired(examples)[:2], len(examples), head)

    def verdicts(self, logits: np.ndarray, examples: Examples, head: Head) -> Verdicts:
        gist = self.gist(logits, head)
        answers = self._named(*self._chosen(gist, head), len(gist), head)
        return Verdicts(answers, self._exact(gist, examples, head), gist["confidence"])

    def fitted(self, logits: np.ndarray, examples: Examples, head: Head) -> tuple[Calibration, list[str]]:
        """Each label's threshold serves its own F1."""
        masked, gold = self.masked(logits, head), self.ideal_logits(examples, head) > 0
        usable = {name: number for number, name in self.names(head).items() if has_enough(gold[:, number])}
        found = {
            name: best_threshold(masked[:, number], gold[:, number], f1) for name, number in usable.items()
        }
        thresholds = {name: float(expit(value)) for name, value in found.items() if value}
        return replace(self.calibration, thresholds=thresholds), [
            x for x in self.names(head).values() if x not in usable
        ]

    def metrics(
        self, logits: np.ndarray, examples: Examples, head: Head, names: Sequence[str]
    ) -> dict[str, float]:
        gist = self.gist(logits, head)
        values = f1_scores(self.tallies(gist, examples, head))
        values["exact_match"] = 100 * float(self._exact(gist, examples, head).mean())
        for name in set(names) & set(RANKING_METRICS):
            values[name] = ranking_metric(name, self.ideal_logits(examples, head) > 0, gist["scores"])
        return {name: values[name] for name in names}

    def tallies(self, logits: np.ndarray, examples: Examples, head: Head) -> Tallies:
        predicted, gold = _codes(*self._chosen(logits, head)), _codes(*unpaired(examples)[:2])
        parts = np.intersect1d(predicted, gold), predicted, gold
        counts = np.column_stack([np.bincount(part % _ROW, minlength=len(head.labels)) for part in parts])
        return {name: counts[number] for number, name in self.names(head).items()}

    def _exact(self, logits: np.ndarray, examples: Examples, head: Head) -> np.ndarray:
        differing = np.setxor1d(_codes(*self._chosen(logits, head)), _codes(*unpaired(examples)[:2]))
        return np.bincount(differing // _ROW, minlength=len(examples)) == 0

    def _chosen(self, logits: np.ndarray, head: Head) -> tuple[np.ndarray, np.ndarray]:
        """The row and the class of every label that is predicted."""
        packed = self.gist(logits, head)["chosen"]
        rows, places = np.nonzero(packed)
        which, bits = np.nonzero(np.unpackbits(packed[rows, places][:, None], axis=1))
        return rows[which], 8 * places[which] + bits

    def _named(self, rows: np.ndarray, classes: np.ndarray, n_rows: int, head: Head) -> list[list[str]]:
        names, named = self.names(head), [list[str]() for _ in range(n_rows)]
        for row, number in zip(rows.tolist(), classes.tolist(), strict=True):
            named[row].append(names[number])
        return named


def _codes(rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return rows * _ROW + classes


def paired(rows: np.ndarray, classes: np.ndarray, n_rows: int) -> np.ndarray:
    """A class that is given twice in a row counts once."""
    rows, classes = np.divmod(np.unique(_codes(rows, classes)), _ROW)
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
    targets = np.zeros((n_rows, 2 * slots.max(initial=0) + 2), dtype=np.float32)
    targets[rows, 2 * slots], targets[rows, 2 * slots + 1] = classes, 1
    return targets


def unpaired(examples: Examples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, the class and the weight of every label that is present."""
    rows, slots = np.nonzero(examples.targets[:, 1::2])
    return rows, examples.targets[rows, 2 * slots].astype(np.int64), examples.targets[rows, 2 * slots + 1]
