"""Sizes beyond which a file is far more likely to be misread than meant."""

from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path

from wcacl_fast.errors import InputError

MOST_CLASSES = 10_000
LONGEST_FIELD = 10_000_000  # characters
# A compressed file may unpack to the larger of these. Real text packs to about a fifth.
MOST_UNPACKED = 100_000_000  # bytes
MOST_GROWTH = 50  # times its size


def too_long(where: str) -> InputError:
    return InputError(
        f"{where}: a text is longer than the limit of {LONGEST_FIELD:,} characters. Split it, or look for "
        "a quote that is never closed."
    )


def require_modest_growth(path: Path, sizes: Iterable[int]) -> None:
    """Refuses a compressed file as soon as the bytes of its parts add up to more than the limit."""
    most = max(MOST_UNPACKED, MOST_GROWTH * path.stat().st_size)
    if any(total > most for total in accumulate(sizes)):
        raise InputError(
            f"{path}: it unpacks to more than the limit of {MOST_UNPACKED // 10**6} MB, or {MOST_GROWTH} "
            "times its size if that is more. If you trust it, save it as an uncompressed CSV or JSON file."
        )
