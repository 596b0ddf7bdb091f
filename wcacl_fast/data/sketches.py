"""What is kept of a text to find its near copies by. Only the token cache holds it, and no run does."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from wcacl_fast.data.examples import offsets_of
from wcacl_fast.data.scripts import UNSPACED

PHRASE = 5  # words in a row
MOST_PHRASES = 64  # of a text, about. Of a longer one, those with the lowest hashes are kept
STRANDS = 4  # a strand is every fourth word, so a typo changes only one

_LEAST_LETTERS = 20  # in a shorter text, one letter may be all that it has to say
_REPLY = re.compile(
    r"^\s*(?:(?:(?:re|fwd?|aw|wg|sv|tr|rv|回复|答复|转发)(?:\[\d+\])? ?:|\[ext(?:ernal)?\])\s*)+"
)
_ACCENTS = re.compile("[\u0300-\u036f]")
_GAP, _LETTER, _DIGIT, _WORD = range(4)  # what a character is. In a script without spaces, each is a word
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Sketches(NamedTuple):
    """There is an entry for each text that is long enough."""

    keys: np.ndarray  # [texts] uint64, of its letters
    letters: np.ndarray  # [texts] int32
    words: np.ndarray  # [texts] int32
    strands: np.ndarray  # [texts, STRANDS] uint32, each a hash of that strand and of all the text's numbers
    # [texts, 2 * STRANDS - 1] uint32, with a bit for each letter that a strand has an odd count of. The later
    # ones are of every third word, and so part two typos that fall into one strand.
    alphabets: np.ndarray
    n_phrases: np.ndarray  # [texts] int32, of those that are kept
    phrases: np.ndarray  # [total] uint32

    @classmethod
    def joined(cls, parts: Sequence["Sketches"]) -> "Sketches":
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, kept: np.ndarray) -> "Sketches":
        """`kept` has a bool for each text."""
        by_text = {name: part[kept] for name, part in self._asdict().items() if name != "phrases"}
        return Sketches(**by_text, phrases=self.phrases[np.repeat(kept, self.n_phrases)])


def share_kept(words: np.ndarray) -> np.ndarray:
    """Says what share of its phrases a text of so many words keeps."""
    return MOST_PHRASES / np.maximum(words - PHRASE + 1, MOST_PHRASES)


def sketched(texts: Sequence[str]) -> tuple[np.ndarray, Sketches]:
    """Also gives each text a hash of its letters alone, or 0 if it has none. Runs store those."""
    texts = list(map(_bare, texts))
    codes = np.frombuffer(" ".join(["", *texts]).encode("utf-32-le", "surrogatepass"), np.uint32)
    roles = _roles()[np.minimum(codes, 0xFFFF)]
    places = np.flatnonzero(roles)
    borders = np.searchsorted(places, offsets_of([len(text) + 1 for text in texts]))  # among the letters
    letters, role, before = codes[places], roles[places], roles[places - 1]
    keys = np.array([_hash(letters[start:stop]) for start, stop in pairwise(borders.tolist())], np.uint64)

    starts = np.flatnonzero((before == _GAP) | (before == _WORD) | (role == _WORD))  # of words
    within = np.arange(len(letters)) - np.repeat(starts, np.diff(starts, append=len(letters)))
    words = mixed(np.add.reduceat(mixed(letters | within.astype(np.uint64) << np.uint64(32)), starts))
    firsts = np.searchsorted(starts, borders)  # each text's first word
    n_words, n_letters = np.diff(firsts), np.diff(borders)
    owners = np.repeat(np.arange(len(texts)), n_words)
    positions = np.arange(len(words)) - firsts[owners]

    strands, numbers = np.zeros(len(texts) * STRANDS, np.uint32), np.zeros(len(texts), np.uint32)
    placed = mixed(words + positions.astype(np.uint64)).astype(np.uint32)
    np.add.at(strands, owners * STRANDS + positions % STRANDS, placed)
    np.add.at(numbers, owners, placed * np.logical_or.reduceat(role == _DIGIT, starts))
    alphabets = np.zeros((len(texts), 2 * STRANDS - 1), np.uint32)
    of_words = np.bitwise_xor.reduceat(np.uint32(1) << letters % 32, starts)
    for columns in positions % STRANDS, STRANDS + positions % (STRANDS - 1):
        np.bitwise_xor.at(alphabets.reshape(-1), owners * alphabets.shape[1] + columns, of_words)

    phrases = words
    for shift in range(1, PHRASE):
        phrases = phrases * _ODD + np.roll(words, -shift)
    phrases = mixed(phrases).astype(np.uint32)
    kept = (positions + PHRASE <= n_words[owners]) & (phrases < 2**32 * share_kept(n_words)[owners])
    sketches = Sketches(
        keys,
        n_letters.astype(np.int32),
        n_words.astype(np.int32),
        strands.reshape(-1, STRANDS) + numbers[:, None],
        alphabets,
        np.bincount(owners[kept], minlength=len(texts)).astype(np.int32),
        phrases[kept],
    )
    return keys, sketches.take((n_letters >= _LEAST_LETTERS) & (n_words >= STRANDS))


def mixed(values: np.ndarray) -> np.ndarray:
    """Lets each bit of a uint64 depend on all the others."""
    for _ in range(2):
        values = values * _ODD
        values ^= values >> np.uint64(32)
    return values


def _bare(text: str) -> str:
    """Takes off case, accents and what a mail program puts before a subject."""
    text = text if text.isascii() else _ACCENTS.sub("", unicodedata.normalize("NFKD", text))
    return _REPLY.sub("", text.casefold(), 1)


def _hash(letters: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(letters.data, digest_size=8).digest()) if len(letters) else 0


@cache
def _roles() -> np.ndarray:
    """The last entry stands for all later characters, which are mostly emoji."""
    return np.array([*map(_role, map(chr, range(0xFFFF))), _WORD], np.uint8)


def _role(character: str) -> int:
    category = unicodedata.category(character)
    if category[0] in "PZ" or category in ("Cc", "Cf") or (category[0] == "S" and character.isascii()):
        return _GAP
    return _DIGIT if category == "Nd" else _WORD if UNSPACED.match(character) else _LETTER
