"""A siamese head that also matches the texts token by token, as BERTScore does (Zhang et al. 2020)."""

import torch
from torch import Tensor

from wcacl_fast.model.heads.pooling import Features, States
from wcacl_fast.model.heads.siamese import MIDDLING_COSINE, SiameseHeads

_MATCH_SCALE = 30.0  # for Adam, as the cosine's
_SHARPNESS = 10.0  # of the soft minimum


class AlignedHeads(SiameseHeads):
    """Mean states say whether two texts are on one subject. Matches say which has what the other lacks."""

    @classmethod
    def scales_for_a_penalty(cls, width: int) -> Tensor:
        return torch.cat([super().scales_for_a_penalty(width), torch.tensor([10, 5, 10, 5]) / _MATCH_SCALE])

    @classmethod
    def compared(cls, features: Features) -> Tensor:
        """[S, 4H + 5]."""
        matched = _MATCH_SCALE * (_coverage(features.states) - MIDDLING_COSINE)
        return torch.cat([super().compared(features), matched, features.states.of_partners(matched)], 1)


def _coverage(states: States) -> Tensor:
    """[S, 2]: how well a text's tokens are matched on average, and how well the worst of them is."""
    cosines = states.best_cosines()
    weights = states.tokens.float().square().sum(-1)  # a sentence encoder gives telling words long states
    by_token = torch.stack([weights * cosines, weights, torch.exp(-_SHARPNESS * cosines)], -1)
    weighted, weight, misses = states._replace(tokens=by_token).mean().unbind(1)
    return torch.stack([weighted / weight.clamp(min=1e-12), -misses.log() / _SHARPNESS], 1)
