"""What a run remembers of a task, and hands on to the runs that start from it."""

from base64 import b64decode, b64encode
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.examples import Head
from wcacl_fast.data.identity import RowSet

_KEY = np.dtype("<u8")


class KnownRows(NamedTuple):
    """The rows of one task, in a run and in all its ancestors, by the letters of their texts."""

    trained: RowSet  # in the last run that trained it. Empty if that is not known
    retired: RowSet  # trained before that, and no longer
    scored: RowSet  # its dev and test rows, of which it has trained none
    unlabelled: RowSet  # learnt from, without a label


class Start(NamedTuple):
    """How the encoder was loaded that a run started from."""

    encoder: str
    pooling: str | None
    weights: int | None = None  # their checksum, once a run has recorded it
    revision: str | None = None
    layers: int | None = None


class TaskRecord(NamedTuple):
    """With its `head`, it is the whole description of a task: its rows are read and answered by it alone."""

    config: TaskConfig
    held_out: np.ndarray | None  # the keys of its dev rows, if they came from its training file and are known
    fingerprint: str | None  # of its data, when it was trained
    replayed: tuple[TaskConfig, ...] = ()  # each names a file of an earlier run, which it trained on too
    rows: KnownRows | None = None  # unless they are not loaded, or an earlier release did not record them
    head: Head | None = None  # once its model is saved. `config` then has its length and its type of head

    def forgotten(self) -> "TaskRecord":
        """As it is to a model that has trained on none of its rows."""
        nothing = RowSet.union([])
        rows = self.rows and self.rows._replace(trained=nothing, retired=nothing, unlabelled=nothing)
        return self._replace(held_out=None, rows=rows)

    def as_json(self) -> dict[str, Any]:
        return {
            "config": self.config.model_dump(exclude_none=True),
            "held_out": keys_as_text(self.held_out),
            "data": self.fingerprint,
            "replayed": configs_as_json(self.replayed),
            "head": self.head and {"name": self.head.name} | self.head.as_json(),
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "TaskRecord":
        config, held_out = TaskConfig.model_validate(entry["config"]), keys_from_text(entry["held_out"])
        head = Head.from_json(stored["name"], stored) if (stored := entry.get("head")) else None
        return cls(config, held_out, entry["data"], configs_from_json(entry.get("replayed", ())), head=head)


def configs_as_json(configs: Iterable[TaskConfig]) -> list[dict[str, Any]]:
    return [config.model_dump(exclude_none=True) for config in configs]


def configs_from_json(entries: Iterable[dict[str, Any]]) -> tuple[TaskConfig, ...]:
    return tuple(map(TaskConfig.model_validate, entries))


def keys_as_text(keys: np.ndarray | None) -> str:
    return "" if keys is None else b64encode(keys.astype(_KEY).tobytes()).decode()


def keys_from_text(text: str | None) -> np.ndarray | None:
    return np.frombuffer(b64decode(text), _KEY) if text else None
