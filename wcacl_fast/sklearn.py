"""Estimators for scikit-learn. `fit` trains with the recipe, and the fitted estimator holds the whole run."""

import re
import shutil
import signal
from collections.abc import Mapping, Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, is_multilabel
from sklearn.utils.validation import check_is_fitted, validate_data

from wcacl_fast import api
from wcacl_fast.config.file import validated
from wcacl_fast.data.cache import in_memory_only
from wcacl_fast.data.memory import as_plain
from wcacl_fast.errors import InputError, Interrupted
from wcacl_fast.inference.model import Answer
from wcacl_fast.workflows.destinations import new_folder_at
from wcacl_fast.workflows.packed_run import PackedRun

__all__ = ["TextClassifier", "TextRegressor"]

_TASK = "label"
_NAME = re.compile(r"[\w+-]([\w .:/&+-]*[\w+-])?")  # which no reader trims, or takes for a list


class _TextEstimator(BaseEstimator):
    def __init__(
        self,
        encoder: str | PathLike[str] | None = None,
        minutes: float | None = None,
        *,
        steps: int | None = None,
        lr: float | None = None,
        texts: str = "joined",
        settings: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.encoder, self.minutes, self.steps, self.lr = encoder, minutes, steps, lr
        self.texts, self.settings, self.random_state = texts, settings, random_state

    def save(self, out: str | PathLike[str]) -> api.Run:
        """Writes the model as an ordinary run, whose task is "label", to export, serve or train further."""
        check_is_fitted(self)
        with new_folder_at(Path(out)) as draft:
            self._run.unpack(draft)
        return api.load_run(out)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_run")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.allow_nan = True
        tags.input_tags.two_d_array = False  # of numbers, as for scikit-learn's own vectorisers
        tags.non_deterministic = self.minutes is not None and self.steps is None
        return tags

    def _begin(self, X: Any, y: Any) -> list[list[str]]:
        """Forgets any earlier model, which a fit that fails must not leave beside other classes."""
        self.__dict__.pop("_run", None)
        rows = _rows_of(X)
        validate_data(self, X, y, skip_check_array=True)
        check_consistent_length(rows, y)
        if not rows:
            raise InputError("X has no rows. Give texts to learn from.")
        self.n_features_in_ = len(rows[0])
        return rows

    def _train(self, rows: Sequence[Sequence[str]], labels: Sequence[Any], **task: Any) -> Self:
        experiment = self._experiment(task)
        data = [(*texts, label) for texts, label in zip(rows, labels, strict=True)]
        try:
            with TemporaryDirectory() as folder, in_memory_only():
                self.results_ = api.train(experiment, folder, data=data).results
                shutil.rmtree(Path(folder, "checkpoints"), ignore_errors=True)
                self._run = PackedRun(Path(folder))
        except Interrupted as stop:  # a search would count it as a failed fit, and go on
            signal.raise_signal(stop.signal)
            raise
        return self

    def _experiment(self, task: dict[str, Any]) -> api.Experiment:
        unnamed = (
            [f"text_{n + 1}" for n in range(self.n_features_in_)] if self.n_features_in_ > 1 else ["text"]
        )
        columns = list(getattr(self, "feature_names_in_", unnamed))
        task |= {"name": _TASK, "train": api.IN_MEMORY, "text": columns, "tidy": False}
        task |= {"label": "target" if _TASK in columns else _TASK}
        task |= {"texts": self.texts} if len(columns) > 1 else {}
        seed = self.random_state
        keys = {
            "model.encoder": self.encoder and str(self.encoder),
            "train.minutes": self.minutes,
            "train.steps": self.steps,
            "train.lr": self.lr,
            "train.checkpoint_every": 0,
            **(self.settings or {}),
        }
        table: dict[str, Any] = {"task": task}
        table["seed"] = (
            int(seed) if isinstance(seed, Integral) else check_random_state(seed).randint(2**31 - 1)
        )
        for key, value in keys.items():
            section, _, name = key.partition(".")
            if not name or section == "seed":
                raise InputError(
                    f"settings: write {key!r} with its table, as in 'train.lr' or 'task.metric'."
                )
            if value is not None:
                table.setdefault(section, {})[name] = as_plain(value)  # a grid holds NumPy's numbers
        return validated(table | {"task": [task]}, type(self).__name__)

    def _answers(self, X: Any) -> list[Answer]:
        check_is_fitted(self)
        rows = _rows_of(X)
        validate_data(self, X, reset=False, skip_check_array=True, ensure_2d=False)
        if rows and len(rows[0]) != self.n_features_in_:
            raise InputError(
                f"X has {len(rows[0])} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Give the columns of text that it was fitted on."
            )
        return list(self._run.predict(map(tuple, rows)))


class TextClassifier(ClassifierMixin, _TextEstimator):
    """Fine-tunes an encoder on texts that have one class each, or any number of labels.

    The recipe chooses whatever is None.

    Args:
        encoder: A hub name or a folder.
        minutes: How long a fit takes.
        steps: So many steps instead, which makes a fit repeatable.
        lr: The peak learning rate.
        texts: Whether the columns of X are one document, "joined", or a "pair" to compare.
        settings: Any other keys of an experiment, such as {"model.max_length": 128, "task.metric": "f1"}.
        random_state: The seed.

    Attributes:
        classes_: The classes, sorted, in the type of y. For several labels, the numbers of y's columns.
        results_: The run's results, with its score on rows that it held out or cross-validated.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """X has a text for each row, or columns of texts. y has a class, or a 1 or 0 for each label."""
        rows = self._begin(X, y)
        return self._fit_labels(rows, y) if is_multilabel(y) else self._fit_classes(rows, y)

    def predict(self, X: Any) -> np.ndarray:
        """Gives each row's class, or a 1 or 0 for each label, as y had them."""
        answers = [answer["prediction"] for answer in self._answers(X)]
        if self._flag_type is None:
            places = {name: place for place, name in enumerate(self._names)}
            return self.classes_[[places[answer] for answer in answers]]
        flags = [[name in chosen for name in self._names] for chosen in map(set, answers)]
        return np.array(flags, self._flag_type).reshape(-1, len(self._names))

    def predict_proba(self, X: Any) -> np.ndarray:
        """Gives [rows, classes_]. A label that no training row had gets 0."""
        found = (answer["probabilities"] for answer in self._answers(X))
        table = np.array([[row.get(name, 0.0) for name in self._names] for row in found])
        table = table.reshape(-1, len(self._names))
        return table / table.sum(axis=1, keepdims=True) if self._flag_type is None else table  # in float64

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _fit_classes(self, rows: list[list[str]], y: Any) -> Self:
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        check_classification_targets(y)
        self.classes_, places = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError(f"y has only one class, {y.tolist()[0]!r}. Add rows of another.")
        self._names, self._flag_type = _names_for(self.classes_), None
        # Under any other metric, two classes get a threshold, and `predict` would not be the likelier one.
        keys = {"metric": "roc_auc", "class_weights": "softened"} if len(self._names) == 2 else {}
        return self._train(rows, [self._names[place] for place in places], **keys)

    def _fit_labels(self, rows: list[list[str]], y: Any) -> Self:
        flags = y.toarray() if issparse(y) else check_array(y, dtype=None, input_name="y")
        self.classes_ = np.arange(flags.shape[1])
        self._names, self._flag_type = _names_for(getattr(y, "columns", self.classes_)), flags.dtype
        labels = [[self._names[place] for place in np.flatnonzero(row > 0)] for row in flags]
        return self._train(rows, labels, kind="multilabel")


class TextRegressor(RegressorMixin, _TextEstimator):
    """Fine-tunes an encoder on texts that have a number each. Its arguments are those of `TextClassifier`."""

    def fit(self, X: Any, y: Any) -> Self:
        """X has a text for each row, or columns of texts."""
        rows = self._begin(X, y)
        values = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=np.float64, input_name="y")
        return self._train(rows, values.tolist(), kind="regression")

    def predict(self, X: Any) -> np.ndarray:
        return np.array([answer["prediction"] for answer in self._answers(X)], dtype=np.float64)


def _rows_of(X: Any) -> list[list[str]]:
    """A missing value is an empty text."""
    table = np.asarray(None if issparse(X) else X, dtype=object)
    if table.ndim not in (1, 2) or 0 in table.shape[1:]:
        raise InputError(
            f"X is of type {type(X).__name__}. Give the texts themselves, and no dense or sparse features: a "
            "list, an array or a Series of them, or a table with columns of them."
        )
    rows = (table[:, None] if table.ndim == 1 else table).tolist()
    return [[_text(as_plain(cell), number) for cell in row] for number, row in enumerate(rows)]


def _text(cell: Any, row: int) -> str:
    if cell is None or cell != cell:
        return ""
    if not isinstance(cell, str):
        raise InputError(
            f"X, row {row}: a value is of type {type(cell).__name__}, and no text. Give only the columns "
            "that are to be read, and each as strings."
        )
    return str(cell)


def _names_for(classes: Any) -> list[str]:
    """In the run, classes go by their own names if all can be read back as they are, and else by number."""
    names = list(map(str, classes))
    are_usable = len(set(names)) == len(names) and all(map(_NAME.fullmatch, names))
    return names if are_usable else [f"class {place}" for place in range(len(names))]
