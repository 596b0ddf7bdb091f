"""A tag per word, as for named entities."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.batching.packing import Batch
from wcacl_fast.data.examples import CLASSIFIER, Examples, Head
from wcacl_fast.data.records import lookup
from wcacl_fast.kinds.base import FileLabels, Tallies
from wcacl_fast.kinds.classes import ClassKind, entropy, f1_scores

OUTSIDE = "O"

_PREFIXED = re.compile(r"([BIESLU])-(.+)|([BI])")


class _Tag(NamedTuple):
    prefix: str
    label: str


class Entity(NamedTuple):
    label: str
    start: int  # in words
    stop: int


class Tagging(ClassKind):
    name = "tagging"
    per_token = True
    keys = ("label_map", "class_weights", "overlap")
    known_metrics = ("f1", "macro_f1", "accuracy")
    default_metrics = ("f1",)
    stock_class = "AutoModelForTokenClassification"

    def new_head(self, known: Mapping[str, Head], labels: Sequence[str], train: Examples) -> Head:
        """It extends a hub model's tagger if they share an entity. A `B-` tag brings its `I-` along."""
        head = super().new_head(known, [*labels, *(f"I-{x[2:]}" for x in labels if x[:2] == "B-")], train)
        theirs = known.get(CLASSIFIER)
        if head.name in known or not theirs or theirs.kind != self.name:
            return head
        shared = set(head.labels).intersection(theirs.labels) - {OUTSIDE}
        return replace(head, labels=tuple(dict.fromkeys(theirs.labels + head.labels))) if shared else head

    def check(self, head: Head) -> None:
        super().check(head)
        if len(head.labels) < 2:
            raise self.refusal(f"every word has the tag {head.labels[0]!r}. Check that the tag comes last.")
        if all(map(str.isdigit, head.labels)) and list(self.config.metric or ()) != ["accuracy"]:
            raise self.refusal(
                "its tags are numbers, which do not say where an entity is. Name them in a `label_map`, such "
                'as { 0 = "O", 1 = "B-PER", 2 = "I-PER" }, or set `metric = "accuracy"`.'
            )

    def names(self, head: Head) -> dict[int, str]:
        """The task's own tags if they mark the same entities as the head's, and else the head's."""
        own = super().names(head)
        theirs = {number: head.labels[number] for number in own}
        pairs = [(_parsed(own[number]), _parsed(theirs[number])) for number in own]
        types = {(ours.label, other.label) for ours, other in pairs}
        one_to_one = all(len(set(side)) == len(types) for side in zip(*types, strict=True))
        return own if one_to_one and all(ours.prefix == other.prefix for ours, other in pairs) else theirs

    def aligned(self, examples: Examples, labels: FileLabels, head: Head) -> Examples:
        return _with_targets(examples, 0, self.renumbering(labels, head)[tags_of(examples)])

    def weighted(self, train: Examples, head: Head) -> Examples:
        return _with_targets(train, 1, self.row_weights(tags_of(train), head))

    def label_counts(self, examples: Examples, head: Head) -> dict[str, int]:
        return self.counted(tags_of(examples), head)

    def losses(self, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        """The mean cross-entropy of each window's words."""
        tags, weights = batch.token_targets.unbind(dim=1)
        losses = torch.nn.functional.cross_entropy(logits, tags.long(), reduction="none") * weights
        per_token = torch.stack([losses, (weights > 0).float()], dim=1)
        sums = logits.new_zeros(len(targets), 2).index_add(0, batch.owners.long(), per_token)
        return sums[:, 0] / sums[:, 1].clamp(min=1)

    def prior_loss(self, examples: Examples, head: Head) -> float:
        return entropy(tags_of(examples), examples.token_extras["targets"][first_tokens(examples), 1])

    def predictions(self, logits: np.ndarray, examples: Examples, head: Head) -> list[dict[str, Any]]:
        """An entity's score is the mean probability of its words' tags."""
        firsts, results = first_tokens(examples), []
        best = torch.tensor(self.masked(logits[firsts], head), dtype=torch.float64).softmax(dim=1).max(dim=1)
        names, words = self.names(head), examples.token_extras["words"][firsts]
        for window, row in zip(examples.row_starts, _rows(examples), strict=True):
            text, n_words = lookup(examples, "sentence", window)
            tags, scores = [names[tag] for tag in best.indices[row].tolist()], best.values[row]
            found = []
            for label, first, stop in entities(tags):
                start, end = int(words[row][first, 1]), int(words[row][stop - 1, 2])
                score = float(scores[first:stop].mean())
                found.append(
                    {"label": label, "text": text[start:end], "start": start, "end": end, "score": score}
                )
            result: dict[str, Any] = {"prediction": found}
            if n_words is not None:
                by_word = dict(zip(words[row][:, 0].tolist(), tags, strict=True))
                result["tags"] = [by_word.get(word, OUTSIDE) for word in range(n_words)]
            results.append(result)
        return results

    def metrics(
        self, logits: np.ndarray, examples: Examples, head: Head, names: Sequence[str]
    ) -> dict[str, float]:
        right = self._predicted(logits, examples, head) == tags_of(examples)
        values = f1_scores(self.tallies(logits, examples, head))
        values["accuracy"] = 100 * int(right.sum()) / max(len(right), 1)
        return {name: values[name] for name in names}

    def tallies(self, logits: np.ndarray, examples: Examples, head: Head) -> Tallies:
        """An entity is right if its label and both its ends are."""
        names, both = self.names(head), (self._predicted(logits, examples, head), tags_of(examples))
        tallies: Tallies = defaultdict(lambda: np.zeros(3, dtype=np.int64))
        for row in _rows(examples):
            predicted, gold = (set(entities([names[tag] for tag in tags[row].tolist()])) for tags in both)
            for column, found in enumerate((predicted & gold, predicted, gold)):
                for entity in found:
                    tallies[entity.label][column] += 1
        return dict(sorted(tallies.items()))

    def _predicted(self, logits: np.ndarray, examples: Examples, head: Head) -> np.ndarray:
        return self.masked(logits[first_tokens(examples)], head).argmax(axis=1)


def entities(tags: Sequence[str]) -> list[Entity]:
    """From BIO, IOB1, BIOES or BILOU tags. An `I-` that continues nothing starts an entity, as in CoNLL's
    scorer, and a tag without a prefix counts as `I-`."""
    found: list[Entity] = []
    unfinished = None
    for word, tag in enumerate(tags):
        prefix, label = _parsed(tag)
        if label == unfinished and prefix in "IEL":
            found[-1] = found[-1]._replace(stop=word + 1)
        elif tag != OUTSIDE:
            found.append(Entity(label, word, word + 1))
        unfinished = label if prefix in "BI" else None
    return found


def _parsed(tag: str) -> _Tag:
    if match := _PREFIXED.fullmatch(tag):
        return _Tag(match[1] or match[3], match[2] or "entity")
    return _Tag(OUTSIDE if tag == OUTSIDE else "I", tag)


def first_tokens(examples: Examples) -> np.ndarray:
    """[words] the token that stands for each word."""
    return np.flatnonzero(examples.token_extras["words"][:, 2])


def tags_of(examples: Examples) -> np.ndarray:
    return examples.token_extras["targets"][first_tokens(examples), 0].astype(np.int64)


def _rows(examples: Examples) -> Iterator[slice]:
    """Each row's part of the words."""
    starts = np.searchsorted(first_tokens(examples), examples.offsets[examples.row_starts]).tolist()
    return map(slice, starts, [*starts[1:], None])


def _with_targets(examples: Examples, column: int, values: np.ndarray) -> Examples:
    targets = examples.token_extras["targets"].copy()
    targets[first_tokens(examples), column] = values
    return replace(examples, token_extras={**examples.token_extras, "targets": targets})
