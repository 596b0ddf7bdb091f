"""Long texts as overlapping windows, and answers as positions in them."""

from collections.abc import Iterable

import numpy as np

from wcacl_fast.errors import InputError

NEARBY = 16  # characters by which an answer may be misplaced


def checked_overlap(overlap: int | None, max_length: int, most: int) -> int:
    overlap = min(max_length // 3, most) if overlap is None else overlap
    if overlap > most:
        raise InputError(
            f"an `overlap` of {overlap} leaves no room in windows of {max_length} tokens. "
            f"Lower it to {most} or less, or raise `max_length`."
        )
    return overlap


def windows(n_tokens: int, room: int, overlap: int) -> list[range]:
    """Windows of `room` tokens that cover them all. Only the last may be shorter; there is always one."""
    starts = range(0, max(n_tokens - overlap, 1), room - overlap)
    return [range(start, min(start + room, n_tokens)) for start in starts]


def nearest(wanted: str, text: str, claimed: int, within: int) -> int | None:
    """Where in the text a quotation starts, if that is within so many characters of its claimed place."""
    nearby = range(max(claimed - within, 0), claimed + within + 1)
    starts = (start for start in nearby if text.startswith(wanted, start))
    return min(starts, key=lambda start: abs(start - claimed), default=None)


def answer_tokens(context: str, characters: np.ndarray, located: Iterable[tuple[str, int]]) -> range | None:
    """The tokens of the first answer that is at or near its place. `characters` is [tokens, 2]."""
    for text, claimed in located:
        answer, claimed = text.strip(), claimed + len(text) - len(text.lstrip())
        if answer and (start := nearest(answer, context, claimed, NEARBY)) is not None:
            covered = np.flatnonzero((characters[:, 1] > start) & (characters[:, 0] < start + len(answer)))
            if len(covered):
                return range(covered[0], covered[-1] + 1)
    return None
