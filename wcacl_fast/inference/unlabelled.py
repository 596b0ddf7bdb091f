"""Reading rows that have no labels, for one task or for several in step."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.formats.columns import plain
from wcacl_fast.data.formats.lists import cell_items
from wcacl_fast.data.locations import memory_source
from wcacl_fast.data.memory import ItemSource, is_dataset, is_path, is_sound_text, items_of
from wcacl_fast.data.sequencer import chunked
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.new_rows import unlabelled_source
from wcacl_fast.kinds.readers.base import CHUNK_ROWS

_NUMBER = re.compile(r"[-+]?[\d.,]+")


def require_no_text(data: Any) -> None:
    """A string is a path, though it is easily meant as a text."""
    if isinstance(data, str) and not os.path.lexists(data):  # which, unlike pathlib, takes any string
        shown = data if len(data) < 60 else f"{data[:57]}..."
        raise InputError(
            f"{shown!r}: there is no such file. Check the path; or to answer this text, put it in a list: "
            f"run.predict([{shown!r}])."
        )


def are_a_few_bare_texts(data: Any, task: TaskSpec) -> bool:
    """Says whether the task's reader can take them without a source, which is slow to make for one text."""
    is_one_chunk = type(data) is list and 0 < len(data) <= CHUNK_ROWS
    return is_one_chunk and task.reader.takes_bare_texts and all(map(is_sound_text, data))


def portions(tasks: Sequence[TaskSpec], data: Any) -> Iterator[list[Source]]:
    """Each task's source of the same rows. What may be readable only once comes a part at a time."""
    if is_path(data) or is_dataset(data):
        yield [unlabelled_source(task.config, data) for task in tasks]
        return
    for number, items in enumerate(chunked(items_of(data, "the data to answer"), CHUNK_ROWS)):
        sources = [memory_source(task.config, items, "new", 1 + number * CHUNK_ROWS) for task in tasks]
        for source in sources if set(map(type, items)) != {str} else ():
            assert isinstance(source, ItemSource)
            _require_texts_first(source, tasks)
        yield sources


def _require_texts_first(source: ItemSource, tasks: Sequence[TaskSpec]) -> None:
    """A row may end in its label. In (id, text), the id would be answered and the text dropped."""
    known = {plain(name) for task in tasks for name in (*task.head.labels, *(task.config.label_map or ()))}
    for place, last in source.labels_by_position():
        if not any(_may_be_label(last, task, known) for task in tasks):
            texts = source.fields[: source.n_texts]
            alone = "text" if len(texts) == 1 else "(first, second)"
            keyed = ", ".join(f"{name!r}: ..." for name in ("id", *texts))
            raise InputError(
                f"{source}, {place}: {reprlib.repr(last)} stands where a label would, and would not be read. "
                f"Give the texts alone, as in run.predict([{alone}, ...], task); or to keep an id, "
                f"run.predict([{{{keyed}}}], task, copy='id')."
            )


def _may_be_label(value: Any, task: TaskSpec, known: Collection[str]) -> bool:
    if not isinstance(value, str | list):
        return task.kind.per_token or not isinstance(value, dict)  # such as a number, or SQuAD's answers
    if isinstance(value, str) and plain(value) in known:
        return True
    words = (item for item in cell_items(value, task.config.separator or ",") if isinstance(item, str))
    return all(plain(word) in known or _NUMBER.fullmatch(word) for word in words)


def load_in_step(
    tasks: Sequence[TaskSpec], sources: Sequence[Source], tokenizer: Any
) -> Iterator[list[Examples]]:
    """The same rows as each task reads them. Tasks that read alike get the same object."""
    if len(tasks) == 1:
        yield from ([chunk] for chunk in tasks[0].stream(sources[0], tokenizer))
        return
    pairs = list(zip(tasks, sources, strict=True))
    views = {task.reader.reads_as(source): task for task, source in pairs}
    if len(views) > 1:
        found = ", but ".join(f"{task.name!r} reads it as {view}" for view, task in views.items())
        raise InputError(f"{sources[0]}: {found}. Give a table such as a .csv, or predict them one by one.")
    ways = [_way_of_reading(task) for task in tasks]
    readers = dict(zip(ways, pairs, strict=True))
    for chunks in zip_longest(*(task.stream(source, tokenizer) for task, source in readers.values())):
        if len({chunk and chunk.n_rows for chunk in chunks}) > 1:
            raise InputError(f"{sources[0]}: the tasks find different rows in it. Predict them one by one.")
        by_way = dict(zip(readers, chunks, strict=True))
        yield [by_way[way] for way in ways]


def _way_of_reading(task: TaskSpec) -> object:
    config = task.config
    source = config.preset, tuple(config.text), config.encoding, config.sheet, config.words, config.group
    return type(task.reader).stream, source, task.reader.settings
