"""A task's files, read through the token cache."""

import hashlib
import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.cache import Entry, Parts, cached
from wcacl_fast.data.examples import Examples
from wcacl_fast.data.locations import require_present
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS
from wcacl_fast.tasks.split import DEV, TRAIN

log = logging.getLogger(__name__)

_KEYS_OF_READERS = ("separator", "split_by", "decimal", "unit", "flags", "not_labels", "layer", "tidy")


class File(NamedTuple):
    """All labelled rows of a split, with their labels numbered as they first appear in it."""

    source: Source
    entry: Entry

    @property
    def examples(self) -> Examples:
        return next(iter(self.entry.parts.values()))


Files = Mapping[str, File]  # by split


def has_dev(splits: Mapping[str, object]) -> bool:
    return bool(splits.keys() - {"train", "test"})


def read_file(config: TaskConfig, sequencer: Sequencer, split: str, source: Source) -> File:
    """`config` is `resolved`, and has its `max_length`."""
    reader = KINDS[config.kind].reader(config)
    reader.check(sequencer)
    require_present(config, source)

    def build() -> tuple[Parts, Notes]:
        examples, notes = reader.read(source, sequencer, training=split == "train")
        if not len(examples):
            skipped = "".join(f" Skipped for {reason}: {rows}." for reason, rows in notes.skipped.items())
            raise InputError(
                f"{source}: there are no labelled rows.{skipped} Add some, or name another file."
            )
        return {split: examples}, notes

    settings = reader.settings, [getattr(config, key) for key in _KEYS_OF_READERS]
    entry = cached((source.identity(), sequencer.digest, config.kind, settings, split), build)
    for reason, rows in entry.notes.skipped.items():
        place = entry.notes.first_skipped[reason]
        log.warning("%s: skipped %d row(s) with %s, the first at %s", source, rows, reason, place)
    return File(source, entry)


def divided(file: File, folds: np.ndarray, max_rows: int | None) -> File:
    """A training file in its parts. They are cached too, so that all ranks of a node share one copy."""
    sides = folds == TRAIN, folds >= DEV
    if sides[0].all() and (max_rows or len(folds)) >= len(folds):
        return file

    def build() -> tuple[Parts, Notes]:
        train, dev = (file.examples.take_rows(np.flatnonzero(rows)) for rows in sides)
        return {"train": train.sample_rows(max_rows)} | ({"dev": dev} if len(dev) else {}), file.entry.notes

    rows = hashlib.sha256(np.packbits(sides).tobytes()).hexdigest()
    return File(file.source, cached((file.entry.name, rows, max_rows), build))
