"""Sentences as windows, in which each word is stood for by its first token."""

import unicodedata
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from operator import itemgetter

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.formats.sentences import Sentence
from wcacl_fast.data.records import Records
from wcacl_fast.data.schemes import OUTSIDE
from wcacl_fast.data.scripts import BY_CHARACTER, UNSPACED
from wcacl_fast.data.sequencer import Collector, Sequencer
from wcacl_fast.data.windows import checked_overlap, windows
from wcacl_fast.kinds.readers.base import Reader

Characters = Sequence[tuple[int, int]]  # the start and the end of each word or token
_START, _END = itemgetter(0), itemgetter(1)
_NO_WORD, _NO_TARGET = (0, 0, 0), (0, 0)


class WordCollector:
    """Makes examples with these extras:

    sentence   [N] a number for `lookup`: the text, and how many words were given, or None for plain text
    words      [total, 3] at a word's first token: its number, and its characters' start and end; else zeros
    targets    [total, 2] at a word's first token: its tag, and a weight of 1; else zeros

    Where windows overlap, a word counts only in the one that shows more of its surroundings.
    Every window opens with the prefix, which holds no word.
    """

    def __init__(self, reader: Reader, sequencer: Sequencer) -> None:
        self._sequencer = sequencer
        room = reader.max_length - sequencer.n_special(1)
        self._prefix, self._opening = reader.prefix, sequencer.opening(reader.prefix, room)
        self._room = room - len(self._opening)
        self._overlap = checked_overlap(reader.config.overlap, reader.max_length, most=self._room - 1)
        self._collector, self._records = Collector(), Records()
        self._sentences, self._words, self._targets = array("q"), array("i"), array("f")
        self.overlapped: list[str] = []  # the place of each span that was left out
        self.widened: list[str] = []  # and of each that cuts a word

    def add(self, sentences: Sequence[Sentence], number: Callable[[str, str], int] | None = None) -> None:
        """`number` takes a tag and its place. Without it, the sentences need no labels."""
        spaced = [(one.text, None) if one.words is not None else _spaced(one.text) for one in sentences]
        encoded = self._sequencer.encodings([self._prefix + text for text, _ in spaced])
        for sentence, (text, origins), encoding in zip(sentences, spaced, encoded, strict=True):
            ids, characters, given = encoding.ids, encoding.offsets, sentence.words
            if lead := len(self._prefix):  # in the text's own characters, the prefix's tokens are empty
                characters = [(max(start - lead, 0), max(end - lead, 0)) for start, end in characters]
            spans = _split(text, characters, encoding.word_ids) if given is None else _joined(given)
            word_at = _first_tokens(spans, characters)
            if origins:
                spans = [(origins[start], origins[end - 1] + 1) for start, end in spans]
            words, targets = [_NO_WORD] * len(ids), [_NO_TARGET] * len(ids)
            for token, word in word_at.items():
                words[token] = word, *spans[word]
            if number:
                tags = [number(tag, sentence.place) for tag in sentence.tags or self._tags(sentence, spans)]
                for token, word in word_at.items():
                    targets[token] = tags[word], 1
            record = self._records.add([sentence.text, None if given is None else len(given)])
            self._add_windows(ids, words, targets, record)

    def _tags(self, sentence: Sentence, words: Characters) -> list[str]:
        """From its spans. A word that a span touches belongs to it."""
        tags = [OUTSIDE] * len(words)
        for start, end, label in sentence.spans or ():
            covered = range(bisect_right(words, start, key=_END), bisect_left(words, end, key=_START))
            if any(tags[word] != OUTSIDE for word in covered):
                self.overlapped.append(sentence.place)
                continue
            if covered and (words[covered[0]][0] < start or words[covered[-1]][1] > end):
                self.widened.append(sentence.place)
            for word in covered:
                tags[word] = f"{'B' if word == covered[0] else 'I'}-{label}"
        return tags

    def _windows(self, n_tokens: int) -> list[range]:
        """The first begins with the prefix, and the others leave room for it."""
        lead = min(len(self._opening), n_tokens)
        first, *others = windows(n_tokens - lead, self._room, self._overlap)
        return [range(lead + first.stop), *(range(lead + part.start, lead + part.stop) for part in others)]

    def _add_windows(self, ids: list[int], words: list[tuple], targets: list[tuple], record: int) -> None:
        parts = self._windows(len(ids))
        borders = [0, *(part.start + self._overlap // 2 for part in parts[1:]), len(ids)]
        for part, start, stop in zip(parts, borders, borders[1:], strict=False):
            opening = self._opening if part.start else []
            sequence = self._sequencer.join([opening + ids[part.start : part.stop]], truncated=False)
            self._collector.add(sequence, same_row=part.start > 0)
            self._sentences.append(record)
            shift = len(sequence.tokens) - self._sequencer.n_closing(1) - part.stop
            before, after = start + shift, len(sequence.tokens) - stop - shift
            self._words.fromlist([*chain(_NO_WORD * before, *words[start:stop], _NO_WORD * after)])
            self._targets.fromlist([*chain(_NO_TARGET * before, *targets[start:stop], _NO_TARGET * after)])

    def examples(self) -> Examples:
        return self._collector.examples(
            np.zeros((len(self._sentences), 1)),
            {"sentence": np.asarray(self._sentences)},
            token_extras={
                "words": np.asarray(self._words).reshape(-1, 3),
                "targets": np.asarray(self._targets).reshape(-1, 2),
            },
            shared=self._records.arrays(),
        )


def _joined(words: Sequence[str]) -> Characters:
    """Finds words that were joined by spaces."""
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    return [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]


def _spaced(text: str) -> tuple[str, list[int] | None]:
    """Makes a word of each Chinese or Japanese character, as files do, and says where each one was."""
    if not BY_CHARACTER.search(text):
        return text, None
    alone = [bool(BY_CHARACTER.match(character)) for character in text]
    parts = [
        f" {character}"
        if at and (alone[at] or alone[at - 1]) and not (character.isspace() or text[at - 1].isspace())
        else character
        for at, character in enumerate(text)
    ]
    return "".join(parts), [at for at, part in enumerate(parts) for _ in part]


def _split(text: str, characters: Characters, word_ids: Sequence[int | None]) -> Characters:
    """Finds the tokeniser's words. Some tokenisers leave punctuation attached, so it is parted here.

    In a script without spaces, every token is a word.
    """
    spans: list[tuple[int, int]] = []
    previous = None
    for (start, end), word in zip(characters, word_ids, strict=True):
        if not (piece := text[start:end].strip()):
            continue
        is_punctuation = unicodedata.category(piece[0]).startswith("P")
        current = word, is_punctuation, start if UNSPACED.match(piece) else None
        start = text.index(piece, start)
        if spans and (current == previous or start < spans[-1][1]):
            spans[-1] = spans[-1][0], start + len(piece)
        else:
            spans.append((start, start + len(piece)))
        previous = current
    return spans


def _first_tokens(spans: Characters, characters: Characters) -> dict[int, int]:
    """Gives each word's number by its first token. A tokeniser drops some words, such as a soft hyphen."""
    ends = list(map(_END, characters))
    return {
        token: word
        for word, (start, end) in enumerate(spans)
        if start < end and (token := bisect_right(ends, start)) < len(ends) and characters[token][0] < end
    }
