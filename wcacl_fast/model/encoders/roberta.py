"""RoBERTa and XLM-RoBERTa: BERT, with positions that count on from the id of the padding token."""

from transformers import PretrainedConfig

from wcacl_fast.model.encoders.base import StockClassifier
from wcacl_fast.model.encoders.bert import Bert, Settings


class Roberta(Bert):
    stock_classifier = StockClassifier(dense="classifier.dense", output="classifier.out_proj")

    def settings_of(self, config: PretrainedConfig) -> Settings:
        return super().settings_of(config)._replace(first_position=config.pad_token_id + 1)
