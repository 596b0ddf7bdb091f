"""Sharing sequences between ranks, and cutting each share into passes, by token count."""

import heapq
from collections.abc import Sequence

Pass = list[int]  # indices into the lengths


def plan_passes(lengths: Sequence[int], ranks: int, max_tokens: int, pads: bool = False) -> list[list[Pass]]:
    """Each rank's passes. All ranks get equally many, empty ones if need be, since each is a collective call.

    With `pads`, a pass costs its longest sequence times their number. A sequence is never cut.
    """
    shares: list[Pass] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + lengths[index], rank))
        shares[rank].append(index)
    plans = [_cut(share, lengths, max_tokens, pads) for share in shares]
    count = max(map(len, plans))
    return [plan + [[] for _ in range(count - len(plan))] for plan in plans]


def padded_passes(lengths: Sequence[int], max_tokens: int, most_padding: int) -> list[Pass]:
    """Groups sequences of like lengths. A pass ends where more padding would cost as much as another pass."""
    passes: list[Pass] = []
    longest = real = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        real += lengths[index]
        if not passes or longest * (len(passes[-1]) + 1) > min(max_tokens, real + most_padding):
            passes.append([])
            longest = real = lengths[index]
        passes[-1].append(index)
    return passes


def _cut(share: Pass, lengths: Sequence[int], max_tokens: int, pads: bool) -> list[Pass]:
    """`share` is in order of falling length."""
    total = sum(lengths[index] for index in share)
    if total > max_tokens and not pads:  # passes of even size need less memory than full ones and a stub
        max_tokens = min(max_tokens, total // -(-total // max_tokens) + lengths[share[0]])
    passes: list[Pass] = [[]]
    used = 0
    for index in share:
        cost = lengths[passes[-1][0]] if pads and passes[-1] else lengths[index]
        if passes[-1] and used + cost > max_tokens:
            passes.append([])
            used, cost = 0, lengths[index]
        passes[-1].append(index)
        used += cost
    return passes
