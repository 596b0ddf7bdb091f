"""The best sequence of tags that a scheme allows, for many rows at once (Viterbi 1967)."""

from collections.abc import Sequence

import numpy as np

from wcacl_fast.data.schemes import Tag

# By a task's `scheme`: the roles that have to continue an entity, and those that have to be continued.
DEMANDS = {"bioes": ("IE", "BI"), "bio": ("IE", ""), "iob1": ("B", "")}


class Paths:
    """A tag continues an entity if the word before has its label, in the role B or I.

    Tags are known by their place in `tags`. `starts` [rows + 1] says where each row's words begin.
    """

    def __init__(self, tags: Sequence[Tag], scheme: str) -> None:
        self.must_continue, self.must_be_continued = (
            np.array([tag.role in roles for tag in tags]) for roles in DEMANDS[scheme]
        )
        self._labels = np.unique([tag.label for tag in tags], return_inverse=True)[1]
        self._is_open = np.array([tag.role in "BI" for tag in tags])
        sources = [
            np.flatnonzero(self._is_open & (self._labels == label))
            for label in self._labels[self.must_continue]
        ]
        # For each tag that must continue, those that it may follow. The rest is a tag that is never reached.
        self._sources = np.full((len(sources), max([1, *map(len, sources)])), len(tags))
        for row, found in zip(self._sources, sources, strict=True):
            row[: len(found)] = found

    def broken(self, tags: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Says of each word whether the scheme forbids its tag there."""
        is_border = np.bincount(starts, minlength=len(tags) + 1) > 0
        around = np.concatenate([tags[-1:], tags, tags[:1]])
        before, after = around[:-2], around[2:]
        continues = ~is_border[:-1] & self._is_open[before] & (self._labels[before] == self._labels[tags])
        is_continued = ~is_border[1:] & self.must_continue[after]
        return (self.must_continue[tags] & ~continues) | (self.must_be_continued[tags] & ~is_continued)

    def best(self, scores: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Gives each word's tag, from [words, tags]. Most rows' likeliest tags fit, and need no search."""
        tags = scores.argmax(axis=1)
        if not (broken := self.broken(tags, starts)).any():
            return tags
        rows = np.unique(np.searchsorted(starts, np.flatnonzero(broken), "right") - 1)
        lengths = np.diff(starts)
        rows = rows[np.argsort(-lengths[rows])]  # so that those which go on at any step come first
        firsts, steps = starts[rows], np.arange(lengths[rows].max())
        counts = np.searchsorted(-lengths[rows], -steps).tolist()

        totals = np.full((len(rows), scores.shape[1] + 1), -np.inf)  # of the best path to each tag
        trail = []
        for step, count in enumerate(counts):
            reached, sources = self._arrivals(totals[:count])
            reached = reached if step else np.where(self.must_continue, -np.inf, 0)
            totals[:count, :-1] = reached + scores[firsts[:count] + step]
            trail.append(sources)
        current = self._closed(totals).argmax(axis=1)
        for step, count in reversed(list(enumerate(counts))):
            tags[firsts[:count] + step] = current[:count]
            current[:count] = trail[step][np.arange(count), current[:count]]
        return tags

    def _closed(self, totals: np.ndarray) -> np.ndarray:
        return np.where(self.must_be_continued, -np.inf, totals[:, :-1])

    def _arrivals(self, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives [rows, tags] each: the best total that a tag may follow, and the tag which has that."""
        closed, continued = self._closed(totals), totals[:, self._sources]
        reached, sources = np.empty_like(closed), np.empty(closed.shape, dtype=np.int32)
        reached[:], sources[:] = closed.max(axis=1, keepdims=True), closed.argmax(axis=1, keepdims=True)
        reached[:, self.must_continue] = continued.max(axis=2)
        chosen = self._sources[np.arange(len(self._sources)), continued.argmax(axis=2)]
        sources[:, self.must_continue] = chosen.clip(max=closed.shape[1] - 1)
        return reached, sources
