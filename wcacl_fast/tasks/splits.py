"""A task's files, read through the token cache."""

import gc
import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.cache import Entry, Parts, cached
from wcacl_fast.data.examples import Head
from wcacl_fast.data.identity import Identities
from wcacl_fast.data.sources import Source
from wcacl_fast.data.splits import Notes
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.base import FileLabels
from wcacl_fast.tasks.holdout import Division, Pool
from wcacl_fast.tasks.locations import require_present
from wcacl_fast.tasks.readers import Reading, reader_of
from wcacl_fast.tasks.settings import kind_of
from wcacl_fast.tasks.task import Task

log = logging.getLogger(__name__)

_KEYS_OF_READERS = ("separator", "split_by", "decimal")
_DOUBTS = 5  # that are shown of a file


def has_dev(sources: Mapping[str, Source]) -> bool:
    return bool(sources.keys() - {"train", "test"})


class Splits:
    """Making one reads every file whole. `divide` then settles the training rows, and `task` the labels."""

    def __init__(
        self, config: TaskConfig, tokenizer: Any, max_length: int, sources: Mapping[str, Source]
    ) -> None:
        self.config, self.sources = config.replace(max_length=max_length), sources
        self.kind, self._reader = kind_of(self.config), reader_of(self.config)
        self._reading = Reading.of(config, tokenizer, max_length)
        self._is_apart = True
        self.entries = {split: self._read(split, source) for split, source in sources.items()}

    @property
    def pool(self) -> Pool:
        return Pool(self.entries["train"].parts["train"], self._reader, not has_dev(self.sources))

    def divide(self, division: Division) -> None:
        whole, limit = self.entries["train"], self.config.max_rows
        examples, holds_out = self.pool.examples, self.pool.holds_out
        if holds_out and not division.dev.any():
            raise InputError(
                f"{self.sources['train']}: no row can be spared for evaluation. Add rows"
                f"{' or values of `split_by`' if self.config.split_by else ''}, or give the task a `dev`."
            )
        sides, self._is_apart = (division.train, division.dev), division.is_apart
        if division.train.all() and (limit or examples.n_rows) >= examples.n_rows:
            return

        def build() -> tuple[Parts, Notes]:
            train, dev = (examples.take_rows(np.flatnonzero(rows)) for rows in sides)
            return {"train": train.sample_rows(limit)} | ({"dev": dev} if holds_out else {}), whole.notes

        rows = hashlib.sha256(np.packbits(sides).tobytes()).hexdigest()
        self.entries["train"] = cached((whole.name, rows, limit), build)

    def task(self, head: Head) -> Task:
        kind, entries = kind_of(self.config, head), self.entries
        parts = {
            part: kind.aligned(examples, FileLabels(str(self.sources[split]), entry.notes.labels), head)
            for split, entry in entries.items()
            for part, examples in entry.parts.items()
        }
        train = parts.pop("train") if "train" in parts else next(iter(parts.values())).sample_rows(0)
        if len(train) and kind.config.class_weights:
            train = kind.weighted(train, head)
        test = {"test": parts.pop("test")} if "test" in parts else {}
        content = [(entry.digest, list(entry.notes.labels)) for entry in entries.values()]
        fingerprint = hashlib.sha256(repr(content).encode()).hexdigest()
        skipped = sum(sum(entry.notes.skipped.values()) for entry in entries.values())
        held_out = None
        if not has_dev(self.sources):
            held_out = np.unique(
                Identities.of(parts["dev"]).keys if self._is_apart else np.zeros(0, np.uint64)
            )
        doubts = [
            f"{self.sources[split]}, {doubt}"
            for split, entry in entries.items()
            for doubt in entry.notes.doubts[:_DOUBTS]
        ]
        sources = {part: self.sources[split] for split, entry in entries.items() for part in entry.parts}
        return Task(kind.config, head, train, parts, fingerprint, skipped, test, held_out, sources, doubts)

    def _read(self, split: str, source: Source) -> Entry:
        require_present(self.config, source)
        reading, config = self._reading, self.config

        def build() -> tuple[Parts, Notes]:
            with _without_garbage_collection():
                examples, notes = self._reader.read(source, reading, training=split == "train")
            if not len(examples):
                skipped = "".join(f" Skipped for {reason}: {rows}." for reason, rows in notes.skipped.items())
                raise InputError(
                    f"{source}: there are no labelled rows.{skipped} Add some, or name another file."
                )
            return {split: examples}, notes

        settings = reading.settings, [getattr(config, key) for key in _KEYS_OF_READERS]
        entry = cached((source.identity(), reading.tokeniser.digest, self.kind.name, settings, split), build)
        for reason, rows in entry.notes.skipped.items():
            place = entry.notes.first_skipped[reason]
            log.warning("%s: skipped %d row(s) with %s, the first at %s", source, rows, reason, place)
        return entry


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Rows hold no cycles, but their number sets off full collections, which walk all of PyTorch."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
