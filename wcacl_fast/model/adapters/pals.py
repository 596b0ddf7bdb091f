"""Projected attention layers (Stickland and Murray 2019): a narrow attention beside every layer."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from wcacl_fast.batching.packing import Batch
from wcacl_fast.config import ModelConfig
from wcacl_fast.errors import InputError
from wcacl_fast.model.adapters.base import AdapterDesign, AdapterType, AdapterWeights
from wcacl_fast.model.encoders import PackedEncoder
from wcacl_fast.model.encoders.base import Branch
from wcacl_fast.model.encoders.packed import dropout_at
from wcacl_fast.model.heads.pooling import Normal, Weights
from wcacl_fast.ops.attention import attention, pads
from wcacl_fast.ops.dropout import Dropout
from wcacl_fast.ops.routed import Routes, routed_linear

_SHARE_OF_WIDTH = 204 / 768
_DROPOUT = 0.1
_FIRST_SITE = 1 << 17  # of dropout, beyond those of any encoder

Map = tuple[Tensor, Tensor]  # weights [A, outputs, inputs] and biases [A, outputs]


class Pals(AdapterType):
    """`encode` and `decode` serve all layers. `qkv` has a part for each."""

    @staticmethod
    def design_for(model: ModelConfig, width: int) -> AdapterDesign:
        heads = model.pal_heads
        size = model.pal_width or max(round(width * _SHARE_OF_WIDTH / heads), 1) * heads
        if size % heads:
            raise InputError(
                f"model.pal_width is {size}. Make it a multiple of model.pal_heads, which is {heads}."
            )
        return AdapterDesign(
            "pals", size, heads=heads, dropout=_DROPOUT if model.dropout is None else model.dropout
        )

    @staticmethod
    def fresh(design: AdapterDesign, encoder: PackedEncoder, normal: Normal) -> Weights:
        width, size = encoder.config.hidden_size, design.size
        shapes = {
            "encode": (size, width),
            "qkv": (len(encoder.layers) * 3 * size, size),
            "decode": (width, size),
        }
        biases = {f"{name}_bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
        return {f"{name}_weight": normal(*shape) for name, shape in shapes.items()} | biases

    def pads_on(self, device: torch.device) -> bool:
        return pads(device, next(self.parameters()).dtype, self.design.size // self.design.heads)

    def branches(self, parts: Weights, routes: Routes, batch: Batch, key: Tensor | None) -> list[Branch]:
        def by_task(name: str, *sizes: int) -> Map:
            weight, bias = (
                parts[f"{name}_{part}"].unflatten(0, (self.count, *sizes, -1)) for part in ("weight", "bias")
            )
            return weight, bias

        encode, decode, (weights, biases) = by_task("encode"), by_task("decode"), by_task("qkv", self.depth)
        dropouts = (dropout_at(_FIRST_SITE + layer, self.design.dropout, key) for layer in range(self.depth))
        return [
            _Branch(encode, (weight, bias), decode, self.design.heads, dropout, routes, batch)
            for weight, bias, dropout in zip(weights.unbind(1), biases.unbind(1), dropouts, strict=True)
        ]

    @staticmethod
    def attach(
        adapter: AdapterWeights, encoder: PackedEncoder, stock: nn.Module, mask: Tensor
    ) -> list[RemovableHandle]:
        design, parts = adapter
        handles, waiting, depth = [], list[Tensor](), len(encoder.layers)
        hidden = (1 - mask[:, None, None, :].float()) * -1e9

        def compute(layer: int, _: nn.Module, inputs: tuple[Tensor]) -> None:
            if inputs[0].ndim == 3 and not waiting:  # DeBERTa gives that module its distances afterwards
                encoded = F.linear(inputs[0], parts["encode_weight"], parts["encode_bias"])
                weight, bias = (parts[f"qkv_{part}"].chunk(depth)[layer] for part in ("weight", "bias"))
                qkv = F.linear(encoded, weight, bias)
                q, k, v = qkv.unflatten(-1, (3, design.heads, -1)).permute(2, 0, 3, 1, 4)
                attended = (q @ k.mT * q.shape[-1] ** -0.5 + hidden).softmax(-1) @ v
                context = attended.transpose(1, 2).flatten(2)
                waiting.append(F.gelu(F.linear(context, parts["decode_weight"], parts["decode_bias"])))

        def add(_: nn.Module, __: Any, out: Tensor) -> Tensor:
            return out + waiting.pop()

        matrices = encoder.matrices()
        for layer, (first, last) in enumerate(
            zip(matrices["qkv"].stock_modules, matrices["down"].stock_modules, strict=True)
        ):
            handles.append(stock.get_submodule(first[0]).register_forward_pre_hook(partial(compute, layer)))
            handles.append(stock.get_submodule(last[0]).register_forward_hook(add))
        return handles


@dataclass(frozen=True)
class _Branch(Branch):
    encode: Map
    qkv: Map
    decode: Map
    heads: int
    dropout: Dropout | None
    routes: Routes
    batch: Batch

    def added(self, residual: Tensor, x: Tensor, first_only: bool) -> Tensor:
        routes, offsets = self.routes, self.batch.offsets
        qkv = routed_linear(routed_linear(x, *self.encode, routes), *self.qkv, routes)
        context = attention(qkv, None, offsets, self.heads, self.batch.shape.max_length, self.dropout)
        if first_only:
            context, routes = context.index_select(0, offsets[:-1]), routes.of_first_tokens()
        return residual + F.gelu(routed_linear(context, *self.decode, routes))
