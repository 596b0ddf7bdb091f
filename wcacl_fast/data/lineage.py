"""What a run remembers of a task besides its head, and hands on to the runs that start from it."""

from base64 import b64decode, b64encode
from typing import Any, NamedTuple

import numpy as np

from wcacl_fast.config import TaskConfig

_KEY = np.dtype("<u8")


class TaskRecord(NamedTuple):
    config: TaskConfig
    held_out: np.ndarray | None  # the keys of its dev rows, if they came from its training file and are known
    fingerprint: str | None  # of its data, when it was trained

    def as_json(self) -> dict[str, Any]:
        return {
            "config": self.config.model_dump(exclude_none=True),
            "held_out": keys_as_text(self.held_out),
            "data": self.fingerprint,
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "TaskRecord":
        return cls(
            TaskConfig.model_validate(entry["config"]), keys_from_text(entry["held_out"]), entry["data"]
        )


def keys_as_text(keys: np.ndarray | None) -> str:
    return "" if keys is None else b64encode(keys.astype(_KEY).tobytes()).decode()


def keys_from_text(text: str | None) -> np.ndarray | None:
    return np.frombuffer(b64decode(text), _KEY) if text else None
