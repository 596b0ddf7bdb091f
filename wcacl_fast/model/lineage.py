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
        keys = "" if self.held_out is None else encoded(self.held_out)
        return {
            "config": self.config.model_dump(exclude_none=True),
            "held_out": keys,
            "data": self.fingerprint,
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "TaskRecord":
        return cls(TaskConfig.model_validate(entry["config"]), decoded(entry["held_out"]), entry["data"])


def encoded(keys: np.ndarray) -> str:
    return b64encode(keys.astype(_KEY).tobytes()).decode()


def decoded(text: str | None) -> np.ndarray | None:
    return np.frombuffer(b64decode(text), _KEY) if text else None
