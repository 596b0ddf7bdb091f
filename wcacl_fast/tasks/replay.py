"""Training an earlier run's task on its earlier rows too, so that an update keeps what the model knew."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.cache import Parts, cached
from wcacl_fast.data.examples import Head
from wcacl_fast.data.identity import Identities, RowSet, find
from wcacl_fast.data.lineage import TaskRecord
from wcacl_fast.data.locations import IN_MEMORY, sources_of
from wcacl_fast.data.notes import Notes
from wcacl_fast.data.records import end_to_end
from wcacl_fast.data.schemes import OUTSIDE
from wcacl_fast.data.sequencer import Sequencer
from wcacl_fast.data.spellings import essence
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS
from wcacl_fast.kinds.base import FileLabels, refusal
from wcacl_fast.kinds.settings import default_head, head_name, resolved
from wcacl_fast.tasks.files import File, Files, Origin, has_dev, read_with_any_groups

log = logging.getLogger(__name__)

_ENOUGH = 0.9  # of the earlier rows. The rest may have been corrected, or removed on purpose
OF_THE_MODEL = ("max_length", "windows", "overlap", "prefix", "head_type")  # keys, whatever the file
_WITHOUT_REPLAY = "To train without them, and let the model forget, set train.replay = false."


def with_earlier_rows(
    config: TaskConfig,
    files: Files,
    earlier: Sequence[TaskRecord],
    heads: Mapping[str, Head],
    sequencer: Sequencer,
) -> Files:
    """Joins the files of the task's namesake to its training file, unless that has their rows already."""
    record = next((record for record in earlier if record.config.name == config.name), None)
    if not record or head_name(record.config, heads) != (config.head or head_name(config, heads)):
        return files
    train = files["train"]
    if (name := head_name(record.config, heads)) == default_head(config):
        _require_common_labels(config, train, heads[name])
    if _share_of(record, train) >= _ENOUGH:
        return files
    sources = [record.config, *record.replayed]
    if record.config.dev and not has_dev(files):  # so that the earlier classes are scored too
        sources.append(record.config.replace(train=record.config.dev))
    train = joined(config, train, [source.replace(dev=None, test=None) for source in sources], sequencer)
    if (share := _share_of(record, train)) < _ENOUGH:
        raise refusal(config, _asking_for(record, config, share))
    added = train.examples.n_rows - files["train"].examples.n_rows
    log.info(
        "task %r: %s rows of earlier runs are added, so that it keeps what it knew.",
        config.name,
        f"{added:,}",
    )
    return {**files, "train": train}


def require_readable(config: TaskConfig, sequencer: Sequencer, is_frozen: bool) -> None:
    """Asks for the files of an earlier task that the experiment does not list."""
    try:
        for split, source in sources_of(config, None).items():
            read_with_any_groups(config, sequencer, split, source)
    except InputError as error:
        keeping = "give the new task a `head` of its own" if is_frozen else "set model.frozen = true"
        raise InputError(
            f"Training changes the earlier task {config.name!r}, so its rows train too, but they cannot be "
            f"read: {error} List that task again with its rows, or {keeping}. {_WITHOUT_REPLAY}"
        ) from error


def joined(config: TaskConfig, train: File, sources: Sequence[TaskConfig], sequencer: Sequencer) -> File:
    """Adds the rows of those sources that can still be read. The first file to have a row labels it."""
    found = {train.entry.name: (Origin(config, train.source), train)}
    for origin, file in _readable(config, sources, sequencer):
        found.setdefault(file.entry.name, (origin, file))
    if len(found) == 1:
        return train
    origins, files = zip(*found.values(), strict=True)

    def build() -> tuple[Parts, Notes]:
        notes = _notes_of(files)
        numbering = Head(config.name, KINDS[config.kind].head_kind, tuple(notes.labels))
        kind, parts = KINDS[config.kind](config.replace(label_map=None), numbering), []
        known = np.zeros(0, np.uint64)
        for number, file in enumerate(files):
            examples = kind.aligned(file.examples, FileLabels(str(file.source), file.entry.notes.labels))
            examples = replace(examples, extras={**examples.extras, "origin": np.full(len(examples), number)})
            keys = Identities.of(examples).inputs + examples.token_hashes().view(np.uint64)  # with a question
            parts.append(examples.take_rows(np.flatnonzero(~find(keys, known)[1])))
            known = np.sort(np.concatenate([known, keys]))
        return {"train": end_to_end(parts)}, notes

    entry = cached(list(found), build)
    return File(train.source, entry, tuple(part for file in files for part in file.sketches), origins)


def _readable(
    config: TaskConfig, sources: Sequence[TaskConfig], sequencer: Sequencer
) -> Iterator[tuple[Origin, File]]:
    """Each keeps its own columns. Under another `label_map` or kind, its labels would mean something else."""
    for then in map(resolved, sources):
        if (then.kind, then.label_map) == (config.kind, config.label_map):
            keys = {key: getattr(config, key) for key in OF_THE_MODEL}
            then = then.replace(**keys, split_by=config.split_by or then.split_by)
            with suppress(InputError):
                source = sources_of(then, None)["train"]
                yield Origin(then, source), read_with_any_groups(then, sequencer, "train", source)


def _share_of(record: TaskRecord, file: File) -> float:
    """Says how many of the rows that the task was trained on the file has, from 0 to 1."""
    if not (record.rows and len(record.rows.trained.inputs)):
        return 0.0
    at_hand = RowSet.of([Identities.by_letters(file.examples)])
    return float(find(record.rows.trained.inputs, at_hand.inputs)[1].mean())


def _asking_for(record: TaskRecord, config: TaskConfig, share: float) -> str:
    places = [
        str(each.train or each.path or each.dataset or each.preset)
        for each in (record.config, *record.replayed)
    ]
    if any(place.endswith(IN_MEMORY) for place in places):
        cause = "they were given in memory, and a run does not store them"
    elif record.config.label_map != config.label_map:
        cause = "they had another `label_map`"
    else:
        cause = f"{' or '.join(places)} is gone or has changed"
    lacking = f"{1 - share:.0%} of them" if share else "them"
    return (
        f"an update trains on the earlier run's rows too, but cannot find {lacking}: {cause}. Give them in "
        f"`train`, together with the new rows. {_WITHOUT_REPLAY}"
    )


def _require_common_labels(config: TaskConfig, train: File, head: Head) -> None:
    labels = list(config.label_map.values() if config.label_map else train.entry.notes.labels)
    then, now = ({essence(label) for label in each if label != OUTSIDE} for each in (head.labels, labels))
    if then and now and not then & now and head.kind not in ("regression", "qa") and not config.preset:
        raise refusal(
            config,
            f"the earlier run's task of this name has the classes {list(head.labels[:5])}, and "
            f"{train.source} has none of them, but {labels[:5]}. If it is another task, give it another "
            "`name`. If these are more classes of the same task, give the earlier rows in `train` too.",
        )


def _notes_of(files: Sequence[File]) -> Notes:
    """The earlier files' skipped rows and doubts were told when they were new."""
    first, *others = files
    labels, counts = dict(first.entry.notes.labels), Counter(first.entry.notes.counts)
    for file in others:
        for label, place in file.entry.notes.labels.items():
            labels.setdefault(label, f"with an earlier file's {place}")
        counts.update(file.entry.notes.counts)
    return replace(first.entry.notes, labels=labels, counts=dict(counts))
