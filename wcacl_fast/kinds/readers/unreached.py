"""Rows that nobody has labelled yet, where an empty cell would otherwise mean that no label applies."""

from dataclasses import dataclass
from math import log

from wcacl_fast.data.notes import Notes

_LEAST_ROWS = 5
_BY_CHANCE = 1e-4  # how rarely true negatives may form a block that is left out
_REASON = "no label, in a block that nobody seems to have reached (`tidy = false` keeps them)"


@dataclass
class _Block:
    first: int  # row
    place: str = ""
    n_rows: int = 0


@dataclass
class _File:
    opening: _Block  # the empty rows before the first label
    closing: _Block  # and since the latest
    n_labelled: int = 0
    n_scattered: int = 0  # the empty rows between


class Unreached:
    """Finds a block of empty rows at either end of a file, too long for their share among the others."""

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}
        self._row = 0

    def add(self, place: str, is_empty: bool) -> None:
        if (name := place.rpartition(", ")[0]) not in self._files:
            self._files[name] = _File(_Block(self._row), _Block(self._row))
        file, self._row = self._files[name], self._row + 1
        if is_empty:
            block = file.closing if file.n_labelled else file.opening
            block.place, block.n_rows = block.place or place, block.n_rows + 1
        else:
            file.n_labelled += 1
            file.n_scattered += file.closing.n_rows
            file.closing = _Block(self._row)

    def rows(self, notes: Notes) -> list[int]:
        """Counts them in the notes, too."""
        found: list[int] = []
        for file in self._files.values():
            share = (file.n_scattered + 1) / (file.n_scattered + file.n_labelled + 2)
            for block in (file.opening, file.closing) if file.n_labelled else ():
                if block.n_rows >= _LEAST_ROWS and block.n_rows * log(share) < log(_BY_CHANCE):
                    notes.skip(_REASON, block.place, block.n_rows)
                    found += range(block.first, block.first + block.n_rows)
        return found
