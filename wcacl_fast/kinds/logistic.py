"""Between logits and probabilities. SciPy has these too, but answering must work without it."""

import numpy as np


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    """In float64."""
    values = logits.astype(np.float64)
    with np.errstate(invalid="ignore"):  # a model that has diverged gives NaN
        values -= np.maximum.reduce(values, axis, keepdims=True)
    np.exp(values, values)
    values /= np.add.reduce(values, axis, keepdims=True)
    return values


def sigmoid(logits: np.ndarray | float) -> np.ndarray:
    """In float64."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-np.asarray(logits, np.float64)))


def log_sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.minimum(logits, 0) - np.log1p(np.exp(-np.abs(logits)))


def logit(probabilities: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probabilities / (1 - probabilities))
