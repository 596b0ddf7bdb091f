"""DistilBERT: BERT under other names, with no segments and no dropout on attention's output."""

from transformers import PretrainedConfig

from wcacl_fast.model.encoders.base import StockClassifier
from wcacl_fast.model.encoders.bert import Bert, Names, Settings
from wcacl_fast.model.encoders.packed import require_settings
from wcacl_fast.model.heads.pooling import PoolerDesign


class DistilBert(Bert):
    names = Names(
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        merge="attention.out_lin",
        merge_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        down_norm="output_layer_norm",
    )
    stock_classifier = StockClassifier(dense="pre_classifier", pooler=PoolerDesign(activation="relu"))

    def settings_of(self, config: PretrainedConfig) -> Settings:
        require_settings(config, activation="gelu")
        return Settings(config.n_heads, 1e-12, config.dropout, config.attention_dropout, merge_dropout=0.0)
