"""Logits of several heads, for which each distinct sequence goes through the encoder once."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch

from wcacl_fast.batching.packing import Item, pack
from wcacl_fast.data.examples import Examples, Head, offsets_of
from wcacl_fast.engine.runner import Runner
from wcacl_fast.kinds import KINDS


def shared_logits(runner: Runner, chunks: Sequence[Examples], heads: Sequence[Head]) -> list[np.ndarray]:
    """What `runner.logits` gives for each chunk and its head, in a single process."""
    items, numbers = _distinct(chunks)
    lengths = [item.length for item in items]
    passes = runner.plan(lengths)
    computed = _compute(runner, [[items[index] for index in indices] for indices in passes], heads)
    order = np.concatenate(passes)
    places = np.argsort(order)
    starts = offsets_of(np.array(lengths)[order])[places]

    def own_rows(chunk: Examples, head: Head) -> np.ndarray:
        if not KINDS[head.kind].per_token:
            return places[numbers[chunk]]
        shifts = starts[numbers[chunk]] - chunk.offsets[:-1]
        return np.arange(len(chunk.tokens)) + np.repeat(shifts, chunk.lengths)

    return [computed[head][own_rows(chunk, head)] for chunk, head in zip(chunks, heads, strict=True)]


def _distinct(chunks: Sequence[Examples]) -> tuple[list[Item], dict[Examples, list[int]]]:
    """The distinct sequences, and which of them each chunk's are."""
    items: list[Item] = []
    seen: dict[bytes, int] = {}
    numbers: dict[Examples, list[int]] = {chunk: [] for chunk in chunks}
    for chunk, own in numbers.items():
        for sequence, (start, stop) in enumerate(pairwise(chunk.offsets.tolist())):
            content = chunk.tokens[start:stop].tobytes() + chunk.segments[start:stop].tobytes()
            if content not in seen:
                seen[content] = len(items)
                items.append(Item(chunk, sequence, stop - start, head=0))
            own.append(seen[content])
    return items, numbers


@torch.no_grad()
def _compute(runner: Runner, passes: Sequence[list[Item]], heads: Sequence[Head]) -> dict[Head, np.ndarray]:
    """Every head on every sequence, in the order of the passes."""
    network, every_token = runner.backend.network, any(KINDS[head.kind].per_token for head in heads)
    parts: dict[Head, list[torch.Tensor]] = {head: [] for head in heads}
    for items in passes:
        batch = pack(items).to(runner.backend.device)
        hidden = network.encoder(batch, None, every_token)
        for head, own in parts.items():
            batch.heads.fill_(network.heads.index(head.name))
            outputs = network.heads(hidden, batch, False, every_token)
            logits = outputs.token_logits if KINDS[head.kind].per_token else outputs.sentence_logits
            own.append(logits[:, : len(head.labels)].clone())
    return {head: torch.cat(own).cpu().numpy() for head, own in parts.items()}
