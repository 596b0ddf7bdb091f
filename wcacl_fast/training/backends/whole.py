"""Passes on a rank that holds all the weights and a whole gradient, and so needs no other rank for them."""

from contextlib import suppress

import torch
from torch import Tensor

from wcacl_fast.batching.packing import Batch
from wcacl_fast.config import TrainConfig
from wcacl_fast.model.network import Network
from wcacl_fast.ops import dispatch, mode
from wcacl_fast.ops.in_place import gradients_in_place
from wcacl_fast.training.backends.base import Backend
from wcacl_fast.training.backends.controls import Controls
from wcacl_fast.training.backends.flat import Layout
from wcacl_fast.training.backends.graphs import Graphs, obstacle_to_graphs
from wcacl_fast.training.ranks import Ranks


class WholeBackend(Backend):
    """A subclass gives each trained parameter its place with `_lay_out`, and then calls `_get_ready`."""

    controls: Controls
    loss_scale: Tensor  # what every gradient is multiplied by

    def __init__(self, network: Network, train: TrainConfig, ranks: Ranks, dtype: torch.dtype) -> None:
        super().__init__(network, train, ranks, dtype)
        self.graphs: Graphs | None = None
        self._sums: list[Tensor] = []  # all that a pass adds to
        self._sums_are_zero = True

    def _dtypes(self) -> dict[str, torch.dtype]:
        """Tables are only looked up, and so need no copy in 16 bits."""
        tables = {id(table) for table in self.network.encoder.tables()}
        parameters = self.network.named_parameters()
        return {name: torch.float32 if id(p) in tables else self.dtype for name, p in parameters}

    def _lay_out(self, layout: Layout, weights: Tensor) -> Tensor:
        """Makes the network compute with these flat weights, and returns their flat gradient."""
        self._sums.append(gradient := torch.zeros_like(weights))
        gradients = layout.views(gradient)
        for name, view in layout.views(weights).items():
            parameter = self.network.get_parameter(name)
            parameter.data = view
            parameter.grad = gradients[name]
        return gradient

    def _get_ready(self, train: TrainConfig) -> None:
        network = self.network
        for name, dtype in self._dtypes().items():
            if name not in self.shapes:
                frozen = network.get_parameter(name)
                frozen.data = frozen.data.to(self.device, dtype)
        network.to(self.device)  # its buffers
        with self._as_startup():
            dispatch.prepare(self.device, self.dtype)
            if dispatch.takes_gpu_paths(self.device):
                with suppress(torch.OutOfMemoryError):  # a step that meets it too splits its passes
                    self.learn(self._typical_pass(train), key=0)
                self.start_again()
        # A graph would keep for ever what a user's loss reads on the host, such as a factor that is annealed.
        by_default = mode.kernels() != mode.REFERENCE and not network.heads.users_losses
        wanted = by_default if train.cuda_graphs is None else train.cuda_graphs
        if wanted and not obstacle_to_graphs(train, self.device.type == "cuda", network.encoder.packed):
            self.graphs = Graphs(self.device, self._sums, network.encoder.max_length)
            self.rounding = self.graphs.rounding(network.pads_on(self.device))

    def _score(self, batch: Batch) -> Tensor:
        graph = self.graphs and self.graphs.of(super()._score, batch)
        return graph.replay(batch) if graph else super()._score(batch)

    def _learn(self, batch: Batch, key: int) -> Tensor:
        graph = self.graphs and self.graphs.of(self._add_gradient, batch)
        self._seed(key)
        # A graph always adds, so the pass that builds and checks its kernels has to add too.
        were_zero, self._sums_are_zero = self._sums_are_zero and not self.graphs, False
        return graph.replay(batch) if graph else self._add_gradient(batch.to(self.device), were_zero)

    def _add_gradient(self, batch: Batch, sums_are_zero: bool = False) -> Tensor:
        with gradients_in_place(sums_are_zero):
            [losses] = self.network(batch, self.key)
        losses.backward(batch.weights * self.loss_scale)
        return losses.detach()

    def start_again(self) -> None:
        self._clear_sums()
        self.release_graphs()

    def release_graphs(self) -> None:
        if self.graphs:
            self.graphs.release()

    def give_up_graphs(self) -> bool:
        if not self.graphs:
            return False
        self.graphs.give_up()
        return True

    def _clear_sums(self) -> None:
        for total in self._sums:
            total.zero_()
        self._sums_are_zero = True

    def skipped_in_a_row(self) -> int:
        return int(self.controls.skipped)

    def _set_steps(self, steps: int) -> None:
        self.controls.steps.fill_(steps)
