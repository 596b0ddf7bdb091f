"""What the kinds share whose outputs are named classes: matching labels by name, weights and F1."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.data.formats.lists import joined_labels
from wcacl_fast.data.spellings import ByLabel, respelt
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.kinds.base import FileLabels, Kind, Readout, Tallies

if TYPE_CHECKING:
    from wcacl_fast.config import TaskConfig

RANKING_METRICS = ("roc_auc", "average_precision")


class UnknownClasses(InputError):
    """A file has classes that the task was not trained on."""

    def __init__(self, message: str, unknown: Sequence[str] = (), has_known: bool = False) -> None:
        super().__init__(message)
        self.unknown, self.has_known = unknown, has_known


class Likeliest(dict[str, float]):
    """The probabilities of a row's likeliest classes, falling. Other rows may have other classes."""


class ClassKind(Kind):
    @classmethod
    def new_head(
        cls, config: TaskConfig, known: Mapping[str, Head], labels: Sequence[str], train: Examples
    ) -> Head:
        """An earlier head keeps its order, and new labels follow."""
        earlier = known[config.name].labels if config.name in known else ()
        wanted = config.label_map.values() if config.label_map else labels
        if config.tidies and not config.label_map:
            wanted = respelt(wanted, earlier)
        return Head(config.name, cls.head_kind, tuple(dict.fromkeys([*earlier, *wanted])))

    def check(self) -> None:
        super().check()
        head, mapping = self.head, self.config.label_map or {}
        for label, output in mapping.items():
            if output not in head.labels:
                raise self.refusal(
                    f"`label_map` takes {label!r} to {output!r}, which the head {head.name!r} does not have. "
                    f"Map the labels {listed(list(mapping))} to {listed(head.labels)}."
                )
        for label in self.config.descriptions or ():
            if label not in self.outputs:
                raise self.refusal(
                    f"`descriptions` names no label in {label!r}. {suggest(label, self.outputs)}"
                )

    @cached_property
    def outputs(self) -> dict[str, int]:
        """For each of the task's labels, the head's output."""
        numbers = {label: number for number, label in enumerate(self.head.labels)}
        mapping = self.config.label_map
        return ByLabel({label: numbers[output] for label, output in mapping.items()} if mapping else numbers)

    @cached_property
    def names(self) -> dict[int, str]:
        """The task's name for each output that it uses. Labels that share one go by the first of them."""
        return dict(sorted({number: label for label, number in reversed(self.outputs.items())}.items()))

    @cached_property
    def used_outputs(self) -> np.ndarray:
        return np.array(list(self.names))

    def used(self, values: np.ndarray) -> np.ndarray:
        """Keeps, of [rows, width], the columns of the task's `names`."""
        return values if len(self.names) == self.head.width else values[:, self.used_outputs]

    def by_name(self, probabilities: np.ndarray) -> list[dict[str, float]]:
        """Names each row's probabilities, which are in the order of `names`, or only its `top` ones."""
        names = list(self.names.values())
        if self.top is None:
            return [dict(zip(names, row, strict=True)) for row in probabilities.tolist()]
        best = np.argsort(-probabilities, axis=1, kind="stable")[:, : self.top]
        rows = zip(best.tolist(), np.take_along_axis(probabilities, best, axis=1).tolist(), strict=True)
        return [Likeliest(zip(map(names.__getitem__, classes), row, strict=True)) for classes, row in rows]

    def readout(self) -> Readout:
        return super().readout()._replace(names=self.names)

    def masked(self, logits: np.ndarray) -> np.ndarray:
        tempered = super().masked(logits)
        if len(self.names) == self.head.width:
            return tempered
        return np.where(np.isin(np.arange(self.head.width), self.used_outputs), tempered, -np.inf)

    def gist(self, logits: np.ndarray) -> np.ndarray:
        return logits if is_gist(logits) else as_one_array(self.condensed(self.masked(logits)))

    def confidences(self, logits: np.ndarray, examples: Examples) -> np.ndarray:
        return (logits if is_gist(logits) else self.condensed(self.masked(logits)))["confidence"]

    @abstractmethod
    def condensed(self, masked: np.ndarray) -> dict[str, np.ndarray]:
        """The fields of the gist, each with a row for each row of the logits."""

    def doubts(self) -> Iterator[str]:
        how = "" if self.name == "multilabel" else 'kind = "multilabel" and '
        for label, mark in joined_labels(self.outputs):
            yield (
                f"the class {label!r} is other classes joined by {mark!r}. If it stands for all of them, set "
                f"{how}`separator` = {mark!r}."
            )

    @property
    def ranks_rows(self) -> bool:
        """Whether a metric needs every probability, and not only the decisions."""
        return bool(set(self.config.metric or ()) & set(RANKING_METRICS))

    def renumbering(self, labels: FileLabels) -> np.ndarray:
        """The head's output for each of the file's labels."""
        head, outputs = self.head, self.outputs
        for label, place in labels.places.items():
            if label in outputs:
                continue
            if self.config.label_map or head.name != self.config.name:
                raise InputError(
                    f"{labels.file}, {place}: the label {label!r} has no mapping. The file's labels are "
                    f"{listed(list(labels.places))}, and those of the head {head.name!r} are "
                    f"{listed(head.labels)}. Map each of the file's in the task's `label_map`."
                )
            unknown = [each for each in labels.places if each not in outputs]
            raise UnknownClasses(
                f"{labels.file}, {place}: the label {label!r} is not one that the task is trained on. "
                f"{suggest(label, head.labels)} Correct the label, or remove the row.",
                unknown,
                has_known=len(unknown) < len(labels.places),
            )
        return np.array([outputs[label] for label in labels.places], dtype=np.int64)

    def label_counts(self, examples: Examples) -> dict[str, int]:
        counts = self.counts(self.reader.labelled(examples)[1])
        return {name: int(counts[number]) for number, name in self.names.items()}

    def counts(self, classes: np.ndarray) -> np.ndarray:
        return np.bincount(classes, minlength=self.head.width)

    def tallied(self, right: np.ndarray, predicted: np.ndarray, gold: np.ndarray) -> Tallies:
        """Counts three lists of classes."""
        counts = np.column_stack([self.counts(classes) for classes in (right, predicted, gold)])
        return {name: counts[number] for number, name in self.names.items()}

    def class_weights(self, balanced: np.ndarray) -> np.ndarray:
        """[width] the task's weights, which are these if it asks for "balanced"."""
        if not isinstance(chosen := self.config.class_weights or {}, dict):
            return balanced if chosen == "balanced" else np.sqrt(balanced)
        weights, outputs = np.ones(self.head.width), self.outputs
        for label, weight in chosen.items():
            if label not in outputs:
                raise self.refusal(f"`class_weights` names no label in {label!r}. {suggest(label, outputs)}")
            weights[outputs[label]] = weight
        return weights

    def row_weights(self, classes: np.ndarray) -> np.ndarray:
        """A weight for each of `classes`. Their mean is 1, so that the loss keeps its scale."""
        weights = self.class_weights(1 / np.maximum(self.counts(classes), 1))[classes]
        return weights / weights.mean()


