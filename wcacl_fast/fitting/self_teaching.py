"""`train.self_teach`: turns a solved head's answers to unlabelled rows into better targets than it gave.

Texts that lie close together mostly share a class, and the classes are about as common as among the labels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast.data.examples import Examples
from wcacl_fast.kinds.readers.classification import classes_of

_NEIGHBOURS, _ROWS_AT_ONCE, _ROUNDS = 10, 1024, 20
_MOST_WEIGHT = 2.0  # of all unlabelled rows, over that of the labelled ones


class Neighbourhoods:
    def __init__(self, features: Tensor) -> None:
        self.features, units = features, F.normalize(features - features.mean(0))
        count = min(1 + _NEIGHBOURS, len(units))
        self._nearest = torch.cat(
            [(part @ units.T).topk(count).indices for part in units.split(_ROWS_AT_ONCE)]
        )

    def targets(self, logits: Tensor, labelled: Examples) -> Tensor:
        """Gives [rows, classes] weights in the loss, from a head's logits and the task's labels."""
        chances = logits.softmax(1)[self._nearest].mean(1).clamp(min=1e-12)
        weights = torch.from_numpy(1 + labelled.targets[:, 1:].sum(1))
        totals = torch.bincount(torch.from_numpy(classes_of(labelled)), weights, logits.shape[1])
        for _ in range(_ROUNDS):  # Sinkhorn's
            chances = F.normalize(chances * totals / chances.sum(0).clamp(min=1e-12), p=1)
        return F.normalize(chances.square(), p=1) * min(_MOST_WEIGHT * len(labelled) / len(logits), 1)
