"""Samples of public data sets, written as a user's own files, so that every learner gets the same rows."""

import json
import random
import re
from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from wcacl_fast.config import TaskConfig
from wcacl_fast.config.tasks import GLUE_TASKS
from wcacl_fast.data.presets import PRESETS, Preset
from wcacl_fast.data.sources import Source

Record = dict[str, str]  # "first", perhaps "second" and "group", and "label"
Unit = list[Record]  # a row, or all candidates of one query

# For each task, its folder within the data folder.
COLLECTIONS = {
    "glue": {name: f"glue/{name}" for name in GLUE_TASKS},
    "transfer": {
        name: f"transfer/{name.partition('-')[0]}"
        for name in ("IMDB", "Yelp", "SICK-R", "SICK-E", "SNLI", "SciTail", "WikiQA")
    },
}
COLLECTIONS["both"] = COLLECTIONS["glue"] | COLLECTIONS["transfer"]
TEXTS = ("first", "second")


class Suite(NamedTuple):
    collection: str
    rows: int | None  # to train on, for each task. None: all

    @classmethod
    def named(cls, name: str) -> "Suite":
        """Such as "glue-100", or "glue" for all rows."""
        collection, _, rows = name.partition("-")
        if collection not in COLLECTIONS:
            raise ValueError(name)
        return cls(collection, int(rows) if rows else None)

    def __str__(self) -> str:
        return f"{self.collection}-{self.rows}" if self.rows else self.collection

    def write(self, data: Path, out: Path, seed: int, for_tuning: bool) -> list[TaskConfig]:
        """The seed draws the training rows. `for_tuning` takes the dev rows from the training files too."""
        out.mkdir(parents=True, exist_ok=True)
        folders = COLLECTIONS[self.collection]
        splits = {name: self._splits(name, data / folder, for_tuning) for name, folder in folders.items()}
        # The sets share some pairs, from which only a model of several tasks could gain.
        reported = set() if for_tuning else {_input(row) for _, dev in splits.values() for row in chain(*dev)}
        tasks = []
        for name, (train, dev) in splits.items():
            train = [unit for unit in _shuffled(train, seed) if reported.isdisjoint(map(_input, unit))]
            preset = PRESETS[name.lower()]
            tasks.append(
                TaskConfig(
                    name=name,
                    kind=preset.kind,
                    train=_saved(_first(train, self.rows), out / f"{name}-train.jsonl"),
                    dev=_saved(dev, out / f"{name}-dev.jsonl"),
                    text=list(TEXTS[: len(preset.text)]),
                    group=preset.group and "group",
                    metric=list(preset.metrics),
                )
            )
        return tasks

    def _splits(self, name: str, folder: Path, for_tuning: bool) -> tuple[list[Unit], list[Unit]]:
        """All that may be trained on, and what is scored."""
        preset, dev_rows = PRESETS[name.lower()], 500 if self.rows else 1000
        sources = preset.sources(str(folder), "utf-8")
        train = _shuffled(_units(preset, sources.pop("train")), seed=0)
        if for_tuning:
            dev = _first(train, min(dev_rows, sum(map(len, train)) // 5))
            return train[len(dev) :], dev
        dev = [unit for source in sources.values() for unit in _units(preset, source)]
        return train, _first(_shuffled(dev, seed=0), dev_rows)


def _input(record: Record) -> frozenset[str]:
    """Whatever the case, the punctuation and the order of a pair."""
    return frozenset(re.sub(r"\W", "", record[key].lower()) for key in TEXTS if key in record)


def _units(preset: Preset, source: Source) -> list[Unit]:
    keys = [*TEXTS[: len(preset.text)], *["group"] * bool(preset.group), "label"]
    units = defaultdict(list)
    for place, cells in source.rows(labelled=True):
        record = dict(zip(keys, cells, strict=False))
        is_whole = len(cells) == len(keys) and all(map(str.strip, cells))
        if is_whole and record["label"] not in preset.columns.unlabelled:
            units[record.get("group", place)].append(record)
    # A query with no right answer teaches a ranking nothing, and is not scored.
    return [unit for unit in units.values() if not preset.group or any(row["label"] == "1" for row in unit)]


def _shuffled(units: list[Unit], seed: int) -> list[Unit]:
    return random.Random(seed).sample(units, len(units))


def _first(units: list[Unit], rows: int | None) -> list[Unit]:
    """As many as it takes to have that many rows."""
    taken, count = [], 0
    for unit in units:
        if rows is not None and count >= rows:
            break
        taken.append(unit)
        count += len(unit)
    return taken


def _saved(units: list[Unit], path: Path) -> str:
    path.write_text("".join(json.dumps(record) + "\n" for record in chain(*units)))
    return str(path)
