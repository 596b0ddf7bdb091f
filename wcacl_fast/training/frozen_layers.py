"""With few rows and many passes over them, each row goes through the frozen layers only once."""

import logging
from collections.abc import Callable

import torch

from wcacl_fast.batching.packing import LOSSES, MOST_TOKENS_TRAINED, Item
from wcacl_fast.inference.packer import Packer
from wcacl_fast.model.encoders import PackedEncoder
from wcacl_fast.model.encoders.kept_states import KeptStates
from wcacl_fast.training.loop import Loop
from wcacl_fast.training.ranks import Ranks

log = logging.getLogger(__name__)

_MOST_VALUES = 2**27  # tokens times the width: 512 MiB in fp32
_LEAST_PASSES = 2  # of each rank, since each computes all rows


def compute_once(loop: Loop, poll: Callable[[], object]) -> None:
    """It takes all rows before the first step and in one order, so that a resumed run rounds them alike.

    A GPU would lose more on fetching the states than it gained, and adapters change what those layers do.
    """
    backend, network, train = loop.backend, loop.backend.network, loop.experiment.train
    encoder, tokens = network.encoder, sum(len(task.train.tokens) for task in loop.tasks)
    if not isinstance(encoder, PackedEncoder) or backend.device.type != "cpu" or network.adapters.stacks:
        return
    depth = min(loop.experiment.model.frozen_layers, len(encoder.layers) - 1)  # the last may skip tokens
    if not depth or backend.passes_are_collective or tokens * encoder.config.hidden_size > _MOST_VALUES:
        return
    items = _distinct_items(loop)
    rows_trained = loop.schedule.scheduled_steps * train.accumulation * train.batch_size
    if not items or rows_trained < _LEAST_PASSES * backend.ranks.size * len(items):
        return
    log.info("Computing the %d frozen layer(s) once, for %s rows", depth, f"{len(items):,}")
    kept, packer = KeptStates(depth), Packer(network, Ranks(backend.device), loop.feeder.max_tokens)
    with torch.no_grad():
        for _, batch in packer.passes(items, LOSSES):
            kept.add(batch, encoder.lowest_states(batch, depth))
            poll()
    encoder.kept = kept


def _distinct_items(loop: Loop) -> list[Item]:
    """A row that is too long to train at once is left to the steps."""
    heads, items = loop.backend.network.heads, {}
    for task in loop.tasks:
        rows, head = task.train, heads.index(task.head.name)
        for number, length in enumerate(rows.lengths.tolist()):
            item = Item(rows, number, length, head)
            read = item.part_of(rows.tokens).tobytes(), item.part_of(rows.segments).tobytes()
            items[read, rows.window, head in heads.apart] = item
    return [item for item in items.values() if item.tokens_read() <= MOST_TOKENS_TRAINED]
