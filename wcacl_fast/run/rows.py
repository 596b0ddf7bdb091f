"""The files in which a run records rows by their hashes: those it has seen, and their out-of-fold logits."""

import json
from collections.abc import Mapping
from itertools import product
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from wcacl_fast.data.identity import RowSet
from wcacl_fast.data.lineage import KnownRows
from wcacl_fast.errors import InputError
from wcacl_fast.files import atomically
from wcacl_fast.plan.plan import Plan
from wcacl_fast.run import migrate
from wcacl_fast.tasks.history import known_rows
from wcacl_fast.tasks.out_of_fold import OutOfFold


def write_rows(path: Path, plan: Plan) -> None:
    tasks = {task.config.name: task.rows for task in plan.base.earlier if task.rows}
    of_teacher = plan.teacher.base.earlier if plan.teacher else ()
    tasks |= {task.name: known_rows(task, plan.base.earlier, of_teacher) for task in plan.tasks}
    parts = list(product(KnownRows._fields, RowSet._fields))
    arrays = {
        name: {f"{use}.{part}": getattr(getattr(rows, use), part) for use, part in parts}
        for name, rows in tasks.items()
    }
    _write(path, "rows", arrays)


def read_rows(path: Path) -> dict[str, KnownRows]:
    """Gives them by task."""
    none = np.zeros(0, np.uint64)
    return {
        name: KnownRows(
            *(
                RowSet(*(arrays.get(f"{use}.{part}", none) for part in RowSet._fields))
                for use in KnownRows._fields
            )
        )
        for name, arrays in _read(path, "rows").items()
    }


def write_logits(path: Path, tasks: Mapping[str, OutOfFold]) -> None:
    _write(path, "out_of_fold", {name: logits._asdict() for name, logits in tasks.items()})


def read_logits(path: Path) -> dict[str, OutOfFold]:
    return {name: OutOfFold(**arrays) for name, arrays in _read(path, "out_of_fold").items()}


def _write(path: Path, kind: str, tasks: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    arrays = {
        f"{number}.{key}": array for number, each in enumerate(tasks.values()) for key, array in each.items()
    }
    with atomically(path) as draft:
        draft.write_bytes(save(arrays, migrate.header(kind) | {"tasks": json.dumps(list(tasks))}))


def _read(path: Path, kind: str) -> dict[str, dict[str, np.ndarray]]:
    try:
        with safe_open(path, "numpy") as file:
            migrate.require_readable(path, kind, file.metadata())
            names = json.loads(file.metadata()["tasks"])
            tasks: dict[str, dict[str, np.ndarray]] = {name: {} for name in names}
            for key in file.offset_keys():
                number, _, part = key.partition(".")
                tasks[names[int(number)]][part] = file.get_tensor(key)
            return tasks
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read ({error}). Restore it from a copy.") from error
