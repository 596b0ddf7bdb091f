"""What a row is recognised by in any file, under any tokeniser, prefix and length: hashes of its text."""

import hashlib
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples

IDENTITY = "identity"  # in `Examples.extras`: [N, 4] uint64, first, second, cluster and group


class Identities(NamedTuple):
    """[rows] each. 0 stands for none."""

    inputs: np.ndarray  # a text, or both halves of a pair in either order
    first: np.ndarray
    second: np.ndarray  # of a pair
    cluster: np.ndarray  # the name of the `split_by` column, with the row's value

    @classmethod
    def of(cls, examples: Examples) -> "Identities":
        first, second, cluster, _ = _hashes(examples)
        return cls(first + second, first, second, cluster)

    def take(self, rows: np.ndarray) -> "Identities":
        return Identities(*(part[rows] for part in self))


def keys_of(examples: Examples) -> np.ndarray:
    """[rows], equal for rows that are always held out together. Runs store these, so they never change."""
    first, second, cluster, group = _hashes(examples)
    return first + second + np.uint64(3) * cluster + np.uint64(5) * group


def units_of(examples: Examples) -> np.ndarray:
    """[rows], numbered as they first appear. A unit is a cluster or a group, or else duplicates."""
    from scipy.sparse import coo_array, csgraph  # which answering does without

    (first, second, cluster, group), n_rows = _hashes(examples), examples.n_rows
    links = np.stack([cluster, group, np.where(cluster | group, np.uint64(0), first + second)])
    rows = np.nonzero(links)[1]
    values, numbers = np.unique(links[links > 0], return_inverse=True)
    edges = coo_array((np.ones(len(rows), bool), (rows, n_rows + numbers)), (n_rows + len(values),) * 2)
    return csgraph.connected_components(edges, directed=False)[1][:n_rows]


def spread(flags: np.ndarray, units: np.ndarray) -> np.ndarray:
    """For each row, whether any row of its unit is flagged."""
    return np.bincount(units, flags)[units] > 0


def numbered(parts: Sequence[Examples]) -> tuple[list[Identities], int]:
    """Their identities as small numbers, which makes a set of them an array; and that array's size."""
    hashes = [np.stack(Identities.of(examples)) for examples in parts]
    distinct = np.unique(np.concatenate([np.zeros(1, dtype=np.uint64), *map(np.unique, hashes)]))
    return [Identities(*np.searchsorted(distinct, part)) for part in hashes], len(distinct)


class Marks:
    """A set of `numbered` rows, which tells what other rows they give away.

    Two rows give each other away if they have the same input, if one is a single text and the other a pair
    that holds it, or if they share a value of `split_by`. Two pairs that share only one half do not.
    """

    def __init__(self, size: int, parts: Iterable[Identities] = ()) -> None:
        self._wholes, self._halves = np.zeros((2, size), dtype=bool)
        for rows in parts:
            self.add(rows)

    def add(self, rows: Identities) -> None:
        self._wholes[rows.inputs] = self._wholes[rows.cluster] = True
        self._halves[rows.first[rows.second > 0]] = self._halves[rows.second] = True
        self._wholes[0] = self._halves[0] = False

    def give_away(self, rows: Identities) -> np.ndarray:
        """[rows] bool."""
        return np.logical_or.reduce([self._halves[rows.inputs], *(self._wholes[part] for part in rows)])


class IdentityCollector:
    def __init__(self) -> None:
        self._hashes = array("Q")

    def add(self, texts: Sequence[str], cluster: str = "", group: str = "") -> None:
        self._hashes.extend(hashes_of(texts))
        self._hashes.extend((_hash(f" {cluster}") if cluster else 0, _hash(group) if group else 0))

    def attached_to(self, examples: Examples, rows: np.ndarray | None = None) -> Examples:
        """`rows` [N] says which of the added rows each sequence has, if not its own."""
        hashes = np.asarray(self._hashes).reshape(-1, 4)
        return replace(
            examples, extras={**examples.extras, IDENTITY: hashes[examples.rows if rows is None else rows]}
        )


def hashes_of(texts: Sequence[str]) -> tuple[int, int]:
    """A pair with an empty half is still a pair."""
    return _hash(_essence(texts[0]) or " "), _hash(_essence(texts[1]) or " ") if len(texts) > 1 else 0


def _hashes(examples: Examples) -> np.ndarray:
    return examples.extras[IDENTITY][examples.row_starts].T


def _essence(text: str) -> str:
    """Without case, spacing and the ways to encode a letter. A sentence then equals its list of words."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest())
