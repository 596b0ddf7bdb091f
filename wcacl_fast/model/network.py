"""One encoder under all heads."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wcacl_fast.batching.packing import Batch
from wcacl_fast.data.examples import Head
from wcacl_fast.model.adapters import Adapters
from wcacl_fast.model.adapters.base import AdapterWeights
from wcacl_fast.model.encoders import Encoder
from wcacl_fast.model.heads import Heads
from wcacl_fast.model.heads.base import HeadWeights
from wcacl_fast.model.heads.pooling import PackedStates, Pooler
from wcacl_fast.model.ngrams import Ngrams


class OwnWeights(NamedTuple):
    """All that belongs to one head alone."""

    head: HeadWeights
    adapter: AdapterWeights | None = None
    ngrams: Ngrams | None = None


class Network(nn.Module):
    def __init__(
        self,
        encoder: Encoder,
        pooler: Pooler,
        by_head: Mapping[Head, OwnWeights],
        dropouts: Mapping[str, float],
        set_aside: Mapping[Head, OwnWeights] | None = None,
    ) -> None:
        """Heads that are `set_aside` take no part in any pass, and are saved with the others as they are."""
        super().__init__()
        self.encoder, self._set_aside = encoder, dict(set_aside or {})
        self.adapters = Adapters(encoder, [weights.adapter for weights in by_head.values()])
        self.heads = Heads(pooler, {head: weights.head for head, weights in by_head.items()}, dropouts)
        # They take no step, and stay on the host. Whoever asks for logits blends them in.
        self.ngrams = {head: weights.ngrams for head, weights in by_head.items()}

    def forward(self, batch: Batch, key: Tensor | None = None) -> list[Tensor]:
        """What `batch.wanted` asks for, in fp32. `key`, an int64 scalar, turns dropout on and seeds it."""
        wanted = batch.wanted
        first_only = self.heads.read_first_tokens_only and not (wanted.per_token or wanted.means)
        branches = () if wanted.means else self.adapters.branches(batch, key)  # means belong to no task
        tokens = self.encoder(batch, key, first_only, branches)
        states = PackedStates(tokens, batch, first_only)
        if wanted.means:
            return [states.mean()]
        if wanted.logits:
            return self.heads.logits(states, wanted.logits, wanted.features)
        return [self.heads.losses(states, training=key is not None)]

    @property
    def feature_width(self) -> int:
        return self.heads.pooler.design.width(self.encoder.config.hidden_size)

    def pads_on(self, device: torch.device) -> bool:
        """Whether a pass there takes memory as if every sequence were as long as its longest."""
        return self.encoder.pads_on(device) or self.adapters.pads_on(device)

    def sharing_passes(self, heads: Sequence[int]) -> list[list[int]]:
        """Places in `heads`, grouped by those that get the same states from the encoder."""
        groups: dict[tuple[int | None, bool], list[int]] = {}
        for place, head in enumerate(heads):
            adapted = head if self.adapters.serves(head) else None
            groups.setdefault((adapted, head in self.heads.apart), []).append(place)
        return list(groups.values())

    def split(self) -> dict[Head, OwnWeights]:
        """A copy of each head's weights."""
        active = enumerate(self.heads.split().items())
        return self._set_aside | {
            head: OwnWeights(weights, self.adapters.weights_of(n), self.ngrams[head])
            for n, (head, weights) in active
        }
