"""What a row is recognised by in any file, under any tokeniser, prefix and length: hashes of its text."""

import hashlib
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.sketches import Sketches, sketched

# In `Examples.extras`, as uint64. The first is [N, 6]: first, second, cluster and group, and then first and
# second by their letters alone. The other is [N, 2], and stands for the two texts with all their near copies.
IDENTITY, FAMILIES = "identity", "families"

_CHARACTERS_AT_ONCE = 2**16  # of texts that are sketched, so that the arrays stay in the processor's cache


class Identities(NamedTuple):
    """[rows] each. 0 stands for none."""

    inputs: np.ndarray  # a text, or both halves of a pair in either order
    first: np.ndarray
    second: np.ndarray  # of a pair
    cluster: np.ndarray  # the name of the `split_by` column, with the row's value

    @classmethod
    def of(cls, examples: Examples) -> "Identities":
        """Only case, spacing and the ways to encode a letter make no difference."""
        first, second, cluster, *_ = _hashes(examples)
        return cls(first + second, first, second, cluster)

    @classmethod
    def by_letters(cls, examples: Examples) -> "Identities":
        """Nor do punctuation, accents and a leading "Re:". Runs store these, so they never change."""
        _, _, cluster, _, first, second = _hashes(examples)
        return cls(first + second, first, second, cluster)

    @classmethod
    def by_families(cls, examples: Examples) -> "Identities":
        """Near copies are the same too, among rows that were searched for them together."""
        if FAMILIES not in examples.extras:
            return cls.of(examples)
        first, second = examples.extras[FAMILIES][examples.row_starts].T
        return cls(first + second, first, second, _hashes(examples)[2])

    def take(self, rows: np.ndarray) -> "Identities":
        return Identities(*(part[rows] for part in self))


def keys_of(examples: Examples) -> np.ndarray:
    """[rows], equal for rows that are always held out together. Runs store these, so they never change."""
    first, second, cluster, group, *_ = _hashes(examples)
    return first + second + np.uint64(3) * cluster + np.uint64(5) * group


def units_of(examples: Examples) -> np.ndarray:
    """[rows], numbered as they first appear. A unit is a cluster or a group, or else copies."""
    from scipy.sparse import coo_array, csgraph  # which answering does without

    (cluster, group), n_rows = _hashes(examples)[2:4], examples.n_rows
    inputs = Identities.by_families(examples).inputs
    links = np.stack([cluster, group, np.where(cluster | group, np.uint64(0), inputs)])
    rows = np.nonzero(links)[1]
    values, numbers = np.unique(links[links > 0], return_inverse=True)
    edges = coo_array((np.ones(len(rows), bool), (rows, n_rows + numbers)), (n_rows + len(values),) * 2)
    return csgraph.connected_components(edges, directed=False)[1][:n_rows]


def spread(flags: np.ndarray, units: np.ndarray) -> np.ndarray:
    """For each row, whether any row of its unit is flagged."""
    return np.bincount(units, flags)[units] > 0


def numbered(parts: Sequence[Examples]) -> tuple[list[Identities], int]:
    """Their identities as small numbers, which makes a set of them an array; and that array's size."""
    hashes = [np.stack(Identities.by_families(examples)) for examples in parts]
    distinct, numbers = np.unique(
        np.concatenate([np.zeros(1, np.uint64), *(part[part > 0] for part in hashes)]), return_inverse=True
    )
    small, start = [np.zeros(part.shape, np.int64) for part in hashes], 1
    for part, its_numbers in zip(hashes, small, strict=True):
        stop = start + int(np.count_nonzero(part))
        its_numbers[part > 0], start = numbers[start:stop], stop
    return [Identities(*part) for part in small], len(distinct)


