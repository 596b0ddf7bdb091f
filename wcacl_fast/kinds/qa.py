"""Span question answering."""

from __future__ import annotations

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.data.records import lookup
from wcacl_fast.data.scripts import UNSPACED
from wcacl_fast.kinds.base import Kind, Verdicts
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.logistic import softmax
from wcacl_fast.kinds.readers.qa import QAReader
from wcacl_fast.kinds.spans import Spans, best_spans
from wcacl_fast.kinds.thresholds import best_of, has_enough

if TYPE_CHECKING:
    from wcacl_fast.config import TaskConfig

_MARGINS = np.linspace(-12, 12, 97)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class _Choice(NamedTuple):
    """A question's best span."""

    window: int
    first: int
    last: int
    score: float
    null: float
    abstains: bool


class SpanQA(Kind):
    name = head_kind = "qa"
    reader = QAReader
    per_token = has_close_calls = True
    default_max_length = 384
    keys = ("overlap", "max_answer_length")
    known_metrics = default_metrics = ("exact_match", "f1")
    scored_metrics = ("f1",)
    stock_class = "AutoModelForQuestionAnswering"

    @classmethod
    def default_head(cls, config: TaskConfig) -> str:
        return config.name if config.head == config.name else "qa"

    @classmethod
    def new_head(
        cls, config: TaskConfig, known: Mapping[str, Head], labels: Sequence[str], train: Examples
    ) -> Head:
        """It may abstain, and give answers as long, as any task that has trained it."""
        name = cls.default_head(config)
        head = known.get(name) or Head(name, cls.name, ("start", "end"), abstains=False)
        longest = int((train.targets[:, 1] - train.targets[:, 0]).max(initial=0)) + 1
        abstains = bool(train.extras["may_abstain"].any()) or head.abstains
        return replace(head, abstains=abstains, longest_answer=max(head.longest_answer, longest))

    def prior_loss(self, examples: Examples) -> float:
        return float(np.log(examples.lengths).mean())

    def predictions(self, logits: np.ndarray, examples: Examples) -> list[dict[str, Any]]:
        return self._quoted(best_spans(logits, examples, self.longest_answer), examples)

    @property
    def longest_answer(self) -> int:
        return self.config.max_answer_length or self.head.longest_answer

    def _quoted(self, spans: Spans, examples: Examples) -> list[dict[str, Any]]:
        """Each question's best span as text. "No answer" is the empty text, from character 0 to 0."""
        results = []
        for choice in self._choices(spans, examples):
            text, start, score = "", 0, choice.null
            if not choice.abstains:
                characters = examples.token_extras["characters"][examples.offsets[choice.window] :]
                start, end = int(characters[choice.first, 0]), int(characters[choice.last, 1])
                text = lookup(examples, "context", choice.window)[start:end]  # a token may hold a space
                text, start, score = text.strip(), start + len(text) - len(text.lstrip()), choice.score
            id_, _ = lookup(examples, "question", choice.window)
            results.append(
                {"id": id_, "prediction": text, "start": start, "end": start + len(text), "score": score}
            )
        return results

    def _choices(self, spans: Spans, examples: Examples) -> Iterator[_Choice]:
        firsts, lasts = spans.first.tolist(), spans.last.tolist()
        scores, nulls = ((each / self.calibration.temperature).tolist() for each in (spans.score, spans.null))
        starts = examples.row_starts.tolist()
        allowed, margin = self.head.abstains, self.calibration.no_answer_threshold
        for windows in map(range, starts, [*starts[1:], len(examples)]):
            best, null = max(windows, key=scores.__getitem__), min(nulls[window] for window in windows)
            may_abstain = examples.extras["may_abstain"][best] if allowed is None else allowed
            abstains = firsts[best] < 0 or (may_abstain and null - scores[best] > margin)
            yield _Choice(best, firsts[best], lasts[best], scores[best], null, bool(abstains))

    def truths(self, examples: Examples) -> list[Any]:
        """The answers that count as right."""
        return [
            list(dict.fromkeys(lookup(examples, "question", window)[1])) for window in examples.row_starts
        ]

    def verdicts(self, logits: np.ndarray, examples: Examples) -> Verdicts:
        predictions = self.predictions(logits, examples)
        right = np.array(question_scores(predictions, examples)["exact_match"]) > 0
        return Verdicts([row["prediction"] for row in predictions], right, self.confidences(logits, examples))

    def confidences(self, logits: np.ndarray, examples: Examples) -> np.ndarray:
        """The probability of an answer's start times that of its end, in its window."""
        masked, confidences = self.masked(logits), []
        for choice in self._choices(best_spans(logits, examples, self.longest_answer), examples):
            chances = softmax(masked[slice(*examples.offsets[choice.window : choice.window + 2])], axis=0)
            first, last = (0, 0) if choice.abstains else (choice.first, choice.last)
            confidences.append(chances[first, 0] * chances[last, 1])
        return np.array(confidences, dtype=float)

    def close_calls(self, logits: np.ndarray, examples: Examples, margin: float) -> np.ndarray:
        spans, lowered = best_spans(logits, examples, self.longest_answer), logits.copy()
        for row, choice in enumerate(self._choices(spans, examples)):
            if choice.abstains:
                lowered[examples.offsets[:-1][examples.rows == row], 0] -= margin
            else:
                lowered[examples.offsets[choice.window] + [choice.first, choice.last], [0, 1]] -= margin
        both = zip(self._quoted(spans, examples), self.predictions(lowered, examples), strict=True)
        return np.array([(one["start"], one["end"]) != (other["start"], other["end"]) for one, other in both])

    def decided_by(self, other: Calibration, logits: np.ndarray, examples: Examples) -> np.ndarray:
        """A higher threshold is the same as a lower score for each window's first token."""
        higher_by, moved = other.no_answer_threshold - self.calibration.no_answer_threshold, logits.copy()
        moved[examples.offsets[:-1], 0] -= higher_by * self.calibration.temperature
        return moved

    def fitted(self, logits: np.ndarray, examples: Examples) -> tuple[Calibration, list[str]]:
        """The threshold for "no answer" serves F1."""
        unanswerable = np.array([truth == [""] for truth in self.truths(examples)])
        if self.head.abstains is False or not (self.head.abstains or unanswerable.any()):
            return self.calibration, []
        if not has_enough(unanswerable):
            return self.calibration, ["no answer"]
        spans = best_spans(logits, examples, self.longest_answer)
        answering = replace(self, head=replace(self.head, abstains=False))
        margins = np.array([choice.null - choice.score for choice in answering._choices(spans, examples)])
        answered = np.array(question_scores(answering._quoted(spans, examples), examples)["f1"]) / 100
        merits = np.where(margins > _MARGINS[:, None], unanswerable, answered).mean(axis=1)
        return replace(self.calibration, no_answer_threshold=best_of(_MARGINS, merits, len(margins))), []

    def metrics(self, logits: np.ndarray, examples: Examples, names: Sequence[str]) -> dict[str, float]:
        scores = question_scores(self.predictions(logits, examples), examples)
        return {name: fmean(scores[name]) for name in names}


