"""The little that ranks tell each other besides gradients."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from wcacl_fast.errors import InputError, TrainingError
from wcacl_fast.hardware import Machine, default_device
from wcacl_fast.hardware.signs_of_life import reporting_progress


@dataclass(frozen=True)
class Ranks:
    """Every method is collective: all ranks call it, in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: dist.ProcessGroup | None = None  # over gloo, so that a word between hosts never waits for a GPU

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sums in place."""
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(values), group=self.hosts)
        return values

    def most(self, value: int) -> int:
        """The largest of the ranks' values. While all are 0, as nearly always, it costs a single call."""
        return max(self.everyones(value)) if self.size > 1 and self.total(np.array([value]))[0] else value

    def everyones(self, value: Any) -> list[Any]:
        """Each rank's value. It travels as JSON, since PyTorch's object collectives unpickle."""
        text = json.dumps(value).encode()
        lengths = self.total(np.eye(1, self.size, self.rank, dtype=np.int64)[0] * len(text))
        texts = np.zeros((self.size, lengths.max()), dtype=np.uint8)
        texts[self.rank, : len(text)] = np.frombuffer(text, dtype=np.uint8)
        return [json.loads(row.tobytes().rstrip(b"\0")) for row in self.total(texts)]

    def from_the_first(self, compute: Callable[[], list[np.ndarray]]) -> list[np.ndarray]:
        """The first rank computes float32 arrays for all."""
        with self.together():
            arrays = compute() if self.leads else []
        shapes = self.everyones([array.shape for array in arrays])[0]
        arrays = arrays or [np.zeros(shape) for shape in shapes]
        return [self.total(np.array(array, dtype=np.float32, order="C")) for array in arrays]

    def machine(self) -> Machine:
        """The same on every rank."""
        return Machine.joining([Machine(**each) for each in self.everyones(asdict(Machine.of(self.device)))])

    @contextmanager
    def together(self) -> Iterator[None]:
        """A barrier after a block with no collective call in it. If it fails on one rank, it fails on all.

        The block may take any time, so long as it shows progress: each report restarts the others' timeout.
        """
        failure: InputError | TrainingError | None = None
        with reporting_progress(lambda: self._count(working=True)) if self.size > 1 else nullcontext():
            try:
                yield
            except (InputError, TrainingError) as error:
                failure = error
        working = 1
        while working:
            working, failed = self._count(failed=failure is not None)
        if failed:
            raise self._first_of(failure) from failure

    def _count(self, working: bool = False, failed: bool = False) -> list[int]:
        return self.total(np.array([working, failed], dtype=np.int64)).tolist()

    def _first_of(self, failure: InputError | TrainingError | None) -> InputError | TrainingError:
        """The failure of the lowest rank that has one."""
        reports = self.everyones(failure and [isinstance(failure, InputError), str(failure)])
        rank, is_input, message = next((rank, *report) for rank, report in enumerate(reports) if report)
        shared = (InputError if is_input else TrainingError)(f"rank {rank}: {message}" if rank else message)
        shared.reported_by_another_rank = not self.leads
        return shared


def single() -> Ranks:
    """On the GPU that this process already uses, or a launcher's ranks would all load onto the first."""
    return Ranks(default_device(torch.cuda.current_device() if torch.cuda.is_initialized() else 0))
