"""One encoder under all heads."""

from torch import Tensor, nn

from wcacl_fast.batching.packing import Batch
from wcacl_fast.model.heads import Heads, Outputs
from wcacl_fast.model.packed import PackedEncoder
from wcacl_fast.model.padded import PaddedEncoder


class Network(nn.Module):
    def __init__(self, encoder: PackedEncoder | PaddedEncoder, heads: Heads) -> None:
        super().__init__()
        self.encoder, self.heads = encoder, heads

    def forward(self, batch: Batch, key: Tensor | None, every_token: bool) -> Outputs:
        """`key`, an int64 scalar, decides the dropout masks; None turns dropout off.

        Without `every_token`, the last layer computes first tokens alone and per-token heads get a loss of 0.
        """
        return self.heads(self.encoder(batch, key, every_token), batch, key is not None, every_token)

    def parameter_groups(self) -> dict[bool, dict[str, nn.Parameter]]:
        """By whether weight decay applies: it does to matrices, and not to biases and LayerNorm."""
        parameters = dict(self.named_parameters())
        return {
            decays: {name: p for name, p in parameters.items() if (p.ndim > 1) == decays}
            for decays in (True, False)
        }
