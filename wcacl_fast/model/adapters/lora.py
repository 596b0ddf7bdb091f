"""LoRA (Hu et al. 2021): each matrix of a layer gains the product of two narrow ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from wcacl_fast.batching.packing import Batch
from wcacl_fast.config import ModelConfig
from wcacl_fast.model.adapters.base import AdapterDesign, AdapterType, AdapterWeights
from wcacl_fast.model.encoders import PackedEncoder
from wcacl_fast.model.encoders.base import Branch
from wcacl_fast.model.heads.pooling import Normal, Weights
from wcacl_fast.ops.routed import Routes, add_low_rank


class Lora(AdapterType):
    """For each matrix NAME, `NAME_down` [layers, rank, inputs] and `NAME_up` [layers, rank, outputs]."""

    def __init__(self, design: AdapterDesign, encoder: PackedEncoder, members: Sequence[Weights]) -> None:
        super().__init__(design, encoder, members)
        self._fixed = {name: matrix.fixed_outputs for name, matrix in encoder.matrices().items()}

    @staticmethod
    def design_for(model: ModelConfig, width: int) -> AdapterDesign:
        return AdapterDesign("lora", model.lora_rank, model.lora_scale)

    @staticmethod
    def fresh(design: AdapterDesign, encoder: PackedEncoder, normal: Normal) -> Weights:
        parts, leading = {}, (len(encoder.layers), design.size)
        for name, matrix in encoder.matrices().items():
            parts[f"{name}_down"] = normal(*leading, matrix.inputs)
            parts[f"{name}_up"] = torch.zeros(*leading, matrix.outputs - matrix.fixed_outputs)
        return parts

    def branches(self, parts: Weights, routes: Routes, batch: Batch, key: Tensor | None) -> list[Branch]:
        def by_layer(x: Tensor) -> tuple[Tensor, ...]:
            return x.unflatten(0, (self.count, self.depth)).unbind(1)

        layers: list[dict[str, tuple[Tensor, Tensor]]] = [{} for _ in range(self.depth)]
        for name, fixed in self._fixed.items():
            down, up = parts[f"{name}_down"] * self.design.scale, F.pad(parts[f"{name}_up"], (fixed, 0))
            for layer, *pair in zip(layers, by_layer(down), by_layer(up), strict=True):
                layer[name] = pair[0], pair[1]
        firsts = routes.of_first_tokens()
        return [_Branch(layer, routes, firsts) for layer in layers]

    @staticmethod
    def attach(
        adapter: AdapterWeights, encoder: PackedEncoder, stock: nn.Module, mask: Tensor
    ) -> list[RemovableHandle]:
        def add(down: Tensor, up: Tensor, _: nn.Module, inputs: tuple[Tensor], out: Tensor) -> Tensor:
            return out + F.linear(inputs[0], down) @ up

        return [
            module.register_forward_hook(partial(add, down, up))
            for module, down, up in _changes(adapter, encoder, stock)
        ]

    @staticmethod
    def merge(adapter: AdapterWeights, encoder: PackedEncoder, stock: nn.Module) -> bool:
        for module, down, up in _changes(adapter, encoder, stock):
            module.weight = nn.Parameter(module.get_parameter("weight") + up.T @ down)
        return True


@dataclass(frozen=True)
class _Branch(Branch):
    pairs: dict[str, tuple[Tensor, Tensor]]
    routes: Routes
    firsts: Routes

    def corrected(self, matrix: str, y: Tensor, x: Tensor, outputs: slice, first_only: bool) -> Tensor:
        down, up = self.pairs[matrix]
        return add_low_rank(y, x, down, up[..., outputs], self.firsts if first_only else self.routes)


def _changes(
    adapter: AdapterWeights, encoder: PackedEncoder, stock: nn.Module
) -> Iterator[tuple[nn.Module, Tensor, Tensor]]:
    """Each linear module of `stock` that changes, with its two factors. Ours may stack several of those."""
    for name, matrix in encoder.matrices().items():
        downs, ups = adapter.parts[f"{name}_down"] * adapter.design.scale, adapter.parts[f"{name}_up"]
        for modules, down, up in zip(matrix.stock_modules, downs, ups, strict=True):
            size = matrix.outputs // len(modules)
            changed = modules[matrix.fixed_outputs // size :]
            for module, part in zip(changed, up.split(size, dim=1), strict=True):
                yield stock.get_submodule(module), down, part
