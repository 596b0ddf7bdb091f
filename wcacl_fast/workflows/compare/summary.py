"""Means and spreads over seeds, and which differences they can carry."""

import warnings
from collections.abc import Mapping, Sequence
from math import comb, isnan
from statistics import fmean
from typing import Any

from wcacl_fast.workflows.compare.variants import Outcome
from wcacl_fast.workflows.parts import mean_and_std

_SIGNIFICANCE = 0.05


def summarise(outcomes: Mapping[str, Sequence[Outcome]]) -> dict[str, Any]:
    rows = {name: _over_seeds(seeds) for name, seeds in outcomes.items()}
    best = max(rows, key=lambda name: rows[name]["average"])
    for name, row in rows.items():
        # By Bonferroni: any two rows could have been the ones compared, since the best is chosen afterwards.
        p = None if name == best else p_value(row["averages"], rows[best]["averages"], comb(len(rows), 2))
        row |= {"verdict": "best" if name == best else verdict(p)} | ({} if p is None else {"p_value": p})
    return {"strategies": rows, "best": best}


def p_value(averages: Sequence[float], best: Sequence[float], comparisons: int = 1) -> float | None:
    """By Welch's two-sided t-test, times the number of comparisons. One seed has none."""
    from scipy.stats import ttest_ind

    if len(averages) < 2:
        return None
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # about equal values
        alone = float(ttest_ind(averages, best, equal_var=False).pvalue)
    return 1.0 if isnan(alone) else min(alone * comparisons, 1.0)


def verdict(p_value: float | None) -> str:
    return "one seed" if p_value is None else "behind" if p_value < _SIGNIFICANCE else "within noise"


def _over_seeds(seeds: Sequence[Outcome]) -> dict[str, Any]:
    def each(key: str) -> list[Any]:
        return [seed[key] for seed in seeds]

    row: dict[str, Any] = {
        **mean_and_std(each("average"), "average"),
        **mean_and_std(each("worst"), "worst", "worst_std"),
        "seeds": len(seeds),
        "averages": each("average"),
        "tasks": _by_task(each("tasks")),
        "steps": round(fmean(each("steps"))),
        "seconds": fmean(each("seconds")),
        "runs": [run for runs in each("runs") for run in runs],
    }
    for name, task in row["tasks"].items():
        task["share"] = fmean(tasks[name]["share"] for tasks in each("tasks"))
    if "transfer" in seeds[0]:
        fractions = seeds[0]["transfer"]
        row["transfer"] = {key: _transfer([seed[key] for seed in each("transfer")]) for key in fractions}
    return row


def _transfer(seeds: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    averages = [fmean(task["score"] for task in tasks.values()) for tasks in seeds]
    return {**mean_and_std(averages, "average"), "tasks": _by_task(seeds)}


def _by_task(seeds: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {name: mean_and_std([tasks[name]["score"] for tasks in seeds], "score") for name in seeds[0]}