def find(keys: np.ndarray, ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives each key's place among sorted keys, and whether it is there at all."""
    if not len(ordered):
        return np.zeros(keys.shape, dtype=np.int64), np.zeros(keys.shape, dtype=bool)
    places = np.searchsorted(ordered, keys).clip(max=len(ordered) - 1)
    return places, ordered[places] == keys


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


class RowSet(NamedTuple):
    """What `Marks` are for rows that are not numbered: their hashes, sorted, as a run can store them."""

    inputs: np.ndarray
    halves: np.ndarray
    clusters: np.ndarray

    @classmethod
    def of(cls, parts: Iterable[Identities]) -> "RowSet":
        return cls.union(
            cls(rows.inputs, np.concatenate([rows.first[rows.second > 0], rows.second]), rows.cluster)
            for rows in parts
        )

    @classmethod
    def union(cls, sets: Iterable["RowSet"]) -> "RowSet":
        nothing = [np.zeros(1, np.uint64)] * len(cls._fields)
        ordered = (np.sort(np.concatenate(parts)) for parts in zip(nothing, *sets, strict=True))
        return cls(*(hashes[1:][hashes[1:] != hashes[:-1]] for hashes in ordered))

    def without(self, other: "RowSet") -> "RowSet":
        return RowSet(*(ours[~find(ours, theirs)[1]] for ours, theirs in zip(self, other, strict=True)))

    def holds(self, rows: Identities) -> np.ndarray:
        """[rows] bool."""
        return find(rows.inputs, self.inputs)[1]

    def give_away(self, rows: Identities) -> np.ndarray:
        """[rows] bool, by the rules of `Marks`."""
        given = self.holds(rows) | find(rows.inputs, self.halves)[1] | find(rows.cluster, self.clusters)[1]
        if rows.second.any():
            given |= find(rows.first, self.inputs)[1] | find(rows.second, self.inputs)[1]
        return given


class IdentityCollector:
    def __init__(self) -> None:
        self._hashes, self._letters = array("Q"), array("Q")
        self._sketches: list[Sketches] = []
        self._waiting: list[str] = []
        self._characters = 0

    def add(self, texts: Sequence[str], cluster: str = "", group: str = "") -> None:
        self._hashes.extend(hashes_of(texts))
        self._hashes.extend((_hash(f" {cluster}") if cluster else 0, _hash(group) if group else 0))
        self._waiting += texts
        self._characters += sum(map(len, texts))
        if self._characters > _CHARACTERS_AT_ONCE:
            self._sketch()

    def attached_to(self, examples: Examples, rows: np.ndarray | None = None) -> Examples:
        """`rows` [N] says which of the added rows each sequence has, if not its own."""
        self._sketch()
        hashes = np.asarray(self._hashes).reshape(-1, 4)
        letters, has_text = hashes[:, :2].copy(), hashes[:, :2] > 0
        letters[has_text] = np.where(self._letters, self._letters, letters[has_text])
        hashes = np.hstack([hashes, letters])[examples.rows if rows is None else rows]
        sketches = Sketches.joined(self._sketches)._asdict()
        return replace(
            examples,
            extras={**examples.extras, IDENTITY: hashes},
            shared={**examples.shared, **{f"{IDENTITY}_{name}": part for name, part in sketches.items()}},
        )

    def _sketch(self) -> None:
        letters, sketches = sketched(self._waiting)
        self._letters.frombytes(letters.tobytes())
        self._sketches.append(sketches)
        self._waiting, self._characters = [], 0


def apart_from_sketches(examples: Examples) -> tuple[Examples, Sketches]:
    """The sketches are of a whole file, and would be a burden to every part of it."""
    shared = dict(examples.shared)
    sketches = Sketches(*(shared.pop(f"{IDENTITY}_{name}") for name in Sketches._fields))
    return replace(examples, shared=shared), sketches


def hashes_of(texts: Sequence[str]) -> tuple[int, int]:
    """A pair with an empty half is still a pair."""
    return _hash(_essence(texts[0]) or " "), _hash(_essence(texts[1]) or " ") if len(texts) > 1 else 0


def _hashes(examples: Examples) -> np.ndarray:
    hashes = examples.extras[IDENTITY]
    return (hashes if len(hashes) == examples.n_rows else hashes[examples.row_starts]).T


def _essence(text: str) -> str:
    """Without case, spacing and the ways to encode a letter. A sentence then equals its list of words."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest())
