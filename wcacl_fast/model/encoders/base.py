"""What the rest of the package asks of any encoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from wcacl_fast.batching.packing import Batch
from wcacl_fast.model.heads.pooling import PoolerDesign

if TYPE_CHECKING:  # it takes a second and a half to import
    from transformers import PreTrainedModel


class StockClassifier(NamedTuple):
    """How the family's sequence classifier in `transformers` is built, and what it calls its modules."""

    dense: str  # the pooler's linear layer
    output: str = "classifier"
    spans: str = "qa_outputs"  # the last layer of its model for question answering
    norm: str | None = None  # the pooler's LayerNorm
    pooler: PoolerDesign = PoolerDesign()
    can_average: bool = False  # whether its configuration has `classifier_pooling`


class Branch:
    """What adapters add to one layer in one pass. With `first_only`, a row stands for each sequence."""

    def corrected(self, matrix: str, y: Tensor, x: Tensor, outputs: slice, first_only: bool) -> Tensor:
        """y is x times those `outputs` of the layer's matrix of that name. It may be overwritten."""
        return y

    def added(self, residual: Tensor, x: Tensor, first_only: bool) -> Tensor:
        """`residual` is what the feed-forward block's output is added to, and x what attention read."""
        return residual


Branches = Sequence[Sequence[Branch]]  # by layer, or empty


class Encoder(nn.Module, ABC):
    packed: ClassVar[bool]  # whether it runs without padding
    config: PretrainedConfig
    max_length: int
    stock_classifier: StockClassifier | None = None

    @abstractmethod
    def forward(self, batch: Batch, key: Tensor | None, first_only: bool, branches: Branches = ()) -> Tensor:
        """[T, H], or with `first_only` each sequence's first token, [S, H]. No `key` means no dropout."""

    @abstractmethod
    def pads_on(self, device: torch.device) -> bool:
        """Whether a pass there takes memory as if every sequence were as long as its longest."""

    @abstractmethod
    def recompute_activations(self) -> None:
        """From now on, keeps only each layer's input for the backward pass."""

    @abstractmethod
    def layer_list(self) -> nn.ModuleList | None:
        """From the lowest up. None if no one list holds each layer with weights of its own."""

    @abstractmethod
    def to_transformers(self) -> "PreTrainedModel":
        """With these weights. A pooler that it may have is the caller's to fill."""

    def keep_rows_apart(self) -> None:
        """From now on, no row's answer depends on the other rows of its pass. Not for a back end."""

    def tables(self) -> list[Tensor]:
        """Parameters that are only looked up, and so need no 16-bit copy."""
        return []
