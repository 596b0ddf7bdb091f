"""The two texts of a tokenised pair, each as the tokeniser would have given it alone.

A pair is `[CLS] first [SEP] second [SEP]`, and some tokenisers double the separator in the middle.
"""

import numpy as np
import torch
from torch import Tensor


def halves(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    middle = int(np.argmax(tokens == tokens[-1])) + 1
    is_doubled = middle + 1 < len(tokens) and tokens[middle] == tokens[-1]
    return tokens[:middle], np.concatenate([tokens[:1], tokens[middle + is_doubled :]])


def padded_halves(ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """`halves` for an exported graph: [S, L] each -> [2S, L] each, with all the first texts on top."""
    places, lengths = torch.arange(ids.shape[1], device=ids.device)[None], mask.sum(1, keepdim=True)
    is_separator = (ids == ids.gather(1, lengths - 1)).long()
    middle = (is_separator.cumsum(1) == 0).sum(1, keepdim=True) + 1
    is_doubled = ((places == middle) & (places + 1 < lengths)).long() * is_separator
    dropped = middle + is_doubled.sum(1, keepdim=True) - 1  # all before the second text, but for [CLS]
    second = ids.gather(1, torch.where(places == 0, 0, torch.minimum(places + dropped, lengths - 1)))
    return torch.cat([ids, second]), torch.cat([places < middle, places < lengths - dropped]).to(mask.dtype)
