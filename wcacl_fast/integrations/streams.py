"""A task's data as an endless, numbered sequence of batches, so that a checkpoint needs only numbers."""

import hashlib
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from copy import deepcopy
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from wcacl_fast.errors import InputError
from wcacl_fast.integrations import ranks

Collate = Callable[[list[Any]], Any]
Key = tuple[int, int]  # the seed and the task's number

_END = object()


def source_for(name: str, data: Any, key: Key, batch_size: int | None, collate: Collate) -> "Source":
    indexed = _length(data) is not None and hasattr(data, "__getitem__")
    if isinstance(data, str | bytes) or not (indexed or isinstance(data, Iterable)):
        raise InputError(f"Task {name!r} needs a data set or a loader, not a {type(data).__name__}.")
    if isinstance(data, Mapping):  # as from `load_dataset` with no split
        raise InputError(
            f"Task {name!r} needs a data set or a loader, not a {type(data).__name__}. Choose one of its "
            "splits, or make a data set of its columns."
        )
    if _length(data) == 0:
        raise InputError(f"Task {name!r} is empty. Leave it out.")
    if isinstance(data, DataLoader):
        return Loader(name, data, key)
    if batch_size is None:
        rows = isinstance(data, Dataset) or hasattr(data, "__getitems__")  # the latter is `datasets.Dataset`
        if rows and not isinstance(data, IterableDataset):
            raise InputError(f"Task {name!r} is a data set: give a batch_size, or wrap it in a DataLoader.")
        return Loader(name, data, key)
    if indexed and not isinstance(data, IterableDataset):
        return Rows(data, key, batch_size, collate)
    return ExampleStream(name, data, key, batch_size, collate)


class Source(ABC):
    size: int | None
    """Examples, if known."""

    @property
    @abstractmethod
    def length(self) -> int | None:
        """This rank's batches in one pass, if known."""

    @abstractmethod
    def read(self, number: int) -> Any:
        """This rank's batch of that number. The host's random numbers are left as they were."""

    def sample(self) -> str | None:
        """Gives a digest that all ranks agree on if they were given the same batches, or else None."""
        return None


class Rows(Source):
    """An indexed data set, shuffled anew in each pass and shared out among the ranks."""

    size: int

    def __init__(self, data: Any, key: Key, batch_size: int, collate: Collate) -> None:
        self._data, self._key, self._batch_size, self._collate = data, key, batch_size, collate
        self.size = len(data)
        self._pass, self._order = -1, np.empty(0, dtype=np.int64)

    @property
    def length(self) -> int:
        return math.ceil(self.size / (self._batch_size * ranks.count()))

    def read(self, number: int) -> Any:
        pass_, place = divmod(number, self.length)
        if pass_ != self._pass:
            self._pass, self._order = pass_, np.random.default_rng([*self._key, pass_]).permutation(self.size)
        width = self._batch_size * ranks.count()
        rows = _this_ranks_part(self._order[place * width : (place + 1) * width].tolist())
        with _seeded(*self._key, ranks.rank(), number):
            at_once = getattr(self._data, "__getitems__", None)
            return self._collate(at_once(rows) if at_once else [self._data[row] for row in rows])


class Stream(Source):
    """What can only be read in order. It starts again when it ends, and seeks by reading."""

    def __init__(self, name: str, data: Any, key: Key) -> None:
        self._name, self._data, self._key = name, data, key
        self._seek(0, 0)

    @abstractmethod
    def _open(self, pass_: int) -> Iterator[Any]: ...

    def _randomness(self) -> tuple[int, ...]:
        return self._key

    def read(self, number: int) -> Any:
        if number < self._number:
            self._seek(0, 0)
        while self._number < number:
            self._next()
        return self._next()

    def _seek(self, pass_: int, number: int) -> None:
        """Goes to the start of a pass, whose first batch has that number."""
        self._next_pass, self._number = pass_, number
        self._batches: Iterator[Any] = iter(())

    def _next(self) -> Any:
        randomness = (*self._randomness(), self._number)
        with _seeded(*randomness):
            batch = next(self._batches, _END)
        if batch is _END:
            with _seeded(*randomness):
                self._batches = self._open(self._next_pass)
                batch = next(self._batches, _END)
            self._next_pass += 1
        if batch is _END:
            raise InputError(
                f"Task {self._name!r} ran out after {self._number} batches. Give it data that never ends, or "
                "that can be iterated again, unlike a generator."
            )
        self._number += 1
        return batch


