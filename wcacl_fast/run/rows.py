"""The file in which a run records its rows and those of its ancestors, as one hash for each whole text."""

import json
from itertools import product
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from wcacl_fast.data.identity import RowSet
from wcacl_fast.data.lineage import KnownRows
from wcacl_fast.errors import InputError
from wcacl_fast.files import atomically
from wcacl_fast.plan.plan import Plan
from wcacl_fast.run import migrate
from wcacl_fast.tasks.history import known_rows


def write_rows(path: Path, plan: Plan) -> None:
    tasks = {task.config.name: task.rows for task in plan.base.earlier if task.rows}
    tasks |= {task.name: known_rows(task, plan.base.earlier) for task in plan.tasks}
    arrays = {
        f"{number}.{use}.{part}": getattr(getattr(rows, use), part)
        for number, rows in enumerate(tasks.values())
        for use, part in product(KnownRows._fields, RowSet._fields)
    }
    with atomically(path) as draft:
        draft.write_bytes(save(arrays, migrate.header("rows") | {"tasks": json.dumps(list(tasks))}))


def read_rows(path: Path) -> dict[str, KnownRows]:
    """Gives them by task."""
    try:
        with safe_open(path, "numpy") as file:
            migrate.require_readable(path, "rows", file.metadata())

            def rows(number: int, use: str) -> RowSet:
                return RowSet(*(file.get_tensor(f"{number}.{use}.{part}") for part in RowSet._fields))

            return {
                name: KnownRows(*(rows(number, use) for use in KnownRows._fields))
                for number, name in enumerate(json.loads(file.metadata()["tasks"]))
            }
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read ({error}). Restore it from a copy.") from error
