"""BERT and its close relatives over concatenated sequences: no padding is ever computed."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel, PretrainedConfig, PreTrainedModel

from wcacl_fast.batching.packing import Batch
from wcacl_fast.model.families import Family
from wcacl_fast.ops.attention import attention, first_token_attention, pads
from wcacl_fast.ops.dropout import Dropout, dropout
from wcacl_fast.ops.gelu import bias_gelu
from wcacl_fast.ops.layer_norm import residual_layer_norm
from wcacl_fast.ops.linear import linear


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))  # loaded weights take its place


def _dropout(p: float, key: Tensor | None, site: int) -> Dropout | None:
    return Dropout(p, key, site) if key is not None and p else None


class _Lookup(torch.autograd.Function):
    """Rows of a table. Where its gradient already exists they are added to it, and no dense one is made."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.table, ctx.rows = table, rows
        return table.index_select(0, rows).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        table, rows = ctx.table, ctx.rows
        if hasattr(table, "in_place"):
            table.grad.index_add_(0, rows, grad)
            return None, None
        # In fp32: a 16-bit sum over a thousand tokens of one segment would lose most of them.
        return grad.new_zeros(table.shape).index_add_(0, rows, grad).to(table.dtype), None


class Embeddings(nn.Module):
    def __init__(self, config: PretrainedConfig, family: Family) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.words = _parameter(config.vocab_size, hidden)
        self.positions = _parameter(config.max_position_embeddings, hidden)
        self.segments = _parameter(config.type_vocab_size, hidden) if family.has_segments else None
        self.norm_weight, self.norm_bias = _parameter(hidden), _parameter(hidden)
        self.first_position = config.pad_token_id + 1 if family.counts_from_pad_id else 0
        self.eps = getattr(config, "layer_norm_eps", 1e-12)
        self.dropout = getattr(config, family.dropout_key)

    def forward(self, batch: Batch, key: Tensor | None) -> Tensor:
        x = _Lookup.apply(self.words, batch.tokens.long())
        x = x + _Lookup.apply(self.positions, batch.positions.long() + self.first_position)
        if self.segments is not None:
            x = x + _Lookup.apply(self.segments, batch.segments.long())
        x = F.layer_norm(x, x.shape[1:], self.norm_weight.float(), self.norm_bias.float(), self.eps)
        return dropout(x.to(self.norm_weight.dtype), _dropout(self.dropout, key, site=0))


class Layer(nn.Module):
    """Holds its weights directly, so that ZeRO-3 gathers them at once. The next kernel adds each bias."""

    def __init__(self, config: PretrainedConfig, family: Family, index: int) -> None:
        super().__init__()
        hidden, wide = config.hidden_size, getattr(config, family.width_key)
        self.qkv_weight, self.qkv_bias = _parameter(3 * hidden, hidden), _parameter(3 * hidden)
        self.merge_weight, self.merge_bias = _parameter(hidden, hidden), _parameter(hidden)
        self.merge_norm_weight, self.merge_norm_bias = _parameter(hidden), _parameter(hidden)
        self.up_weight, self.up_bias = _parameter(wide, hidden), _parameter(wide)
        self.down_weight, self.down_bias = _parameter(hidden, wide), _parameter(hidden)
        self.down_norm_weight, self.down_norm_bias = _parameter(hidden), _parameter(hidden)
        self.heads = config.num_attention_heads
        self.eps = getattr(config, "layer_norm_eps", 1e-12)
        rate = getattr(config, family.dropout_key)
        rates = getattr(config, family.attention_dropout_key), rate * family.drops_attention_output, rate
        self.dropouts = list(enumerate(rates, start=1 + len(rates) * index))  # (site, rate)

    def forward(self, x: Tensor, batch: Batch, key: Tensor | None, every_token: bool) -> Tensor:
        """[T, H] -> [T, H], or [S, H] for the first tokens alone."""
        on_attention, on_merge, on_down = (_dropout(rate, key, site) for site, rate in self.dropouts)
        layout = batch.offsets, self.heads, batch.shape.max_length
        if every_token:
            context = attention(linear(x, self.qkv_weight), self.qkv_bias, *layout, on_attention)
        else:
            q_weight, kv_weight = self.qkv_weight.split([x.shape[1], 2 * x.shape[1]])
            kv, x = linear(x, kv_weight), x.index_select(0, batch.offsets[:-1])
            context = first_token_attention(linear(x, q_weight), kv, self.qkv_bias, *layout, on_attention)
        merged = linear(context, self.merge_weight)
        x = residual_layer_norm(
            merged, self.merge_bias, x, self.merge_norm_weight, self.merge_norm_bias, self.eps, on_merge
        )
        down = linear(bias_gelu(linear(x, self.up_weight), self.up_bias), self.down_weight)
        return residual_layer_norm(
            down, self.down_bias, x, self.down_norm_weight, self.down_norm_bias, self.eps, on_down
        )


class PackedEncoder(nn.Module):
    pads = False

    def __init__(self, config: PretrainedConfig, family: Family, weights: Mapping[str, Tensor]) -> None:
        """`weights` are named as in `transformers`."""
        super().__init__()
        self.config, self.sources = config, family.sources(config.num_hidden_layers)
        self.embeddings = Embeddings(config, family)
        self.layers = nn.ModuleList(Layer(config, family, index) for index in range(config.num_hidden_layers))
        self.max_length = config.max_position_embeddings - self.embeddings.first_position
        self.recomputes = False
        stacked = {
            ours: torch.cat([weights[name] for name in theirs]) for ours, theirs in self.sources.items()
        }
        self.load_state_dict(stacked, assign=True)

    def forward(self, batch: Batch, key: Tensor | None, every_token: bool) -> Tensor:
        """[T, H], or [S, H] for the first tokens alone. Without a `key` there is no dropout."""
        x = self.embeddings(batch, key)
        for depth, layer in enumerate(self.layers, start=1):
            arguments = x, batch, key, every_token or depth < len(self.layers)
            if self.recomputes and torch.is_grad_enabled():
                x = checkpoint(layer, *arguments, use_reentrant=False)
            else:
                x = layer(*arguments)
        return x

    def pads_on(self, device: torch.device) -> bool:
        head_size = self.config.hidden_size // self.config.num_attention_heads
        return pads(device, self.embeddings.norm_weight.dtype, head_size)

    def recompute_activations(self) -> None:
        self.recomputes = True

    def tables(self) -> list[Tensor]:
        """Parameters that are only looked up, and so need no 16-bit copy."""
        tables = self.embeddings.words, self.embeddings.positions, self.embeddings.segments
        return [table for table in tables if table is not None]

    def unstack(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From our names to those of `transformers`."""
        return {
            name: part.clone()
            for ours, theirs in self.sources.items()
            for name, part in zip(theirs, tensors[ours].chunk(len(theirs)), strict=True)
        }

    def to_transformers(self) -> PreTrainedModel:
        """Its pooler, if it has one, is left without weights."""
        with torch.device("meta"):
            model = AutoModel.from_config(self.config)
        model.load_state_dict(self.unstack(self.state_dict()), strict=False, assign=True)
        return model
