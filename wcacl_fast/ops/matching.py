"""For each token of a pair's texts, the most similar token of the other text."""

import torch
from torch import Tensor

from wcacl_fast.ops.dispatch import takes_gpu_paths

_BLOCK = 1024  # tokens that look for their match at once


@torch.no_grad()
def best_matches(units: Tensor, owners: Tensor, offsets: Tensor, partners: Tensor) -> Tensor:
    """units [T, H], of length 1 -> the tokens' numbers [T]. One that is in no pair gets its own."""
    if takes_gpu_paths(units.device):
        return _without_waiting(units, owners, partners)
    return best_matches_reference(units, offsets, partners)


def best_matches_reference(units: Tensor, offsets: Tensor, partners: Tensor) -> Tensor:
    matches, starts = torch.arange(len(units), device=units.device), offsets.tolist()
    for pair in enumerate(partners.tolist()):
        first, second = (slice(starts[text], starts[text + 1]) for text in pair)
        if first != second:
            cosines = units[first] @ units[second].T
            matches[first] = second.start + cosines.argmax(1)
            matches[second] = first.start + cosines.argmax(0)
    return matches


def _without_waiting(units: Tensor, owners: Tensor, partners: Tensor) -> Tensor:
    """Compares every token with every other, so that the host need not know where the texts are."""
    pairs, matches = partners[owners], []
    for block in torch.arange(len(units), device=units.device).split(_BLOCK):
        is_of_the_other_text = (pairs[block, None] == pairs) & (owners[block, None] != owners)
        cosines, best = (units[block] @ units.T).masked_fill(~is_of_the_other_text, -torch.inf).max(1)
        matches.append(torch.where(cosines == -torch.inf, block, best))
    return torch.cat(matches)
