"""Everything above the encoder: a pooler, and a head for each task. `Heads` is all of that together."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from wcacl_fast.batching.packing import Batch
from wcacl_fast.data.examples import Head
from wcacl_fast.kinds import KINDS
from wcacl_fast.model.heads.aligned import AlignedHeads
from wcacl_fast.model.heads.base import HeadType, HeadWeights
from wcacl_fast.model.heads.linear import LinearHeads
from wcacl_fast.model.heads.pooling import Features, PackedStates, Pooler, States, Weights, dropped
from wcacl_fast.model.heads.san import SanHeads
from wcacl_fast.model.heads.siamese import SiameseHeads
from wcacl_fast.model.objectives import Loss, losses_of, users_losses, widened
from wcacl_fast.terms import ALIGNED, SAN, SIAMESE

LINEAR = "linear"
# By a task's `head_type`.
HEAD_TYPES: dict[str, type[HeadType]] = {
    LINEAR: LinearHeads,
    SAN: SanHeads,
    SIAMESE: SiameseHeads,
    ALIGNED: AlignedHeads,
}


class Heads(nn.Module):
    """A head's number is its place in `heads`."""

    rates: Tensor  # [heads]: of dropout
    places: Tensor  # [types, heads]: each head's place among those of a type, or 0 if it is of another
    objectives: Tensor  # [heads]: each head's place in `_objectives`

    def __init__(
        self, pooler: Pooler, heads: Mapping[Head, HeadWeights], dropouts: Mapping[str, float]
    ) -> None:
        super().__init__()
        self.pooler, self.heads = pooler, list(heads)
        self._type_of = {head: weights.type for head, weights in heads.items()}
        members = {
            name: {head: weights.parts for head, weights in heads.items() if weights.type == name}
            for name in self._type_of.values()
        }
        self.types = nn.ModuleDict({name: HEAD_TYPES[name](parts) for name, parts in members.items()})
        types = enumerate(HEAD_TYPES[name] for name in self._type_of.values())
        self.apart = frozenset(number for number, of_type in types if of_type.reads_texts_apart)
        pairs = [(self._type_of[head], head.kind) for head in heads]
        self._objectives = list(dict.fromkeys(pairs))
        self.users_losses: dict[int, Loss] = {}  # by the head's number
        constants = {
            "rates": [dropouts.get(head.name, 0.0) for head in heads],
            "places": [
                [kin.index(h) if h in kin else 0 for h in heads] for kin in map(list, members.values())
            ],
            "objectives": [self._objectives.index(pair) for pair in pairs],
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    @property
    def read_first_tokens_only(self) -> bool:
        """Whether that is all that the heads on whole sentences need of the encoder."""
        by_type = (HEAD_TYPES[name].reads_all_states for name in self.types)
        return self.pooler.design.pooling == "first" and not any(by_type)

    def train_with(self, head: Head, loss: Loss) -> None:
        """A user's loss, in place of its kind's."""
        self.users_losses[self.index(head.name)] = loss

    def index(self, name: str) -> int:
        return [head.name for head in self.heads].index(name)

    @torch.no_grad()
    def assign(self, head: Head, weights: Weights) -> None:
        """Before a back end has cast or sharded them."""
        for part, parameter in self._weights_of(head).items():
            parameter.copy_(weights[part])

    def split(self) -> dict[Head, HeadWeights]:
        """A copy of each head's weights."""
        return {
            head: HeadWeights(name, {part: x.detach().clone() for part, x in self._weights_of(head).items()})
            for head, name in self._type_of.items()
        }

    def _weights_of(self, head: Head) -> Weights:
        return cast(HeadType, self.types[self._type_of[head]]).weights_of(head)

    def logits(self, states: States, numbers: Sequence[int], with_features: bool = False) -> list[Tensor]:
        """Of each of these heads, for all sequences or all tokens. The sentences' features may follow."""
        heads = [self.heads[number] for number in numbers]
        features = self.pooler(states, any(KINDS[head.kind].per_token for head in heads))
        logits = [self.types[self._type_of[head]](features, head) for head in heads]
        return [*logits, features.sentences] if with_features else logits

    def losses(self, states: PackedStates, training: bool) -> Tensor:
        """[L × S], each under its own head. Unless `Wanted.per_token`, heads on every token have none."""
        batch, count = states.batch, states.batch.wanted.labels
        features = self.pooler(states, batch.wanted.per_token)
        each = [features, *[features._replace(tokens=None)] * (count - 1)]
        numbers, targets, soft = (
            part.chunk(count) for part in (batch.heads.long(), batch.targets, batch.soft)
        )
        layers = zip(each, numbers, targets, soft, strict=True)
        losses = [self._losses(*layer, batch, training) for layer in layers]
        return torch.cat(losses) if count > 1 else losses[0]

    def _losses(
        self, features: Features, numbers: Tensor, targets: Tensor, soft: Tensor, batch: Batch, training: bool
    ) -> Tensor:
        """[S], for one label of each sequence."""
        if training:
            features = _with_dropout(features, self.rates.float()[numbers, None], batch.owners)
        logits = {
            name: of_type(features, places[numbers])
            for (name, of_type), places in zip(self.types.items(), self.places, strict=True)
        }
        # Keeps every module in the graph even if no loss reads it, so that ZeRO-3 gathers it on every rank.
        losses = torch.stack([mixed.sentences[:, 0] for mixed in logits.values()]).sum(0) * 0
        objectives = self.objectives[numbers]
        turns = [
            (objectives == number, name, kind, partial(losses_of, kind, soft))
            for number, (name, kind) in enumerate(self._objectives)
        ]
        for number, loss in self.users_losses.items():
            head = self.heads[number]
            turns.append(
                (numbers == number, self._type_of[head], head.kind, partial(users_losses, loss, head))
            )
        for chosen, name, kind, compute in turns:
            outputs = logits[name].tokens if KINDS[kind].per_token else logits[name].sentences
            if outputs is not None:
                computed = compute(outputs, widened(targets * chosen[:, None], batch), batch)
                losses = torch.where(chosen, computed, losses)
        return losses


def _with_dropout(features: Features, rates: Tensor, owners: Tensor) -> Features:
    """`rates` [S, 1] are those of each sequence's head."""
    sentences = dropped(features.sentences, rates)
    tokens = None if features.tokens is None else dropped(features.tokens, rates[owners])
    return features._replace(sentences=sentences, tokens=tokens, dropout=rates)
