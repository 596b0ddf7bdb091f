"""The scores of the base, the experts and their blends, with what can be said of their differences."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from wcacl_fast.data.examples import Examples
from wcacl_fast.kinds.qa import question_scores
from wcacl_fast.scoring.evaluation import summarise
from wcacl_fast.scoring.measuring import measure
from wcacl_fast.tasks import Task

BASE, FINE_TUNED, LEARNT = "base", "fine-tuned", "learnt blend"
SYSTEMS = (BASE, FINE_TUNED, "hard", "even", "soft", LEARNT)  # besides one per expert
# For each kind that can be blended, the metric that is a mean over rows, and so can be resampled.
GAIN_MEASURES = {"qa": "f1", "classification": "accuracy"}

_RESAMPLES = 2000

Part = tuple[Task, str, Examples]  # a task, and the name and the rows of one of its dev splits


def systems_table(logits: Mapping[str, Sequence[np.ndarray]], parts: Sequence[Part]) -> dict[str, Any]:
    """`logits` has each system's, part by part."""
    tasks = {task.name: task for task, _, _ in parts}
    rows: dict[str, list[np.ndarray]] = {}  # each system's score on every row, task by task
    table = {}
    for system, outputs in logits.items():
        scores, rows[system] = {}, []
        for name, task in tasks.items():
            splits = {split: examples for owner, split, examples in parts if owner is task}
            found = {part[1]: output for part, output in zip(parts, outputs, strict=True) if part[0] is task}
            scores[name] = measure(task, found, splits)
            rows[system].append(np.concatenate([_by_row(task, found[key], splits[key]) for key in found]))
        gains = [ours - base for ours, base in zip(rows[system], rows[BASE], strict=True)]
        table[system] = summarise(scores) | {"gain": bootstrap(gains)}
    for blend in {"soft", LEARNT} & table.keys():
        table[blend]["gain_over"] = {
            other: bootstrap([ours - theirs for ours, theirs in zip(rows[blend], rows[other], strict=True)])
            for other in ("even", "hard")
        }
    return table


def _by_row(task: Task, logits: np.ndarray, examples: Examples) -> np.ndarray:
    if task.head.kind == "qa":
        return np.array(question_scores(task.kind.predictions(logits, examples), examples)["f1"])
    return 100.0 * task.kind.verdicts(logits, examples).right


def bootstrap(gains: Sequence[np.ndarray]) -> dict[str, float]:
    """The mean over tasks of each task's mean gain, and its 95% interval. Rows are resampled within tasks."""
    generator, means = np.random.default_rng(0), []
    for by_row in gains:
        values, counts = np.unique(by_row, return_counts=True)
        resampled = generator.multinomial(len(by_row), counts / len(by_row), _RESAMPLES)
        means.append(resampled @ values / len(by_row))
    low, high = np.percentile(np.mean(means, axis=0), [2.5, 97.5]).tolist()
    return {"mean": float(np.mean([by_row.mean() for by_row in gains])), "low": low, "high": high}


def gate_table(scores: Sequence[Tensor], parts: Sequence[Part]) -> dict[str, Any]:
    """`scores` has the gate's, part by part."""
    names = list(dict.fromkeys(task.name for task, _, _ in parts))
    confusion = {name: dict.fromkeys(names, 0) for name in names}
    for by_expert, (task, _, _) in zip(scores, parts, strict=True):
        for chosen in by_expert.argmax(dim=1).tolist():
            confusion[task.name][names[chosen]] += 1
    accuracy = {name: 100 * row[name] / sum(row.values()) for name, row in confusion.items()}
    return {"accuracy": accuracy, "confusion": confusion}
