"""Linear heads: one matrix for all of them, sliced per sequence."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast.data.examples import Head
from wcacl_fast.kinds import KINDS
from wcacl_fast.model.heads.base import HeadType, MixedLogits, picked, ranges, table_of
from wcacl_fast.model.heads.pooling import Features, Normal, PackedStates, Weights


class LinearHeads(HeadType):
    serves_tokens = True
    weight: Tensor
    bias: Tensor
    token_rows: Tensor  # the rows that belong to heads on every token
    token_columns: Tensor  # as `columns`, but within those rows

    def __init__(self, heads: Mapping[Head, Weights]) -> None:
        super().__init__(heads)
        rows, on_tokens = self._rows["weight"], [head for head in heads if KINDS[head.kind].per_token]
        among_those = dict(zip(on_tokens, ranges(head.width for head in on_tokens), strict=True))
        stand_in = next(iter(among_those.values()), range(1))  # for tokens whose own head reads no tokens
        constants = {
            "token_rows": torch.tensor([row for head in on_tokens for row in rows[head]], dtype=torch.long),
            "token_columns": table_of([among_those.get(head, stand_in) for head in heads]),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    @staticmethod
    def fresh(head: Head, width: int, normal: Normal) -> Weights:
        return {"weight": normal(head.width, width), "bias": torch.zeros(head.width)}

    def logits(self, head: Head, weights: Weights, features: Features) -> Tensor:
        inputs = features.tokens if KINDS[head.kind].per_token else features.sentences
        assert inputs is not None
        return F.linear(inputs, weights["weight"], weights["bias"])

    def mixed_logits(self, features: Features, places: Tensor) -> MixedLogits:
        weight, bias = self.weight.float(), self.bias.float()
        sentences = picked(F.linear(features.sentences, weight, bias), self.columns[places])
        if features.tokens is None:
            return MixedLogits(sentences)
        assert isinstance(features.states, PackedStates)
        tokens = F.linear(features.tokens, weight[self.token_rows], bias[self.token_rows])
        return MixedLogits(
            sentences, picked(tokens, self.token_columns[places[features.states.batch.owners]])
        )
