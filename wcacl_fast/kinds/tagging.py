"""A tag per word, as for named entities."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from wcacl_fast.data.examples import CLASSIFIER, Examples, Head
from wcacl_fast.data.records import lookup
from wcacl_fast.data.schemes import OUTSIDE, Entity, Scheme, scheme_of
from wcacl_fast.kinds.base import FileLabels, Rated, Tallies, Verdicts
from wcacl_fast.kinds.classes import ClassKind, as_one_array, entropy, f1_scores, is_gist
from wcacl_fast.kinds.logistic import softmax
from wcacl_fast.kinds.paths import DEMANDS, Paths
from wcacl_fast.kinds.readers.tagging import TaggingReader, first_tokens, tags_of

if TYPE_CHECKING:
    from wcacl_fast.config import TaskConfig

_SLIPS = 0.02  # of the entities: so many may break a scheme that the others follow
_MOST_SLIPS = 0.25  # and one that the user has set


class _Sentence(NamedTuple):
    text: str
    n_words: int | None  # that were given, or None for plain text
    part: slice  # of all words
    words: list[list[int]]  # each one's number, and its characters' start and end
    tags: list[str]
    entities: list[Entity]

    def described(self, entity: Entity) -> dict[str, Any]:
        start, end = self.words[entity.start][1], self.words[entity.stop - 1][2]
        return {"label": entity.label, "text": self.text[start:end], "start": start, "end": end}


class Tagging(ClassKind):
    name = head_kind = "tagging"
    reader = TaggingReader
    per_token = has_close_calls = True
    keys = ("label_map", "class_weights", "overlap", "scheme", "layer", "group")
    known_metrics = ("f1", "macro_f1", "accuracy")
    default_metrics = ("f1",)
    stock_class = "AutoModelForTokenClassification"

    @classmethod
    def new_head(
        cls, config: TaskConfig, known: Mapping[str, Head], labels: Sequence[str], train: Examples
    ) -> Head:
        """It extends a hub model's tagger if they share an entity. A `B-` tag brings its `I-` along."""
        insides = [f"I-{tag[2:]}" for tag in labels if tag[:2] == "B-"]
        head, tagger = super().new_head(config, known, [*labels, *insides], train), known.get(CLASSIFIER)
        if head.name in known or not tagger or tagger.kind != cls.name:
            return head
        shared = set(head.labels).intersection(tagger.labels) - {OUTSIDE}
        return replace(head, labels=tuple(dict.fromkeys(tagger.labels + head.labels))) if shared else head

    def check(self) -> None:
        super().check()
        if self.head.width < 2:
            raise self.refusal(
                f"every word has the tag {self.head.labels[0]!r}. Name the column of tags as `label`."
            )
        if all(map(str.isdigit, self.head.labels)) and list(self.config.metric or ()) != ["accuracy"]:
            raise self.refusal(
                "its tags are numbers, which do not say where an entity is. Name them in a `label_map`, such "
                'as { 0 = "O", 1 = "B-PER", 2 = "I-PER" }, or set `metric = "accuracy"`.'
            )

    @cached_property
    def names(self) -> dict[int, str]:
        """The task's own tags if they mark the same entities as the head's, and else the head's."""
        of_task = super().names
        of_head = {number: self.head.labels[number] for number in of_task}
        sides = tuple(of_task.values()), tuple(of_head.values())
        pairs = list(zip(*([scheme_of(tags).tags[tag] for tag in tags] for tags in sides), strict=True))
        types = {(ours.label, other.label) for ours, other in pairs}
        one_to_one = all(len(set(side)) == len(types) for side in zip(*types, strict=True))
        return of_task if one_to_one and all(ours.role == other.role for ours, other in pairs) else of_head

    @cached_property
    def scheme(self) -> Scheme:
        return scheme_of(tuple(self.names.values()))

    @cached_property
    def paths(self) -> Paths | None:
        """Says which sequences an answer may have, of the tags in `names`. None allows all."""
        return self._paths_under(self.config.scheme) if self.config.scheme in DEMANDS else None

    def _paths_under(self, scheme: str) -> Paths:
        return Paths([self.scheme.tags[name] for name in self.names.values()], scheme)

    def scheme_followed_by(self, examples: Examples) -> str | None:
        """Finds the strictest scheme that these labels keep to. Without a `B-` they tell of none."""
        followed = (name for name in DEMANDS if self._keeps_to(name, examples, _SLIPS))
        tags = (self.scheme.tags[self.names[tag]] for tag in np.unique(tags_of(examples)).tolist())
        return next(followed, None) if any(tag.role == "B" for tag in tags) else None

    def require_scheme_of(self, train: Examples) -> None:
        if self.config.scheme in DEMANDS and not self._keeps_to(self.config.scheme, train, _MOST_SLIPS):
            raise self.refusal(
                f"`scheme` is {self.config.scheme!r}, which forbids much of what the training tags do, so "
                f"those answers could never be given. Set it to {self.scheme_followed_by(train) or 'none'!r}."
            )

    def _keeps_to(self, scheme: str, examples: Examples, slips: float) -> bool:
        tags = np.searchsorted(self.used_outputs, tags_of(examples))
        roles = np.array([self.scheme.tags[name].role for name in self.names.values()])[tags]
        broken = self._paths_under(scheme).broken(tags, _row_starts(examples))
        return bool(broken.sum() <= slips * np.isin(roles, ["B", "S"]).sum())

    def doubts(self) -> Iterator[str]:
        if misfits := self.scheme.misfits:
            yield (
                f"the tags {misfits[:10]} do not fit the scheme of the others, so each counts as a type of "
                "entity of its own. Correct them, or map them in `label_map`."
            )

    def aligned(self, examples: Examples, labels: FileLabels) -> Examples:
        return _with_targets(examples, 0, self.renumbering(labels)[tags_of(examples)])

    def weighted(self, train: Examples) -> Examples:
        return _with_targets(train, 1, self.row_weights(tags_of(train)))

    def prior_loss(self, examples: Examples) -> float:
        return entropy(tags_of(examples), examples.token_extras["targets"][first_tokens(examples), 1])

    def gist(self, logits: np.ndarray) -> np.ndarray:
        """Under a scheme, nothing can be left out before it is known which words are neighbours."""
        return logits if self.paths else super().gist(logits)

    def gist_of_rows(self, logits: np.ndarray, examples: Examples) -> np.ndarray:
        if is_gist(logits) or not self.paths:
            return self.gist(logits)
        of_words = as_one_array(self._of_words(logits, examples))
        gist = np.zeros(len(logits), of_words.dtype)
        gist[first_tokens(examples)] = of_words
        return gist

    def condensed(self, masked: np.ndarray) -> dict[str, np.ndarray]:
        probabilities = softmax(masked, axis=1)
        return {
            "best": probabilities.argmax(axis=1).astype(np.int32),
            "confidence": probabilities.max(axis=1),
        }

    def predictions(self, logits: np.ndarray, examples: Examples) -> list[dict[str, Any]]:
        """An entity's score is the mean probability of its words' tags."""
        gist, outside, results = self._of_words(logits, examples), self.scheme.outside, []
        for row in self._sentences(gist["best"], examples):
            scores = gist["confidence"][row.part].tolist()
            found = [
                row.described(one) | {"score": fmean(scores[one.start : one.stop])} for one in row.entities
            ]
            result: dict[str, Any] = {"prediction": found}
            if row.n_words is not None:
                by_word = {word[0]: tag for word, tag in zip(row.words, row.tags, strict=True)}
                result["tags"] = [by_word.get(word, outside) for word in range(row.n_words)]
            results.append(result)
        return results

    def rated_predictions(self, logits: np.ndarray, examples: Examples) -> Rated:
        return super().rated_predictions(self.gist_of_rows(logits, examples), examples)

    def truths(self, examples: Examples) -> list[Any]:
        return self._entities(tags_of(examples), examples)

    def verdicts(self, logits: np.ndarray, examples: Examples) -> Verdicts:
        answers = self._entities(self._of_words(logits, examples)["best"], examples)
        right = [answer == truth for answer, truth in zip(answers, self.truths(examples), strict=True)]
        return Verdicts(answers, np.array(right), self.confidences(logits, examples))

    def confidences(self, logits: np.ndarray, examples: Examples) -> np.ndarray:
        """A row is right if the tags of all its words are."""
        of_words = self._of_words(logits, examples)["confidence"]
        return np.array([of_words[row].prod() for row in _rows(examples)])

    def close_calls(self, logits: np.ndarray, examples: Examples, margin: float) -> np.ndarray:
        words, starts = logits[first_tokens(examples)], _row_starts(examples)
        best = self._best_tags(words, starts)
        words[np.arange(len(words)), best] -= margin
        changes_before = (self._best_tags(words, starts) != best).nonzero()[0].searchsorted(starts)
        return changes_before[1:] > changes_before[:-1]

    def _best_tags(self, words: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Takes [words, the head's labels] logits, and gives the outputs that any scheme allows."""
        scores = self.used(words)
        return self.used_outputs[self.paths.best(scores, starts) if self.paths else scores.argmax(axis=1)]

    def _entities(self, numbers: np.ndarray, examples: Examples) -> list[Any]:
        return [list(map(row.described, row.entities)) for row in self._sentences(numbers, examples)]

    def _sentences(self, numbers: np.ndarray, examples: Examples) -> Iterator[_Sentence]:
        """`numbers` has a tag for each word."""
        names, scheme = self.names, self.scheme
        words = examples.token_extras["words"][first_tokens(examples)]
        for window, part in zip(examples.row_starts, _rows(examples), strict=True):
            tags = [names[tag] for tag in numbers[part].tolist()]
            text, n_words = lookup(examples, "sentence", window)
            yield _Sentence(text, n_words, part, words[part].tolist(), tags, scheme.entities(tags))

    def metrics(self, logits: np.ndarray, examples: Examples, names: Sequence[str]) -> dict[str, float]:
        right = self._of_words(logits, examples)["best"] == tags_of(examples)
        values = f1_scores(self.tallies(logits, examples))
        values["accuracy"] = 100 * int(right.sum()) / max(len(right), 1)
        return {name: values[name] for name in names}

    def tallies(self, logits: np.ndarray, examples: Examples) -> Tallies:
        """An entity is right if its label and both its ends are."""
        names, scheme = self.names, self.scheme
        both = self._of_words(logits, examples)["best"], tags_of(examples)
        tallies: Tallies = defaultdict(lambda: np.zeros(3, dtype=np.int64))
        for row in _rows(examples):
            predicted, gold = (set(scheme.entities([names[n] for n in tags[row].tolist()])) for tags in both)
            for column, found in enumerate((predicted & gold, predicted, gold)):
                for entity in found:
                    tallies[entity.label][column] += 1
        return dict(sorted(tallies.items()))

    def _of_words(self, logits: np.ndarray, examples: Examples) -> dict[str, np.ndarray]:
        """A word's confidence is the probability of the tag that it gets, so it is low where it gave way."""
        words = logits[first_tokens(examples)]
        if is_gist(words):
            return {"best": words["best"], "confidence": words["confidence"]}
        best, probabilities = self._best_tags(words, _row_starts(examples)), softmax(self.masked(words), 1)
        return {"best": best.astype(np.int32), "confidence": probabilities[np.arange(len(best)), best]}


def _row_starts(examples: Examples) -> np.ndarray:
    """[rows + 1] where each row begins among the words."""
    return first_tokens(examples).searchsorted(examples.row_offsets)


def _rows(examples: Examples) -> Iterator[slice]:
    """Each row's part of the words."""
    starts = _row_starts(examples).tolist()
    return map(slice, starts, starts[1:])


def _with_targets(examples: Examples, column: int, values: np.ndarray) -> Examples:
    targets = examples.token_extras["targets"].copy()
    targets[first_tokens(examples), column] = values
    return replace(examples, token_extras={**examples.token_extras, "targets": targets})
