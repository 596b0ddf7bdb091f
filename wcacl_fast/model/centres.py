"""Where a task's training classes lie among the features that its head reads.

A row's distance is 1 less its cosine with the nearest class's centre, once the directions in which the rows
of one class differ most are damped. That is a Mahalanobis distance (Lee et al. 2018) between directions.
"""

from base64 import b64decode, b64encode
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

LEAST_ROWS = 3  # of a class. The centre of fewer would be a row, and no statistic

_DIRECTIONS = 64
_ROWS_A_PART = 4096


class Centres(NamedTuple):
    classes: Tensor  # [classes, width], each of length 1
    damping: Tensor  # [directions, width], orthogonal. The square of a length is the share that is taken off

    @classmethod
    def fit(cls, features: np.ndarray, classes: np.ndarray) -> "Centres | None":
        """Takes a class for each row of the features. Gives None if no class has enough rows."""
        kept = np.bincount(classes)[classes] >= LEAST_ROWS
        if not kept.any():
            return None
        rows = F.normalize(torch.from_numpy(features[kept]))
        numbers = torch.from_numpy(np.unique(classes[kept], return_inverse=True)[1])

        def means(x: Tensor) -> Tensor:
            sizes = numbers.bincount()
            return x.new_zeros(len(sizes), x.shape[1]).index_add(0, numbers, x) / sizes[:, None]

        within = (rows - means(rows)[numbers]).nan_to_num().double()
        variances, directions = torch.linalg.eigh(within.T @ within)
        shares = 1 - (1 + variances.clamp(min=0) / variances.mean().clamp(min=1e-12)).rsqrt()
        damping = (directions * shares.sqrt()).T[-_DIRECTIONS:].float()
        return cls(F.normalize(means(_damped(rows, damping))), damping)

    def distances(self, features: Tensor) -> Tensor:
        """[S, width] -> [S]. Answers and ONNX share this code."""
        return 1 - F.linear(_damped(features, self.damping), self.classes).amax(1)

    def distances_of(self, features: np.ndarray) -> np.ndarray:
        return torch.cat(list(map(self.distances, torch.from_numpy(features).split(_ROWS_A_PART)))).numpy()

    def as_text(self) -> str:
        halved = {name: part.half().contiguous() for name, part in self._asdict().items()}
        return b64encode(safetensors.torch.save(halved)).decode()

    @staticmethod
    @lru_cache(maxsize=16)
    def from_text(text: str) -> "Centres":
        return Centres(**{name: x.float() for name, x in safetensors.torch.load(b64decode(text)).items()})


def _damped(features: Tensor, damping: Tensor) -> Tensor:
    return F.normalize(features - F.linear(features, damping) @ damping)
