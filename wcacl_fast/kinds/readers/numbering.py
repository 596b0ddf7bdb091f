"""Labels as numbers, before any head is known."""

from wcacl_fast.data import limits
from wcacl_fast.data.formats.annotations import span_entries
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError


class Numbering:
    """Numbers a file's labels as they first appear, and notes where."""

    def __init__(self, source: Source, notes: Notes) -> None:
        self._source, self._notes = source, notes
        self._numbers: dict[str, int] = {}

    def __call__(self, label: str, place: str) -> int:
        if label not in self._numbers:
            if len(self._numbers) == limits.MOST_CLASSES:
                raise InputError(
                    f"{self._source}, {place}: there are more classes than the limit of "
                    f"{limits.MOST_CLASSES:,}. Check that {self._source.label!r} is the column of labels, "
                    'and give a task whose labels are numbers `kind = "regression"`.'
                )
            if span_entries(label) is not None:
                raise InputError(
                    f"{self._source}, {place}: column {self._source.label!r} lists spans of characters. Set "
                    'kind = "tagging".'
                )
            self._numbers[label], self._notes.labels[label] = len(self._numbers), place
        self._notes.counts[label] = self._notes.counts.get(label, 0) + 1
        return self._numbers[label]
