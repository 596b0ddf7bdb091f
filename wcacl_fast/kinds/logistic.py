"""Between logits and probabilities. SciPy has these too, but answering must work without it."""

import numpy as np


def softmax(logits: np.ndarray, axis: int) -> np.ndarray:
    """In float64."""
    with np.errstate(invalid="ignore"):  # a model that has diverged gives NaN
        odds = np.exp(np.subtract(logits, logits.max(axis, keepdims=True), dtype=np.float64))
    odds /= odds.sum(axis, keepdims=True)
    return odds


def sigmoid(logits: np.ndarray | float) -> np.ndarray:
    """In float64."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(np.negative(logits, dtype=np.float64)))


def log_sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.minimum(logits, 0) - np.log1p(np.exp(-np.abs(logits)))


def logit(probabilities: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(probabilities / (1 - probabilities))
