"""ELECTRA: BERT, whose embeddings may be narrower than its layers."""

from torch import Tensor, nn

from wcacl_fast.batching.packing import Batch
from wcacl_fast.model.encoders import bert
from wcacl_fast.model.encoders.base import StockClassifier
from wcacl_fast.model.encoders.packed import StockWeights
from wcacl_fast.model.heads.pooling import PoolerDesign
from wcacl_fast.ops.linear import linear


class WidenedEmbeddings(bert.Embeddings):
    def __init__(self, weights: StockWeights, settings: bert.Settings) -> None:
        super().__init__(weights, settings)
        self.widen_weight, self.widen_bias = weights.weight_and_bias("embeddings_project")

    def forward(self, batch: Batch, key: Tensor | None) -> Tensor:
        return linear(super().forward(batch, key), self.widen_weight) + self.widen_bias


class Electra(bert.Bert):
    stock_classifier = StockClassifier(
        dense="classifier.dense", output="classifier.out_proj", pooler=PoolerDesign(activation="gelu")
    )

    def make_embeddings(self, weights: StockWeights, settings: bert.Settings) -> nn.Module:
        widens = self.config.embedding_size != self.config.hidden_size
        return (WidenedEmbeddings if widens else bert.Embeddings)(weights, settings)
