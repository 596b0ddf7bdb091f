"""DeBERTa-v2 and v3: BERT, whose attention also scores each token against an embedding of the distance."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PretrainedConfig

from wcacl_fast.batching.packing import Batch
from wcacl_fast.model.activations import activation_named
from wcacl_fast.model.encoders import bert
from wcacl_fast.model.encoders.base import StockClassifier
from wcacl_fast.model.encoders.packed import (
    Dropouts,
    StockWeights,
    Turn,
    UnsupportedVariant,
    dropout_at,
    require_settings,
    within_reach,
)
from wcacl_fast.model.heads.pooling import PoolerDesign
from wcacl_fast.ops.attention import Disentangled
from wcacl_fast.ops.dropout import dropout
from wcacl_fast.ops.linear import linear
from wcacl_fast.ops.lookup import lookup

_FIRST_SITE = 1 << 16  # of dropout, beyond those of BERT's layers


class Distances(NamedTuple):
    """The embeddings of the distances that a pass can have. On short texts that is a fraction of them."""

    rows: Tensor  # [R, H]
    by_distance: Tensor  # int32: each one's row


def _rows_by_distance(config: PretrainedConfig) -> Tensor:
    """Near distances have a row each. With `position_buckets`, far ones share rows on a logarithmic scale."""
    offsets = -torch.arange(1 - config.max_position_embeddings, config.max_position_embeddings)  # query - key
    farthest = config.max_relative_positions
    span = farthest = farthest if farthest > 0 else config.max_position_embeddings
    if (buckets := getattr(config, "position_buckets", -1)) > 0:
        span, near, size = buckets, buckets // 2, offsets.abs()
        share = (size.clamp(min=near) / near).log() / torch.tensor((farthest - 1) / near).log()
        offsets = torch.where(
            size <= near, offsets, ((share * (near - 1)).ceil().long() + near) * offsets.sign()
        )
    return (offsets + span).clamp(0, 2 * span - 1).int()


class Embeddings(bert.Embeddings):
    rows: Tensor  # by distance

    def __init__(self, weights: StockWeights, settings: bert.Settings, config: PretrainedConfig) -> None:
        super().__init__(weights, settings)
        self.distances = weights.take("encoder.rel_embeddings.weight")
        self.distance_norm_weight = weights.take_if_present("encoder.LayerNorm.weight")
        self.distance_norm_bias = weights.take_if_present("encoder.LayerNorm.bias")
        self.register_buffer("rows", _rows_by_distance(config), persistent=False)
        self._rows_on_host = self.rows.numpy().copy()

    def forward(self, batch: Batch, key: Tensor | None) -> tuple[Tensor, Distances]:  # type: ignore[override]
        reached = within_reach(self._rows_on_host, batch)  # falling
        first, last = int(reached[-1]), int(reached[0])
        rows = lookup(self.distances, torch.arange(first, last + 1, device=self.rows.device))
        if self.distance_norm_weight is not None and self.distance_norm_bias is not None:
            norm = self.distance_norm_weight.float(), self.distance_norm_bias.float()
            rows = F.layer_norm(rows, rows.shape[1:], *norm, self.settings.eps)
        x = super().forward(batch, key)
        return x, Distances(rows.to(x.dtype), within_reach(self.rows, batch) - first)

    def tables(self) -> list[Tensor]:
        return [*super().tables(), self.distances]


class Layer(bert.Layer):
    distance_weight: Tensor | None
    distance_bias: Tensor | None

    def __init__(self, weights: StockWeights, names: bert.Names, settings: bert.Settings, index: int) -> None:
        super().__init__(weights, names, settings, index)
        weights = weights.under(f"{names.layers}.{index}.attention.self")
        self.dropouts.append((_FIRST_SITE + 1 + index, settings.dropout))  # on the distances
        self.distance_weight, self.distance_bias = (
            weights.weight_and_bias("pos_query_proj", "pos_key_proj")
            if "pos_key_proj.weight" in weights
            else (None, None)  # `share_att_key`: distances are projected as tokens are
        )
        if self.distance_weight is None:  # and the projected distances serve all tasks of a pass
            self.fixed_outputs = {"qkv": 2 * self.qkv_weight.shape[1]}

    def positions(self, distances: Distances, dropouts: Dropouts) -> Disentangled:
        weight, bias, width = self.distance_weight, self.distance_bias, distances.rows.shape[1]
        if weight is None or bias is None:
            weight, bias = self.qkv_weight[: 2 * width], self.qkv_bias[: 2 * width]
        rows = dropout(distances.rows, *dropouts)
        queries, keys = (half.contiguous() for half in (linear(rows, weight) + bias).chunk(2, 1))
        return Disentangled(keys, queries, distances.by_distance, scale_factor=3)


class Convolution(nn.Module):
    """v2 adds a convolution over the embeddings to the first layer's output."""

    def __init__(self, weights: StockWeights, settings: bert.Settings, activation: str) -> None:
        super().__init__()
        self.weight, self.bias = weights.weight_and_bias("encoder.conv.conv")  # [H, H, taps], [H]
        self.norm_weight, self.norm_bias = weights.weight_and_bias("encoder.conv.LayerNorm")
        self.settings, self.activation = settings, activation_named(activation).forward

    def forward(
        self, x: Tensor, residual: Tensor, batch: Batch, key: Tensor | None, first_only: bool
    ) -> Tensor:
        centres = batch.offsets[:-1] if first_only else torch.arange(len(x), device=x.device)
        reach = self.weight.shape[2] // 2
        taps = centres[:, None] + torch.arange(-reach, reach + 1, device=x.device)
        existing = taps.clamp(0, len(x) - 1)
        inside = (taps == existing) & (batch.owners[existing] == batch.owners[centres, None])
        patches = (x[existing] * inside[..., None]).mT.flatten(1)
        out = linear(patches, self.weight.flatten(1)) + self.bias
        out = self.activation(dropout(out, dropout_at(_FIRST_SITE, self.settings.dropout, key)))
        return F.layer_norm(residual + out, x.shape[1:], self.norm_weight, self.norm_bias, self.settings.eps)


