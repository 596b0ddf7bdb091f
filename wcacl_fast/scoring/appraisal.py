"""How far a score can be trusted, and whether it shows that anything was learnt."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import stdtrit

from wcacl_fast.data.examples import fixed_order
from wcacl_fast.data.identity import units_of
from wcacl_fast.scoring.baselines import baselines
from wcacl_fast.scoring.measuring import Outputs, is_scored_in_percent

APPRAISAL = ("interval", "baselines", "warnings", "chose_thresholds")  # keys that not every score has

_FOLDS = 20
_ROWS = 1000  # about so many of each split tell its spread
_PAIRED_ROWS = 20_000  # and that of a difference, which only the few rows that changed have
_SHUFFLES = 3
_ROWS_TO_JUDGE, _LEAST_RECALL, _CLASSES_NAMED = 10, 50, 3
_CORRELATIONS = {"matthews", "pearson", "spearman"}


def appraised(outputs: Outputs, known_baselines: Mapping[str, float] | None = None) -> dict[str, Any]:
    """Adds a 95% interval, the baselines' scores and any warnings to what is measured."""
    task, measured, outputs = outputs.task, outputs.measure(), outputs.cross_validated()
    others = baselines(task, outputs.splits) if known_baselines is None else known_baselines
    measured |= {"interval": interval(outputs, measured), "baselines": others}
    warnings = [f"task {task.name!r}: {text}" for text in _warnings(outputs, measured)]
    return measured | {"warnings": warnings + class_warnings(task.name, measured)}


def interval(outputs: Outputs, measured: Mapping[str, Any]) -> list[float]:
    """Gives the ends of the 95% interval of what was measured on these outputs."""
    reach = margin(outputs)
    low, high = measured["score"] - reach, measured["score"] + reach
    if is_scored_in_percent(outputs.task):
        low, high = max(low, -100 if _CORRELATIONS & measured["metrics"].keys() else 0), min(high, 100)
    return [low, high]


def without_appraisal(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out of a task's results what a new score does not replace, and would make wrong."""
    return {key: value for key, value in scores.items() if key not in APPRAISAL}


def class_warnings(task: str, measured: Mapping[str, Any]) -> list[str]:
    """Names the classes that a good score can hide: those hardly ever found, and those with too few rows."""
    classes, warnings = measured.get("classes", {}), []
    scarce = {label: each["examples"] for label, each in classes.items() if each["examples"] < _ROWS_TO_JUDGE}
    missed = {
        label: each["recall"]
        for label, each in classes.items()
        if label not in scarce and each["recall"] < _LEAST_RECALL
    }
    if missed:
        warnings.append(
            f"it misses most rows of {_lowest(missed, 'recall {:.0f}')}. Add rows of such a class, or set "
            "`class_weights`."
        )
    if scarce:
        warnings.append(
            f"too few rows are scored to judge {_lowest(scarce, '{} row(s)')}. That takes {_ROWS_TO_JUDGE} "
            "of a class: score more with `evaluate --data`."
        )
    return [f"task {task!r}: {text}" for text in warnings]


def _lowest(figures: Mapping[str, float], form: str) -> str:
    named = sorted(figures, key=figures.__getitem__)[:_CLASSES_NAMED]
    more = f" and {len(figures) - len(named):,} more" if len(figures) > len(named) else ""
    return ", ".join(f"{label!r} ({form.format(figures[label])})" for label in named) + more


def margin(outputs: Outputs, less: Outputs | None = None) -> float:
    """Gives half the interval of a score, or of that score `less` another model's on the same rows.

    The jackknife scores the rows without each fold in turn. Rows that belong together share a fold.
    """
    rows = _PAIRED_ROWS if less else _ROWS
    folds, in_sample, independent = {}, {}, 0
    for name, examples in outputs.splits.items():
        count = (units := units_of(examples)).max() + 1
        places = fixed_order(count)[units]
        in_sample[name] = places < max(rows * count // len(units), _FOLDS)
        folds[name], independent = places[in_sample[name]] % _FOLDS, independent + count
    if (count := min(of_rows.max() + 1 for of_rows in folds.values())) < 2:
        return 100.0

    def without_each_fold(sample: Outputs) -> np.ndarray:
        others = ({name: folds[name] % count != fold for name in folds} for fold in range(count))
        return np.array([sample.only(kept).measure()["score"] for kept in others])

    scores = without_each_fold(outputs.only(in_sample))
    scores -= without_each_fold(less.only(in_sample)) if less else 0
    sampled, total = sum(map(len, folds.values())), sum(map(len, in_sample.values()))
    error = np.sqrt((count - 1) * np.var(scores) * sampled / total)
    # Rows that are all right have no spread, yet n of them only show that under 3 in n would be wrong.
    least = 300 / independent * is_scored_in_percent(outputs.task)
    return float(max(stdtrit(count - 1, 0.975) * error, least))


def _warnings(outputs: Outputs, measured: Mapping[str, Any]) -> Iterator[str]:
    only = set(map(outputs.task.kind.only_answer, outputs.logits.values()))
    if len(only) == 1 and None not in only and measured["score"] < 100:
        yield f"the model answers {only.pop()!r} for every row. Train for longer, or set `class_weights`."
        return
    # Under F1, guessing scores more than a constant does.
    guessed = 0 if outputs.task.kind.per_token else fmean(_shuffled(outputs, n) for n in range(_SHUFFLES))
    if measured["interval"][0] <= (chance := max(measured["baselines"].get("constant", 0), guessed)):
        yield (
            f"its score of {measured['score']:.1f} on {measured['examples']:,} rows is not clearly above "
            f"chance, which is {chance:.1f}. Train for longer, check its labels, or score more rows."
        )


def _shuffled(outputs: Outputs, seed: int) -> float:
    """Scores the same answers, given to other rows."""
    moved = {name: logits[fixed_order(len(logits), seed)] for name, logits in outputs.logits.items()}
    return outputs._replace(logits=moved).measure()["score"]
