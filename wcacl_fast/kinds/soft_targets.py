"""From a teacher's logits to the targets that train a student, whose tokeniser may be another.

Such rows carry the extra `soft`: probabilities in the shape of the head's logits. Their usual targets stay
valid, for whatever reads only those.
"""

from dataclasses import replace

import numpy as np

from wcacl_fast.data.examples import SOFT, Examples
from wcacl_fast.data.identity import Identities, find, keys_of
from wcacl_fast.data.records import lookup
from wcacl_fast.kinds.base import Kind
from wcacl_fast.kinds.logistic import sigmoid, softmax
from wcacl_fast.kinds.readers.multilabel import paired
from wcacl_fast.kinds.readers.tagging import first_tokens, tags_of

_GOLD = 0.5  # a label's share of the target, where a row has one


def row_keys(examples: Examples) -> np.ndarray:
    """[rows], equal for one row under any tokeniser. They last for one process."""
    keys = keys_of(examples) + Identities.of(examples).first  # so that a pair has an order
    if names := [name for name in ("sentence", "context", "question") if name in examples.extras]:
        texts = (str([lookup(examples, name, start) for name in names]) for start in examples.row_starts)
        keys += np.fromiter(map(hash, texts), np.int64).view(np.uint64)
    return keys


def taught(kind: Kind, ours: Examples, theirs: Examples, logits: np.ndarray, labelled: bool) -> Examples:
    """Gives our rows the teacher's `logits` for `theirs`, which are the same rows as it reads them."""
    keys, first_rows = np.unique(row_keys(theirs), return_index=True)
    places, known = find(row_keys(ours), keys)
    rows, gold = np.where(known, first_rows[places], -1), _GOLD * labelled
    if kind.head_kind == "qa":
        return _with_spans(ours, theirs, rows, logits, gold)
    assert known.all()  # only a question can be of no use under one tokeniser
    if kind.head_kind == "tagging":
        return _with_tags(ours, theirs, rows, logits, gold)
    logits, truth = logits[rows], kind.ideal_logits(ours)
    assert truth is not None
    if kind.head_kind == "regression":
        return replace(ours, targets=gold * truth + (1 - gold) * logits)
    if kind.head_kind == "multilabel":
        owners, classes = np.nonzero(logits > 0)
        soft, hard = sigmoid(logits).clip(min=1e-9), paired(owners, classes, len(logits))
    else:
        soft, hard = softmax(logits, axis=1), logits.argmax(1)[:, None].astype(np.float32)
    soft = (gold * (truth > 0) + (1 - gold) * soft).astype(np.float32)
    return replace(ours, targets=ours.targets if labelled else hard, extras={**ours.extras, SOFT: soft})


def _with_tags(
    ours: Examples, theirs: Examples, rows: np.ndarray, logits: np.ndarray, gold: float
) -> Examples:
    """A word learns from the teacher's word that starts at the same character, if there is one."""

    def starts(examples: Examples, numbers: np.ndarray) -> np.ndarray:
        of_tokens = np.repeat(numbers[examples.rows], examples.lengths) * 2**32
        return (of_tokens + examples.token_extras["words"][:, 1])[first_tokens(examples)]

    places, known = find(starts(ours, rows), starts(theirs, np.arange(theirs.n_rows)))
    words, soft = first_tokens(ours), np.zeros((len(ours.tokens), logits.shape[1]), np.float32)
    soft[words[known]] = (1 - gold) * softmax(logits[first_tokens(theirs)[places[known]]], axis=1)
    soft[words, tags_of(ours)] += np.where(known, gold, float(gold > 0))
    hard = np.column_stack([soft.argmax(1), soft.any(1)]).astype(np.float32)
    return replace(ours, token_extras={**ours.token_extras, SOFT: soft} | ({} if gold else {"targets": hard}))


def _with_spans(
    ours: Examples, theirs: Examples, rows: np.ndarray, logits: np.ndarray, gold: float
) -> Examples:
    """A token gets the chance that the answer starts or ends in its characters. The rest is "no answer"."""
    soft, windows = np.zeros((len(ours.tokens), 2), np.float32), np.r_[theirs.row_starts, len(theirs)]
    for window, row in enumerate(rows[ours.rows]):
        if row < 0:
            continue
        passage, first = _passage(ours, window), ours.offsets[window]
        for other in range(windows[row], windows[row + 1]):  # where they overlap, the surer one counts
            of_theirs = _passage(theirs, other)
            chances = softmax(logits[np.r_[theirs.offsets[other], of_theirs]], axis=0)[1:]
            moved = _moved(
                chances,
                theirs.token_extras["characters"][of_theirs],
                ours.token_extras["characters"][passage],
            )
            soft[passage] = np.maximum(soft[passage], moved)
        total = soft[passage].sum(0)
        soft[first] = np.maximum(1 - total, 0)
        soft[first : ours.offsets[window + 1]] *= (1 - gold) / np.maximum(total, 1)
        soft[first + ours.targets[window].astype(np.int64), [0, 1]] += gold
    return replace(ours, token_extras={**ours.token_extras, SOFT: soft})


def _passage(examples: Examples, window: int) -> np.ndarray:
    start, end = (examples.extras[name][window] for name in ("context_start", "context_end"))
    return examples.offsets[window] + np.arange(start, end)


def _moved(chances: np.ndarray, theirs: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Takes [tokens, 2] chances of a start and an end to other tokens, given both sides' characters."""
    moved = np.zeros((len(ours), 2))
    if len(ours):
        inside = (theirs[:, 1] > ours[0, 0]) & (theirs[:, 0] < ours[-1, 1])
        starts = np.searchsorted(ours[:, 1], theirs[inside, 0], side="right")
        ends = np.searchsorted(ours[:, 0], theirs[inside, 1]) - 1
        for side, tokens in enumerate((starts, ends)):
            moved[:, side] = np.bincount(tokens, chances[inside, side], len(ours))
    return moved
