"""Finding the texts that are near copies of each other, in time that is in proportion to their number.

Two texts are compared only if they share a rare feature, so each text has few candidates. A feature that many
texts have belongs to a template, a signature or the language, and counts neither for nor against a pair.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, csgraph, csr_array

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import FAMILIES, IDENTITY, find
from wcacl_fast.data.sketches import PHRASE, STRANDS, Sketches, mixed, share_kept

_CROWD = 4, 32  # texts. A feature is rare if at most a tenth of all texts have it, within these bounds
_LEAST_LETTERS = 25  # of texts that are compared by their phrases
_LEAST_CONTAINED, _LEAST_SHARED = 7, 11  # words in a row: of a whole text within another, and of a passage
_LEAST_LIKENESS = 0.6  # the share of the shorter text's rare words that both have
_TYPO = 1.5  # a likeness above that of any passage
_STRICTER = 0.75, 0.9, _TYPO, np.inf  # likenesses that are asked in turn of a family that has grown too large
_BLOCK = 2**15  # texts whose candidates are held at once

Links = tuple[np.ndarray, np.ndarray, np.ndarray]  # [links] each: two texts, and a number that they share


class NearCopies(NamedTuple):
    """A family is the texts that a chain of near copies links. Texts that have none are not listed."""

    keys: np.ndarray  # sorted, of the texts' letters
    families: np.ndarray  # for each, the lowest key of its family

    @classmethod
    def among(cls, files: Sequence[Sketches]) -> "NearCopies":
        texts = Sketches.joined(files)
        is_first = np.zeros(len(texts.keys), dtype=bool)
        is_first[np.unique(texts.keys, return_index=True)[1]] = True
        if is_first.sum() < 2:
            return cls(texts.keys[:0], texts.keys[:0])
        texts = texts if is_first.all() else texts.take(is_first)
        crowd = int(np.clip(len(texts.keys) // 10, *_CROWD))
        links = zip(*_typos(texts, crowd), *_passages(texts, crowd), strict=True)
        families = _families(len(texts.keys), tuple(map(np.concatenate, links)), largest=2 * crowd)
        linked = np.flatnonzero(np.bincount(families)[families] > 1)
        linked = linked[np.argsort(texts.keys[linked])]
        _, firsts, numbers = np.unique(families[linked], return_index=True, return_inverse=True)
        return cls(texts.keys[linked], texts.keys[linked][firsts][numbers])

    def marked(self, examples: Examples) -> Examples:
        """Gives each row the families of its texts, by which it is then kept apart from others."""
        families = examples.extras[IDENTITY][:, 4:].copy()
        places, is_listed = find(families, self.keys)
        families[is_listed] = self.families[places[is_listed]]
        return replace(examples, extras={**examples.extras, FAMILIES: families})


def _typos(texts: Sketches, crowd: int) -> Iterator[Links]:
    """Finds texts that have two strands in common, and differ in each other one by at most a letter."""
    strands = texts.strands.astype(np.uint64)
    keys = [
        mixed((strands[:, one] << np.uint64(32) | strands[:, other]) + np.uint64(number)).astype(np.uint32)
        for number, (one, other) in enumerate(combinations(range(STRANDS), 2))
    ]
    owners = np.tile(np.arange(len(strands), dtype=np.uint32), len(keys))
    for one, other, _ in _sharing(_features(np.concatenate(keys), owners, len(strands), crowd)[0], least=1):
        changed = texts.alphabets[one] ^ texts.alphabets[other]
        for _ in range(2):  # a letter in place of another changes two bits
            changed &= changed - np.uint32(1)
        is_typo = ~(changed[:, :STRANDS].any(axis=1) & changed[:, STRANDS:].any(axis=1))
        is_typo &= abs(texts.letters[one] - texts.letters[other]) <= 2
        is_typo &= (strands[one] == strands[other]).sum(axis=1) >= 2  # and not only their keys, by chance
        yield one[is_typo], other[is_typo], np.full(is_typo.sum(), _TYPO)


def _passages(texts: Sketches, crowd: int) -> Iterator[Links]:
    """Finds texts of which one holds the other, or most of the other's rare phrases."""
    owners = np.repeat(np.arange(len(texts.keys), dtype=np.uint32), texts.n_phrases)
    features, n_rare, n_all = _features(texts.phrases, owners, len(texts.keys), crowd)
    kept, more_words = share_kept(texts.words), PHRASE - 1  # than phrases, in a passage
    for one, other, shared in _sharing(features, least=_LEAST_CONTAINED - more_words):
        rare = np.minimum(n_rare[one] / kept[one], n_rare[other] / kept[other])
        rare *= np.minimum(kept[one], kept[other])  # of the phrases that both would have kept
        likeness = np.minimum((shared + more_words) / (rare + more_words), 1)
        is_copy = (shared + more_words >= _LEAST_SHARED) & (likeness >= _LEAST_LIKENESS)
        is_copy |= shared == np.minimum(n_all[one], n_all[other])
        is_copy &= np.minimum(texts.letters[one], texts.letters[other]) >= _LEAST_LETTERS
        yield one[is_copy], other[is_copy], likeness[is_copy]


def _features(
    hashes: np.ndarray, owners: np.ndarray, n_texts: int, crowd: int
) -> tuple[csr_array, np.ndarray, np.ndarray]:
    """Gives [features, texts] for the rare ones that are shared; and how many each text has, rare and all."""
    packed = np.column_stack([owners, hashes]).view("<u8").ravel()  # which sorts without an index
    packed.sort()
    owners, hashes = packed[_starts(packed)].view("<u4").reshape(-1, 2).T
    sizes = np.diff(np.flatnonzero(_starts(hashes)), append=len(hashes))
    n_all = np.bincount(owners, minlength=n_texts)
    n_rare = n_all - np.bincount(owners[np.repeat(sizes > crowd, sizes)], minlength=n_texts)
    is_shared = (sizes > 1) & (sizes <= crowd)
    sharers, offsets = owners[np.repeat(is_shared, sizes)], np.r_[0, sizes[is_shared].cumsum()]
    features = csr_array((np.ones(len(sharers), np.int16), sharers, offsets), (len(offsets) - 1, n_texts))
    return features, n_rare, n_all


def _starts(ordered: np.ndarray) -> np.ndarray:
    return np.r_[True, ordered[1:] != ordered[:-1]][: len(ordered)]


def _sharing(features: csr_array, least: int) -> Iterator[Links]:
    """Yields each two texts that have at least so many features in common, with that count."""
    by_text = features.T.tocsr()
    candidates = np.flatnonzero(np.diff(by_text.indptr) >= least)
    for block in np.array_split(candidates, len(candidates) // _BLOCK + 1):
        counts = (by_text[block] @ features).tocoo()
        kept = (counts.data >= least) & (block[counts.row] < counts.col)
        yield block[counts.row[kept]], counts.col[kept], counts.data[kept]


def _families(n_texts: int, links: tuple[np.ndarray, ...], largest: int) -> np.ndarray:
    """Texts that are put together from stock parts form long chains, which lose their weakest links."""
    for least in (*_STRICTER, None):
        one, other, likeness = links
        graph = coo_array((np.ones(len(one), bool), (one, other)), (n_texts, n_texts))
        families = csgraph.connected_components(graph, directed=False)[1]
        in_a_chain = np.bincount(families)[families[one]] > largest
        if not in_a_chain.any():
            break
        links = tuple(part[~in_a_chain | (likeness >= least)] for part in links)
    return families
