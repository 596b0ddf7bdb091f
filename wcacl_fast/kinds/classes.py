"""What the kinds share whose outputs are named classes: matching labels by name, weights and F1."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import numpy as np

from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.errors import InputError, suggest
from wcacl_fast.kinds.base import FileLabels, Kind, Readout, Tallies

RANKING_METRICS = ("roc_auc", "average_precision")

_MARKS = "#|;,/+&"


class ClassKind(Kind):
    def new_head(self, known: Mapping[str, Head], labels: Sequence[str], train: Examples) -> Head:
        """An earlier head keeps its order, and new labels follow."""
        earlier = known[self.own_head].labels if self.own_head in known else ()
        wanted = self.config.label_map.values() if self.config.label_map else labels
        return Head(self.own_head, self.head_kind, tuple(dict.fromkeys([*earlier, *wanted])))

    def check(self, head: Head) -> None:
        super().check(head)
        for own, theirs in (self.config.label_map or {}).items():
            if theirs not in head.labels:
                raise self.refusal(
                    f"`label_map` takes {own!r} to {theirs!r}, which the head {head.name!r} does not have. "
                    f"Map the labels {_listed(list(self.config.label_map or ()))} to {_listed(head.labels)}."
                )

    def outputs(self, head: Head) -> dict[str, int]:
        """For each of the task's labels, the head's output."""
        numbers = {label: number for number, label in enumerate(head.labels)}
        mapping = self.config.label_map
        return {own: numbers[theirs] for own, theirs in mapping.items()} if mapping else numbers

    def names(self, head: Head) -> dict[int, str]:
        """The task's name for each output that it uses. Labels that share one go by the first of them."""
        return dict(sorted({number: label for label, number in reversed(self.outputs(head).items())}.items()))

    def readout(self, head: Head) -> Readout:
        return super().readout(head)._replace(names=self.names(head))

    def masked(self, logits: np.ndarray, head: Head) -> np.ndarray:
        tempered = super().masked(logits, head)
        if self.config.label_map:
            tempered[:, ~np.isin(np.arange(len(head.labels)), list(self.names(head)))] = -np.inf
        return tempered

    def doubts(self, head: Head) -> Iterator[str]:
        labels = set(self.outputs(head))
        for mark in _MARKS:
            joined = sorted(
                one for one in labels if mark in one and set(map(str.strip, one.split(mark))) <= labels
            )
            if joined:
                how = "" if self.name == "multilabel" else 'kind = "multilabel" and '
                yield (
                    f"the class {joined[0]!r} is other classes joined by {mark!r}. If it stands for all of "
                    f"them, set {how}`separator` = {mark!r}."
                )

    @property
    def ranks_rows(self) -> bool:
        """Whether a metric needs every probability, and not only the decisions."""
        return bool(set(self.config.metric or ()) & set(RANKING_METRICS))

    def renumbering(self, labels: FileLabels, head: Head) -> np.ndarray:
        """The head's output for each of the file's labels."""
        outputs = self.outputs(head)
        for label, place in labels.places.items():
            if label in outputs:
                continue
            if self.config.label_map or head.name != self.own_head:
                raise InputError(
                    f"{labels.file}, {place}: the label {label!r} has no mapping. The file's labels are "
                    f"{_listed(list(labels.places))}, and those of the head {head.name!r} are "
                    f"{_listed(head.labels)}. Map each of the file's in the task's `label_map`."
                )
            raise InputError(
                f"{labels.file}, {place}: the label {label!r} is not one that the task is trained on. "
                f"{suggest(label, head.labels)} Correct the label, or remove the row."
            )
        return np.array([outputs[label] for label in labels.places], dtype=np.int64)

    def counted(self, classes: np.ndarray, head: Head) -> dict[str, int]:
        counts = np.bincount(classes, minlength=len(head.labels))
        return {name: int(counts[number]) for number, name in self.names(head).items()}

    def class_weights(self, balanced: np.ndarray, head: Head) -> np.ndarray:
        """[width] the task's weights, which are these if it asks for "balanced"."""
        if not isinstance(chosen := self.config.class_weights or {}, dict):
            return balanced
        weights, outputs = np.ones(len(head.labels)), self.outputs(head)
        for label, weight in chosen.items():
            if label not in outputs:
                raise self.refusal(f"`class_weights` names no label in {label!r}. {suggest(label, outputs)}")
            weights[outputs[label]] = weight
        return weights

    def row_weights(self, classes: np.ndarray, head: Head) -> np.ndarray:
        """A weight for each of `classes`. Their mean is 1, so that the loss keeps its scale."""
        counts = np.bincount(classes, minlength=len(head.labels))
        weights = self.class_weights(1 / np.maximum(counts, 1), head)[classes]
        return weights / weights.mean()


def as_gist(**fields: np.ndarray) -> np.ndarray:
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
    pairs = zip(gold.T, np.nan_to_num(scores).T, strict=True)
    return 100 * fmean(
        [measure(own, theirs) for own, theirs in pairs if own.any() and not own.all()] or [chance]
    )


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


def _listed(labels: Sequence[str]) -> str:
    return ", ".join(map(repr, labels[:30])) + ", ..." * (len(labels) > 30)
