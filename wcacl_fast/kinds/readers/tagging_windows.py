"""Sentences as windows, in which each word is stood for by its first token."""

import unicodedata
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from wcacl_fast.data.examples import Examples, offsets_of
from wcacl_fast.data.formats.sentences import Sentence
from wcacl_fast.data.records import Records
from wcacl_fast.data.schemes import OUTSIDE
from wcacl_fast.data.scripts import BY_CHARACTER, UNSPACED
from wcacl_fast.data.sequencer import Collector, Sequencer
from wcacl_fast.data.windows import checked_overlap, windows
from wcacl_fast.kinds.readers.base import Reader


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
            # In the text's own characters, where the prefix's tokens are empty.
            characters = np.maximum(
                np.array(encoding.offsets, np.int64).reshape(-1, 2) - len(self._prefix), 0
            )
            ids, given = encoding.ids, sentence.words
            spans = _split(text, characters, encoding.word_ids) if given is None else _joined(given)
            numbers, firsts = _first_tokens(spans, characters)
            if origins is not None:
                spans = np.column_stack([origins[spans[:, 0]], origins[spans[:, 1] - 1] + 1])
            words, targets = np.zeros((len(ids), 3), dtype=np.int32), np.zeros((len(ids), 2), np.float32)
            words[firsts, 0], words[firsts, 1:] = numbers, spans[numbers]
            if number:
                tags = [number(tag, sentence.place) for tag in sentence.tags or self._tags(sentence, spans)]
                targets[firsts, 0], targets[firsts, 1] = np.array(tags)[numbers], 1
            record = self._records.add([sentence.text, None if given is None else len(given)])
            self._add_windows(ids, words, targets, record)

    def _tags(self, sentence: Sentence, words: np.ndarray) -> list[str]:
        """From its spans. A word that a span touches belongs to it."""
        tags = [OUTSIDE] * len(words)
        for start, end, label in sentence.spans or ():
            covered = np.flatnonzero((words[:, 1] > start) & (words[:, 0] < end)).tolist()
            if any(tags[word] != OUTSIDE for word in covered):
                self.overlapped.append(sentence.place)
                continue
            if covered and (words[covered[0], 0] < start or words[covered[-1], 1] > end):
                self.widened.append(sentence.place)
            for word in covered:
                tags[word] = f"{'B' if word == covered[0] else 'I'}-{label}"
        return tags

    def _windows(self, n_tokens: int) -> list[range]:
        """The first begins with the prefix, and the others leave room for it."""
        lead = min(len(self._opening), n_tokens)
        first, *others = windows(n_tokens - lead, self._room, self._overlap)
        return [range(lead + first.stop), *(range(lead + part.start, lead + part.stop) for part in others)]

    def _add_windows(self, ids: list[int], words: np.ndarray, targets: np.ndarray, record: int) -> None:
        parts = self._windows(len(ids))
        borders = [0, *(part.start + self._overlap // 2 for part in parts[1:]), len(ids)]
        for part, start, stop in zip(parts, borders, borders[1:], strict=False):
            opening = self._opening if part.start else []
            sequence = self._sequencer.join([opening + ids[part.start : part.stop]], truncated=False)
            self._collector.add(sequence, same_row=part.start > 0)
            self._sentences.append(record)
            shift = len(sequence.tokens) - self._sequencer.n_closing(1) - part.stop
            for buffer, values in ((self._words, words), (self._targets, targets)):
                placed = np.zeros((len(sequence.tokens), values.shape[1]), dtype=values.dtype)
                placed[start + shift : stop + shift] = values[start:stop]
                buffer.frombytes(placed.tobytes())

    def examples(self) -> Examples:
        return replace(
            self._collector.examples(
                np.zeros((len(self._sentences), 1)), sentence=np.asarray(self._sentences)
            ),
            token_extras={
                "words": np.asarray(self._words).reshape(-1, 3),
                "targets": np.asarray(self._targets).reshape(-1, 2),
            },
            shared=self._records.arrays(),
        )


def _joined(words: Sequence[str]) -> np.ndarray:
    """[words, 2] the characters of words that were joined by spaces."""
    starts = offsets_of([len(word) + 1 for word in words])
    return np.column_stack([starts[:-1], starts[1:] - 1])


def _spaced(text: str) -> tuple[str, np.ndarray | None]:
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
    return "".join(parts), np.repeat(np.arange(len(text)), list(map(len, parts)))


def _split(text: str, characters: np.ndarray, word_ids: Sequence[int | None]) -> np.ndarray:
    """[words, 2] the tokeniser's words. Some tokenisers leave punctuation attached, so it is parted here.

    In a script without spaces, every token is a word.
    """
    spans: list[list[int]] = []
    previous = None
    for (start, end), word in zip(characters.tolist(), word_ids, strict=True):
        if not (piece := text[start:end].strip()):
            continue
        is_punctuation = unicodedata.category(piece[0]).startswith("P")
        current = word, is_punctuation, start if UNSPACED.match(piece) else None
        start = text.index(piece, start)
        if spans and (current == previous or start < spans[-1][1]):
            spans[-1][1] = start + len(piece)
        else:
            spans.append([start, start + len(piece)])
        previous = current
    return np.array(spans, dtype=np.int64).reshape(-1, 2)


def _first_tokens(spans: np.ndarray, characters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The words that have a token, and the first of each. A tokeniser drops some, such as a soft hyphen."""
    firsts = np.searchsorted(characters[:, 1], spans[:, 0], side="right")
    starts = np.append(characters[:, 0], np.iinfo(np.int64).max)[firsts]
    numbers = np.flatnonzero((starts < spans[:, 1]) & (spans[:, 0] < spans[:, 1]))
    return numbers, firsts[numbers]
