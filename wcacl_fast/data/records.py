"""Texts that decoding needs, kept as JSON in flat arrays so that the token cache can hold them."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wcacl_fast.data.examples import Examples, offsets_of

_NUMBERS = "sentence", "context", "question"  # the extras that hold a record's


class Records:
    def __init__(self) -> None:
        self._content, self._offsets = bytearray(), array("q", [0])

    def add(self, value: Any) -> int:
        """Returns the number to keep in `Examples.extras`."""
        self._content += json.dumps(value).encode()
        self._offsets.append(len(self._content))
        return len(self._offsets) - 2

    def arrays(self) -> dict[str, np.ndarray]:
        """For `Examples.shared`."""
        return {"records": np.asarray(self._content), "record_offsets": np.asarray(self._offsets)}


def lookup(examples: Examples, extra: str, sequence: int) -> Any:
    """The record whose number a sequence has under `extra`."""
    number = examples.extras[extra][sequence]
    start, end = examples.shared["record_offsets"][number : number + 2]
    return json.loads(examples.shared["records"][start:end].tobytes())


def with_common_records(parts: Sequence[Examples]) -> Sequence[Examples]:
    """Gives each part the records of all, so that their rows can be put together."""
    if "records" not in parts[0].shared:
        return parts
    sizes = [np.diff(part.shared["record_offsets"]) for part in parts]
    records = {
        "records": np.concatenate([part.shared["records"] for part in parts]),
        "record_offsets": offsets_of(np.concatenate(sizes)),
    }
    renumbered = []
    for part, first in zip(parts, offsets_of(list(map(len, sizes))), strict=False):
        numbers = {name: part.extras[name] + first for name in _NUMBERS if name in part.extras}
        renumbered.append(replace(part, extras={**part.extras, **numbers}, shared={**part.shared, **records}))
    return renumbered
