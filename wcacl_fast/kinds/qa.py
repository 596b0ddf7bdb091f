"""Span question answering. Decoding comes in steps, so that a blend of models can supply the spans."""

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wcacl_fast.batching.packing import Batch
from wcacl_fast.data.examples import Examples, Head
from wcacl_fast.data.records import lookup
from wcacl_fast.kinds.base import Kind
from wcacl_fast.ops import best_spans

LONGEST_ANSWER = 30  # tokens

_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class SpanQA(Kind):
    name = "qa"
    per_token = True
    targets = 2
    default_max_length = 384
    keys = ("overlap",)
    known_metrics = default_metrics = ("exact_match", "f1")
    scored_metrics = ("f1",)
    stock_class = "AutoModelForQuestionAnswering"

    @property
    def own_head(self) -> str:
        return "qa"

    def new_head(self, known: Mapping[str, Head], labels: Sequence[str], train: Examples) -> Head:
        return Head(self.own_head, self.name, ("start", "end"))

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
        start, end = pad_windows(logits, examples)
        first, last, score = best_spans(start, end, window_mask(examples), max_length=LONGEST_ANSWER)
        return answers(first, last, score, start[:, 0] + end[:, 0], examples)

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


def answers(
    first: Tensor, last: Tensor, score: Tensor, null_score: Tensor, examples: Examples
) -> list[dict[str, Any]]:
    """An answer per question, from each window's best span and the score of its first token, all [N].

    "No answer" is the empty text, from character 0 to 0.
    """
    firsts, lasts, scores, null_scores = (values.tolist() for values in (first, last, score, null_score))
    starts, results = examples.row_starts.tolist(), []
    for windows in map(range, starts, [*starts[1:], len(examples)]):
        best = max(windows, key=scores.__getitem__)
        null = min(null_scores[window] for window in windows)
        if firsts[best] < 0 or (examples.extras["may_abstain"][best] and null > scores[best]):
            start, end, value = 0, 0, null
        else:
            characters = examples.token_extras["characters"][examples.offsets[best] :]
            start, end, value = (
                int(characters[firsts[best], 0]),
                int(characters[lasts[best], 1]),
                scores[best],
            )
        text = lookup(examples, "context", best)[start:end]
        identifier, _ = lookup(examples, "question", best)
        results.append({"id": identifier, "prediction": text, "start": start, "end": end, "score": value})
    return results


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
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(predicted: list[str], gold: list[str]) -> float:
    if not predicted and not gold:
        return 1.0
    return 2 * (Counter(predicted) & Counter(gold)).total() / (len(predicted) + len(gold))
