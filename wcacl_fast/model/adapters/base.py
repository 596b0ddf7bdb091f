"""What a type of adapter provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from wcacl_fast.batching.packing import Batch
from wcacl_fast.config import ModelConfig
from wcacl_fast.model.encoders import PackedEncoder
from wcacl_fast.model.encoders.base import Branch
from wcacl_fast.model.heads.pooling import Normal, Weights
from wcacl_fast.ops.routed import Routes


@dataclass(frozen=True)
class AdapterDesign:
    type: str  # a key of ADAPTER_TYPES
    size: int  # LoRA's rank, or the width of a PAL
    scale: float = 1.0
    heads: int = 1
    dropout: float = 0.0


class AdapterWeights(NamedTuple):
    design: AdapterDesign
    parts: Weights  # a bias has one dimension, which spares it weight decay


class AdapterType(nn.Module, ABC):
    """All adapters of one design, in every layer. Each part of their weights is one parameter.

    So every parameter takes part in every pass, whichever tasks a rank happens to train.
    """

    def __init__(self, design: AdapterDesign, encoder: PackedEncoder, members: Sequence[Weights]) -> None:
        super().__init__()
        self.design, self.count, self.depth = design, len(members), len(encoder.layers)
        for part in members[0]:
            self.register_parameter(part, nn.Parameter(torch.cat([parts[part] for parts in members])))

    def forward(self) -> Weights:
        """Copies for one pass. ZeRO-3 has the weights whole only within this call, and in its backward
        pass."""
        return {part: x.clone() for part, x in self.named_parameters()}

    def weights_of(self, slot: int) -> Weights:
        return {
            part: x.detach().chunk(self.count)[slot].float().clone() for part, x in self.named_parameters()
        }

    def pads_on(self, device: torch.device) -> bool:
        """Whether its branches take memory there as if every sequence were as long as the longest."""
        return False

    @staticmethod
    @abstractmethod
    def design_for(model: ModelConfig, width: int) -> AdapterDesign: ...

    @staticmethod
    @abstractmethod
    def fresh(design: AdapterDesign, encoder: PackedEncoder, normal: Normal) -> Weights:
        """One untrained adapter's."""

    @abstractmethod
    def branches(self, parts: Weights, routes: Routes, batch: Batch, key: Tensor | None) -> Sequence[Branch]:
        """One for each layer, from the `parts` that `forward` returns."""

    @staticmethod
    @abstractmethod
    def attach(
        adapter: AdapterWeights, encoder: PackedEncoder, stock: nn.Module, mask: Tensor
    ) -> list[RemovableHandle]:
        """Hooks one adapter into the encoder's twin of `transformers`, for padded inputs with this mask."""

    @staticmethod
    def merge(adapter: AdapterWeights, encoder: PackedEncoder, stock: nn.Module) -> bool:
        """Adds it to that twin's own weights, if it can be."""
        return False
