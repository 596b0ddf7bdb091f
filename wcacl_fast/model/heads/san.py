"""The stochastic answer network (Liu et al. 2018): a summary of one text attends to the other, in turns."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast.data.examples import Head
from wcacl_fast.model.heads.base import HeadType, MixedLogits
from wcacl_fast.model.heads.pooling import Features, Normal, Weights, dropped

_TURNS = 5
_TURN_DROPOUT = 0.1
_NEVER = -1e9  # finite, since the sequences of other heads come through here too, and may lack a second text

Apply = Callable[[str, Tensor], Tensor]  # (a map's prefix, x [S, inputs]) -> [S, outputs], by each row's head


class SanHeads(HeadType):
    """The input is `[CLS] second [SEP] first [SEP]`. The pooler is unused."""

    reads_all_states, reads_features = True, False

    @staticmethod
    def fresh(head: Head, width: int, normal: Normal) -> Weights:
        shapes = {"summary_": (1, width), "attend_": (width, width), "": (len(head.labels), 4 * width)}
        parts = {f"{name}weight": normal(*shape) for name, shape in shapes.items()}
        parts |= {f"{name}bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
        for name in ("gru_input_", "gru_state_"):
            drawn = normal(3 * width, width + 1)
            uniform = torch.erf(drawn / drawn.std() / 2**0.5) / width**0.5  # within ±1/√H
            parts |= {f"{name}weight": uniform[:, 1:].clone(), f"{name}bias": uniform[:, 0].clone()}
        return parts

    def logits(self, head: Head, weights: Weights, features: Features) -> Tensor:
        def apply(name: str, x: Tensor) -> Tensor:
            return F.linear(x, weights[f"{name}weight"], weights[f"{name}bias"])

        return _answer(features, apply, weights["summary_weight"], weights["summary_bias"][:, None])

    def mixed_logits(self, features: Features, places: Tensor) -> MixedLogits:
        """Only the linear maps are computed for every head. Attention, over all tokens, is done once."""
        weights = {part: x.float() for part, x in self.named_parameters()}
        columns, rows = self.columns[places], torch.arange(len(places), device=places.device)

        def apply(name: str, x: Tensor) -> Tensor:
            everyones = F.linear(x, weights[f"{name}weight"], weights[f"{name}bias"])
            if name:
                return everyones.unflatten(1, (len(self.heads), -1))[rows, places]
            return everyones.gather(1, columns.clamp(min=0)).masked_fill(columns < 0, _NEVER)

        summary = weights["summary_weight"][places], weights["summary_bias"][places, None]
        return MixedLogits(_answer(features, apply, *summary).masked_fill(columns < 0, -torch.inf))


def _answer(features: Features, apply: Apply, summary: Tensor, summary_bias: Tensor) -> Tensor:
    states, rates = features.states.padded(), features.dropout
    memory, real = states.tokens.float(), states.mask > 0
    drop = partial(dropped, rates=rates)
    # A sequence ends with the separator, which also ends its first text.
    is_separator = (states.ids == states.ids.gather(1, real.sum(1, keepdim=True) - 1)).long()
    is_hypothesis = is_separator.cumsum(1) - is_separator == 0

    def attended(query: Tensor, where: Tensor, bias: Tensor | float = 0.0) -> Tensor:
        scores = ((memory @ query[..., None])[..., 0] + bias).masked_fill(~(where & real), _NEVER)
        return (scores.softmax(1)[:, None] @ memory)[:, 0]

    # All tokens of a memory share a dropout mask, which can so be put on the query and on the result instead.
    mask = drop(torch.ones_like(memory[:, 0]))
    state = attended(summary * mask, is_hypothesis, summary_bias) * mask
    turns = []
    for turn in range(_TURNS):
        x = attended(drop(apply("attend_", drop(state))), ~is_hypothesis)
        turns.append(apply("", drop(torch.cat([x, state, (x - state).abs(), x * state], 1))).log_softmax(1))
        if turn + 1 < _TURNS:
            state = _gru(apply, x, drop(state))
    return (torch.stack(turns, 1) + _turn_weights(memory, rates).log()[..., None]).logsumexp(1)


def _gru(apply: Apply, x: Tensor, state: Tensor) -> Tensor:
    """As torch.nn.GRUCell."""
    of_input, of_state = apply("gru_input_", x).chunk(3, 1), apply("gru_state_", state).chunk(3, 1)
    reset, update = (torch.sigmoid(of_input[gate] + of_state[gate]) for gate in range(2))
    return (1 - update) * torch.tanh(of_input[2] + reset * of_state[2]) + update * state


def _turn_weights(like: Tensor, rates: Tensor | None) -> Tensor:
    """[S, turns]. In training one turn is sure to count. A head without dropout drops no turn either."""
    even = like.new_full((like.shape[0], _TURNS), 1 / _TURNS)
    if rates is None:
        return even
    sure = torch.rand_like(even)
    kept = (torch.rand_like(even) >= _TURN_DROPOUT) | (sure == sure.amax(1, keepdim=True))
    return torch.where(rates > 0, even * kept / (1 - _TURN_DROPOUT), even)
