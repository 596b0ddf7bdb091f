"""From sequences to this rank's passes: few, and shared between the ranks by token count."""

from collections.abc import Iterator, Sequence

from wcacl_fast.batching.packing import Batch, Item, Rounding, Wanted, pack
from wcacl_fast.batching.passes import Pass, plan_passes
from wcacl_fast.hardware.ranks import Ranks
from wcacl_fast.model.network import Network
from wcacl_fast.process import keep_freed_memory


class Packer:
    """Making one is collective. The network has to be in the precision that it will compute in."""

    def __init__(self, network: Network, ranks: Ranks, max_tokens: int) -> None:
        self.network, self.ranks, self.max_tokens = network, ranks, max_tokens
        if ranks.device.type == "cpu":
            keep_freed_memory()
        # A rank whose fast attention failed its check pads alone, but all have to cut their passes alike.
        self._pads = bool(ranks.most(int(network.pads_on(ranks.device))))

    def passes(
        self, items: Sequence[Item], wanted: Wanted, rounding: Rounding | None = None
    ) -> Iterator[tuple[Pass, Batch]]:
        """Packing and the pinned copy overlap with earlier passes, which are still queued on a GPU."""
        apart = () if wanted.means else self.network.heads.apart
        # A pair that is read apart gains a token. Padded, it takes the room of two sequences.
        lengths = [item.tokens_read(self._pads) + (item.head in apart) for item in items]
        is_doubled = self._pads and any(item.head in apart for item in items)
        plans = plan_passes(lengths, self.ranks.size, self.max_tokens // (1 + is_doubled), self._pads)
        pin = self.ranks.device.type == "cuda"
        for indices in plans[self.ranks.rank]:
            yield indices, pack([items[index] for index in indices], rounding, pin, wanted, apart)
