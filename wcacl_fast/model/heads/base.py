"""What a type of head provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wcacl_fast.data.examples import Head
from wcacl_fast.model.heads.pooling import Features, Normal, Weights


class HeadWeights(NamedTuple):
    type: str  # a key of HEAD_TYPES
    parts: Weights  # "weight" and "bias" are the last layer, with a row for each label


class MixedLogits(NamedTuple):
    """Of each sequence's own head. W is the widest head's width; a narrower one's further logits are -inf."""

    sentences: Tensor  # [S, W]
    tokens: Tensor | None = None  # [T, W], if the features have tokens


class HeadType(nn.Module, ABC):
    """All heads of one type. Each part of their weights is one parameter, stacked over the heads.

    So every parameter takes part in every pass, whichever tasks a rank happens to train.
    """

    serves_tokens: ClassVar[bool] = False  # whether it has heads for the kinds that label every token
    reads_all_states: ClassVar[bool] = False  # whether it needs more of `Features.states` than first tokens
    reads_features: ClassVar[bool] = True  # whether its width is the pooler's, and not that of the states
    reads_texts_apart: ClassVar[bool] = False  # whether each text of a pair is a sequence of its own

    columns: Tensor  # [heads, W]: each head's rows of the last layer, then -1

    def __init__(self, heads: Mapping[Head, Weights]) -> None:
        super().__init__()
        self.heads, self._rows = list(heads), {}
        for part in next(iter(heads.values())):
            pieces = [weights[part] for weights in heads.values()]
            self.register_parameter(part, nn.Parameter(torch.cat(pieces)))
            self._rows[part] = dict(zip(heads, ranges(map(len, pieces)), strict=True))
        self.register_buffer("columns", table_of(list(self._rows["weight"].values())), persistent=False)

    @staticmethod
    @abstractmethod
    def fresh(head: Head, width: int, normal: Normal) -> Weights:
        """An untrained head's weights, on inputs of this width."""

    @abstractmethod
    def logits(self, head: Head, weights: Weights, features: Features) -> Tensor:
        """[S, labels] from fp32 `weights`, or a row for each token. Training, answers and ONNX all use it."""

    def forward(self, features: Features, which: Head | Tensor) -> Tensor | MixedLogits:
        """One head's logits for all sequences; or, given [S] places in `self.heads`, each sequence's own."""
        if isinstance(which, Head):
            return self.logits(which, self.weights_of(which), features)
        return self.mixed_logits(features, which)

    def mixed_logits(self, features: Features, places: Tensor) -> MixedLogits:
        """Computes every head for every sequence. A type may know better."""
        width = max(head.width for head in self.heads)
        each = [self.logits(head, self.weights_of(head), features) for head in self.heads]
        stacked = torch.stack([F.pad(x, (0, width - x.shape[1]), value=-torch.inf) for x in each])
        return MixedLogits(stacked[places, torch.arange(len(places), device=places.device)])

    def weights_of(self, head: Head) -> Weights:
        return {
            part: getattr(self, part)[rows[head].start : rows[head].stop].float()
            for part, rows in self._rows.items()
        }


def picked(logits: Tensor, columns: Tensor) -> Tensor:
    """Each row's `columns` of all heads' logits."""
    return logits.gather(1, columns.clamp(min=0)).masked_fill(columns < 0, -torch.inf)


def ranges(sizes: Iterable[int]) -> list[range]:
    """Of pieces that are laid end to end."""
    sizes = list(sizes)
    return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def table_of(columns: Sequence[range]) -> Tensor:
    """A row for each, filled up with -1."""
    width = max(map(len, columns))
    return torch.tensor([[*row, *[-1] * (width - len(row))] for row in columns])
