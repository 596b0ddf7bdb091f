"""One encoder under all heads."""

from torch import Tensor, nn

from wcacl_fast.batching.packing import Batch
from wcacl_fast.model.encoders import Encoder
from wcacl_fast.model.heads import Heads
from wcacl_fast.model.heads.pooling import PackedStates


class Network(nn.Module):
    def __init__(self, encoder: Encoder, heads: Heads) -> None:
        super().__init__()
        self.encoder, self.heads = encoder, heads

    def forward(self, batch: Batch, key: Tensor | None = None) -> list[Tensor]:
        """What `batch.wanted` asks for, in fp32. `key`, an int64 scalar, turns dropout on and seeds it."""
        wanted = batch.wanted
        first_only = self.heads.read_first_tokens_only and not (wanted.per_token or wanted.means)
        states = PackedStates(self.encoder(batch, key, first_only), batch, first_only)
        if wanted.means:
            return [states.mean()]
        if wanted.logits:
            return self.heads.logits(states, wanted.logits)
        return [self.heads.losses(states, training=key is not None)]
