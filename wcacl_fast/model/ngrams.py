"""A linear model on a text's tokens and pairs of tokens, whose logits are blended with a head's.

Each term is hashed to a bucket, so the model lists no words. Fitting, answers and ONNX share this code.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from wcacl_fast.batching.passes import plan_passes
from wcacl_fast.data.examples import Examples

_FIRST, _SECOND, _PRIME = 2_654_435_761, 1_597_334_677, 2**31 - 1  # runs store buckets, so these never change
_TOKENS_A_PART, _ROWS_A_PART = 4096, 32  # each row takes a table of all buckets


class Ngrams(NamedTuple):
    rarity: Tensor  # [buckets]: the inverse document frequency
    weight: Tensor  # [buckets, labels]
    bias: Tensor  # [labels]
    share: Tensor  # []: multiplies the head's logits

    def blended(self, logits: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
        """Takes the head's logits [S, labels], and the rows' tokens [S, L], padded on the right."""
        buckets, values = tfidf(ids, mask, self.rarity)
        terms = F.embedding(buckets, self.weight) * values[..., None]  # a lookup that int8 can round
        return self.share * logits + terms.sum(1) + self.bias

    def blended_with(self, logits: np.ndarray, examples: Examples) -> np.ndarray:
        result = np.empty_like(logits)
        for rows, ids, mask in padded_parts(examples):
            result[rows] = self.blended(torch.from_numpy(logits[rows]), ids, mask).numpy()
        return result


def tfidf(ids: Tensor, mask: Tensor, rarity: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each term's bucket and value, [S, 2L - 1] each. Summed by bucket, a row has a length of 1."""
    hashes = torch.cat([_FIRST * ids, _FIRST * ids[:, :-1] + _SECOND * (ids[:, 1:] + 1)], 1)
    buckets, real = hashes % _PRIME % len(rarity), torch.cat([mask, mask[:, 1:]], 1).float()
    table = real.new_zeros(ids.shape[0], len(rarity)).scatter_add(1, buckets, real)
    repeats = table.gather(1, buckets).clamp(min=1)
    of_bucket = real * rarity[buckets] * (1 + repeats.log())
    length = (of_bucket.square() / repeats).sum(1, keepdim=True).sqrt()
    return buckets, of_bucket / repeats / length


def padded_parts(examples: Examples) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Yields the numbers of some rows of like lengths, with their tokens and their mask."""
    room = examples.lengths.clip(min=_TOKENS_A_PART // _ROWS_A_PART).tolist()
    for rows in filter(None, plan_passes(room, 1, _TOKENS_A_PART, pads=True)[0]):
        places, real = examples.padded_places(rows)
        yield rows, torch.from_numpy(examples.tokens[places]).long(), torch.from_numpy(real)
