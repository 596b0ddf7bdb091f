"""A look at a task's texts before there is an encoder: how many there are, and how many are not English."""

import re
from collections.abc import Iterable
from statistics import fmean
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.locations import require_present, sources_of
from wcacl_fast.kinds import KINDS
from wcacl_fast.kinds.settings import resolved

# A fifth of English prose, and rare in other languages: so not "a", "at", "for", "in", "is", "of" or "to".
_COMMON = re.compile(
    "the|and|that|with|this|it|you|your|my|not|are|have|has|be|from|they|what|how|which|were|been|would|can"
    "|does|his|she|our|but|there|when"
)
_WORD, _NO_PROSE = re.compile(r"[^\W\d_]+"), re.compile(r"\S*[@#/_]\S*")
_TEXTS, _TOKENISED, _CHARACTERS, _LEAST_LETTERS = 2000, 200, 200, 8
_LEAST_KNOWN = 0.5  # of an English text's letters, in words that are one token


class Survey(NamedTuple):
    texts: int
    tokens: float  # of all texts, as an English encoder reads them
    foreign: float  # the share of the texts


def survey(config: TaskConfig, english: Tokenizer, in_memory: Any = None) -> Survey:
    """Judges texts from all over the training file. `english` is the tokeniser of an English encoder."""
    require_present(config, source := sources_of(config, in_memory)["train"])
    count, texts = _evenly(KINDS[resolved(config).kind].reader(config).texts(source))
    words = (_WORD.findall(_NO_PROSE.sub("", text[:_CHARACTERS].lower())) for text in texts)
    verdicts = [_is_foreign(each, english) for each in words if len("".join(each)) >= _LEAST_LETTERS]
    lengths = list(map(len, english.encode_batch_fast(texts[:: len(texts) // _TOKENISED + 1])))
    return Survey(count, count * fmean(lengths or [0]), fmean(verdicts or [0]))


def _is_foreign(words: list[str], english: Tokenizer) -> bool:
    known = sum(len(word) for word in words if word.isascii() and english.token_to_id(word) is not None)
    least = _LEAST_KNOWN / 2 if any(map(_COMMON.fullmatch, words)) else _LEAST_KNOWN
    return known < least * len("".join(words))


def _evenly(texts: Iterable[str]) -> tuple[int, list[str]]:
    """Counts them, and keeps every one, then every second, and so on."""
    kept, step, count = [], 1, 0
    for count, text in enumerate(texts, 1):
        if (count - 1) % step == 0:
            kept.append(text)
            if len(kept) == 2 * _TEXTS:
                kept, step = kept[::2], 2 * step
    return count, kept
