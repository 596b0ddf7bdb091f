"""BERT. Its relatives subclass it, and say how they differ."""

from typing import Any, ClassVar, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig

from wcacl_fast.batching.packing import Batch
from wcacl_fast.model.encoders.base import StockClassifier
from wcacl_fast.model.encoders.packed import (
    Dropouts,
    PackedEncoder,
    PackedLayer,
    StockWeights,
    Turn,
    dropout_at,
    require_settings,
)
from wcacl_fast.ops.attention import Positions
from wcacl_fast.ops.dropout import dropout
from wcacl_fast.ops.gelu import bias_gelu
from wcacl_fast.ops.layer_norm import residual_layer_norm
from wcacl_fast.ops.lookup import lookup


class Names(NamedTuple):
    """What `transformers` calls the list of layers, and the modules of a layer."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    merge: str = "attention.output.dense"
    merge_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    down_norm: str = "output.LayerNorm"


class Settings(NamedTuple):
    heads: int
    eps: float
    dropout: float  # on the embeddings, and after the feed-forward block
    attention_dropout: float  # on attention's weights
    merge_dropout: float  # on attention's output
    first_position: int = 0


class Embeddings(nn.Module):
    def __init__(self, weights: StockWeights, settings: Settings) -> None:
        super().__init__()
        self.settings, weights = settings, weights.under("embeddings")
        self.words = weights.take("word_embeddings.weight")
        self.positions = weights.take_if_present("position_embeddings.weight")
        self.segments = weights.take_if_present("token_type_embeddings.weight")
        self.norm_weight, self.norm_bias = weights.weight_and_bias("LayerNorm")

    def forward(self, batch: Batch, key: Tensor | None) -> Tensor:
        x = lookup(self.words, batch.tokens)
        if self.positions is not None:
            x = x + lookup(self.positions, batch.positions + self.settings.first_position)
        if self.segments is not None:
            x = x + lookup(self.segments, batch.segments)
        x = F.layer_norm(x, x.shape[1:], self.norm_weight.float(), self.norm_bias.float(), self.settings.eps)
        return dropout(x.to(self.norm_weight.dtype), dropout_at(0, self.settings.dropout, key))

    def tables(self) -> list[Tensor]:
        return [table for table in (self.words, self.positions, self.segments) if table is not None]


class Layer(PackedLayer):
    """No product adds its bias: the kernel after it does."""

    def __init__(self, weights: StockWeights, names: Names, settings: Settings, index: int) -> None:
        super().__init__()
        weights = weights.under(f"{names.layers}.{index}")
        self.qkv_weight, self.qkv_bias = weights.weight_and_bias(*names.qkv)
        self.merge_weight, self.merge_bias = weights.weight_and_bias(names.merge)
        self.merge_norm_weight, self.merge_norm_bias = weights.weight_and_bias(names.merge_norm)
        self.up_weight, self.up_bias = weights.weight_and_bias(names.up)
        self.down_weight, self.down_bias = weights.weight_and_bias(names.down)
        self.down_norm_weight, self.down_norm_bias = weights.weight_and_bias(names.down_norm)
        self.heads, self.eps = settings.heads, settings.eps
        rates = settings.attention_dropout, settings.merge_dropout, settings.dropout
        self.dropouts = list(enumerate(rates, start=1 + len(rates) * index))

    def compute(self, x: Tensor, turn: Turn, relative: Any, dropouts: Dropouts) -> Tensor:
        """[T, H] -> [T, H], or first tokens [S, H]. `relative` is for subclasses: see `positions`."""
        on_attention, on_merge, on_down, *others = dropouts
        positions = self.positions(relative, others)
        asking, context = self.self_attention(x, self.qkv_bias, turn, on_attention, positions)
        merged = self.project("merge", context, turn)
        attended = residual_layer_norm(
            merged, self.merge_bias, asking, self.merge_norm_weight, self.merge_norm_bias, self.eps, on_merge
        )
        down = self.project("down", bias_gelu(self.project("up", attended, turn), self.up_bias), turn)
        residual = self.with_branches(attended, x, turn)
        return residual_layer_norm(
            down, self.down_bias, residual, self.down_norm_weight, self.down_norm_bias, self.eps, on_down
        )

    def positions(self, relative: Any, dropouts: Dropouts) -> Positions | None:
        """How distances enter this layer's attention, given what the encoder hands to all its layers."""
        return relative


class Bert(PackedEncoder):
    names: ClassVar[Names] = Names()
    stock_classifier = StockClassifier(dense="bert.pooler.dense")

    def build(self, config: PretrainedConfig, weights: StockWeights) -> None:
        require_settings(config, position_embedding_type="absolute")
        settings = self.settings_of(config)
        self.max_length = config.max_position_embeddings - settings.first_position
        self.embeddings = self.make_embeddings(weights, settings)
        self.layers = nn.ModuleList(
            self.make_layer(weights, settings, index) for index in range(config.num_hidden_layers)
        )

    def settings_of(self, config: PretrainedConfig) -> Settings:
        require_settings(config, hidden_act="gelu")
        rate, on_attention = config.hidden_dropout_prob, config.attention_probs_dropout_prob
        return Settings(config.num_attention_heads, config.layer_norm_eps, rate, on_attention, rate)

    def make_embeddings(self, weights: StockWeights, settings: Settings) -> nn.Module:
        return Embeddings(weights, settings)

    def make_layer(self, weights: StockWeights, settings: Settings, index: int) -> nn.Module:
        return Layer(weights, self.names, settings, index)
