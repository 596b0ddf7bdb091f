"""The best sequence of tags that a scheme allows (Viterbi 1967)."""

from collections import defaultdict
from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np

from wcacl_fast.data.schemes import Tag

# By a task's `scheme`: the roles that have to continue an entity, and those that have to be continued.
DEMANDS = {"bioes": ("IE", "BI"), "bio": ("IE", ""), "iob1": ("B", "")}

_Path = tuple[float, int, Any]  # its total score, its last tag, and the path before that
_EMPTY: _Path = 0.0, -1, None
_IMPOSSIBLE: _Path = -inf, -1, None
_NO_LABEL = -1


class Paths:
    """A tag continues an entity if the word before leaves its label open, by the role B or I.

    Tags are known by their place in `tags`. `starts` [rows + 1] says where each row's words begin.
    """

    def __init__(self, tags: Sequence[Tag], scheme: str) -> None:
        self.must_continue, self.must_be_continued = (
            np.array([tag.role in roles for tag in tags]) for roles in DEMANDS[scheme]
        )
        self._marks_ends = self.must_be_continued.any()
        self._labels = np.unique([tag.label for tag in tags], return_inverse=True)[1]
        self._left_open = np.where([tag.role in "BI" for tag in tags], self._labels, _NO_LABEL)
        columns = self._labels, self.must_continue, self.must_be_continued
        self._traits = list(zip(*(column.tolist() for column in columns), strict=True))
        self._open_tags: dict[int, list[tuple[int, bool]]] = defaultdict(list)  # by label
        for tag in np.flatnonzero(self._left_open != _NO_LABEL).tolist():
            label, continues, _ = self._traits[tag]
            self._open_tags[label].append((tag, continues))

    def broken(self, tags: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Says of each word whether the scheme forbids its tag there."""
        open_before = np.empty(len(tags) + 1, np.int64)
        open_before[1:] = self._left_open[tags]
        open_before[starts] = _NO_LABEL
        continuing = self.must_continue[tags]
        broken = continuing & (open_before[:-1] != self._labels[tags])
        if self._marks_ends:
            continuing = np.append(continuing, False)
            continuing[starts] = False
            broken |= self.must_be_continued[tags] & ~continuing[1:]
        return broken

    def best(self, scores: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Gives each word's tag, from [words, tags]. Most rows' likeliest tags fit, and need no search."""
        tags = scores.argmax(axis=1)
        if len(broken := self.broken(tags, starts).nonzero()[0]):
            for end in set(starts.searchsorted(broken, "right").tolist()):
                row = slice(starts[end - 1], starts[end])
                tags[row] = self._searched(scores[row]) or tags[row]
        return tags

    def _searched(self, scores: np.ndarray) -> list[int]:
        """Gives one row's tags, or none if no sequence has a score.

        A word's tags are tried from the likeliest down, until none can win (Esposito and Radicioni 2009).
        That leaves a few, for which plain Python takes less time than NumPy does for all.
        """
        score, ranked = scores.item, (-scores).argsort(axis=1, kind="stable").item
        closed = [_EMPTY]  # over the first so many words, the best path that may end there
        opened: dict[int, tuple[int, _Path]] = {}  # the best that leaves a label open, as far as it is known

        def leaving_open(label: int, n_words: int) -> _Path:
            known, path = opened.get(label, (0, _IMPOSSIBLE))
            for word in range(known, n_words):
                earlier, path = path, _IMPOSSIBLE
                for tag, continues in self._open_tags[label]:
                    before = earlier if continues else closed[word]
                    if (total := before[0] + score(word, tag)) > path[0]:
                        path = total, tag, before
            opened[label] = n_words, path
            return path

        highest = 0.0  # of the paths so far, open or closed. One that was not tried is below `best`
        for word in range(len(scores)):
            best, bound, highest = _IMPOSSIBLE, highest, -inf
            for rank in range(scores.shape[1]):
                if bound + (gain := score(word, tag := ranked(word, rank))) <= best[0]:
                    break
                label, continues, is_unfinished = self._traits[tag]
                before = leaving_open(label, word) if continues else closed[word]
                highest = max(highest, total := before[0] + gain)
                if total > best[0] and not is_unfinished:
                    best = total, tag, before
            closed.append(best)
        return _tags_along(closed[-1])


def _tags_along(path: _Path) -> list[int]:
    tags = []
    while path[2]:
        _, tag, path = path
        tags.append(tag)
    return tags[::-1]