class ConvolvedLayer(nn.Module):
    def __init__(self, layer: Layer, convolution: Convolution) -> None:
        super().__init__()
        self.layer, self.convolution = layer, convolution

    def forward(self, x: Tensor, turn: Turn, distances: Distances) -> Tensor:
        return self.convolution(x, self.layer(x, turn, distances), turn.batch, turn.key, turn.first_only)


class Deberta(bert.Bert):
    names = bert.Names(qkv=tuple(f"attention.self.{part}_proj" for part in ("query", "key", "value")))
    has_relative_positions = True

    def build(self, config: PretrainedConfig, weights: StockWeights) -> None:
        head_size = config.hidden_size // config.num_attention_heads
        require_settings(config, relative_attention=True, attention_head_size=head_size, conv_groups=1)
        if set(config.pos_att_type or ()) != {"c2p", "p2c"}:
            raise UnsupportedVariant(f"its pos_att_type is {config.pos_att_type!r}")
        self.stock_classifier = StockClassifier(
            dense="pooler.dense", pooler=PoolerDesign(activation=config.pooler_hidden_act)
        )
        super().build(config, weights)

    def make_embeddings(self, weights: StockWeights, settings: bert.Settings) -> nn.Module:
        return Embeddings(weights, settings, self.config)

    def make_layer(self, weights: StockWeights, settings: bert.Settings, index: int) -> nn.Module:
        layer = Layer(weights, self.names, settings, index)
        if index == 0 and "encoder.conv.conv.weight" in weights:
            return ConvolvedLayer(
                layer, Convolution(weights, settings, getattr(self.config, "conv_act", "tanh"))
            )
        return layer

    def embed(self, batch: Batch, key: Tensor | None) -> tuple[Tensor, Distances]:
        return self.embeddings(batch, key)
