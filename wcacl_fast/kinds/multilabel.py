"""Any number of classes per row."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.kinds.base import FileLabels, Tallies, Verdicts
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.classes import RANKING_METRICS, ClassKind, f1_scores, ranking_metric
from wcacl_fast.kinds.logistic import log_sigmoid, logit, sigmoid
from wcacl_fast.kinds.readers.multilabel import MultilabelReader, paired, unpaired
from wcacl_fast.kinds.thresholds import has_enough, label_thresholds


class Multilabel(ClassKind):
    """A row's targets are pairs of a class and its weight, filled up with pairs of weight 0."""

    name = head_kind = "multilabel"
    reader = MultilabelReader
    lists_classes = has_close_calls = True
    keys = ("label_map", "class_weights", "separator", "flags", "descriptions")
    known_metrics = ("f1", "macro_f1", "exact_match", *RANKING_METRICS)
    default_metrics = ("f1", "macro_f1")
    least_rows_to_calibrate = 10  # each decides on every label, and the labels' thresholds are fitted as one
    problem_type = "multi_label_classification"

    def check(self) -> None:
        super().check()
        if not self.head.labels:
            raise self.refusal(f"no row has a label. Check that {self.config.label!r} holds the labels.")

    def aligned(self, examples: Examples, labels: FileLabels) -> Examples:
        rows, classes, _ = unpaired(examples)
        outputs = self.renumbering(labels)[classes]
        return replace(examples, targets=paired(rows, outputs, len(examples)))

    def weighted(self, train: Examples) -> Examples:
        """A weight counts where its label is present. Balanced, presence and absence weigh the same."""
        counts = self.counts(unpaired(train)[1])
        weights = self.class_weights(np.maximum(len(train) - counts, 1) / np.maximum(counts, 1))
        targets = train.targets.copy()
        targets[:, 1::2] *= weights[targets[:, ::2].astype(np.int64)]
        return replace(train, targets=targets)

    def prior_loss(self, examples: Examples) -> float:
        _, classes, weights = unpaired(examples)
        width, absent = self.head.width, len(examples) - self.counts(classes)
        masses = np.stack([np.bincount(classes, weights, minlength=width), absent])
        surprise = np.log(masses.sum(axis=0) / np.where(masses > 0, masses, 1))
        return float((masses * surprise).sum() / width / len(examples))

    def ideal_logits(self, examples: Examples) -> np.ndarray:
        logits = np.full((len(examples), self.head.width), -1, dtype=np.float32)
        logits[unpaired(examples)[:2]] = 1
        return logits

    def predictions(self, logits: np.ndarray, examples: Examples) -> list[dict[str, Any]]:
        masked = self.masked(logits)
        rows, classes = (masked > self._least_logits).nonzero()
        chosen = self._named(rows, classes, len(masked))
        both = zip(chosen, self.by_name(sigmoid(self.used(masked))), strict=True)
        return [{"prediction": labels, "probabilities": row} for labels, row in both]

    @cached_property
    def _least_logits(self) -> np.ndarray:
        """[width] above which each label is given."""
        thresholds = np.full(self.head.width, 0.5)
        for label, probability in self.calibration.thresholds.items():
            thresholds[self.outputs[label]] = probability
        return logit(thresholds).astype(np.float32)

    def condensed(self, masked: np.ndarray) -> dict[str, np.ndarray]:
        chosen = masked > self._least_logits
        confidence = np.exp(log_sigmoid(np.where(chosen, masked, -masked)).sum(axis=1))
        ranked = {"scores": masked} if self.ranks_rows else {}
        return {"chosen": np.packbits(chosen, axis=1), "confidence": confidence, **ranked}

    def truths(self, examples: Examples) -> list[Any]:
        return self._named(*unpaired(examples)[:2], len(examples))

    def verdicts(self, logits: np.ndarray, examples: Examples) -> Verdicts:
        gist = self.gist(logits)
        answers = self._named(*self._chosen(gist), len(gist))
        return Verdicts(answers, self._exact(gist, examples), gist["confidence"])

    def close_calls(self, logits: np.ndarray, examples: Examples, margin: float) -> np.ndarray:
        leads = np.abs(self.masked(logits) - self._least_logits)
        return (leads < margin / self.calibration.temperature).any(axis=1)

    def fitted(self, logits: np.ndarray, examples: Examples) -> tuple[Calibration, list[str]]:
        """The thresholds serve the kinds of F1 that are in the task's score, or else both."""
        names, scored = list(self.names.values()), set(self.scored)
        served = scored & {"f1", "macro_f1"}
        if not served and "exact_match" in scored:  # a row is likeliest to be right with each label at a half
            return self.calibration, []
        masked, gold = self.used(self.masked(logits)), self.used(self.ideal_logits(examples))
        if not has_enough(gold > 0):
            return self.calibration, names
        chosen = label_thresholds(masked, gold > 0, ("f1" in served) / len(served) if served else 0.5)
        thresholds = {name: float(sigmoid(each)) for name, each in zip(names, chosen, strict=True) if each}
        return replace(self.calibration, thresholds=thresholds), []

    def metrics(self, logits: np.ndarray, examples: Examples, names: Sequence[str]) -> dict[str, float]:
        gist = self.gist(logits)
        values = f1_scores(self.tallies(gist, examples))
        values["exact_match"] = 100 * float(self._exact(gist, examples).mean())
        for name in set(names) & set(RANKING_METRICS):
            values[name] = ranking_metric(name, self.ideal_logits(examples) > 0, gist["scores"])
        return {name: values[name] for name in names}

    def tallies(self, logits: np.ndarray, examples: Examples) -> Tallies:
        predicted, gold = self._codes(logits, examples)
        parts = np.intersect1d(predicted, gold), predicted, gold
        return self.tallied(*(codes % self.head.width for codes in parts))

    def _exact(self, logits: np.ndarray, examples: Examples) -> np.ndarray:
        predicted, gold = self._codes(logits, examples)
        return np.bincount(np.setxor1d(predicted, gold) // self.head.width, minlength=len(examples)) == 0

    def _codes(self, logits: np.ndarray, examples: Examples) -> list[np.ndarray]:
        """The predicted labels and the gold ones, each with its row and its class as one number."""
        sides = self._chosen(logits), self.reader.labelled(examples)
        return [rows * self.head.width + classes for rows, classes in sides]

    def _chosen(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row and the class of every label that is predicted."""
        packed = self.gist(logits)["chosen"]
        rows, places = np.nonzero(packed)
        which, bits = np.nonzero(np.unpackbits(packed[rows, places][:, None], axis=1))
        return rows[which], 8 * places[which] + bits

    def _named(self, rows: np.ndarray, classes: np.ndarray, n_rows: int) -> list[list[str]]:
        named = [list[str]() for _ in range(n_rows)]
        for row, number in zip(rows.tolist(), classes.tolist(), strict=True):
            named[row].append(self.names[number])
        return named
