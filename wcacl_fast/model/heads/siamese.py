"""A head that compares two texts which were encoded apart, as Sentence-BERT does (Reimers et al. 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast.data.examples import Head
from wcacl_fast.model.heads.base import HeadType, MixedLogits, picked
from wcacl_fast.model.heads.pooling import Features, Normal, Weights, dropped

# Adam moves every weight equally fast, so a feature's size decides how soon it counts. The one cosine has
# to keep up with thousands of other features, which would soon fit a few rows by heart.
_COSINE_SCALE = 100.0
MIDDLING_COSINE = 0.5


class SiameseHeads(HeadType):
    """One matrix on the texts' embeddings or else mean states, and their difference, product and cosine."""

    reads_all_states = reads_texts_apart = True
    weight: Tensor
    bias: Tensor

    @classmethod
    def fresh(cls, head: Head, width: int, normal: Normal) -> Weights:
        labels, inputs = head.width, len(cls.scales_for_a_penalty(width))
        return {"weight": torch.zeros(labels, inputs), "bias": torch.zeros(labels)}

    @classmethod
    def scales_for_a_penalty(cls, width: int) -> Tensor:
        """The sizes of what is `compared` are chosen for Adam. These make them suit one penalty on all."""
        parts = torch.tensor([1, 1, 1, width**-0.5]).repeat_interleave(width)
        return torch.cat([parts, torch.tensor([10 / _COSINE_SCALE])])

    @classmethod
    def compared(cls, features: Features) -> Tensor:
        """[S, 4H + 1]."""
        embeddings = features.states.mean().float() if features.embeddings is None else features.embeddings
        first = F.normalize(embeddings, dim=1)
        second = features.states.of_partners(first)
        product = first * second
        wide = torch.cat([first, second, (first - second).abs(), product * first.shape[1] ** 0.5], 1)
        wide = dropped(wide, features.dropout)
        return torch.cat([wide, _COSINE_SCALE * (product.sum(1, keepdim=True) - MIDDLING_COSINE)], 1)

    def logits(self, head: Head, weights: Weights, features: Features) -> Tensor:
        return F.linear(self.compared(features), weights["weight"], weights["bias"])

    def mixed_logits(self, features: Features, places: Tensor) -> MixedLogits:
        everyones = F.linear(self.compared(features), self.weight.float(), self.bias.float())
        return MixedLogits(picked(everyones, self.columns[places]))
