"""A problem as the peers see it, and its scores, which owe nothing to the scorer of wcacl-fast."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from statistics import fmean

import numpy as np
from sklearn.metrics import accuracy_score, f1_score
from sklearn.model_selection import KFold
from sklearn.preprocessing import MultiLabelBinarizer

Rows = list[tuple[str, ...]]  # one text each, or two, or the words to tag

_FOLDS = 5
_SCORED = {"classification": ["present_f1"], "multilabel": ["f1", "present_f1"], "tagging": ["f1"]}


@dataclass(frozen=True)
class Problem:
    """The rows to learn from, those to answer, and what a learner may use."""

    kind: str
    labels: Sequence
    train: Rows
    truths: list  # for each training row: a label, a list of labels or of tags, or a standardised number
    test: Rows
    encoder: str = ""
    seed: int = 0
    seconds: float = 0
    max_length: int = 256
    balances: bool = False  # whether its metric counts a rare class as much as a common one

    @staticmethod
    def read(folder: Path) -> tuple["Problem", list]:
        """Gives the test rows' labels apart, so that no learner can see them."""
        (train, truths), (test, expected) = (_rows(folder / f"{name}.jsonl") for name in ("train", "test"))
        if "tokens" in records(folder / "train.jsonl")[0]:
            kind = "tagging"
        else:
            kind = "multilabel" if isinstance(truths[0], list) else "classification"
        labels = sorted(set(truths if kind == "classification" else chain(*truths)))
        return Problem(kind, labels, train, truths, test, balances=kind == "classification"), expected

    @property
    def has_pairs(self) -> bool:
        return self.kind != "tagging" and len(self.train[0]) > 1

    @cached_property
    def targets(self) -> np.ndarray:
        """Values, flags [rows, labels], or the number of each row's or each word's label."""
        if self.kind == "regression":
            return np.array(self.truths, np.float32)
        if self.kind == "multilabel":
            return MultiLabelBinarizer(classes=self.labels).fit_transform(self.truths)
        numbers = {label: number for number, label in enumerate(self.labels)}
        truths = chain(*self.truths) if self.kind == "tagging" else self.truths
        return np.array([numbers[label] for label in truths])

    def answers(self, logits: np.ndarray) -> list:
        """Decodes the test rows' logits."""
        if self.kind == "multilabel":
            return [[self.labels[number] for number in np.flatnonzero(row > 0)] for row in logits]
        if self.kind == "tagging":
            ends = np.cumsum(list(map(len, self.test)))
            return [self._best_tags(row) for row in np.split(logits, ends[:-1])]
        return [self.labels[number] for number in logits.argmax(1)]

    def _best_tags(self, logits: np.ndarray) -> list[str]:
        """Finds the best sequence in which every `I-` continues an entity, by Viterbi's algorithm."""
        costs, sources = self._transitions, []
        totals = costs[-1] + logits[0]
        for word in logits[1:]:
            steps = totals[:, None] + costs[:-1]
            sources.append(steps.argmax(0))
            totals = steps.max(0) + word
        path = [totals.argmax()]
        for source in reversed(sources):
            path.append(source[path[-1]])
        return [self.labels[number] for number in reversed(path)]

    @cached_property
    def _transitions(self) -> np.ndarray:
        """[the tag before, the tag]. The last row is for a first word."""
        allowed = [
            [not tag.startswith("I-") or before[2:] == tag[2:] for tag in self.labels]
            for before in (*self.labels, "O")
        ]
        return np.where(allowed, 0, -np.inf)

    def folds(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the numbers of the training rows that are kept, and of those that are held out."""
        return KFold(_FOLDS, shuffle=True, random_state=self.seed).split(self.train)

    def divided(self, kept: Sequence[int], held: Sequence[int]) -> tuple["Problem", list]:
        """Makes a problem of the training rows alone, and gives the held ones' labels."""
        train, test = ([self.train[row] for row in rows] for rows in (kept, held))
        truths, expected = ([self.truths[row] for row in rows] for rows in (kept, held))
        return replace(self, train=train, truths=truths, test=test), expected


def records(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _rows(path: Path) -> tuple[Rows, list]:
    rows = records(path)
    if "tokens" in rows[0]:
        return [tuple(row["tokens"]) for row in rows], [row["tags"] for row in rows]
    return [(row["text"],) for row in rows], [row["label"] for row in rows]


def score(kind: str, truths: list, answers: list, metrics: Sequence[str] = ()) -> float:
    """Averages the named metrics, or else those by which contenders are compared.

    `macro_f1` is over the labels that are true or answered, and `present_f1` over those that are true.
    """
    if kind == "tagging":
        truths, answers = ([_entities(tags) for tags in side] for side in (truths, answers))
        right = sum(len(true & answered) for true, answered in zip(truths, answers, strict=True))
        formulas = {"f1": lambda: 2 * right / max(sum(map(len, truths + answers)), 1)}
    else:
        present = sorted(set(truths)) if kind == "classification" else None
        if kind == "multilabel":
            flags = MultiLabelBinarizer().fit(truths + answers)
            truths, answers = flags.transform(truths), flags.transform(answers)
            present = np.flatnonzero(truths.any(0))
        formulas = {
            "accuracy": lambda: accuracy_score(truths, answers),
            "f1": lambda: f1_score(truths, answers, average="micro"),
            "macro_f1": lambda: f1_score(truths, answers, average="macro"),
            "present_f1": lambda: f1_score(truths, answers, average="macro", labels=present),
        }
    return 100 * fmean(formulas[name]() for name in metrics or _SCORED[kind])


def _entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Gives each one's label, first word and end. An `I-` that continues nothing begins one."""
    found: list[tuple[str, int, int]] = []
    for place, tag in enumerate(tags):
        prefix, _, label = tag.partition("-")
        if prefix == "I" and found and found[-1][::2] == (label, place):
            found[-1] = (label, found[-1][1], place + 1)
        elif tag != "O":
            found.append((label, place, place + 1))
    return set(found)
