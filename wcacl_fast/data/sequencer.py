"""Texts to token sequences, on a private copy of the model's tokenizer that neither pads nor cuts."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import groupby, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tokenizers import Encoding, Tokenizer

from wcacl_fast.data.examples import Examples, Window
from wcacl_fast.errors import InputError

T = TypeVar("T")


class Encoded(NamedTuple):
    tokens: list[int]
    segments: list[int]
    truncated: bool


class Collector:
    """Appends sequences to flat buffers, so that a large file never exists as Python objects."""

    def __init__(self) -> None:
        self._tokens, self._segments = array("i"), array("B")
        self._offsets, self._rows, self._truncated = array("q", [0]), array("q"), array("B")

    def add(self, sequence: Encoded, same_row: bool = False) -> None:
        self._tokens.fromlist(sequence.tokens)
        self._segments.fromlist(sequence.segments)
        self._offsets.append(len(self._tokens))
        self._rows.append(self._rows[-1] + (not same_row) if self._rows else 0)
        self._truncated.append(sequence.truncated)

    def examples(self, targets: np.ndarray, extras: Mapping[str, np.ndarray] = {}, **others: Any) -> Examples:
        """`others` are the fields of `Examples` that it does not fill."""
        return Examples(
            tokens=np.asarray(self._tokens),
            segments=np.asarray(self._segments),
            offsets=np.asarray(self._offsets),
            targets=np.asarray(targets, dtype=np.float32),
            rows=np.asarray(self._rows, dtype=np.int64),
            extras={"truncated": np.asarray(self._truncated, dtype=bool), **extras},
            **others,
        )


class _Piece(NamedTuple):
    """One special token, or the place of a text."""

    text: int | None
    token: int
    segment: int


class Sequencer:
    def __init__(self, definition: str, typed: bool, keep_end: bool, split_special_tokens: bool) -> None:
        self._backend = Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = split_special_tokens
        self._typed, self._keep_end = typed, keep_end
        self._templates = {n: self._template(n, typed) for n in (1, 2)}
        self._prefixes: dict[str, list[list[int]]] = {}
        self._windows: dict[tuple[int, str], Window] = {}

    @cached_property
    def digest(self) -> str:
        content = self._backend.to_str(), self._typed, self._keep_end, self._backend.encode_special_tokens
        return hashlib.sha256(repr(content).encode()).hexdigest()

    @staticmethod
    def of(tokenizer: Any) -> "Sequencer":
        """Takes a `transformers` tokenizer, which is left as it is; or a Sequencer, at no cost."""
        if isinstance(tokenizer, Sequencer):
            return tokenizer
        if not getattr(tokenizer, "is_fast", False):
            raise InputError("the encoder has no fast tokeniser: choose one that has a tokenizer.json")
        return _shared_sequencer(
            tokenizer.backend_tokenizer.to_str(),
            "token_type_ids" in tokenizer.model_input_names,
            tokenizer.truncation_side == "left",
            tokenizer.split_special_tokens,
        )

    def _template(self, n_texts: int, typed: bool) -> list[_Piece]:
        probe = self._backend.encode("a", "a" if n_texts == 2 else None)
        pieces = [
            _Piece(text, token if text is None else -1, segment if typed else 0)
            for text, token, segment in zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True)
        ]
        return [
            piece
            for text, run in groupby(pieces, key=lambda piece: piece.text)
            for piece in (run if text is None else islice(run, 1))
        ]

    def n_special(self, n_texts: int) -> int:
        return len(self._templates[n_texts]) - n_texts

    def n_closing(self, n_texts: int) -> int:
        """The special tokens after the last text."""
        return [piece.text for piece in reversed(self._templates[n_texts])].index(n_texts - 1)

    @property
    def ends_both_texts_alike(self) -> bool:
        """Whether the token that closes a pair is also the one, and the first, that closes its first text."""
        tokens = [piece.token for piece in self._templates[2]]
        return tokens.index(tokens[-1]) == tokens.index(-1) + 1

    @property
    def can_part_pairs(self) -> bool:
        """Whether its pairs have the form that `batching.pairs` takes apart."""
        alone, pair = ([piece.token for piece in self._templates[n]] for n in (1, 2))
        is_enclosed = len(alone) == 3 and alone[1] == -1 and alone[0] != alone[2]
        return is_enclosed and pair in ([*alone, *alone[1:]], [*alone, alone[2], *alone[1:]])

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [text.ids for text in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encodings(self, texts: Sequence[str]) -> list[Encoding]:
        """Slower than `ids`, but with each token's characters and word."""
        return self._backend.encode_batch(texts, add_special_tokens=False)

    def join(self, texts: Sequence[list[int]], truncated: bool) -> Encoded:
        """One text or two, between the model's special tokens."""
        tokens: list[int] = []
        segments: list[int] = []
        for piece in self._templates[len(texts)]:
            part = [piece.token] if piece.text is None else texts[piece.text]
            tokens += part
            segments += [piece.segment] * len(part)
        return Encoded(tokens, segments, truncated)

    def opening(self, prefix: str, room: int) -> list[int]:
        """The prefix's tokens, to put before a later part of a text. Together they may take `room` tokens.

        A space at its end is left out, because tokenisers that keep spaces make it part of the next word.
        """
        if prefix not in self._prefixes:
            self._prefixes[prefix] = self.ids([prefix, prefix.rstrip(" ")])
        whole, opening = self._prefixes[prefix]
        if whole and len(whole) >= room:
            raise InputError(
                f"the `prefix` {prefix!r} takes {len(whole)} tokens, and a text has only {room} in all. "
                "Shorten it, or raise `max_length`."
            )
        return opening

    def window(self, size: int, prefix: str = "") -> Window:
        """Describes windows over one text, of which each has the special tokens and the prefix."""
        if (size, prefix) not in self._windows:
            special, closing = self.n_special(1), self.n_closing(1)
            lead = special - closing + len(self.opening(prefix, size - special))
            self._windows[size, prefix] = Window(size, lead, closing)
        return self._windows[size, prefix]

    def encode(self, rows: Sequence[Sequence[str]], max_length: int, prefix: str = "") -> Iterator[Encoded]:
        """Rows of one text or two, each after the prefix, cut as `transformers` cuts: the longer first."""
        columns = [self.ids([prefix + text for text in column]) for column in zip(*rows, strict=True)]
        if not columns:
            return
        room = max_length - self.n_special(len(columns))
        opening = self.opening(prefix, room // len(columns))
        for texts in zip(*columns, strict=True):
            lengths = [len(text) for text in texts]
            if truncated := sum(lengths) > room:
                shares = zip(texts, _share(room, lengths), strict=True)
                texts = tuple(self._cut(text, kept, opening) for text, kept in shares)
            yield self.join(texts, truncated)

    def _cut(self, text: list[int], kept: int, opening: list[int]) -> list[int]:
        if self._keep_end and kept < len(text):
            return opening + text[len(text) - kept + len(opening) :]
        return text[:kept]


def keep_text_as_text(tokenizer: Any) -> None:
    """From now on "[SEP]" in a text is those five characters, also wherever the tokeniser is saved to."""
    tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = True


_shared_sequencer = lru_cache(maxsize=2)(Sequencer)


def _share(room: int, lengths: list[int]) -> list[int]:
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]


def chunked(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, size)):
        yield chunk
