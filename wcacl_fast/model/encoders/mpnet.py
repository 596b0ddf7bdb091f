"""MPNet: BERT, whose attention adds a learnt bias for the distance between two tokens."""

import math

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from wcacl_fast.batching.packing import Batch
from wcacl_fast.model.encoders import bert
from wcacl_fast.model.encoders.base import StockClassifier
from wcacl_fast.model.encoders.packed import StockWeights, within_reach
from wcacl_fast.ops.attention import DistanceBias
from wcacl_fast.ops.lookup import lookup

# `transformers` fixes these, whatever the configuration says.
_FIRST_POSITION = 2
_BUCKETS_A_SIDE, _EXACT, _FARTHEST = 16, 8, 128


def _buckets(distances: Tensor) -> Tensor:
    """Short distances have a bucket each, and longer ones share buckets that widen geometrically."""
    size = distances.abs()
    share = (size.clamp(min=_EXACT) / _EXACT).log() / math.log(_FARTHEST / _EXACT)
    shared = (_EXACT + (share * (_BUCKETS_A_SIDE - _EXACT)).long()).clamp(max=_BUCKETS_A_SIDE - 1)
    return torch.where(size < _EXACT, size, shared) + _BUCKETS_A_SIDE * (distances > 0)


class Embeddings(bert.Embeddings):
    buckets: Tensor  # by distance

    def __init__(self, weights: StockWeights, settings: bert.Settings, max_length: int) -> None:
        super().__init__(weights, settings)
        self.biases = weights.take("encoder.relative_attention_bias.weight")  # [buckets, heads]
        self.register_buffer("buckets", _buckets(torch.arange(1 - max_length, max_length)), persistent=False)

    def forward(self, batch: Batch, key: Tensor | None) -> tuple[Tensor, DistanceBias]:  # type: ignore[override]
        """All layers share the bias."""
        biases = lookup(self.biases, within_reach(self.buckets, batch))
        return super().forward(batch, key), DistanceBias(biases.T.contiguous())

    def tables(self) -> list[Tensor]:
        return [*super().tables(), self.biases]


class MpNet(bert.Bert):
    names = bert.Names(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        merge="attention.attn.o",
        merge_norm="attention.LayerNorm",
    )
    stock_classifier = StockClassifier(dense="classifier.dense", output="classifier.out_proj")
    has_relative_positions = True

    def settings_of(self, config: PretrainedConfig) -> bert.Settings:
        return super().settings_of(config)._replace(first_position=_FIRST_POSITION)

    def make_embeddings(self, weights: StockWeights, settings: bert.Settings) -> nn.Module:
        return Embeddings(weights, settings, self.max_length)

    def embed(self, batch: Batch, key: Tensor | None) -> tuple[Tensor, DistanceBias]:
        return self.embeddings(batch, key)
