"""From the encoder's last states to the features that all heads share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wcacl_fast.batching.packing import Batch
from wcacl_fast.model.activations import activation_named
from wcacl_fast.ops.matching import best_matches

Pooling = Literal["first", "mean"]
Weights = dict[str, Tensor]  # of a pooler or a head, by part
Normal = Callable[..., Tensor]  # normal(*shape): random first weights, of the encoder's usual size


class PackedStates(NamedTuple):
    tokens: Tensor  # [T, H], or [S, H] with `first_only`
    batch: Batch
    first_only: bool = False

    def first(self) -> Tensor:
        """[S, H], averaged over the windows of each sequence's row."""
        firsts = self.tokens if self.first_only else self.tokens.index_select(0, self.batch.offsets[:-1])
        if not self.batch.shape.has_windows:
            return firsts
        return self._over_rows(firsts.float()) / self._over_rows(torch.ones_like(self.batch.rows))[:, None]

    def mean(self) -> Tensor:
        """[S, H], summed in fp32 over the tokens of each sequence's row."""
        tokens, batch = self.tokens.float(), self.batch
        sums = tokens.new_zeros(batch.shape.sequences, tokens.shape[1]).index_add(0, batch.owners, tokens)
        return self._over_rows(sums) / self._over_rows(batch.offsets.diff())[:, None]

    def _over_rows(self, x: Tensor) -> Tensor:
        """x has an entry for each sequence. Each gets the sum of all in its row."""
        if not self.batch.shape.has_windows:
            return x
        return torch.zeros_like(x).index_add(0, self.batch.rows, x).index_select(0, self.batch.rows)

    def of_partners(self, x: Tensor) -> Tensor:
        """x has a row for each sequence. Each gets that of its pair's second text, or else its own."""
        return x.index_select(0, self.batch.partners)

    def best_cosines(self) -> Tensor:
        """[T]: of each token with the most similar one in its pair's other text, or else 1."""
        units, batch = F.normalize(self.tokens.float(), dim=1), self.batch
        matches = best_matches(units, batch.owners, batch.offsets, batch.partners)
        return (units * units.index_select(0, matches)).sum(1)

    def padded(self) -> "PaddedStates":
        batch = self.batch
        places = batch.owners.long(), batch.positions.long()
        shape = batch.shape.sequences, batch.shape.max_length

        def spread(x: Tensor) -> Tensor:
            return x.new_zeros(*shape, *x.shape[1:]).index_put(places, x)

        return PaddedStates(spread(self.tokens), spread(torch.ones_like(batch.tokens)), spread(batch.tokens))


