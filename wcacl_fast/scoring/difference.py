"""Two models on the same rows: by how much one is ahead, and which answers changed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wcacl_fast.scoring.appraisal import margin
from wcacl_fast.scoring.measuring import Outputs

_CHANGES = {1: "better", -1: "worse", 0: "neither"}


def difference(ours: Outputs, theirs: Outputs) -> dict[str, Any]:
    """Measures the other model, and adds what our score has more, with its 95% interval."""
    measured = theirs.measure()
    gain = ours.measure()["score"] - measured["score"]
    reach = margin(ours.cross_validated(), less=theirs.cross_validated())
    return measured | {"difference": gain, "interval": [gain - reach, gain + reach]}


def changed_answers(ours: Outputs, theirs: Outputs, copy: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Lists the rows whose answers differ, with their texts, the worse first. A nearer number is better."""
    kind, now, then = ours.task.kind, ours.verdicts(), theirs.verdicts()
    truths = [truth for examples in ours.splits.values() for truth in kind.truths(examples)]
    if kind.name == "regression":
        is_same = np.isclose(now.answers, then.answers, rtol=0, atol=1e-4 * ours.task.head.deviation)
        gains = np.abs(np.subtract(then.answers, truths)) - np.abs(np.subtract(now.answers, truths))
    else:
        plain = set if kind.name == "multilabel" else lambda answer: answer  # heads may differ in order
        is_same = np.array([plain(a) == plain(b) for a, b in zip(now.answers, then.answers, strict=True)])
        gains = now.right.astype(int) - then.right
    inputs = [
        row for split, examples in ours.splits.items() for row in ours.task.inputs(split, examples, copy)
    ]
    return [
        {"task": ours.task.name, **inputs[row], "truth": truths[row], "before": then.answers[row]}
        | {"answer": now.answers[row], "change": _CHANGES[int(np.sign(gains[row]))]}
        for row in np.argsort(gains, kind="stable").tolist()
        if not is_same[row]
    ]


def counted(changes: Sequence[Mapping[str, Any]]) -> dict[str, int]:
    counts = Counter(row["change"] for row in changes)
    return {"changed": len(changes), "better": counts["better"], "worse": counts["worse"]}