class ExampleStream(Stream):
    """Every rank reads all examples, and collates its own part."""

    def __init__(self, name: str, data: Any, key: Key, batch_size: int, collate: Collate) -> None:
        super().__init__(name, data, key)
        self._batch_size, self._collate = batch_size, collate
        self.size = _length(data)

    @property
    def length(self) -> int | None:
        return None if self.size is None else math.ceil(self.size / (self._batch_size * ranks.count()))

    def _open(self, pass_: int) -> Iterator[Any]:
        _set_epoch(self._data, pass_)
        examples = iter(self._data)
        while together := list(islice(examples, self._batch_size * ranks.count())):
            yield self._collate(_this_ranks_part(together))


class Loader(Stream):
    """Ready batches, which have to be this rank's own already."""

    def __init__(self, name: str, data: Any, key: Key) -> None:
        super().__init__(name, data, key)
        self._dataset = getattr(data, "dataset", data)
        self.size = _length(self._dataset)
        pinned = getattr(data, "pin_memory", False) and torch.cuda.is_available()
        self._in_shared_memory = isinstance(data, DataLoader) and data.num_workers > 0 and not pinned
        self._sampled: list[Any] = []  # the first batch, which a generator would not give again

    @property
    def length(self) -> int | None:
        return _length(self._data)

    def sample(self) -> str | None:
        if self._number or self.length == 1:  # it is resumed, or has nothing to share out
            return None
        if isinstance(self._data, DataLoader) and not isinstance(self._dataset, IterableDataset):
            return _digest(_ShuffledAlike(self._name, self._data, self._key).read(0))
        self._sampled = [self.read(0)]
        return _digest(self._sampled[0])

    def read(self, number: int) -> Any:
        sampled, self._sampled = self._sampled, []
        if sampled and number == 0:
            return sampled[0]
        # The length of a streamed loader is an estimate, so only others can jump over whole passes.
        if (length := self.length) and not isinstance(self._dataset, IterableDataset):
            pass_ = number // length
            if pass_ > self._next_pass:
                self._seek(pass_, pass_ * length)
        batch = super().read(number)
        # Each shared tensor keeps a file open, and full queues would exceed the usual limit of 1,024.
        return deepcopy(batch) if self._in_shared_memory else batch

    def _randomness(self) -> tuple[int, ...]:
        return *self._key, ranks.rank()

    def _open(self, pass_: int) -> Iterator[Any]:
        batcher: Any = getattr(self._data, "batch_sampler", None)
        sampler: Any = getattr(batcher, "sampler", getattr(self._data, "sampler", None))
        for part in (self._data, self._dataset, batcher, sampler):
            _set_epoch(part, pass_)
        for part in (self._data, batcher, sampler):
            # Or the order, and the workers' seeds, would depend on earlier passes.
            if hasattr(part, "generator") and isinstance(part.generator, torch.Generator | None):
                part.generator = torch.Generator().manual_seed(_seed(*self._randomness(), pass_))
        return iter(self._data)


class _ShuffledAlike(Loader):
    def _randomness(self) -> tuple[int, ...]:
        return self._key

    def read(self, number: int) -> Any:
        """Augmentation that draws from Python's or NumPy's generator would hide that rows are equal."""
        pythons, numpys = random.getstate(), np.random.get_state()
        try:
            random.seed(0)
            np.random.seed(0)
            return super().read(number)
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)


def _digest(batch: Any) -> str | None:
    """A batch with a part whose content cannot be seen has none."""
    try:
        return hashlib.sha256(ascii(_content(batch)).encode()).hexdigest()
    except (TypeError, RuntimeError):  # the latter for a cycle, or a tensor that is not dense
        return None


def _content(part: Any) -> Any:
    """An object's `repr` would not do, since it may show only its shapes."""
    if isinstance(part, str | bytes | int | float | None):
        return part
    if isinstance(part, torch.Tensor):
        return hashlib.sha256(
            part.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
        ).digest()
    if isinstance(part, np.ndarray | np.generic):
        return _content(part.tolist())
    if isinstance(part, Mapping | list | tuple):
        return [_content(value) for value in (part.values() if isinstance(part, Mapping) else part)]
    if not vars(part):
        raise TypeError(f"a {type(part).__name__} has no attributes")
    return _content(vars(part))


def _length(data: Any) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:  # a DataLoader of a stream
        return None


def _this_ranks_part(examples: list[Any]) -> list[Any]:
    """Never empty: where there are fewer examples than ranks, some are repeated."""
    return examples[ranks.rank() % len(examples) :: ranks.count()]


def _set_epoch(part: Any, pass_: int) -> None:
    if hasattr(part, "set_epoch"):
        part.set_epoch(pass_)


def _seed(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])


@contextmanager
def _seeded(*key: int) -> Iterator[None]:
    """Makes masking, augmentation and shuffling with torch's generator a function of position."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_seed(*key))
        yield
