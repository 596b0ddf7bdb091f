"""How tags mark entities: BIO, IOB1, BIOES, BMES or BILOU, however they are spelt."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

OUTSIDE = "O"

_OUTSIDE = re.compile(r"[Oo0]")
_SPELLINGS = (
    re.compile(r"(?P<role>[BIMELSUW])[-_](?P<label>.+)", re.IGNORECASE),
    re.compile(r"(?P<label>.+)[-_](?P<role>[BIMELSUW])"),
    re.compile(r"(?P<role>[BI])(?P<label>)"),
)
_BARE = re.compile(r"(?P<role>[BIMELSUW])(?P<label>)")  # as for word segmentation, if no tag is anything else
_ROLES = {"M": "I", "L": "E", "U": "S", "W": "S"}  # B begins, I is inside, E ends, and S stands alone


class Tag(NamedTuple):
    role: str
    label: str


class Entity(NamedTuple):
    label: str
    start: int  # in words
    stop: int


class Scheme:
    """The spelling that explains most of these tags. A tag that it does not explain counts as `I-`."""

    def __init__(self, tags: Iterable[str]) -> None:
        tags = list(tags)
        are_numbers = all(map(str.isdigit, tags))
        marking = [tag for tag in tags if are_numbers or not _OUTSIDE.fullmatch(tag)]
        spelling = max(_SPELLINGS, key=lambda each: sum(bool(each.fullmatch(tag)) for tag in marking))
        matches = {
            tag: (_BARE if all(map(_BARE.fullmatch, marking)) else spelling).fullmatch(tag) for tag in marking
        }
        self.tags = dict.fromkeys(tags, Tag(OUTSIDE, OUTSIDE))
        for tag, match in matches.items():
            role = match["role"].upper() if match else "I"
            self.tags[tag] = Tag(_ROLES.get(role, role), (match["label"] or "entity") if match else tag)
        self.outside = next((tag for tag in tags if tag not in marking), OUTSIDE)
        unexplained = [tag for tag, match in matches.items() if not match]
        self.misfits = unexplained if 2 * len(unexplained) <= len(marking) else []  # else there is no scheme

    def entities(self, tags: Sequence[str]) -> list[Entity]:
        """An `I-` that continues nothing starts an entity, as in CoNLL's scorer."""
        found: list[Entity] = []
        unfinished = None
        for word, tag in enumerate(tags):
            role, label = self.tags[tag]
            if label == unfinished and role in "IE":
                found[-1] = found[-1]._replace(stop=word + 1)
            elif role != OUTSIDE:
                found.append(Entity(label, word, word + 1))
            unfinished = label if role in "BI" else None
        return found


scheme_of = lru_cache(maxsize=64)(Scheme)


def is_tag(word: str) -> bool:
    """Whether it could only be one."""
    return bool(_OUTSIDE.fullmatch(word) or any(spelling.fullmatch(word) for spelling in _SPELLINGS))
