"""The pooler and all heads as one matrix, sliced per example.

With a module per head, ranks that train different tasks would reduce different gradients: ZeRO then hangs,
or is silently wrong. Here every parameter gets a gradient in every pass.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wcacl_fast.batching.packing import Batch
from wcacl_fast.data.examples import Head
from wcacl_fast.kinds import KINDS


class Dense(NamedTuple):
    weight: Tensor  # [outputs, H]
    bias: Tensor  # [outputs]


class Outputs(NamedTuple):
    """W is the widest head's width. A narrower head's further logits are -inf."""

    losses: Tensor  # [S]
    sentence_logits: Tensor  # [S, W]
    token_logits: Tensor | None  # [T, W], if every token was computed


class Heads(nn.Module):
    kinds: Tensor
    rates: Tensor
    columns: Tensor
    token_rows: Tensor
    token_columns: Tensor

    def __init__(
        self, heads: Mapping[Head, Dense], pooler: Dense, activation: str, dropouts: Mapping[str, float]
    ) -> None:
        super().__init__()
        self.heads = list(heads)
        self.activation = getattr(torch, activation)
        self.pooler_weight, self.pooler_bias = (nn.Parameter(part.clone()) for part in pooler)
        self.weight = nn.Parameter(torch.cat([dense.weight for dense in heads.values()]))
        self.bias = nn.Parameter(torch.cat([dense.bias for dense in heads.values()]))
        self.present = [KINDS[name] for name in dict.fromkeys(head.kind for head in heads)]

        rows = _ranges(self.heads)
        per_token = _ranges([head for head in heads if KINDS[head.kind].per_token])
        stand_in = next(iter(per_token.values()), range(1))  # for tokens whose own head reads no tokens
        constants = {
            "kinds": torch.tensor([self.present.index(KINDS[head.kind]) for head in heads]),
            "rates": torch.tensor([dropouts.get(head.name, 0.0) for head in heads]),
            "columns": _table([rows[head] for head in heads]),
            "token_rows": torch.tensor([row for head in per_token for row in rows[head]], dtype=torch.long),
            "token_columns": _table([per_token.get(head, stand_in) for head in heads]),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def index(self, name: str) -> int:
        return [head.name for head in self.heads].index(name)

    def split(self) -> dict[Head, Dense]:
        return {
            head: Dense(*(part.detach()[rows.start : rows.stop].clone() for part in (self.weight, self.bias)))
            for head, rows in _ranges(self.heads).items()
        }

    def forward(self, hidden: Tensor, batch: Batch, training: bool, every_token: bool) -> Outputs:
        """`hidden` is [T, H] with `every_token`, else [S, H]. Logits and losses are fp32 in any precision."""
        first = hidden.index_select(0, batch.offsets[:-1]) if every_token else hidden
        pooled = self.activation(F.linear(first, self.pooler_weight, self.pooler_bias)).float()
        weight, bias, heads = self.weight.float(), self.bias.float(), batch.heads.long()
        logits = F.linear(self._drop(pooled, heads) if training else pooled, weight, bias)
        sentence_logits, token_logits = _slice(logits, self.columns[heads]), None
        if every_token:
            heads_of_tokens, tokens = heads[batch.owners], hidden.float()
            tokens = self._drop(tokens, heads_of_tokens) if training else tokens
            logits = F.linear(tokens, weight[self.token_rows], bias[self.token_rows])
            token_logits = _slice(logits, self.token_columns[heads_of_tokens])

        losses = sentence_logits[:, 0] * 0  # keeps the pooler in the graph when all heads are per token
        kinds = self.kinds[heads]
        for number, kind in enumerate(self.present):
            if (own_logits := token_logits if kind.per_token else sentence_logits) is not None:
                own = kinds == number
                targets = F.pad(batch.targets * own[:, None], (0, max(kind.targets - batch.shape.targets, 0)))
                losses = torch.where(own, kind.losses(own_logits, targets, batch), losses)
        return Outputs(losses, sentence_logits, token_logits)

    def _drop(self, x: Tensor, heads: Tensor) -> Tensor:
        rates = self.rates.float()[heads, None]
        return x * ((torch.rand_like(x) >= rates) / (1 - rates))


def _ranges(heads: Sequence[Head]) -> dict[Head, range]:
    ends = accumulate(len(head.labels) for head in heads)
    return {head: range(end - len(head.labels), end) for head, end in zip(heads, ends, strict=True)}


def _table(ranges: Sequence[range]) -> Tensor:
    """[heads, W]: each head's columns, then -1."""
    width = max(map(len, ranges))
    return torch.tensor([[*columns, *[-1] * (width - len(columns))] for columns in ranges])


def _slice(logits: Tensor, columns: Tensor) -> Tensor:
    return logits.gather(1, columns.clamp(min=0)).masked_fill(columns < 0, -torch.inf)
