"""Span question answering. Decoding comes in steps, so that a blend of models can supply the spans."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from wcacl_fast.batching.packing import Batch
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.data.records import lookup
from wcacl_fast.data.scripts import UNSPACED
from wcacl_fast.kinds.base import Kind, Verdicts
from wcacl_fast.kinds.calibration import Calibration
from wcacl_fast.kinds.thresholds import best_of, has_enough
from wcacl_fast.ops import best_spans

_MARGINS = np.linspace(-12, 12, 97)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Spans(NamedTuple):
    """[N] each: every window's best span, and the score of its first token, which stands for "no answer"."""

    first: Tensor
    last: Tensor
    score: Tensor
    null: Tensor


class _Choice(NamedTuple):
    """A question's best span."""

    window: int
    first: int
    last: int
    score: float
    null: float
    abstains: bool


class SpanQA(Kind):
    name = "qa"
    per_token = True
    targets = 2
    default_max_length = 384
    keys = ("overlap", "max_answer_length")
    known_metrics = default_metrics = ("exact_match", "f1")
    scored_metrics = ("f1",)
    stock_class = "AutoModelForQuestionAnswering"

    @property
    def own_head(self) -> str:
        return self.config.name if self.config.head == self.config.name else "qa"

    def new_head(self, known: Mapping[str, Head], labels: Sequence[str], train: Examples) -> Head:
        """It may abstain, and give answers as long, as any task that has trained it."""
        head = known.get(self.own_head) or Head(self.own_head, self.name, ("start", "end"), abstains=False)
        longest = int((train.targets[:, 1] - train.targets[:, 0]).max(initial=0)) + 1
        abstains = bool(train.extras["may_abstain"].any()) or head.abstains
        return replace(head, abstains=abstains, longest_answer=max(head.longest_answer, longest))

    def losses(self, logits: Tensor, targets: Tensor, batch: Batch) -> Tensor:
        """The mean of the start's and the end's cross-entropy, each over the tokens of its window."""
        scores, owners = logits[:, :2], batch.owners.long()
        zeros = scores.new_zeros(len(targets), 2)
        peaks = zeros.scatter_reduce(
            0, owners[:, None].expand(-1, 2), scores.detach(), "amax", include_self=False
        )
        shifted = scores - peaks.index_select(0, owners)
        sums = zeros.index_add(0, owners, shifted.exp())  # at least 1, unless the sequence is an empty filler
        answers = (batch.offsets[:-1, None] + targets[:, :2].long()).clamp(max=len(scores) - 1)
        return (sums.clamp(min=0.5).log() - shifted.gather(0, answers)).mean(dim=1)

    def prior_loss(self, examples: Examples, head: Head) -> float:
        return float(np.log(examples.lengths).mean())

    def predictions(self, logits: np.ndarray, examples: Examples, head: Head) -> list[dict[str, Any]]:
        return self.answers(self._spans(logits, examples, head), examples, head)

    def longest_answer(self, head: Head) -> int:
        return self.config.max_answer_length or head.longest_answer

    def _spans(self, logits: np.ndarray, examples: Examples, head: Head) -> Spans:
        start, end = pad_windows(logits, examples)
        found = best_spans(start, end, window_mask(examples), max_length=self.longest_answer(head))
        return Spans(*found, start[:, 0] + end[:, 0])

    def answers(self, spans: Spans, examples: Examples, head: Head) -> list[dict[str, Any]]:
        """ "No answer" is the empty text, from character 0 to 0."""
        results = []
        for choice in self._choices(spans, examples, head):
            start, end, context = 0, 0, lookup(examples, "context", choice.window)
            if not choice.abstains:
                characters = examples.token_extras["characters"][examples.offsets[choice.window] :]
                start, end = int(characters[choice.first, 0]), int(characters[choice.last, 1])
                start += len(context[start:end]) - len(
                    context[start:end].lstrip()
                )  # a token may hold a space
                end = start + len(context[start:end].rstrip())
            identifier, _ = lookup(examples, "question", choice.window)
            score = choice.null if choice.abstains else choice.score
            results.append(
                {
                    "id": identifier,
                    "prediction": context[start:end],
                    "start": start,
                    "end": end,
                    "score": score,
                }
            )
        return results

    def _choices(self, spans: Spans, examples: Examples, head: Head) -> Iterator[_Choice]:
        firsts, lasts = spans.first.tolist(), spans.last.tolist()
        scores, nulls = ((each / self.calibration.temperature).tolist() for each in (spans.score, spans.null))
        starts = examples.row_starts.tolist()
        for windows in map(range, starts, [*starts[1:], len(examples)]):
            best, null = max(windows, key=scores.__getitem__), min(nulls[window] for window in windows)
            may_abstain = examples.extras["may_abstain"][best] if head.abstains is None else head.abstains
            abstains = firsts[best] < 0 or (
                may_abstain and null - scores[best] > self.calibration.no_answer_threshold
            )
            yield _Choice(best, firsts[best], lasts[best], scores[best], null, bool(abstains))

    def truths(self, examples: Examples, head: Head) -> list[Any]:
        """The answers that count as right."""
        return [
            list(dict.fromkeys(lookup(examples, "question", window)[1])) for window in examples.row_starts
        ]

    def verdicts(self, logits: np.ndarray, examples: Examples, head: Head) -> Verdicts:
        predictions = self.predictions(logits, examples, head)
        right = np.array(question_scores(predictions, examples)["exact_match"]) > 0
        return Verdicts(
            [row["prediction"] for row in predictions], right, self.confidences(logits, examples, head)
        )

    def confidences(self, logits: np.ndarray, examples: Examples, head: Head) -> np.ndarray:
        """The probability of an answer's start times that of its end, in its window."""
        spans, masked, confidences = self._spans(logits, examples, head), self.masked(logits, head), []
        for choice in self._choices(spans, examples, head):
            own = softmax(masked[slice(*examples.offsets[choice.window : choice.window + 2])], axis=0)
            first, last = (0, 0) if choice.abstains else (choice.first, choice.last)
            confidences.append(own[first, 0] * own[last, 1])
        return np.array(confidences, dtype=float)

    def fitted(self, logits: np.ndarray, examples: Examples, head: Head) -> tuple[Calibration, list[str]]:
        """The threshold for "no answer" serves F1."""
        unanswerable = np.array([truth == [""] for truth in self.truths(examples, head)])
        if head.abstains is False or not (head.abstains or unanswerable.any()):
            return self.calibration, []
        if not has_enough(unanswerable):
            return self.calibration, ["no answer"]
        spans, answering = self._spans(logits, examples, head), replace(head, abstains=False)
        margins = np.array(
            [choice.null - choice.score for choice in self._choices(spans, examples, answering)]
        )
        answered = np.array(question_scores(self.answers(spans, examples, answering), examples)["f1"]) / 100
        merits = np.where(margins > _MARGINS[:, None], unanswerable, answered).mean(axis=1)
        return replace(self.calibration, no_answer_threshold=best_of(_MARGINS, merits, len(margins))), []

    def metrics(
        self, logits: np.ndarray, examples: Examples, head: Head, names: Sequence[str]
    ) -> dict[str, float]:
        scores = question_scores(self.predictions(logits, examples, head), examples)
        return {name: fmean(scores[name]) for name in names}