def question_scores(predictions: Sequence[Mapping[str, Any]], examples: Examples) -> dict[str, list[float]]:
    """Each question's `exact_match` and `f1`, up to 100, against the gold answer that suits it best."""
    scores: dict[str, list[float]] = {"exact_match": [], "f1": []}
    for prediction, window in zip(predictions, examples.row_starts, strict=True):
        words = _words(prediction["prediction"])
        _, texts = lookup(examples, "question", window)
        golds = [gold for gold in map(_words, texts) if gold] or [[]]
        scores["exact_match"].append(100.0 * (words in golds))
        scores["f1"].append(100.0 * max(_f1(words, gold) for gold in golds))
    return scores


def _words(text: str) -> list[str]:
    """Parts a text as SQuAD's script does. Scripts without spaces go by character, as in CMRC and MLQA."""
    text = text.lower().translate(_NO_PUNCTUATION)
    if UNSPACED.search(text):
        unpunctuated = "".join(mark for mark in text if not unicodedata.category(mark).startswith("P"))
        text = UNSPACED.sub(r" \g<0> ", unpunctuated)
    return _ARTICLES.sub(" ", text).split()


def _f1(predicted: list[str], gold: list[str]) -> float:
    if not predicted and not gold:
        return 1.0
    return 2 * (Counter(predicted) & Counter(gold)).total() / (len(predicted) + len(gold))
