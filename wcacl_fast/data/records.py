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


def end_to_end(parts: Sequence[Examples]) -> Examples:
    """Puts together rows that were read apart, in the same way."""
    parts = _with_common_records(parts)
    first, width = parts[0], max(part.targets.shape[1] for part in parts)
    extras = {name: np.concatenate([part.extras[name] for part in parts]) for name in first.extras}
    if "group" in extras:  # each file numbers its own
        extras["group"] = np.unique(extras["group"] * len(parts) + extras["origin"], return_inverse=True)[1]
    starts = offsets_of([part.n_rows for part in parts])
    return Examples(
        np.concatenate([part.tokens for part in parts]),
        np.concatenate([part.segments for part in parts]),
        offsets_of(np.concatenate([part.lengths for part in parts])),
        np.concatenate(
            [np.pad(part.targets, [(0, 0), (0, width - part.targets.shape[1])]) for part in parts]
        ),
        np.concatenate([part.rows + start for part, start in zip(parts, starts, strict=False)]),
        extras,
        {name: np.concatenate([part.token_extras[name] for part in parts]) for name in first.token_extras},
        first.shared,
    )


def _with_common_records(parts: Sequence[Examples]) -> Sequence[Examples]:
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
