"""Scores of parts of the rows: those with one value of a column, and those that the model is sure of."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from wcacl_fast.data.examples import Examples
from wcacl_fast.errors import InputError
from wcacl_fast.inference.model import Model
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.readers.base import BESIDE_A_ROW, CHUNK_ROWS
from wcacl_fast.scoring.appraisal import interval
from wcacl_fast.scoring.difference import difference
from wcacl_fast.scoring.measuring import Outputs
from wcacl_fast.tasks.task import Task

MOST_VALUES = 200

Values = Mapping[str, np.ndarray]  # each row's, by split


def values_of(task: Task, splits: Mapping[str, Examples], column: str) -> Values:
    key, values = f"copied {column}" if column in BESIDE_A_ROW else column, {}
    for split, examples in splits.items():
        if (source := task.source_of(split)) and not task.reader.is_table(source):
            raise InputError(f"{source} is no table, and has no columns. Leave out --by, or give a table.")
        cells = (row[key] for row in task.inputs(split, examples, [column]))
        values[split] = np.array(["" if cell is None else str(cell).strip() for cell in cells], dtype=object)
    if (count := len(set(chain(*values.values())))) > MOST_VALUES:
        raise InputError(
            f"--by {column}: it has {count:,} values, and the limit is {MOST_VALUES}. Name one with fewer."
        )
    return values


def by_value(values: Values, ours: Outputs, theirs: Outputs | None = None) -> dict[str, Any]:
    """Measures the rows of each value, the lowest score first, and how they differ from another model's."""
    ours, theirs, entries = ours.cross_validated(), theirs and theirs.cross_validated(), {}
    for value in sorted(set(chain(*values.values()))):
        kept = {split: cells == value for split, cells in values.items()}
        measured = (part := ours.only(kept)).measure()
        entries[value] = measured | {"interval": interval(part, measured)}
        if theirs:
            entries[value]["against"] = difference(part, theirs.only(kept))
    return dict(sorted(entries.items(), key=lambda entry: entry[1]["score"]))


def sure_answers(model: Model, task: TaskSpec, outputs: Outputs) -> dict[str, float | None]:
    """Gives the percentage of the rows that `predict` marks as sure, and of those that it answers rightly."""
    chunks = (chunk for examples in outputs.splits.values() for chunk in examples.parts(CHUNK_ROWS))
    is_sure = np.array([answer["sure"] for chunk in chunks for answer in model.answers([chunk], [task])[0]])
    right = outputs.verdicts().right[is_sure]
    return {
        "share": 100 * float(is_sure.mean()),
        "precision": 100 * float(right.mean()) if len(right) else None,
    }
