"""A task that is ready to train and to score."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, SupportsFloat

import numpy as np

from wcacl_fast.config import TaskConfig
from wcacl_fast.config.tasks import ERRORS
from wcacl_fast.data.columns import plain
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.data.sources import Source
from wcacl_fast.errors import InputError
from wcacl_fast.kinds import Kind
from wcacl_fast.kinds.base import Loss, Tallies
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.classes import class_scores
from wcacl_fast.tasks.readers import Reader, reader_of
from wcacl_fast.tasks.settings import kind_of

HEAVY_TRUNCATION = 0.1  # of the rows
HELD_OUT = "held-out"  # the name of a dev split that was taken from the training rows
_EXAMPLE_WITHIN = 50  # rows

Metric = Callable[[Sequence[Any], Sequence[Any]], float]  # the truths and the answers -> higher is better


@dataclass(frozen=True)
class Task:
    config: TaskConfig  # with its kind, max_length and dropout filled in, and any head that it borrows
    head: Head
    train: Examples
    dev: dict[str, Examples]  # "dev", HELD_OUT, or for MNLI "matched" and "mismatched"
    fingerprint: str  # of the tokenised content, wherever its files lie
    skipped: int = 0  # rows, over all files
    test: dict[str, Examples] = field(default_factory=dict)  # "test", if the task has such a file
    # If its dev rows come from its training file: their keys, or none if training rows may have the same.
    held_out: np.ndarray | None = None
    sources: Mapping[str, Source] = field(
        default_factory=dict
    )  # by the name of a split, to read its texts again
    doubts: Sequence[str] = ()  # of single rows
    calibration: Calibration = field(default_factory=Calibration)
    own_metric: Metric | None = None  # a user's, which is then the score
    own_loss: Loss | None = None

    @property
    def name(self) -> str:
        return self.config.name

    @cached_property
    def kind(self) -> Kind:
        return kind_of(self.config).calibrated(self.calibration)

    @property
    def reader(self) -> Reader:
        return reader_of(self.config)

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
            "dev": sum(examples.n_rows for examples in self.dev.values()),
            **({"test": self.test["test"].n_rows} if self.test else {}),
            "skipped": self.skipped,
            "labels": self.kind.label_counts(self.train, self.head),
            "mean_length": float(lengths.mean()),
            "max_length": int(lengths.max()),
            "truncated": self._n_truncated,
        }

    def warnings(self) -> list[str]:
        """What is allowed, but is probably a mistake in the data."""
        of_rows = [f"task {self.name!r}: {warning}" for warning in (*self._leaks(), *self._truncation())]
        return self.label_warnings() + of_rows

    def label_warnings(self) -> list[str]:
        """The warnings that cost no pass over the rows."""
        return [
            f"task {self.name!r}: {warning}"
            for warning in (*self.doubts, *self._lookalike_labels(), *self.kind.doubts(self.head))
        ]

    def measure(self, logits: Mapping[str, np.ndarray], examples: Mapping[str, Examples]) -> dict[str, Any]:
        """With several splits, each metric is their mean, and is also given split by split."""
        kind = self.kind
        logits = {split: kind.gist(logits[split], self.head) for split in examples}
        names = list(dict.fromkeys([*kind.usual_metrics, *kind.scored]))
        splits = {split: kind.metrics(logits[split], examples[split], self.head, names) for split in examples}
        if self.own_metric:
            names.append(name_of(self.own_metric))
            for split, values in splits.items():
                answers = kind.verdicts(logits[split], examples[split], self.head).answers
                value = self.own_metric(kind.truths(examples[split], self.head), answers)
                if not isinstance(value, SupportsFloat):
                    raise InputError(
                        f"task {self.name!r}: its metric returned {value!r:.60}. Return one number."
                    )
                values[names[-1]] = float(value)
        metrics = {name: fmean(values[name] for values in splits.values()) for name in names}
        if len(splits) > 1:
            metrics |= {f"{name}_{split}": values[name] for split, values in splits.items() for name in names}
        tallies: Tallies = defaultdict(lambda: np.zeros(3, dtype=np.int64))
        for split in examples:
            for label, tally in kind.tallies(logits[split], examples[split], self.head).items():
                tallies[label] += tally
        classes = {label: class_scores(tally) for label, tally in tallies.items()}
        return {
            "score": metrics[names[-1]] if self.own_metric else self._score(metrics),
            "metrics": metrics,
            "examples": sum(part.n_rows for part in examples.values()),
            **({"classes": classes} if classes else {}),
        }

    def example(self) -> dict[str, Any]:
        """The first training row that has any label, as it was understood."""
        opening = next(self.train.parts(_EXAMPLE_WITHIN))
        truths = self.kind.truths(opening, self.head)
        row = next((number for number, truth in enumerate(truths) if truth not in ([], [""])), 0)
        return self.reader.inputs(self.sources["train"], opening.take_rows(np.array([row])))[0] | {
            "truth": truths[row]
        }

    @property
    def is_scored_in_percent(self) -> bool:
        return not (self.own_metric or ERRORS.intersection(self.kind.scored))

    def _score(self, metrics: Mapping[str, float]) -> float:
        """Higher is always better, so an error counts as its negative."""
        return fmean(-metrics[name] if name in ERRORS else metrics[name] for name in self.kind.scored)

    @property
    def _splits(self) -> list[Examples]:
        return [self.train, *self.dev.values(), *self.test.values()]

    @property
    def _n_truncated(self) -> int:
        return sum(split.n_truncated for split in self._splits)

    def _lookalike_labels(self) -> Iterator[str]:
        spellings: dict[str, str] = {}
        for label in self.kind.label_counts(self.train, self.head):
            if (other := spellings.setdefault(_essence(label), label)) != label:
                yield (
                    f"{other!r} and {label!r} differ only in case, spaces or the like, yet are two classes. "
                    "Spell them alike, or merge them with `label_map`."
                )

    def _leaks(self) -> Iterator[str]:
        trained = set(_row_hashes(self.train))
        for split, examples in (self.dev | self.test).items():
            if leaked := sum(row in trained for row in _row_hashes(examples)):
                yield (
                    f"{leaked:,} of {examples.n_rows:,} {split} rows have the same tokens as a row of train, "
                    "which flatters the score. Remove them from one side."
                )

    def _truncation(self) -> Iterator[str]:
        rows = sum(split.n_rows for split in self._splits)
        if self._n_truncated > HEAVY_TRUNCATION * rows:
            yield (
                f"{self._n_truncated:,} of {rows:,} rows are truncated to fit {self.config.max_length} "
                "tokens. Raise `max_length` if their ends matter."
            )


def name_of(function: Callable[..., Any]) -> str:
    """Of a user's function, as a run records it."""
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() else "custom"


def _essence(label: str) -> str:
    """Without case, spacing, the ways to encode a letter, a full stop, or the ".0" that pandas adds."""
    return plain(unicodedata.normalize("NFKC", label)).removesuffix(".0").rstrip(".")


def _row_hashes(examples: Examples) -> Iterator[int]:
    starts = examples.offsets[examples.row_starts].tolist()
    return (hash(examples.tokens[row].tobytes()) for row in map(slice, starts, [*starts[1:], None]))
