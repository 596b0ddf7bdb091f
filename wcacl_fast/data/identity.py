"""What a row is recognised by in any file, under any tokeniser, prefix and length: hashes of its text."""

import hashlib
import unicodedata
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples

IDENTITY = "identity"  # in `Examples.extras`: [N, 4] uint64, the fields of `Identities`


class Identities(NamedTuple):
    """[rows] uint64 each. 0 stands for none."""

    first: np.ndarray
    second: np.ndarray  # of a pair
    cluster: np.ndarray  # the name of the `split_by` column, with the row's value
    group: np.ndarray  # a ranking's

    @classmethod
    def of(cls, examples: Examples) -> "Identities":
        return cls(*examples.extras[IDENTITY][examples.row_starts].T)

    @property
    def inputs(self) -> np.ndarray:
        """A text, or both halves of a pair in either order."""
        return self.first + self.second

    @property
    def keys(self) -> np.ndarray:
        """Equal for rows that are always held out together. Runs store these, so they must never change."""
        return self.inputs + np.uint64(3) * self.cluster + np.uint64(5) * self.group


class IdentityCollector:
    def __init__(self) -> None:
        self._hashes = array("Q")

    def add(self, texts: Sequence[str], cluster: str = "", group: str = "") -> None:
        """One row's."""
        self._hashes.extend((*hashes_of(texts), _hash(cluster and f" {cluster}"), _hash(group)))

    def attached_to(self, examples: Examples, rows: np.ndarray | None = None) -> Examples:
        """`rows` [N] says which of the added rows each sequence has, if not its own."""
        hashes = np.asarray(self._hashes).reshape(-1, len(Identities._fields))
        return replace(
            examples, extras={**examples.extras, IDENTITY: hashes[examples.rows if rows is None else rows]}
        )


def hashes_of(texts: Sequence[str]) -> tuple[int, int]:
    """A pair with an empty half is still a pair."""
    first, second, *_ = *(_essence(text) or " " for text in texts), ""
    return _hash(first), _hash(second)


def _essence(text: str) -> str:
    """Without case, spacing and the ways to encode a letter. A sentence then equals its list of words."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _hash(text: str) -> int:
    content = text.encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) if text else 0
