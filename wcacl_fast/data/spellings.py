"""Labels that are one class, however each row spells it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from wcacl_fast.data.schemes import Scheme

_SPACES = re.compile(r"(?<!\d) | (?!\d)|[\u00ad\u200b\u2060\ufeff]")  # "1 2" is not "12"
_ENDING = re.compile(r"^(-?\d+)\.00?$|(?<=[^\W\d])\.$")  # pandas writes 7 as 7.0, and people add a full stop


def essence(label: str) -> str:
    """Gives what all spellings of a label have in common. `01` and `1` stay apart."""
    folded = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return _ENDING.sub(r"\1", _SPACES.sub("", folded))


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Maps each label to the commonest way to spell it, or to the shortest of equally common ones."""
    usual: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], len(label), label)):
        usual.setdefault(essence(label), label)
    return {label: usual[essence(label)] for label in counts}


def usual_tags(counts: Mapping[str, int]) -> dict[str, str]:
    """Spells an entity alike in all its tags, or its `I-` would not continue its `B-`."""
    entities = {tag: parts.label for tag, parts in Scheme(counts).tags.items()}
    uses = Counter[str]()
    for tag, count in counts.items():
        uses[entities[tag]] += count
    names = usual_spellings(uses)
    return {
        tag: names[entities[usual]].join(usual.rsplit(entities[usual], 1))
        for tag, usual in usual_spellings(counts).items()
    }


def respelt(labels: Iterable[str], known: Sequence[str]) -> list[str]:
    """Gives the labels as `known` spells those that it has."""
    places = ByLabel({label: place for place, label in enumerate(known)})
    return [known[places[label]] if label in places else label for label in labels]


class ByLabel(dict[str, int]):
    """Finds a label that it lacks under another spelling, if only one of its values fits."""

    @cached_property
    def _by_essence(self) -> dict[str, set[int]]:
        values: dict[str, set[int]] = {}
        for label, value in self.items():
            values.setdefault(essence(label), set()).add(value)
        return values

    def __contains__(self, label: object) -> bool:
        return super().__contains__(label) or len(self._by_essence.get(essence(str(label)), ())) == 1

    def __missing__(self, label: str) -> int:
        if label not in self:
            raise KeyError(label)
        return min(self._by_essence[essence(label)])
