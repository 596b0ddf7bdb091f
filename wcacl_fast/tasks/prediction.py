"""Reading rows that have no labels, for one task or for several in step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from os import PathLike
from typing import Any, NamedTuple

from wcacl_fast.config import TaskConfig
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.data.sources import FileSource, Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import Kind
from wcacl_fast.tasks.locations import file_source, memory_source
from wcacl_fast.tasks.readers import Reading, reader_of
from wcacl_fast.tasks.settings import kind_of


class Trained(NamedTuple):
    """A task of a saved model."""

    config: TaskConfig
    tokenizer: Any
    max_length: int
    head: Head

    @property
    def kind(self) -> Kind:
        return kind_of(self.config, self.head)


def unlabelled_source(config: TaskConfig, data: Any) -> Source:
    """`data` is a path or a `datasets.Dataset`."""
    if not isinstance(data, str | PathLike):
        return memory_source(config, data, "new")
    source = file_source(config, str(data))
    if isinstance(source, FileSource):
        return replace(source, layout=replace(source.layout, keeps_empty_rows=True))
    return source


def load_for_prediction(
    config: TaskConfig, tokenizer: Any, max_length: int, head: Head, data: Any
) -> Iterator[Examples]:
    """Every row, in chunks and in order. `kind_of(config, head).predictions` decodes their logits."""
    reading = Reading.of(config, tokenizer, max_length)
    kind_of(config, head)  # refuses a head that does not fit
    return reader_of(config).stream(unlabelled_source(config, data), reading)


def load_in_step(tasks: Sequence[Trained], data: Any) -> Iterator[list[Examples]]:
    """The same rows as each task reads them. Tasks that read alike get the same object."""
    sources = [unlabelled_source(task.config, data) for task in tasks]
    views = {
        reader_of(task.config).reads_as(source): task for task, source in zip(tasks, sources, strict=True)
    }
    if len(views) > 1:
        found = ", but ".join(f"{task.config.name!r} reads it as {view}" for view, task in views.items())
        raise InputError(f"{sources[0]}: {found}. Give a table such as a .csv, or predict them one by one.")
    ways = [_way_of_reading(task) for task in tasks]
    readers = dict(zip(ways, tasks, strict=True))
    for chunks in zip_longest(*(load_for_prediction(*task, data) for task in readers.values())):
        if len({chunk and chunk.n_rows for chunk in chunks}) > 1:
            raise InputError(f"{sources[0]}: the tasks find different rows in it. Predict them one by one.")
        by_way = dict(zip(readers, chunks, strict=True))
        yield [by_way[way] for way in ways]


def _way_of_reading(task: Trained) -> object:
    config = task.config
    source = config.preset, tuple(config.text), config.encoding, config.sheet
    return type(reader_of(config)).stream, source, task.max_length, config.overlap, config.prefix or ""
