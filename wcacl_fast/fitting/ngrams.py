"""`train.ngrams`: fits a task's model of n-grams, and weighs it against the head by out-of-fold logits."""

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import minimize
from torch import Tensor

from wcacl_fast.data.examples import Examples
from wcacl_fast.fitting.linear import SummedLoss, inner_folds
from wcacl_fast.model.ngrams import Ngrams, padded_parts, tfidf
from wcacl_fast.tasks import Task

_MOST_BUCKETS, _MOST_WEIGHTS, _BUCKETS_A_TOKEN = 2**17, 2**22, 4
_PENALTY = 0.5
# Of the head, the n-grams and a constant. The head keeps some say, since it has yet to train.
_WEIGHTS = (0.5, 1.5), (0.0, 30.0), (-10.0, 10.0)
_LEAST_GAIN, _LEAST_SHARE_GAINED = 3.0, 0.005  # of the summed loss. Chance gains a half on average


def fit_ngrams(task: Task, sample: Examples, of_head: Tensor, trains: bool) -> Ngrams | None:
    """`of_head` are the head's out-of-fold logits for a `sample` of the rows. None if n-grams add nothing."""
    if not (folds := inner_folds(sample)):
        return None
    rarity = _rarity(task.train, task.head.width)
    terms, of_ngrams = _matrix(sample, rarity), np.zeros(of_head.shape, dtype=np.float32)
    for held_out in folds:
        weight, bias = _ridge(task, sample.take_rows(np.flatnonzero(~held_out)), terms[~held_out])
        of_ngrams[held_out] = terms[held_out] @ weight + bias

    usual, loss = of_head.mean(0), SummedLoss(sample, task.head)
    parts = torch.stack([of_head - usual, torch.from_numpy(of_ngrams), torch.ones_like(of_head)], 2).double()

    def loss_under(weights: np.ndarray) -> float:
        return loss(usual + parts @ torch.from_numpy(weights)).item()

    alone = minimize(loss_under, [1, 0, 0], bounds=[_WEIGHTS[0], (0, 0), _WEIGHTS[2]])
    blend = minimize(loss_under, alone.x, bounds=_WEIGHTS)
    if alone.fun - blend.fun < max(_LEAST_GAIN, _LEAST_SHARE_GAINED * alone.fun):
        return None
    share, factor, shift = blend.x.tolist()
    if trains and task.head.kind == "regression":  # two whole estimates must not add up to more than one
        share, factor = (part / max(share + factor, 1) for part in (share, factor))
    weight, bias = _ridge(task, task.train, _matrix(task.train, rarity))
    constant = factor * torch.from_numpy(bias) + (1 - share) * usual + shift
    return Ngrams(rarity, factor * torch.from_numpy(weight), constant, torch.tensor(share))


def _rarity(examples: Examples, labels: int) -> Tensor:
    buckets = min(_BUCKETS_A_TOKEN * len(examples.tokens), _MOST_BUCKETS, _MOST_WEIGHTS // labels)
    rows_with = np.bincount(_matrix(examples, torch.ones(buckets)).indices, minlength=buckets)
    return torch.from_numpy(1 + np.log((1 + len(examples)) / (1 + rows_with))).float()


def _matrix(examples: Examples, rarity: Tensor) -> sparse.csr_array:
    entries = []
    for rows, ids, mask in padded_parts(examples):
        buckets, values = (part.numpy() for part in tfidf(ids, mask, rarity))
        entries.append((values[values > 0], np.array(rows)[values.nonzero()[0]], buckets[values > 0]))
    values, owners, buckets = map(np.concatenate, zip(*entries, strict=True))
    places = owners.astype(np.int32), buckets.astype(np.int32)
    return sparse.csr_array((values, places), (len(examples), len(rarity)))


def _ridge(task: Task, examples: Examples, terms: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """It serves classes, sets of them and numbers alike. Its outputs have a mean of 0."""
    from sklearn.linear_model import Ridge

    targets, has_classes = task.kind.ideal_logits(examples), task.head.kind == "classification"
    assert targets is not None
    row_weights = 1 + examples.targets[:, 1:].sum(1) if has_classes else None
    targets = targets - np.average(targets, 0, row_weights)
    used, weight = np.unique(terms.indices), np.zeros((terms.shape[1], targets.shape[1]), dtype=np.float32)
    model = Ridge(_PENALTY, tol=1e-3).fit(terms[:, used], targets, row_weights)
    weight[used] = model.coef_.reshape(targets.shape[1], -1).T
    return weight, np.reshape(model.intercept_, -1).astype(np.float32)
