"""What the loops ask of plain PyTorch and of DeepSpeed alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from wcacl_fast.batching.packing import Batch, Rounding, Shape, pack
from wcacl_fast.config import TrainConfig
from wcacl_fast.model.network import Network
from wcacl_fast.model.parameters import trained_parameters, treatments
from wcacl_fast.model.precision import require_packed, train_in
from wcacl_fast.ops import dispatch
from wcacl_fast.ops.optimizer import Rule
from wcacl_fast.training.backends.flat import Piece
from wcacl_fast.training.ranks import Ranks

WEIGHTS = "weights"

_TYPICAL_TOKENS = {"cuda": 4096, "cpu": 512}
_TYPICAL_LENGTH = 24


class Shard(NamedTuple):
    """This rank's part of one flattened parameter. Its tensors are views: writing them writes the state."""

    name: str
    offset: int
    tensors: dict[str, Tensor]  # fp32: WEIGHTS, and each of the optimiser's moments

    @classmethod
    def of(cls, piece: Piece, buffers: Mapping[str, Tensor]) -> "Shard":
        return cls(piece.name, piece.offset, {which: piece.within(flat) for which, flat in buffers.items()})

    @property
    def weights(self) -> Tensor:
        return self.tensors[WEIGHTS]


class Backend(ABC):
    moments: tuple[str, ...]
    rounding: Rounding | None = None
    partitioned = False  # whether ranks hold different shards
    passes_are_collective = False  # if so, no rank can make more passes than another, or begin again

    def __init__(self, network: Network, train: TrainConfig, ranks: Ranks, dtype: torch.dtype) -> None:
        self.network, self.ranks, self.device = network, ranks, ranks.device
        self.forward: Callable[[Batch], list[Tensor]] = network
        train_in(train.precision, network.encoder)
        if train.backward == "sampled":
            require_packed(network.encoder, "train.backward", train.backward).samples_backward = True
        self.dtype, self.treatments = dtype, treatments(network, train)
        self.shapes = {name: parameter.shape for name, parameter in trained_parameters(network).items()}
        self.shards: list[Shard] = []  # of the trained parameters alone, as is all state
        self.key = torch.zeros((), dtype=torch.int64, device=self.device)
        self.startup_seconds = 0.0  # spent once, on compiling or on capturing graphs
        self._flat_moments: list[Tensor] = []  # the buffers of which the shards' moments are views

    def learn(self, batch: Batch, key: int) -> Tensor:
        """Adds the gradient of the batch's weighted losses to the step's, and returns the losses [S]."""
        with self._as_startup(dispatch.seconds_of_checks):
            return self._learn(batch, key)

    def score(self, batch: Batch) -> Tensor:
        """The losses [S]."""
        with self._as_startup(dispatch.seconds_of_checks):
            return self._score(batch)

    @abstractmethod
    def _learn(self, batch: Batch, key: int) -> Tensor: ...

    def _score(self, batch: Batch) -> Tensor:
        return self.infer(batch)[0]

    @torch.no_grad()
    def infer(self, batch: Batch) -> list[Tensor]:
        return self.forward(batch.to(self.device))

    def release_graphs(self) -> None:
        """Frees their memory. They are captured again if they are needed."""
        return

    def give_up_graphs(self) -> bool:
        """Whether passes were replayed until now, which takes the memory of one more."""
        return False

    def start_again(self) -> None:
        """After a pass has run out of memory: forgets the step's gradient, and frees what it can."""
        raise NotImplementedError("collective passes cannot begin again")

    @abstractmethod
    def step(self, lr: float) -> None:
        """Applies the gradient summed over all passes and ranks, unless it is not finite, and clears it."""

    @abstractmethod
    def subtract_gradient(self, totals: Sequence[Tensor]) -> None:
        """Like `step`, but moves no weight. Each shard's total loses its clipped gradient, times its rate."""

    @abstractmethod
    def skipped_in_a_row(self) -> int:
        """How many of the last steps had no finite gradient."""

    @abstractmethod
    def publish(self) -> None:
        """Makes the network compute with the shards' weights, after they were written."""

    def reset_optimizer(self) -> None:
        self._set_steps(0)
        for moment in self._flat_moments:
            moment.zero_()

    @abstractmethod
    def _set_steps(self, steps: int) -> None: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """What the shards do not hold, as JSON: `steps`, `skipped`, `loss_scale` and `since_overflow`."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def gather(self, which: str = WEIGHTS) -> dict[str, Tensor]:
        """The whole weights, or one whole moment, on every rank's host. They may be views of the shards."""
        if not self.partitioned:
            return {
                shard.name: shard.tensors[which].view(self.shapes[shard.name]).cpu() for shard in self.shards
            }
        own, gathered = {shard.name: shard for shard in self.shards}, {}
        for name, shape in self.shapes.items():
            whole = torch.zeros(shape.numel(), device=self.device)
            if shard := own.get(name):
                whole[shard.offset : shard.offset + len(shard.weights)] = shard.tensors[which]
            dist.all_reduce(whole.view(torch.int32))  # as integers, adding zeros keeps every bit
            gathered[name] = whole.view(shape).cpu()
        return gathered

    def scatter(self, read: Callable[[str], Tensor], which: str = WEIGHTS) -> None:
        """Fills this rank's shards from whole tensors, read by name."""
        for shard in self.shards:
            shard.tensors[which].copy_(read(shard.name).view(-1).narrow(0, shard.offset, len(shard.weights)))
        if which == WEIGHTS:
            self.publish()

    @contextmanager
    def _as_startup(self, clock: Callable[[], float] = perf_counter) -> Iterator[None]:
        before, started = self.startup_seconds, clock()
        try:
            yield
        finally:
            self.startup_seconds = before + clock() - started

    def _typical_pass(self, train: TrainConfig) -> Batch:
        """Of no weight. Its kernels are built before the first step, and tuned to its size."""
        length = min(_TYPICAL_LENGTH, self.network.encoder.max_length)
        tokens = min(_TYPICAL_TOKENS[self.device.type], train.max_tokens or 2**31)
        sequences = max(tokens // length, 2)
        batch = pack([], lambda _: Shape(sequences * length, sequences, length))
        # Among equal tokens some gradients are nothing but rounding, and would fail their check.
        vocabulary = getattr(self.network.encoder.config, "vocab_size", 128)
        batch.tokens.random_(vocabulary, generator=torch.Generator().manual_seed(0))
        return batch

    def _seed(self, key: int) -> Tensor:
        """Our kernels read the key from the device; PyTorch's draw from its generator."""
        on_gpu = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
        generator.manual_seed(key)
        return self.key.fill_(key)


def rule_of(train: TrainConfig) -> Rule:
    return Rule(train.optimizer, (train.betas[0], train.betas[1]), train.eps)
