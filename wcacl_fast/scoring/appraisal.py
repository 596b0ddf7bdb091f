"""How far a score can be trusted, and whether it shows that anything was learnt."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import stdtrit

from wcacl_fast.data.examples import Examples, fixed_order
from wcacl_fast.data.identity import units_of
from wcacl_fast.scoring.baselines import baselines
from wcacl_fast.scoring.measuring import is_scored_in_percent, measure
from wcacl_fast.tasks.task import Task

APPRAISAL = ("interval", "baselines", "warnings")  # the keys that `appraised` adds

_FOLDS = 20
_ROWS = 1000  # about so many of each split tell its spread
_SHUFFLES = 3
_CORRELATIONS = {"matthews", "pearson", "spearman"}

Logits = Mapping[str, np.ndarray]
Splits = Mapping[str, Examples]


def appraised(task: Task, logits: Logits, splits: Splits) -> dict[str, Any]:
    """`Task.measure`, with a 95% interval, the baselines' scores and any warnings."""
    measured = measure(task, logits, splits)
    score, margin = measured["score"], _margin(task, logits, splits)
    low, high = score - margin, score + margin
    if is_scored_in_percent(task):
        low, high = max(low, -100 if _CORRELATIONS & measured["metrics"].keys() else 0), min(high, 100)
    measured |= {"interval": [low, high], "baselines": baselines(task, splits)}
    warnings = _warnings(task, logits, splits, measured)
    return measured | {"warnings": [f"task {task.name!r}: {warning}" for warning in warnings]}


def _margin(task: Task, logits: Logits, splits: Splits) -> float:
    """By the jackknife: the score without each fold in turn. Rows that belong together share a fold."""
    folds, independent, sampled, total = {}, 0, 0, 0
    for name, examples in splits.items():
        units = units_of(examples)
        places = fixed_order(units.max() + 1)[units]
        is_sampled = places < max(_ROWS * (units.max() + 1) // len(units), _FOLDS)
        folds[name] = np.where(is_sampled, places % _FOLDS, -1)
        independent, sampled, total = (
            independent + units.max() + 1,
            sampled + is_sampled.sum(),
            total + len(units),
        )
    if (count := min(own.max() + 1 for own in folds.values())) < 2:
        return 100.0
    samples = {name: take_rows(task, logits[name], splits[name], own >= 0) for name, own in folds.items()}
    scores = []
    for fold in range(count):
        rest = {
            name: take_rows(task, *samples[name], own[own >= 0] % count != fold)
            for name, own in folds.items()
        }
        scores.append(
            measure(task, *({name: own[part] for name, own in rest.items()} for part in (0, 1)))["score"]
        )
    error = np.sqrt((count - 1) * np.var(scores) * sampled / total)
    # Rows that are all right have no spread, yet n of them only show that under 3 in n would be wrong.
    return float(max(stdtrit(count - 1, 0.975) * error, 300 / independent * is_scored_in_percent(task)))


def take_rows(task: Task, logits: np.ndarray, examples: Examples, kept: np.ndarray) -> tuple[Any, Any]:
    """The logits and the examples of the rows that are `kept`, [rows] bool."""
    sequences = kept[examples.rows]
    outputs = np.repeat(sequences, examples.lengths) if task.kind.per_token else sequences
    return logits[outputs], examples.take_rows(np.flatnonzero(kept))


def _warnings(task: Task, logits: Logits, splits: Splits, measured: Mapping[str, Any]) -> Iterator[str]:
    only = {task.kind.only_answer(logits[name]) for name in splits}
    if len(only) == 1 and None not in only and measured["score"] < 100:
        yield f"the model answers {only.pop()!r} for every row. Train for longer, or set `class_weights`."
        return
    chance = max(measured["baselines"].get("constant", 0), _shuffled_score(task, logits, splits))
    if measured["interval"][0] <= chance:
        yield (
            f"its score of {measured['score']:.1f} on {measured['examples']:,} rows is not clearly above "
            f"chance, which is {chance:.1f}. Train for longer, check its labels, or score more rows."
        )


def _shuffled_score(task: Task, logits: Logits, splits: Splits) -> float:
    """Of the same answers, given to other rows. Under F1, guessing scores more than a constant does."""
    if task.kind.per_token:
        return 0.0
    return fmean(
        measure(task, {name: own[fixed_order(len(own), seed)] for name, own in logits.items()}, splits)[
            "score"
        ]
        for seed in range(_SHUFFLES)
    )
