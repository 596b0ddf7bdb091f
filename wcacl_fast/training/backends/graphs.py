"""The plain back end with its passes replayed from CUDA graphs: a short step is bound by launches."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from wcacl_fast.batching.packing import Batch, Shape, Wanted, round_shape
from wcacl_fast.config import TrainConfig
from wcacl_fast.errors import InputError
from wcacl_fast.model.network import Network
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.ranks import Ranks

_WARM_UP_PASSES = 2


def bucket(exact: Shape, max_length: int, targets: int) -> Shape:
    """One of few shapes. With four sizes per doubling, a fifth of a large pass is filling at most."""
    return round_shape(exact._replace(max_length=max_length, targets=targets), sizes_per_doubling=4)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Batch
    losses: Tensor

    def replay(self, batch: Batch) -> Tensor:
        self.batch.buffer.copy_(batch.buffer, non_blocking=True)
        self.graph.replay()
        return self.losses.clone()  # all graphs share their memory, so the next replay may overwrite it


class GraphedBackend(PlainBackend):
    def __init__(
        self, network: Network, train: TrainConfig, ranks: Ranks, max_length: int, targets: int
    ) -> None:
        if train.activation_checkpointing:  # it rewinds the generator, which a graph cannot replay
            raise InputError("train.cuda_graphs excludes train.activation_checkpointing. Set one to false.")
        super().__init__(network, train, ranks)
        self.rounding = partial(bucket, max_length=max_length, targets=targets)
        self._graphs: dict[tuple[str, Shape, Wanted], _Graph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(self.device)

    def _compile(self) -> None:
        """Left to the captures: an autograd node that outlived a pass on another stream would break them."""

    def score(self, batch: Batch) -> Tensor:
        return self._graph(super().score, batch).replay(batch)

    def learn(self, batch: Batch, key: int) -> Tensor:
        graph = self._graph(self._learn, batch)
        self._seed(key)  # after the capture, whose warm-up draws random numbers
        return graph.replay(batch)

    def _graph(self, run: Callable[[Batch], Tensor], batch: Batch) -> _Graph:
        name = run.__name__, batch.shape, batch.wanted
        if name not in self._graphs:
            torch.cuda.synchronize(self.device)
            started = time.perf_counter()
            self._graphs[name] = self._capture(run, batch)
            self.startup_seconds += time.perf_counter() - started
        return self._graphs[name]

    def _capture(self, run: Callable[[Batch], Tensor], batch: Batch) -> _Graph:
        with torch.cuda.stream(self._stream):
            static = batch.to(self.device)
            static.weights.zero_()  # so the warm-up adds nothing to the step's gradient
            for _ in range(_WARM_UP_PASSES):
                run(static)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):  # synchronises first
            losses = run(static)
        return _Graph(graph, static, losses)
