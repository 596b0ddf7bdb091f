"""The lines of `metrics.jsonl` again, as TensorBoard scalars."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wcacl_fast.config.file import leaves

Line = Mapping[str, Any]


@contextmanager
def mirror(folder: Path | None, first_step: int) -> Iterator[Callable[[Line], None]]:
    """Hides what an earlier process wrote from `first_step` on. With no folder, it writes nothing."""
    if folder is None:
        yield lambda _: None
        return
    from torch.utils.tensorboard import SummaryWriter

    def write(line: Line) -> None:
        for tag, value in _scalars(line):
            if value is not None:
                writer.add_scalar(tag, value, line["step"])

    with SummaryWriter(str(folder), purge_step=first_step) as writer:
        yield write


def _scalars(line: Line) -> Iterator[tuple[str, float | None]]:
    """TensorBoard groups its charts by what stands before the slash."""
    yield from ((f"run/{key}", line[key]) for key in line.keys() - {"step", "tasks", "dev"})
    yield from leaves(line.get("dev", {}), "dev/")
    for name, task in line["tasks"].items():
        yield from ((f"{key}/{name}", value) for key, value in task.items())
