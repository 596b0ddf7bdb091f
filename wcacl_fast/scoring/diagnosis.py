"""Where a model is wrong: its mistakes one by one, which classes it confuses, and how sure it is."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wcacl_fast.data.examples import fixed_order
from wcacl_fast.data.sources import FileSource
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.scoring.measuring import Outputs

_GROUPS = 10
_MISTAKES = 10
_CONFUSIONS = 2000  # pairs of classes
_POINTS = 400


class Diagnosis:
    def __init__(self, outputs: Outputs) -> None:
        self._task, self._splits, kind = outputs.task, outputs.splits, outputs.task.kind
        self._truths = [truth for examples in self._splits.values() for truth in kind.truths(examples)]
        self._verdicts, self._is_numeric = outputs.verdicts(), kind.name == "regression"
        self._uncalibrated = outputs.under(Calibration())

    def worst_mistakes(self) -> list[dict[str, Any]]:
        """Gives those of a report, with their texts."""
        return list(self.mistakes(_MISTAKES, names_files=True))

    def mistakes(
        self, most: int | None = None, names_files: bool = False, copy: Sequence[str] = ()
    ) -> Iterator[dict[str, Any]]:
        """Yields the most confident first, or of numbers the farthest off."""
        answers, right, confidences = self._verdicts
        gravity = np.abs(np.subtract(answers, self._truths)) if self._is_numeric else confidences
        order = np.argsort(-gravity, kind="stable")
        rows = order[~right[order]][:most].tolist()
        inputs = self._inputs(rows, names_files, copy)
        for row in rows:
            mistake = inputs[row] | {"truth": self._truths[row], "answer": answers[row]}
            if self._is_numeric:
                yield mistake | {"confidence": None, "error": answers[row] - self._truths[row]}
            else:
                yield mistake | {"confidence": float(confidences[row])}

    def as_json(self) -> dict[str, Any]:
        """Gives what a run stores for its report, which holds none of the user's texts."""
        answers = self._verdicts.answers
        mistakes = [without_texts(mistake, self._task.kind.name) for mistake in self.worst_mistakes()]
        shown: dict[str, Any] = {"mistakes": mistakes}
        if self._is_numeric:
            sample = np.sort(fixed_order(len(answers))[:_POINTS]).tolist()
            return shown | {"points": [[self._truths[row], answers[row]] for row in sample]}
        if self._task.kind.head_kind == "classification":
            pairs = Counter(zip(self._truths, answers, strict=True)).most_common(_CONFUSIONS)
            shown["confusion"] = [[*pair, count] for pair, count in pairs]
        _, right, confidences = self._uncalibrated.verdicts()  # a calibration's own figures have its curve
        error = calibration_error(confidences, right)
        return shown | {"reliability": reliability(confidences, right), "calibration_error": error}

    def _inputs(self, rows: list[int], names_files: bool, copy: Sequence[str]) -> dict[int, dict[str, Any]]:
        """Reads the texts of these rows, which are counted through all splits."""
        found: dict[int, dict[str, Any]] = {}
        first, wanted = 0, np.sort(np.array(rows, dtype=np.int64))
        for name, examples in self._splits.items():
            here = wanted[(first <= wanted) & (wanted < first + examples.n_rows)]
            if len(here):
                inputs = self._task.inputs(name, examples.take_rows(here - first), copy)
                if names_files and isinstance(source := self._task.source_of(name), FileSource):
                    inputs = [row | {"place": f"{source.path.name}, {row['place']}"} for row in inputs]
                found |= dict(zip(here.tolist(), inputs, strict=True))
            first += examples.n_rows
        return found


def without_texts(mistake: Mapping[str, Any], kind: str) -> dict[str, Any]:
    """A question's answers, and the words of an entity, are parts of the text too."""
    labels = () if kind == "qa" else ("truth", "answer")
    kept = {key: mistake[key] for key in ("place", *labels, "confidence", "error") if key in mistake}
    for key in labels if kind == "tagging" else ():
        kept[key] = [{part: entity[part] for part in ("label", "start", "end")} for entity in kept[key]]
    return kept


def reliability(confidences: np.ndarray, right: np.ndarray, groups: int = _GROUPS) -> list[list[float]]:
    """Gives the mean confidence, the share of right answers and the rows of each group, from the least sure.

    The groups are of equal size, since an overfitted model puts all its rows into a tenth of the range. Rows
    of equal confidence share one.
    """
    confidences = np.nan_to_num(confidences)
    borders = np.sort(confidences)[np.arange(1, groups) * len(confidences) // groups]
    numbers = np.searchsorted(borders, confidences, side="right")
    members = (numbers == number for number in np.unique(numbers))
    return [[float(confidences[rows].mean()), float(right[rows].mean()), int(rows.sum())] for rows in members]


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """Says how far confidence is from accuracy, on average over the groups."""
    return sum(abs(sure - share) * rows for sure, share, rows in reliability(confidences, right)) / len(right)
