"""A tag per word, as for named entities."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.batching.packing import Batch
from wcacl_fast.data.examples import CLASSIFIER, Examples, Head
from wcacl_fast.data.records import lookup
from wcacl_fast.data.schemes import OUTSIDE, Entity, Scheme, scheme_of
from wcacl_fast.kinds.base import FileLabels, Loss, Tallies, Verdicts
from wcacl_fast.kinds.classes import ClassKind, as_gist, entropy, f1_scores, is_gist


class _Sentence(NamedTuple):
    text: str
    n_words: int | None  # that were given, or None for plain text
    part: slice  # of all words
    words: np.ndarray  # [words, 3]: each one's number, and its characters' start and end
    tags: list[str]
    entities: list[Entity]

    def described(self, entity: Entity) -> dict[str, Any]:
        start, end = int(self.words[entity.start, 1]), int(self.words[entity.stop - 1, 2])
        return {"label": entity.label, "text": self.text[start:end], "start": start, "end": end}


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
            raise self.refusal(
                f"every word has the tag {head.labels[0]!r}. Name the column of tags as `label`."
            )
        if all(map(str.isdigit, head.labels)) and list(self.config.metric or ()) != ["accuracy"]:
            raise self.refusal(
                "its tags are numbers, which do not say where an entity is. Name them in a `label_map`, such "
                'as { 0 = "O", 1 = "B-PER", 2 = "I-PER" }, or set `metric = "accuracy"`.'
            )

    def names(self, head: Head) -> dict[int, str]:
        """The task's own tags if they mark the same entities as the head's, and else the head's."""
        own = super().names(head)
        theirs = {number: head.labels[number] for number in own}
        parsed = (
            map(scheme_of(tuple(side.values())).tags.__getitem__, side.values()) for side in (own, theirs)
        )
        pairs = list(zip(*parsed, strict=True))
        types = {(ours.label, other.label) for ours, other in pairs}
        one_to_one = all(len(set(side)) == len(types) for side in zip(*types, strict=True))
        return own if one_to_one and all(ours.role == other.role for ours, other in pairs) else theirs

    def scheme(self, head: Head) -> Scheme:
        return scheme_of(tuple(self.names(head).values()))

    def doubts(self, head: Head) -> Iterator[str]:
        if misfits := self.scheme(head).misfits:
            yield (
                f"the tags {misfits[:10]} do not fit the scheme of the others, so each counts as a type of "
                "entity of its own. Correct them, or map them in `label_map`."
            )

    def aligned(self, examples: Examples, labels: FileLabels, head: Head) -> Examples:
        return _with_targets(examples, 0, self.renumbering(labels, head)[tags_of(examples)])

    def weighted(self, train: Examples, head: Head) -> Examples:
        return _with_targets(train, 1, self.row_weights(tags_of(train), head))

    def label_counts(self, examples: Examples, head: Head) -> dict[str, int]:
        return self.counted(tags_of(examples), head)

    def losses(self, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        return self.losses_by(
            partial(torch.nn.functional.cross_entropy, reduction="none"), logits, targets, batch
        )

    def losses_by(self, loss: Loss, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        """The mean over each window's words. Those of other heads may have tags that this one lacks."""
        tags, weights = batch.token_targets.unbind(dim=1)
        losses = loss(logits, tags.long().clamp(max=logits.shape[1] - 1)) * weights
        per_token = torch.stack([losses, (weights > 0).float()], dim=1)
        sums = logits.new_zeros(len(targets), 2).index_add(0, batch.owners.long(), per_token)
        return sums[:, 0] / sums[:, 1].clamp(min=1)

    def prior_loss(self, examples: Examples, head: Head) -> float:
        return entropy(tags_of(examples), examples.token_extras["targets"][first_tokens(examples), 1])

    def gist(self, logits: np.ndarray, head: Head) -> np.ndarray:
        if is_gist(logits):
            return logits
        best = torch.tensor(self.masked(logits, head), dtype=torch.float64).softmax(dim=1).max(dim=1)
        return as_gist(best=best.indices.numpy().astype(np.int32), confidence=best.values.numpy())

    def predictions(self, logits: np.ndarray, examples: Examples, head: Head) -> list[dict[str, Any]]:
        """An entity's score is the mean probability of its words' tags."""
        gist, outside, results = (
            self.gist(logits[first_tokens(examples)], head),
            self.scheme(head).outside,
            [],
        )
        for row in self._sentences(gist["best"], examples, head):
            scores = gist["confidence"][row.part]
            found = [
                row.described(one) | {"score": float(scores[one.start : one.stop].mean())}
                for one in row.entities
            ]
            result: dict[str, Any] = {"prediction": found}
            if row.n_words is not None:
                by_word = dict(zip(row.words[:, 0].tolist(), row.tags, strict=True))
                result["tags"] = [by_word.get(word, outside) for word in range(row.n_words)]
            results.append(result)
        return results

    def truths(self, examples: Examples, head: Head) -> list[Any]:
        return self._entities(tags_of(examples), examples, head)

    def verdicts(self, logits: np.ndarray, examples: Examples, head: Head) -> Verdicts:
        gist = self.gist(logits[first_tokens(examples)], head)
        answers = self._entities(gist["best"], examples, head)
        right = [answer == truth for answer, truth in zip(answers, self.truths(examples, head), strict=True)]
        return Verdicts(answers, np.array(right), self.confidences(logits, examples, head))

    def confidences(self, logits: np.ndarray, examples: Examples, head: Head) -> np.ndarray:
        """That all words' tags are right."""
        of_words = self.gist(logits[first_tokens(examples)], head)["confidence"]
        return np.array([of_words[row].prod() for row in _rows(examples)])

    def _entities(self, numbers: np.ndarray, examples: Examples, head: Head) -> list[Any]:
        return [list(map(row.described, row.entities)) for row in self._sentences(numbers, examples, head)]

    def _sentences(self, numbers: np.ndarray, examples: Examples, head: Head) -> Iterator[_Sentence]:
        """`numbers` has a tag for each word."""
        names, scheme = self.names(head), self.scheme(head)
        words = examples.token_extras["words"][first_tokens(examples)]
        for window, part in zip(examples.row_starts, _rows(examples), strict=True):
            tags = [names[tag] for tag in numbers[part].tolist()]
            text, n_words = lookup(examples, "sentence", window)
            yield _Sentence(text, n_words, part, words[part], tags, scheme.entities(tags))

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
        scheme = self.scheme(head)
        tallies: Tallies = defaultdict(lambda: np.zeros(3, dtype=np.int64))
        for row in _rows(examples):
            predicted, gold = (
                set(scheme.entities([names[tag] for tag in tags[row].tolist()])) for tags in both
            )
            for column, found in enumerate((predicted & gold, predicted, gold)):
                for entity in found:
                    tallies[entity.label][column] += 1
        return dict(sorted(tallies.items()))

    def _predicted(self, logits: np.ndarray, examples: Examples, head: Head) -> np.ndarray:
        return self.gist(logits[first_tokens(examples)], head)["best"]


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
