"""Reading rows that have no labels, for one task or for several in step."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from wcacl_fast.data.examples import Examples
from wcacl_fast.data.files import read_lines
from wcacl_fast.data.formats.columns import n_named, plain
from wcacl_fast.data.formats.fasttext import is_fasttext
from wcacl_fast.data.formats.lists import cell_items
from wcacl_fast.data.formats.tables import read_header
from wcacl_fast.data.locations import file_source, memory_source
from wcacl_fast.data.memory import ItemSource, is_dataset, is_path, items_of
from wcacl_fast.data.presets import preset_of
from wcacl_fast.data.sequencer import chunked
from wcacl_fast.data.sources import FileSource, LinesSource, Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import KINDS, TaskSpec
from wcacl_fast.kinds.readers.base import CHUNK_ROWS

if TYPE_CHECKING:
    from wcacl_fast.config import TaskConfig

_HEADER = re.compile(r'"?\w+"?([,;|]"?\w+"?)+')  # names of columns: prose has a space after a comma
_NUMBER = re.compile(r"[-+]?[\d.,]+")


def unlabelled_source(config: TaskConfig, data: Any) -> Source:
    if not is_path(data):
        return memory_source(config, data, "new")
    source = file_source(config, str(data))
    if not isinstance(source, FileSource):
        return source
    layout = replace(source.layout, keeps_empty_rows=True)
    if layout.headerless and len(config.text) == 1:  # new rows may have a header all the same
        headed = replace(layout, headerless=False)
        if n_named(["text"], read_header(source.path, source.encoding, headed)):
            return replace(source, columns=replace(source.columns, text=("text",)), layout=headed)
    if _holds_plain_lines(config, source):
        return LinesSource(source.columns, source.path, source.encoding)
    return replace(source, layout=layout)


def _holds_plain_lines(config: TaskConfig, source: FileSource) -> bool:
    """As fastText takes them: a .txt file whose first line is neither a header nor a row of a table."""
    texts, is_txt = source.columns.text, source.path.name.lower().removesuffix(".gz").endswith(".txt")
    kind = KINDS[(preset_of(config) or config).kind]
    if not is_txt or len(texts) > 1 or source.layout.headerless or kind.per_token:
        return False
    first = next(filter(str.strip, read_lines(source.path, source.encoding)), "").strip()
    names = [name.strip('" ') for name in re.split("[,;|]", first)]
    is_a_table = "\t" in first or n_named(texts, names) or _HEADER.fullmatch(first)
    return bool(first) and not (is_a_table or is_fasttext(source.path, source.encoding))


def require_no_text(data: Any) -> None:
    """A string is a path, though it is easily meant as a text."""
    if isinstance(data, str) and not os.path.lexists(data):  # which, unlike pathlib, takes any string
        shown = data if len(data) < 60 else f"{data[:57]}..."
        raise InputError(
            f"{shown!r}: there is no such file. Check the path; or to answer this text, put it in a list: "
            f"run.predict([{shown!r}])."
        )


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
