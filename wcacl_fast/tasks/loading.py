"""Reading a task's splits through the token cache, and fitting them to its head."""

import gc
import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.cache import Entry, Parts, cached
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.data.sources import Source
from wcacl_fast.data.splits import Notes
from wcacl_fast.errors import InputError
from wcacl_fast.kinds.base import FileLabels
from wcacl_fast.tasks.locations import file_source, require_present, sources_of
from wcacl_fast.tasks.readers import Reading, reader_of
from wcacl_fast.tasks.settings import head_name, kind_of, preset_of
from wcacl_fast.tasks.task import Task

log = logging.getLogger(__name__)


def load_task(
    config: TaskConfig,
    tokenizer: Any,
    max_length: int,
    known_heads: Mapping[str, Head],
    in_memory: Mapping[str, Any] | None = None,
) -> Task:
    """The task's own head among `known_heads` keeps the order of its labels, and new ones follow them.

    A head that it borrows stays as it is. `in_memory` holds `datasets.Dataset`s by the name of their split.
    """
    name, preset = head_name(config, known_heads), preset_of(config)
    loader = _Loader(config, tokenizer, max_length, sources_of(config, in_memory))
    known, kind = known_heads.get(name), loader.kind
    if known and (name != kind.own_head or known.kind != kind.head_kind):
        kind_of(config, known)  # a head that does not fit is refused before any file is read
    entries = loader.entries()
    if name != kind.own_head:
        return loader.task(known_heads[name], entries)
    # A preset's labels are fixed, so that any other is reported as a mistake.
    labels = preset.labels if preset else sorted(entries["train"].notes.labels)
    return loader.task(kind.new_head(known_heads, labels, entries["train"].parts["train"]), entries)


def load_for_evaluation(
    config: TaskConfig,
    tokenizer: Any,
    max_length: int,
    head: Head,
    path: str | None = None,
    in_memory: Mapping[str, Any] | None = None,
) -> Task:
    """The dev and test rows, or those of `path`. The training file is read only to hold rows out of it."""
    kind_of(config, head)
    sources = sources_of(config, in_memory) if path is None else {"dev": file_source(config, path)}
    if _has_dev(sources):
        sources.pop("train", None)
    loader = _Loader(config, tokenizer, max_length, sources)
    return loader.task(head, loader.entries())


def _has_dev(sources: Mapping[str, Source]) -> bool:
    return bool(sources.keys() - {"train", "test"})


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


class _Loader:
    def __init__(
        self, config: TaskConfig, tokenizer: Any, max_length: int, sources: Mapping[str, Source]
    ) -> None:
        self.config, self.sources = config.replace(max_length=max_length), sources
        self.kind, self.reader = kind_of(self.config), reader_of(self.config)
        self.reading = Reading.of(config, tokenizer, max_length)

    def entries(self) -> dict[str, Entry]:
        return {split: self._entry(split, source) for split, source in self.sources.items()}

    def _entry(self, split: str, source: Source) -> Entry:
        require_present(self.config, source)
        training, reading = split == "train", self.reading
        hold_out = training and not _has_dev(self.sources)
        max_rows = self.config.max_rows if training else None

        def build() -> tuple[Parts, Notes]:
            with _without_garbage_collection():
                examples, notes = self.reader.read(source, reading, training)
            if not len(examples):
                skipped = "".join(f" Skipped for {reason}: {rows}." for reason, rows in notes.skipped.items())
                raise InputError(
                    f"{source}: there are no labelled rows.{skipped} Add some, or name another file."
                )
            parts = self._hold_out(examples, source) if hold_out else {split: examples}
            return parts | {split: parts[split].sample_rows(max_rows)}, notes

        prefix = [reading.prefix] if reading.prefix else []  # without one, earlier entries still serve
        settings = self.kind.name, reading.max_length, reading.overlap, self.config.separator, *prefix
        entry = cached(
            (source.identity(), reading.tokeniser.digest, settings, split, hold_out, max_rows), build
        )
        notes = entry.notes
        for reason, rows in notes.skipped.items():
            place = notes.first_skipped[reason]
            log.warning("%s: skipped %d row(s) with %s, the first at %s", source, rows, reason, place)
        return entry

    def _hold_out(self, examples: Examples, source: Source) -> dict[str, Examples]:
        dev = self.reader.held_out(examples)
        if not len(dev):
            raise InputError(
                f"{source}: no row can be spared for evaluation. Add rows, or give the task a `dev`."
            )
        train = np.setdiff1d(np.arange(examples.n_rows), dev)
        return {"train": examples.take_rows(train), "dev": examples.take_rows(dev)}

    def task(self, head: Head, entries: Mapping[str, Entry]) -> Task:
        kind = kind_of(self.config, head)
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
        return Task(kind.config, head, train, parts, fingerprint, skipped, test)
