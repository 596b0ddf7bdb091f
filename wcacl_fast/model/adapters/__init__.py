"""Weights inside the encoder that belong to one head, and so to its task. `Adapters` holds those of all."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from wcacl_fast.batching.packing import Batch
from wcacl_fast.model.adapters.base import AdapterDesign, AdapterType, AdapterWeights
from wcacl_fast.model.adapters.lora import Lora
from wcacl_fast.model.adapters.pals import Pals
from wcacl_fast.model.encoders import Encoder, PackedEncoder
from wcacl_fast.model.encoders.base import Branch
from wcacl_fast.ops.routed import Routes

# By `model.adapter`.
ADAPTER_TYPES: dict[str, type[AdapterType]] = {
    "lora": Lora,
    "pals": Pals,
}


class Adapters(nn.Module):
    """Those of one design are stacked in one module. A head's number is its place in `by_head`."""

    slots: Tensor  # [designs, heads]: each head's place among those of a design, or -1

    def __init__(self, encoder: Encoder, by_head: Sequence[AdapterWeights | None]) -> None:
        super().__init__()
        designs: dict[AdapterDesign, dict[int, AdapterWeights]] = {}
        for number, adapter in enumerate(by_head):
            if adapter:
                designs.setdefault(adapter.design, {})[number] = adapter
        self.stacks = nn.ModuleList()
        for design, members in designs.items():
            assert isinstance(encoder, PackedEncoder)
            self.stacks.append(
                ADAPTER_TYPES[design.type](design, encoder, [member.parts for member in members.values()])
            )
        self._places = {n: (d, s) for d, heads in enumerate(designs.values()) for s, n in enumerate(heads)}
        slots = torch.full((len(self.stacks), len(by_head)), -1, dtype=torch.int32)
        for number, (stack, slot) in self._places.items():
            slots[stack, number] = slot
        self.register_buffer("slots", slots, persistent=False)

    def serves(self, head: int) -> bool:
        return head in self._places

    def pads_on(self, device: torch.device) -> bool:
        return any(cast(AdapterType, stack).pads_on(device) for stack in self.stacks)

    def weights_of(self, head: int) -> AdapterWeights | None:
        """A copy."""
        if not self.serves(head):
            return None
        number, slot = self._places[head]
        stack = cast(AdapterType, self.stacks[number])
        return AdapterWeights(stack.design, stack.weights_of(slot))

    def branches(self, batch: Batch, key: Tensor | None) -> list[list[Branch]]:
        """For each layer, what it adds in this pass. Empty without adapters."""
        heads = batch.heads[: batch.shape.sequences]
        by_design = [
            cast(AdapterType, stack).branches(
                stack(), Routes(slots[heads], batch.offsets, batch.owners), batch, key
            )
            for stack, slots in zip(self.stacks, self.slots, strict=True)
        ]
        return [list(of_layer) for of_layer in zip(*by_design, strict=True)]
