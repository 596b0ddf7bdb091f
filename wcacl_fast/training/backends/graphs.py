"""Passes replayed from CUDA graphs: one launch for each, in place of a thousand."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from wcacl_fast.batching.packing import Batch, Rounding, Shape, round_shape, round_up
from wcacl_fast.config import TrainConfig
from wcacl_fast.ops.dispatch import trusted

Compute = Callable[[Batch], Tensor]  # a pass on the device, which returns its losses

_MOST_GRAPHS = 256
_SIZES_PER_DOUBLING = 8  # so a ninth of a large pass is filling at most
_LEAST_TOKENS = 256  # between two sizes. So few cost a GPU next to nothing
_FLASH_BLOCK = 128  # flash attention does the same for any bound on the length up to this
_TOLERANCE = 0.05  # of a norm. A replay runs the same kernels, but those add in no fixed order


def obstacle_to_graphs(train: TrainConfig, on_gpu: bool, packed: bool) -> str | None:
    """What graphs need and this run lacks."""
    if not on_gpu:
        return "a GPU"
    if not packed:
        return "an encoder that runs without padding"
    if train.activation_checkpointing:  # it rewinds the generator, which a graph cannot replay
        return "train.activation_checkpointing = false"
    if train.backward == "sampled":  # its shapes follow from the gradient
        return 'train.backward = "exact"'
    return None


def bucket(exact: Shape, longest: int, pads: bool) -> Shape:
    """One of few shapes. Where attention `pads`, each filler and each spare position costs, so few are."""
    if pads:
        length = round_up(exact.max_length, 16, _SIZES_PER_DOUBLING // 2)
    else:
        length = round_up(exact.max_length, _FLASH_BLOCK, sizes_per_doubling=1)
    exact = exact._replace(max_length=min(length, longest))
    return round_shape(exact, _SIZES_PER_DOUBLING, _LEAST_TOKENS, least_sequences=1 if pads else 16)


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Batch
    losses: Tensor

    def replay(self, batch: Batch) -> Tensor:
        self.batch.buffer.copy_(batch.buffer, non_blocking=True)
        self.graph.replay()
        return self.losses.clone()  # all graphs share their memory, so the next replay may overwrite it


class Graphs:
    """`sums` are the tensors that a pass adds to, and `longest` the most tokens that a sequence can have."""

    def __init__(self, device: torch.device, sums: Sequence[Tensor], longest: int) -> None:
        self._device, self._sums, self._longest = device, sums, longest
        self._stream = torch.cuda.Stream(device)
        self._targets, self.have_failed = 1, False
        self.release()

    def __len__(self) -> int:
        return len(self._graphs)

    def __bool__(self) -> bool:
        return not self.have_failed

    def release(self) -> None:
        """Gives their memory back. They are captured again when they are needed."""
        self._graphs: dict[Hashable, Graph] = {}
        self._met: set[Hashable] = set()
        self._pool = torch.cuda.graph_pool_handle()
        gc.collect()  # a stray graph, as of an earlier run, would spoil a capture in which it was collected

    def give_up(self) -> None:
        """For the rest of the run."""
        self.have_failed = True
        self.release()
        # After a capture that CUDA has refused, PyTorch 2.11's generator raises until it has a new state.
        generator = torch.cuda.default_generators[self._device.index]
        generator.graphsafe_set_state(generator.clone_state())

    def rounding(self, pads: bool) -> Rounding:
        def rounded(exact: Shape) -> Shape:
            if self.have_failed:
                return exact
            self._targets = max(self._targets, exact.targets)
            return bucket(exact._replace(targets=self._targets), self._longest, pads)

        return rounded

    def of(self, compute: Compute, batch: Batch) -> Graph | None:
        """None when a shape is first met: it may never come again, and that pass builds its kernels."""
        kind = compute.__name__, batch.shape, batch.wanted
        if kind not in self._graphs and kind in self._met and len(self) < _MOST_GRAPHS:
            torch.cuda.synchronize(self._device)  # so that earlier passes do not count as start-up
            if not trusted("replay of CUDA graphs", self._device, partial(self._add, kind, compute, batch)):
                self.give_up()
        self._met.add(kind)
        return self._graphs.get(kind)

    def _add(self, kind: Hashable, compute: Compute, batch: Batch) -> None:
        """Raises unless a replay has the effects of the pass itself, dropout included."""
        with self._aside(), torch.cuda.stream(self._stream):
            static, captured = batch.to(self._device), torch.cuda.CUDAGraph()
            with torch.random.fork_rng([self._device]), _refusing_waits():
                expected = compute(static)
            sizes = [torch.linalg.vector_norm(total.neg_(), dtype=torch.float32) for total in self._sums]
            # Other threads, such as NCCL's watchdog, go on asking the device for its state.
            with torch.cuda.graph(captured, self._pool, self._stream, capture_error_mode="thread_local"):
                graph = Graph(captured, static, compute(static))
            _require_near("losses", graph.replay(batch) - expected, expected.norm())
            for residue, size in zip(self._sums, sizes, strict=True):
                _require_near("gradients", residue, size)
        self._graphs[kind] = graph

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """The block begins with sums of zero, on an idle device, and leaves no trace in them."""
        kept = [total.clone() for total in self._sums]
        try:
            for total in self._sums:
                total.zero_()
            torch.cuda.synchronize(self._device)
            yield
        finally:
            torch.cuda.synchronize(self._device)
            for total, before in zip(self._sums, kept, strict=True):
                total.copy_(before)


def _require_near(what: str, difference: Tensor, size: Tensor) -> None:
    """A pass that overflows by itself, as the first in fp16 do, says nothing about its replay."""
    error = torch.linalg.vector_norm(difference, dtype=torch.float32)
    if size.isfinite() and not error <= _TOLERANCE * size:
        raise ArithmeticError(f"A replay's {what} are off by {float(error):g} in {float(size):g}.")


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """A wait for the device raises here and does no harm. In a capture it would spoil CUDA's generator."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