def as_one_array(fields: Mapping[str, np.ndarray]) -> np.ndarray:
    """One array whose rows have these fields, so that it is cut and shuffled as logits are."""
    rows = len(next(iter(fields.values())))
    gist = np.empty(rows, [(name, values.dtype, values.shape[1:]) for name, values in fields.items()])
    for name, values in fields.items():
        gist[name] = values
    return gist


def is_gist(outputs: np.ndarray) -> bool:
    return outputs.dtype.names is not None


def ranking_metric(name: str, gold: np.ndarray, scores: np.ndarray) -> float:
    """From [rows, labels] each: the mean over the labels that some rows have and others lack."""
    from sklearn.metrics import average_precision_score, roc_auc_score

    measure, chance = (roc_auc_score, 0.5) if name == "roc_auc" else (average_precision_score, 0.0)
    mixed = np.flatnonzero(gold.any(axis=0) & ~gold.all(axis=0))
    values = [measure(gold[:, label], np.nan_to_num(scores[:, label])) for label in mixed]
    return 100 * fmean(values or [chance])


def entropy(classes: np.ndarray, weights: np.ndarray) -> float:
    """The mean weighted cross-entropy of the best constant prediction."""
    masses = np.bincount(classes, weights)
    masses = masses[masses > 0]
    return float(masses @ np.log(masses.sum() / masses) / len(classes))


def class_scores(tally: np.ndarray) -> dict[str, float]:
    right, predicted, gold = tally.tolist()
    return {
        "precision": 100 * right / max(predicted, 1),
        "recall": 100 * right / max(gold, 1),
        "f1": 200 * right / max(predicted + gold, 1),
        "examples": gold,
    }


def f1_scores(tallies: Tallies) -> dict[str, float]:
    """Over all decisions, and averaged over the classes that occur in the labels or the predictions."""
    occurring = [tally for tally in tallies.values() if tally.any()] or [np.zeros(3)]
    return {
        "f1": class_scores(np.sum(occurring, axis=0))["f1"],
        "macro_f1": fmean(class_scores(tally)["f1"] for tally in occurring),
    }


def listed(labels: Sequence[str]) -> str:
    return ", ".join(map(repr, labels[:30])) + ", ..." * (len(labels) > 30)