def window_mask(examples: Examples) -> Tensor:
    """[N, L] bool: the passage's tokens, where a span may begin or end. L is the longest window."""
    positions = np.arange(examples.lengths.max())
    start, end = examples.extras["context_start"][:, None], examples.extras["context_end"][:, None]
    return torch.from_numpy((start <= positions) & (positions < end))


def pad_windows(logits: np.ndarray, examples: Examples) -> tuple[Tensor, Tensor]:
    """Start and end logits [N, L] from [total tokens, 2]. The padding is 0, so that it blends harmlessly."""
    real = np.arange(examples.lengths.max()) < examples.lengths[:, None]
    start, end = np.zeros((2, *real.shape), dtype=np.float32)
    start[real], end[real] = logits[:, 0], logits[:, 1]
    return torch.from_numpy(start), torch.from_numpy(end)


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
    """As SQuAD's script parts them. Scripts without spaces go by character, as in CMRC's and MLQA's."""
    text = text.lower().translate(_NO_PUNCTUATION)
    if UNSPACED.search(text):
        unpunctuated = "".join(mark for mark in text if not unicodedata.category(mark).startswith("P"))
        text = UNSPACED.sub(r" \g<0> ", unpunctuated)
    return _ARTICLES.sub(" ", text).split()


def _f1(predicted: list[str], gold: list[str]) -> float:
    if not predicted and not gold:
        return 1.0
    return 2 * (Counter(predicted) & Counter(gold)).total() / (len(predicted) + len(gold))