class PaddedStates(NamedTuple):
    """The same for an exported model, whose inputs are padded on the right."""

    tokens: Tensor  # [S, L, H]
    mask: Tensor  # [S, L]
    ids: Tensor  # [S, L]
    windows: Tensor | None = None  # [K, B, 1] of `padded_windows`, with S = K × B. Pooling then gives B rows

    def padded(self) -> "PaddedStates":
        return self

    def of_partners(self, x: Tensor) -> Tensor:
        """The rows are those of `padded_halves`."""
        seconds = x[x.shape[0] // 2 :]
        return torch.cat([seconds, seconds])

    def best_cosines(self) -> Tensor:
        half, units = self.tokens.shape[0] // 2, F.normalize(self.tokens, dim=2)
        others, mask = (torch.cat([x[half:], x[:half]]) for x in (units, self.mask))
        return (units @ others.mT).masked_fill(mask[:, None] == 0, -1).amax(2)

    def first(self) -> Tensor:
        firsts = self.tokens[:, 0]
        if self.windows is None:
            return firsts
        return self._over_rows(firsts) / self.windows.to(firsts.dtype).sum(0)

    def mean(self) -> Tensor:
        real = self.mask[..., None].to(self.tokens.dtype)
        return self._over_rows((self.tokens * real).sum(1)) / self._over_rows(real.sum(1))

    def _over_rows(self, x: Tensor) -> Tensor:
        if self.windows is None:
            return x
        return (x.view(*self.windows.shape[:2], x.shape[1]) * self.windows.to(x.dtype)).sum(0)


States = PackedStates | PaddedStates


class Features(NamedTuple):
    """fp32 in any precision, but for `states`."""

    sentences: Tensor  # [S, the pooler's width]
    tokens: Tensor | None  # shaped as the states' tokens, if a head reads every token
    states: States
    dropout: Tensor | None = None  # [S, 1] in training: the rates, which the two above have had already
    embeddings: Tensor | None = (
        None  # `sentences` without dropout, if a sentence encoder's own layers made them
    )


def dropped(x: Tensor, rates: Tensor | None) -> Tensor:
    """Dropout with a rate for each row, or none."""
    return x if rates is None else x * ((torch.rand_like(x) >= rates) / (1 - rates))


@dataclass(frozen=True)
class Layer:
    """One that a sentence encoder was trained with after its pooling."""

    type: Literal["dense", "norm", "unit"]  # a linear map, a LayerNorm, or scaling to a length of 1
    width: int = 0  # of its output, if it has weights
    activation: str = "linear"
    bias: bool = True

    @property
    def parts(self) -> list[str]:
        return [] if self.type == "unit" else ["weight", *["bias"] * self.bias]

    def __call__(self, x: Tensor, *weights: Tensor) -> Tensor:
        if self.type == "unit":
            return F.normalize(x, dim=1)
        if self.type == "norm":
            return F.layer_norm(x, [self.width], weights[0], weights[1])
        return F.linear(x, *weights)


@dataclass(frozen=True)
class PoolerDesign:
    """A pooler pools, and may then apply a layer: a linear map, an activation, and perhaps a LayerNorm."""

    pooling: Pooling = "first"
    on_sentences: bool = True  # where the layer is applied
    on_tokens: bool = False
    activation: str = "tanh"  # a name of `transformers`
    bias: bool = True
    norm_eps: float | None = None  # None: no LayerNorm
    norm_bias: bool = False
    layers: tuple[Layer, ...] = ()  # a sentence encoder's, in place of all that

    def width(self, hidden_size: int) -> int:
        """Of the features. Sentences and tokens share the heads' matrix, so the narrower is filled with 0."""
        return max([hidden_size, *[layer.width for layer in self.layers if layer.width][-1:]])

    @property
    def parts(self) -> list[str]:
        """The names of its weights."""
        present = {
            "weight": True,
            "bias": self.bias,
            "norm_weight": self.norm_eps is not None,
            "norm_bias": self.norm_bias,
        }
        parts = [part for part in present if present[part] and (self.on_sentences or self.on_tokens)]
        return parts + [f"layer{n}_{part}" for n, layer in enumerate(self.layers) for part in layer.parts]

    def fresh(self, width: int, normal: Normal) -> Weights:
        vectors = {"bias": torch.zeros, "norm_weight": torch.ones, "norm_bias": torch.zeros}
        return {
            part: vectors[part](width) if part in vectors else normal(width, width) for part in self.parts
        }


class Pooler(nn.Module):
    def __init__(self, design: PoolerDesign, weights: Weights) -> None:
        super().__init__()
        self.design, self._activation = design, activation_named(design.activation).forward
        self._activations = [activation_named(layer.activation).forward for layer in design.layers]
        for part in design.parts:
            self.register_parameter(part, nn.Parameter(weights[part].clone()))

    def forward(self, states: States, per_token: bool) -> Features:
        design = self.design
        sentences = states.first() if design.pooling == "first" else states.mean()
        sentences, tokens = (self._layer(sentences) if design.on_sentences else sentences).float(), None
        if per_token:
            tokens = (self._layer(states.tokens) if design.on_tokens else states.tokens).float()
        if not design.layers:
            return Features(sentences, tokens, states)
        width = design.width(states.tokens.shape[-1])
        sentences = _filled(self._embedded(sentences), width)
        return Features(
            sentences, None if tokens is None else _filled(tokens, width), states, None, sentences
        )

    def weights(self) -> Weights:
        return {part: getattr(self, part) for part in self.design.parts}

    def _embedded(self, x: Tensor) -> Tensor:
        for n, (layer, activation) in enumerate(zip(self.design.layers, self._activations, strict=True)):
            x = activation(layer(x, *(getattr(self, f"layer{n}_{part}").float() for part in layer.parts)))
        return x

    def _layer(self, x: Tensor) -> Tensor:
        parts = self.weights()
        x = self._activation(F.linear(x.to(parts["weight"].dtype), parts["weight"], parts.get("bias")))
        if (eps := self.design.norm_eps) is None:
            return x
        return F.layer_norm(x, x.shape[-1:], parts["norm_weight"], parts.get("norm_bias"), eps)


def _filled(x: Tensor, width: int) -> Tensor:
    return F.pad(x, (0, width - x.shape[-1]))
