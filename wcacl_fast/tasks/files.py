"""A task's files, read through the token cache."""

import hashlib
import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.cache import Entry, Parts, cached
from wcacl_fast.data.copies import NearCopies
from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import IdentityCollector, apart_from_sketches
from wcacl_fast.data.locations import require_present
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.records import end_to_end
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.data.sketches import Sketches
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS
from wcacl_fast.tasks.split import DEV, SEEN, TRAIN

log = logging.getLogger(__name__)

_KEYS_OF_READERS = ("separator", "split_by", "decimal", "unit", "flags", "not_labels", "layer", "tidy")


class Origin(NamedTuple):
    config: TaskConfig  # by which it is read
    source: Source


class File(NamedTuple):
    """All labelled rows of a split, with their labels numbered as they first appear in it."""

    source: Source
    entry: Entry
    sketches: tuple[Sketches, ...]  # of its texts
    origins: tuple[Origin, ...] = ()  # if it joins several files: each row's extra "origin" says which

    @property
    def examples(self) -> Examples:
        return next(iter(self.entry.parts.values()))


Files = Mapping[str, File]  # by split


def has_dev(splits: Mapping[str, object]) -> bool:
    return bool(splits.keys() - {"train", "test"})


def read_files(config: TaskConfig, sequencer: Sequencer, sources: Mapping[str, Source]) -> Files:
    """Warns of the rows that are skipped. Only the training file has to have the column of `split_by`."""
    files = {}
    for split, source in sources.items():
        read = read_file if split == "train" else read_with_any_groups
        files[split] = read(config, sequencer, split, source)
        notes = files[split].entry.notes
        for reason, rows in notes.skipped.items():
            place = notes.first_skipped[reason]
            log.warning("%s: skipped %d row(s) with %s, the first at %s", source, rows, reason, place)
    return files


def read_with_any_groups(config: TaskConfig, sequencer: Sequencer, split: str, source: Source) -> File:
    """Reads the column of `split_by` only if the source has it."""
    if config.split_by:
        with suppress(InputError):  # any other fault shows again
            return read_file(config, sequencer, split, source)
    return read_file(config.replace(split_by=None), sequencer, split, source)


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
    examples, sketches = apart_from_sketches(entry.parts[split])
    return File(source, entry._replace(parts={split: examples}), (sketches,))


def read_unlabelled(config: TaskConfig, sequencer: Sequencer, source: Source) -> File:
    """Gives the rows that have any text, with their identities. `config` has its `max_length`."""
    reader = KINDS[config.kind].reader(config)
    require_present(config, source)

    def build() -> tuple[Parts, Notes]:
        identities, has_text = IdentityCollector(), []
        for row in reader.new_rows(source):
            identities.add(row.texts)
            has_text.append(any(map(str.strip, row.texts)))
        if not any(has_text):
            raise InputError(f"{source}: there are no rows with a text. Add some, or name another file.")
        rows = identities.attached_to(end_to_end(list(reader.stream(source, sequencer))))
        return {"rows": rows.take_rows(np.flatnonzero(has_text))}, Notes()

    entry = cached((source.identity(), sequencer.digest, config.kind, reader.settings, "unlabelled"), build)
    examples, sketches = apart_from_sketches(entry.parts["rows"])
    return File(source, entry._replace(parts={"rows": examples}), (sketches,))


def near_copies_in(files: Iterable[File]) -> NearCopies:
    distinct = {file.entry.name: file.sketches for file in files}
    return NearCopies.among([part for sketches in distinct.values() for part in sketches])


def divided(file: File, folds: np.ndarray, max_rows: int | None) -> File:
    """A training file in its parts. They are cached too, so that all ranks of a node share one copy."""
    sides = (folds == TRAIN) | (folds == SEEN), folds >= DEV
    if (folds == TRAIN).all() and (max_rows or len(folds)) >= len(folds):
        return file

    def build() -> tuple[Parts, Notes]:
        train, dev = (file.examples.take_rows(np.flatnonzero(rows)) for rows in sides)
        return {"train": train.sample_rows(max_rows)} | ({"dev": dev} if len(dev) else {}), file.entry.notes

    rows = hashlib.sha256(np.packbits(sides).tobytes()).hexdigest()
    return file._replace(entry=cached((file.entry.name, rows, max_rows), build))
