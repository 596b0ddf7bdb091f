"""Linear models on given features. All that they choose, they choose on folds of the training rows."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, sparse
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import LinearSVC
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.extmath import safe_sparse_dot

from bench.problems import Problem, score

_ROWS_TO_ROTATE = 5000  # at most, since it takes a table of all their products
_GENEROSITIES = np.geomspace(0.7, 1.5, 9)  # labels that are answered, for each true one


def fit(problem: Problem, train: Any, test: Any) -> np.ndarray:
    """Takes features with a row for each target, and gives the test rows' logits."""
    with warnings.catch_warnings(action="ignore"):  # a weak penalty may not converge, or a fold lack a label
        return _fit(problem, train, test)


def _fit(problem: Problem, train: Any, test: Any) -> np.ndarray:
    targets = problem.targets
    if problem.kind == "regression":
        return RidgeCV(np.logspace(-2, 2, 9)).fit(train, targets).predict(test)[:, None]
    if problem.has_pairs:
        model = LogisticRegression(class_weight="balanced" if problem.balances else None, max_iter=200)
        search = GridSearchCV(model, {"C": [0.1, 1, 10, 100]}, scoring="neg_log_loss", cv=3)
        return search.fit(train, targets).predict_log_proba(test)
    if problem.kind == "tagging":
        models = [partial(_margins, strength) for strength in (0.1, 1, 10)]
    else:
        train, test = _rotated(train, test)
        models = [partial(_ridge, penalty) for penalty in (0.1, 0.3, 1, 3)]
        models += [partial(_logistic, strength) for strength in (1, 10, 100)]
    trials = {model: _cross_validated(problem, model, train) for model in models}
    best = max(trials, key=trials.__getitem__)
    return best(problem, train, targets, test) - trials[best][1]


def at_best_threshold(problem: Problem, logits: np.ndarray, truths: list) -> tuple[float, float]:
    """Gives the score of the test rows, and what to take off their logits for it. All labels share that."""
    thresholds = [0.0]
    if problem.kind == "multilabel":
        shares = _GENEROSITIES * sum(map(len, truths)) / logits.size
        thresholds = np.quantile(logits, 1 - shares.clip(max=1)).tolist()
    return max((score(problem.kind, truths, problem.answers(logits - each)), each) for each in thresholds)


def _cross_validated(
    problem: Problem, model: Callable[..., np.ndarray], features: Any
) -> tuple[float, float]:
    rows = np.arange(len(problem.train))
    owners = np.repeat(rows, list(map(len, problem.train))) if problem.kind == "tagging" else rows
    logits = np.empty((len(owners), len(problem.labels)))
    for _, held_rows in problem.folds():
        held = np.isin(owners, held_rows)
        logits[held] = model(problem, features[~held], problem.targets[~held], features[held])
    whole, truths = problem.divided(rows, rows)
    return at_best_threshold(whole, logits, truths)


def _rotated(train: Any, test: Any) -> tuple[Any, Any]:
    """Keeps all products with training rows, and so every model's answers, in one column for each row."""
    if not sparse.issparse(train) or train.shape[0] > _ROWS_TO_ROTATE:
        return train, test
    among, across = (safe_sparse_dot(train, each.T, dense_output=True) for each in (train, test))
    factor = linalg.cholesky(among + 1e-6 * np.eye(len(among)), lower=True)
    return factor.astype(np.float32), linalg.solve_triangular(factor, across, lower=True).T.astype(np.float32)


def _ridge(penalty: float, problem: Problem, train: Any, targets: np.ndarray, test: Any) -> np.ndarray:
    if targets.ndim == 2:
        return Ridge(penalty).fit(train, targets).predict(test)
    flags, weights = np.eye(len(problem.labels))[targets], compute_sample_weight("balanced", targets)
    return Ridge(penalty).fit(train, flags, weights).predict(test)


def _logistic(strength: float, problem: Problem, train: Any, targets: np.ndarray, test: Any) -> np.ndarray:
    model = LogisticRegression(C=strength, class_weight="balanced", max_iter=200)
    model = (OneVsRestClassifier(model) if targets.ndim == 2 else model).fit(train, targets)
    probabilities = np.zeros((test.shape[0], len(problem.labels)))
    probabilities[:, model.classes_] = model.predict_proba(test)
    return probabilities


def _margins(strength: float, problem: Problem, train: Any, targets: np.ndarray, test: Any) -> np.ndarray:
    model = LinearSVC(C=strength, tol=1e-2, random_state=problem.seed).fit(train, targets)
    margins = model.decision_function(test)
    logits = np.full((test.shape[0], len(problem.labels)), -np.inf)
    logits[:, model.classes_] = margins if margins.ndim == 2 else np.c_[-margins, margins]
    return logits
