"""What the encoders share that run over concatenated sequences, so that no padding is ever computed."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel, PretrainedConfig, PreTrainedModel

from wcacl_fast.batching.packing import Batch
from wcacl_fast.model.encoders.base import Encoder
from wcacl_fast.ops.attention import Positions, attention, first_token_attention, pads
from wcacl_fast.ops.dropout import Dropout
from wcacl_fast.ops.linear import Linear, linear

Table = TypeVar("Table", Tensor, np.ndarray)


class UnsupportedVariant(Exception):
    """A setting that the packed encoder does not compute. Such a model runs padded."""


def require_settings(config: PretrainedConfig, **supported: object) -> None:
    """A setting that the configuration lacks counts as supported."""
    for key, value in supported.items():
        if getattr(config, key, value) != value:
            raise UnsupportedVariant(f"its {key} is {getattr(config, key)!r}")


def dropout_at(site: int, rate: float, key: Tensor | None) -> Dropout | None:
    """Every place with dropout in an encoder has a `site` of its own, and so masks of its own."""
    return Dropout(rate, key, site) if key is not None and rate else None


def within_reach(by_distance: Table, batch: Batch) -> Table:
    """The middle of a table that has an entry for each distance: those that the batch can have."""
    middle, reach = len(by_distance) // 2, batch.shape.max_length - 1
    if reach > middle:
        raise IndexError(f"a sequence has {reach + 1} tokens, and the encoder {middle + 1} positions")
    return by_distance[middle - reach : middle + reach + 1]


class PackedLayer(nn.Module):
    """A layer computes its large products with `self.linear`, which its encoder may replace."""

    heads: int

    def __init__(self) -> None:
        super().__init__()
        self.linear: Linear = linear

    def self_attention(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        batch: Batch,
        first_only: bool,
        dropout: Dropout | None,
        window: int | None = None,
        positions: Positions | None = None,
    ) -> tuple[Tensor, Tensor]:
        """x [T, H], and the weight [3H, H] and bias of q|k|v -> the rows of x that ask, and their results.

        Those are all T, or with `first_only` each sequence's first.
        """
        rest = bias, batch.offsets, self.heads, batch.shape.max_length, dropout, window, positions
        if not first_only:
            return x, attention(self.linear(x, weight), *rest)
        q_weight, kv_weight = weight.split([x.shape[1], 2 * x.shape[1]])
        kv, firsts = self.linear(x, kv_weight), x.index_select(0, batch.offsets[:-1])
        return firsts, first_token_attention(self.linear(firsts, q_weight), kv, *rest)


@dataclass(frozen=True)
class StockWeights:
    """Hands out the weights of a `transformers` model as parameters, and remembers whose each was."""

    tensors: Mapping[str, Tensor]
    prefix: str = ""
    taken: dict[int, tuple[str, ...]] = field(default_factory=dict)  # by the parameter's id

    def under(self, module: str) -> "StockWeights":
        return replace(self, prefix=f"{self.prefix}{module}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def take(self, *names: str) -> nn.Parameter:
        """Several are stacked."""
        full_names = tuple(self.prefix + name for name in names)
        parameter = nn.Parameter(torch.cat([self.tensors[name] for name in full_names]))
        self.taken[id(parameter)] = full_names
        return parameter

    def take_if_present(self, name: str) -> nn.Parameter | None:
        return self.take(name) if name in self else None

    def weight_and_bias(self, *modules: str) -> tuple[nn.Parameter, nn.Parameter]:
        weight, bias = (self.take(*(f"{module}.{part}" for module in modules)) for part in ("weight", "bias"))
        return weight, bias


class PackedEncoder(Encoder):
    """A module holds its weights directly, so that ZeRO-3 gathers them at once, and uses only its own."""

    packed = True
    loads_as: ClassVar[str] = "AutoModel"  # the class of `transformers` for a model that has no task yet
    has_relative_positions: ClassVar[bool] = False
    has_local_attention: ClassVar[bool] = False
    embeddings: Any  # the module below the layers
    layers: nn.ModuleList

    def __init__(self, config: PretrainedConfig, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` are named as in `transformers`."""
        super().__init__()
        self.config, self._recomputes, weights = config, False, StockWeights(tensors)
        self.build(config, weights)
        self._sources = {name: weights.taken[id(parameter)] for name, parameter in self.named_parameters()}
        used = {name for names in self._sources.values() for name in names}
        if unused := [name for name in tensors if name not in used and not name.startswith("pooler.")]:
            raise UnsupportedVariant(f"it has the weight {unused[0]}")

    @abstractmethod
    def build(self, config: PretrainedConfig, weights: StockWeights) -> None:
        """Sets `embeddings`, `layers`, `max_length` and `stock_classifier`, or raises UnsupportedVariant."""

    def through_layers(self, x: Any, batch: Batch, key: Tensor | None, first_only: bool, *shared: Any) -> Any:
        """Calls each layer like this method. Only the last computes first tokens alone."""
        for number, layer in enumerate(self.layers, 1):
            arguments = x, batch, key, first_only and number == len(self.layers), *shared
            if self._recomputes and torch.is_grad_enabled():
                x = checkpoint(layer, *arguments, use_reentrant=False)
            else:
                x = layer(*arguments)
        return x

    def multiply_with(self, product: Linear) -> None:
        """From now on, its layers compute their large products with this."""
        for module in self.modules():
            if isinstance(module, PackedLayer):
                module.linear = product

    def pads_on(self, device: torch.device) -> bool:
        head_size = self.config.hidden_size // self.config.num_attention_heads
        dtype = next(self.layers.parameters()).dtype
        return pads(device, dtype, head_size, self.has_relative_positions, self.has_local_attention)

    def recompute_activations(self) -> None:
        self._recomputes = True

    def layer_list(self) -> nn.ModuleList:
        return self.layers

    def tables(self) -> list[Tensor]:
        return self.embeddings.tables()

    def unstack(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From our names to those of `transformers`."""
        return {
            name: part.clone()
            for ours, theirs in self._sources.items()
            for name, part in zip(theirs, tensors[ours].chunk(len(theirs)), strict=True)
        }

    def to_transformers(self) -> PreTrainedModel:
        with torch.device("meta"):
            model = AutoModel.from_config(self.config)
        model.load_state_dict(self.unstack(self.state_dict()), strict=False, assign=True)
        return model
