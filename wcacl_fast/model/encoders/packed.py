"""What the encoders share that run over concatenated sequences, so that no padding is ever computed."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PretrainedConfig

from wcacl_fast.batching.packing import Batch
from wcacl_fast.model.encoders.base import Branch, Branches, Encoder
from wcacl_fast.model.encoders.compiled_layer import compute_layer
from wcacl_fast.model.encoders.kept_states import KeptStates
from wcacl_fast.ops.attention import Positions, attention, first_token_attention, pads
from wcacl_fast.ops.dropout import Dropout
from wcacl_fast.ops.linear import Linear, linear
from wcacl_fast.ops.sampled import Sample

if TYPE_CHECKING:  # it takes a second and a half to import
    from transformers import PreTrainedModel

Table = TypeVar("Table", Tensor, np.ndarray)
Dropouts = Sequence[Dropout | None]

MATRICES = ("qkv", "merge", "up", "down")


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


class Turn(NamedTuple):
    """What one layer is told of a pass."""

    batch: Batch
    key: Tensor | None  # of dropout
    first_only: bool  # whether it returns only each sequence's first token
    branches: Sequence[Branch]
    sample: Sample | None = None  # of the backward pass


class Matrix(NamedTuple):
    """One of the matrices that every layer has."""

    inputs: int
    outputs: int
    fixed_outputs: int  # the first so many are not for an adapter to change
    stock_modules: list[tuple[str, ...]]  # by layer: the modules of `transformers` that it stacks


class PackedLayer(nn.Module):
    """It has a `NAME_weight` for each of MATRICES. Another precision replaces `linear`."""

    heads: int
    qkv_weight: Tensor
    dropouts: list[tuple[int, float]]  # the site and the rate of each
    window: int | None = None  # how far its attention reaches
    fixed_outputs: Mapping[str, int] = MappingProxyType({})

    def __init__(self) -> None:
        super().__init__()
        self.linear: Linear = linear

    def forward(self, x: Any, turn: Turn, shared: Any) -> Any:
        """The sites are arguments of `compute`, or each layer's would get it compiled again."""
        dropouts = tuple(dropout_at(site, rate, turn.key) for site, rate in self.dropouts)
        return compute_layer(self, x, turn, shared, dropouts)

    @abstractmethod
    def compute(self, x: Any, turn: Turn, shared: Any, dropouts: Dropouts) -> Any:
        """On a GPU this is compiled as a whole, so Dynamo has to be able to trace it."""

    def project(self, matrix: str, x: Tensor, turn: Turn, outputs: slice | None = None) -> Tensor:
        weight = getattr(self, f"{matrix}_weight")
        weight = weight if outputs is None else weight[outputs]
        is_sampled = turn.sample is not None and not turn.first_only  # first tokens are too few to matter
        y = self.linear(x, weight, turn.sample) if is_sampled else self.linear(x, weight)
        for branch in turn.branches:
            y = branch.corrected(matrix, y, x, outputs or slice(None), turn.first_only)
        return y

    def with_branches(self, residual: Tensor, x: Tensor, turn: Turn) -> Tensor:
        for branch in turn.branches:
            residual = branch.added(residual, x, turn.first_only)
        return residual

    def self_attention(
        self,
        x: Tensor,
        bias: Tensor | None,
        turn: Turn,
        dropout: Dropout | None,
        positions: Positions | None = None,
    ) -> tuple[Tensor, Tensor]:
        """x [T, H], and the bias of q|k|v -> the rows of x that ask, and their results."""
        batch, width = turn.batch, x.shape[1]
        rest = bias, batch.offsets, self.heads, batch.shape.max_length, dropout, self.window, positions
        if not turn.first_only:
            return x, attention(self.project("qkv", x, turn), *rest)
        kv = self.project("qkv", x, turn._replace(first_only=False), slice(width, None))
        firsts = x.index_select(0, batch.offsets[:-1])
        return firsts, first_token_attention(self.project("qkv", firsts, turn, slice(width)), kv, *rest)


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
    samples_backward = False
    kept: KeptStates | None = None  # for training, in place of its frozen layers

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

    def forward(self, batch: Batch, key: Tensor | None, first_only: bool, branches: Branches = ()) -> Tensor:
        x, shared = self.embed(batch, key)
        is_sampled = self.samples_backward and torch.is_grad_enabled()
        sample = Sample(batch.offsets, batch.owners, key) if is_sampled and key is not None else None
        first, depth = 0, len(self.layers)
        if self.kept and key is not None and (states := self.kept.of(batch)) is not None:
            x, first = states, self.kept.depth
        for number, layer in islice(enumerate(self.layers), first, None):
            of_layer = branches[number] if branches else ()
            turn = Turn(batch, key, first_only and number == depth - 1, of_layer, sample)
            if self._recomputes and torch.is_grad_enabled():
                x = checkpoint(layer, x, turn, shared, use_reentrant=False)
            else:
                x = layer(x, turn, shared)
        states = self.finish(x)
        return sample.above(states) if sample else states

    def lowest_states(self, batch: Batch, depth: int) -> Any:
        """The output of so many layers, without dropout."""
        x, shared = self.embed(batch, None)
        for layer in islice(self.layers, depth):
            x = layer(x, Turn(batch, None, False, ()), shared)
        return x

    def embed(self, batch: Batch, key: Tensor | None) -> tuple[Any, Any]:
        """The first layer's input, and what all layers are handed besides."""
        return self.embeddings(batch, key), None

    def finish(self, x: Any) -> Tensor:
        """From the last layer's output to the states."""
        return x

    def matrices(self) -> dict[str, Matrix]:
        layers = {name: module for name, module in self.named_modules() if isinstance(module, PackedLayer)}
        first, matrices = next(iter(layers.values())), {}
        for matrix in MATRICES:
            outputs, inputs = getattr(first, f"{matrix}_weight").shape
            sources = (self._sources[f"{layer}.{matrix}_weight"] for layer in layers)
            modules = [tuple(name.removesuffix(".weight") for name in names) for names in sources]
            matrices[matrix] = Matrix(inputs, outputs, first.fixed_outputs.get(matrix, 0), modules)
        return matrices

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

    def to_transformers(self) -> "PreTrainedModel":
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(self.config)
        model.load_state_dict(self.unstack(self.state_dict()), strict=False, assign=True)
        return model
