"""One label from those of several annotators."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def majority(ballots: Sequence[Sequence[T]]) -> list[T] | None:
    """Keeps the classes or spans that most annotators gave. None says that the vote is undecided."""
    votes = Counter(item for ballot in ballots for item in dict.fromkeys(ballot))
    kept = [item for item, count in votes.items() if 2 * count > len(ballots)]
    is_tied = any(2 * count == len(ballots) for count in votes.values())
    is_scattered = not kept and 2 * sum(map(bool, ballots)) > len(ballots)
    return None if is_tied or is_scattered else kept
