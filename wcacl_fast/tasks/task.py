"""A task with its rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wcacl_fast.data.copies import NearCopies
from wcacl_fast.data.examples import Examples
from wcacl_fast.data.identity import Identities, keys_of
from wcacl_fast.data.sources import Source
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.base import FileLabels
from wcacl_fast.kinds.readers.base import BESIDE_A_ROW, Reader
from wcacl_fast.tasks.files import File, Files
from wcacl_fast.tasks.split import DEV, LEFT_OUT

HEAVY_TRUNCATION = 0.1  # of the rows
HELD_OUT = "held-out"  # the name of a dev split that was taken from the training rows
TRAINING = "training"  # what a score is said to be on, if the model has trained on its rows
TOO_FEW = (
    "it has too few rows to score: each has a copy in training, or an earlier run or a teacher has trained "
    "on it. Add other texts, or give it a `dev`."
)
_EXAMPLE_WITHIN = 50  # rows
_DOUBTS = 5  # that are shown of a file

Metric = Callable[[Sequence[Any], Sequence[Any]], float]  # the truths and the answers -> higher is better


class Unlabelled(NamedTuple):
    rows: Examples  # none of which gives away a row that is scored
    sources: Sequence[Source]
    copies: NearCopies  # among these and the labelled rows of all tasks


@dataclass(frozen=True, eq=False, kw_only=True)
class Task(TaskSpec):
    """`train`, `dev` and `test` are the rows of its `files`, parted by the `folds`, in its head's terms."""

    train: Examples
    dev: dict[str, Examples]  # "dev", HELD_OUT, or for MNLI "matched" and "mismatched"
    test: dict[str, Examples] = field(default_factory=dict)  # "test", if the task has such a file
    unlabelled: Unlabelled | None = None  # if it learns from any
    files: Files = field(default_factory=dict)
    folds: np.ndarray = field(default_factory=lambda: np.zeros(0))  # for each row of the training file
    copies: NearCopies | None = None  # by which its rows are marked
    barred: np.ndarray | bool = False  # for each of those rows: whether it gives away rows of another file
    unscorable: np.ndarray | bool = False  # and whether an earlier run has seen it
    seen: frozenset[str] = frozenset()  # the splits of which the model has trained on every row
    cross_validated: bool = False  # whether `dev` are training rows, to be scored by out-of-fold logits
    renews_head: bool = False  # whether it has all the rows of a trained head, which may be solved again
    notices: tuple[str, ...] = ()  # what was done to keep its scores true
    custom_metric: Metric | None = None  # a user's, which is then the score
    custom_loss: Callable[..., Any] | None = None

    @property
    def holds_out(self) -> bool:
        """Whether its dev rows come from its training file."""
        return bool((self.folds >= DEV).any())

    @property
    def has_score(self) -> bool:
        """Whether it has a dev file, or could keep rows from training. If not, `dev` is a stand-in."""
        return not (self.holds_out and "dev" in self.seen)

    @property
    def skipped(self) -> int:
        """The rows of all its files that could not be used."""
        return sum(sum(file.entry.notes.skipped.values()) for file in self.files.values())

    def inputs(self, split: str, examples: Examples, copy: Sequence[str] = ()) -> list[dict[str, Any]]:
        """Reads the texts of these rows of a split again, for people to see, and the columns in `copy`.

        A reader knows a row by its text alone. So it gets all that have these texts, and their labels and
        groups then tell them apart.
        """
        file = self._file_of(split)
        has_the_text = np.isin(Identities.of(file.examples).inputs, Identities.of(examples).inputs)
        alike, found = file.examples.take_rows(np.flatnonzero(has_the_text)), []
        origins = alike.extras["origin"][alike.row_starts] if file.origins else np.zeros(alike.n_rows)
        for number, (config, source) in enumerate(file.origins or [(self.config, file.source)]):
            rows = alike.take_rows(np.flatnonzero(origins == number))
            prefix = f"{Path(str(source)).name}, " if file.origins else ""
            for row in _read_again(self.kind.reader(config), source, rows, copy) if len(rows) else ():
                found.append(row | {"place": prefix + row["place"]})
        if alike.n_rows == examples.n_rows:
            return found
        remaining = zip(self._marks(in_terms_of(self, file, alike, None)), found, strict=True)
        return [next(row for mark, row in remaining if mark == wanted) for wanted in self._marks(examples)]

    def _marks(self, examples: Examples) -> Iterator[tuple[int, int, Any]]:
        hashes = keys_of(examples).tolist(), examples.token_hashes().tolist()
        return zip(*hashes, self.kind.truths(examples), strict=True)

    def _file_of(self, split: str) -> File:
        return self.files[split if split in self.files else "train"]

    def source_of(self, split: str) -> Source | None:
        """Rows that were joined to those of earlier runs have none. Their places name their files."""
        file = self._file_of(split)
        return None if file.origins else file.source

    def with_fraction(self, fraction: float, seed: int) -> "Task":
        """With a random part of its training rows: at least one, and groups stay whole."""
        if not 0 < fraction <= 1:
            raise self.kind.refusal(f"a fraction of its rows is above 0 and at most 1, not {fraction}.")
        train = self.train.sample_rows(max(round(fraction * self.train.n_rows), 1), seed)
        return replace(self, train=train, fingerprint=f"{self.fingerprint} {fraction} {seed}")

    def summary(self) -> dict[str, Any]:
        """Labels are counted in train; lengths, in tokens per sequence, and truncation in all splits."""
        lengths = np.concatenate([examples.lengths for examples in self._splits])
        return {
            "train": self.train.n_rows,
            "dev": sum(examples.n_rows for examples in self.dev.values()) * self.has_score,
            **({"left_out": left_out} if (left_out := int((self.folds == LEFT_OUT).sum())) else {}),
            **({"test": self.test["test"].n_rows} if self.test else {}),
            **({"unlabelled": self.unlabelled.rows.n_rows} if self.unlabelled else {}),
            "skipped": self.skipped,
            "labels": self.kind.label_counts(self.train),
            "mean_length": float(lengths.mean()),
            "max_length": int(lengths.max()),
            "truncated": self._n_truncated,
        }

    def warnings(self) -> list[str]:
        """What is allowed, but is probably a mistake in the data."""
        of_rows = [f"task {self.name!r}: {warning}" for warning in self._leaks()]
        return self.label_warnings() + of_rows

    def label_warnings(self) -> list[str]:
        """The warnings that cost no pass over the rows."""
        of_rows = [
            f"{file.source}, {doubt}"
            for file in self.files.values()
            for doubt in file.entry.notes.doubts[:_DOUBTS]
        ]
        warnings = *of_rows, *self.kind.doubts(), *self._truncation()
        return [f"task {self.name!r}: {warning}" for warning in warnings]

    def example(self) -> dict[str, Any]:
        """The first training row that has any label, as it was understood."""
        opening = next(self.train.parts(_EXAMPLE_WITHIN))
        truths = self.kind.truths(opening)
        row = next((number for number, truth in enumerate(truths) if truth not in ([], [""])), 0)
        return self.inputs("train", opening.take_rows(np.array([row])))[0] | {"truth": truths[row]}

    @property
    def _splits(self) -> list[Examples]:
        return [self.train, *(() if self.cross_validated else self.dev.values()), *self.test.values()]

    @property
    def _n_truncated(self) -> int:
        return sum(split.n_truncated for split in self._splits)

    def _leaks(self) -> Iterator[str]:
        trained = self.train.token_hashes()
        for split, examples in (self.dev | self.test).items():
            if split not in self.seen and (leaked := np.isin(examples.token_hashes(), trained).sum()):
                yield (
                    f"{leaked:,} of {examples.n_rows:,} {split} rows have the same tokens as a row of train, "
                    "which flatters the score. Remove them from one side."
                )

    def _truncation(self) -> Iterator[str]:
        rows, windows = sum(split.n_rows for split in self._splits), self.config.windows or 1
        if self._n_truncated > (HEAVY_TRUNCATION * rows if windows == 1 else 0):
            yield (
                f"{self._n_truncated:,} of {rows:,} rows are truncated to fit "
                f"{f'{windows} windows of ' * (windows > 1)}{self.config.max_length} tokens. "
                f"Raise `{self.reader.limiting_key}` if their ends matter."
            )


def _read_again(
    reader: Reader, source: Source, examples: Examples, copy: Sequence[str]
) -> list[dict[str, Any]]:
    rows = reader.inputs(source, examples)
    by_place = {row["place"]: dict[str, Any]() for row in rows}
    for place, columns in reader.copied(source, copy) if copy else ():
        if place in by_place:
            by_place[place] = {
                f"copied {name}" if name in BESIDE_A_ROW else name: value for name, value in columns.items()
            }
    return [by_place[row["place"]] | row | by_place[row["place"]] for row in rows]  # as `predict` has them


def in_terms_of(spec: TaskSpec, file: File, examples: Examples, copies: NearCopies | None) -> Examples:
    """Gives rows of that file the targets of the task's head, and marks their near copies."""
    aligned = spec.kind.aligned(examples, FileLabels(str(file.source), file.entry.notes.labels))
    return copies.marked(aligned) if copies else aligned


def weighted_for(spec: TaskSpec, train: Examples) -> Examples:
    return spec.kind.weighted(train) if len(train) and spec.config.class_weights else train


def name_of(function: Callable[..., Any]) -> str:
    """Of a user's function, as a run records it."""
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() else "custom"
