"""ModernBERT: rotary positions, local attention in most layers, GeGLU, and a norm before each block."""

from typing import NamedTuple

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
    UnsupportedVariant,
    dropout_at,
    require_settings,
)
from wcacl_fast.model.heads.pooling import PoolerDesign
from wcacl_fast.ops.attention import Rotary
from wcacl_fast.ops.dropout import dropout
from wcacl_fast.ops.geglu import geglu
from wcacl_fast.ops.lookup import lookup
from wcacl_fast.ops.pre_norm import add_layer_norm, layer_norm


class Stream(NamedTuple):
    """The residual stream is `total + latest`. The norm that reads it next adds them, in the same kernel."""

    total: Tensor
    latest: Tensor | None  # None before the first layer, which has no norm of its own


class Embeddings(nn.Module):
    def __init__(self, config: PretrainedConfig, weights: StockWeights) -> None:
        super().__init__()
        self.words = weights.take("embeddings.tok_embeddings.weight")
        self.norm_weight = weights.take("embeddings.norm.weight")
        self.eps, self.dropout = config.norm_eps, config.embedding_dropout

    def forward(self, batch: Batch, key: Tensor | None) -> Stream:
        x = layer_norm(lookup(self.words, batch.tokens), self.norm_weight, None, self.eps)
        return Stream(dropout(x, dropout_at(0, self.dropout, key)), None)

    def tables(self) -> list[Tensor]:
        return [self.words]


class Layer(PackedLayer):
    def __init__(self, config: PretrainedConfig, weights: StockWeights, index: int) -> None:
        super().__init__()
        weights = weights.under(f"layers.{index}")
        self.attention_norm_weight = weights.take_if_present("attn_norm.weight")
        self.qkv_weight, self.merge_weight = weights.take("attn.Wqkv.weight"), weights.take("attn.Wo.weight")
        self.up_norm_weight = weights.take("mlp_norm.weight")
        self.up_weight, self.down_weight = weights.take("mlp.Wi.weight"), weights.take("mlp.Wo.weight")
        self.heads, self.eps = config.num_attention_heads, config.norm_eps
        self.reach = config.layer_types[index]
        self.window = config.sliding_window if self.reach == "sliding_attention" else None
        rates = config.attention_dropout, config.attention_dropout, config.mlp_dropout
        self.dropouts = list(enumerate(rates, start=1 + len(rates) * index))

    def compute(self, stream: Stream, turn: Turn, rotaries: dict[str, Rotary], dropouts: Dropouts) -> Stream:
        on_attention, on_merge, on_gate = dropouts
        total = x = stream.total
        if stream.latest is not None and self.attention_norm_weight is not None:
            total, x = add_layer_norm(
                stream.latest, None, total, self.attention_norm_weight, None, self.eps, None
            )
        _, context = self.self_attention(x, None, turn, on_attention, rotaries[self.reach])
        if turn.first_only:
            total = total.index_select(0, turn.batch.offsets[:-1])
        merged = self.project("merge", context, turn)
        total, normed = add_layer_norm(merged, None, total, self.up_norm_weight, None, self.eps, on_merge)
        gated = dropout(geglu(self.project("up", normed, turn)), on_gate)
        return Stream(self.with_branches(total, x, turn), self.project("down", gated, turn))


class FinalNorm(nn.Module):
    def __init__(self, config: PretrainedConfig, weights: StockWeights) -> None:
        super().__init__()
        self.weight, self.eps = weights.take("final_norm.weight"), config.norm_eps

    def forward(self, stream: Stream) -> Tensor:
        assert stream.latest is not None
        return add_layer_norm(stream.latest, None, stream.total, self.weight, None, self.eps, None)[1]


class ModernBert(PackedEncoder):
    loads_as = "AutoModelForSequenceClassification"  # whose pooler is pretrained, as part of the masked LM
    has_local_attention = True

    def build(self, config: PretrainedConfig, weights: StockWeights) -> None:
        require_settings(
            config, hidden_activation="gelu", attention_bias=False, mlp_bias=False, norm_bias=False
        )
        ropes = {reach: config.rope_parameters[reach] for reach in config.layer_types}
        if scaled := {rope["rope_type"] for rope in ropes.values()} - {"default"}:
            raise UnsupportedVariant(f"its rope_type is {scaled.pop()!r}")
        self.thetas = {reach: rope["rope_theta"] for reach, rope in ropes.items()}
        self.max_length = config.max_position_embeddings
        self.embeddings = Embeddings(config, weights)
        self.layers = nn.ModuleList(
            Layer(config, weights, index) for index in range(config.num_hidden_layers)
        )
        self.final_norm = FinalNorm(config, weights)
        pooler = PoolerDesign(
            pooling="mean" if config.classifier_pooling == "mean" else "first",
            on_tokens=True,
            activation=config.classifier_activation,
            bias=config.classifier_bias,
            norm_eps=config.norm_eps,
        )
        self.stock_classifier = StockClassifier(
            "head.dense", spans="classifier", norm="head.norm", pooler=pooler, can_average=True
        )

    def embed(self, batch: Batch, key: Tensor | None) -> tuple[Stream, dict[str, Rotary]]:
        head_size = self.config.hidden_size // self.config.num_attention_heads
        rotaries = {
            reach: Rotary.at(batch.positions, head_size, theta) for reach, theta in self.thetas.items()
        }
        return self.embeddings(batch, key), rotaries

    def finish(self, x: Stream) -> Tensor:
        return self.final_norm(x)
