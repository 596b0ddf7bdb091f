"""Answering in the precision that `predict.precision` names, or with `auto` in the fastest that is safe."""

import copy
import logging
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from wcacl_fast.batching.packing import Item, Wanted
from wcacl_fast.hardware import Machine
from wcacl_fast.hardware.ranks import Ranks
from wcacl_fast.inference.network import Computed, NetworkModel, Output, Poll
from wcacl_fast.inference.packer import Packer
from wcacl_fast.model.network import Network
from wcacl_fast.model.precision import PROBE, examples_of, lowered

log = logging.getLogger(__name__)

_TOLERANCE = 0.005  # of a head's largest logit, or of 1. bf16 mostly fails this, with three bits fewer


def answering(
    network: Network,
    tokenizer: Any,
    precision: str,
    ranks: Ranks,
    max_tokens: int | None = None,
    poll: Poll | None = None,
) -> NetworkModel:
    """A named precision changes the network itself. `auto` leaves it in fp32, and is collective."""
    device = ranks.device
    if precision != "auto":
        if (machine := Machine.of(device)).emulates(precision):
            log.warning(
                'This hardware only emulates %s: predict.precision = "%s" is faster.',
                *(precision, "auto" if machine.on_gpu else machine.best_precision),
            )
        return NetworkModel.of(lowered(network, precision, tokenizer, device), ranks, max_tokens, poll)
    exact = NetworkModel.of(network, ranks, max_tokens, poll)
    if device.type != "cuda":
        return exact
    half = lowered(copy.deepcopy(network), "fp16", tokenizer, device)
    if ranks.most(Machine.of(device).emulates("fp16") or not _agrees(half, network, tokenizer, device)):
        log.info("Answering in fp32, since fp16 is no faster here or would change this model's answers.")
        return exact
    return _Halved(half, exact)


class _Halved(NetworkModel):
    """Computes with a copy of the network in fp16, and with the original where that overflows."""

    def __init__(self, half: Network, exact: NetworkModel) -> None:
        super().__init__(Packer(half, exact.packer.ranks, exact.packer.max_tokens), exact.poll)
        self.network, self._exact = exact.network, exact  # whoever saves it gets the weights as they are

    def compute(self, items: Sequence[Item], wanted: Wanted, outputs: Sequence[Output]) -> Computed:
        share, computed = super().compute(items, wanted, outputs)
        if all(np.isfinite(values).all() for values in computed):
            return share, computed
        return self._exact.compute(items, wanted, outputs)


def _agrees(half: Network, exact: Network, tokenizer: Any, device: torch.device) -> bool:
    """The texts are fixed, so that a run's scores and all its later answers come from the same choice."""
    texts, heads = list(chain(*PROBE)), exact.heads.heads
    pairs = [*pairwise(texts), (texts[0], " ".join(texts * 3))]  # some heads can read nothing but pairs
    probe = examples_of(pairs, tokenizer, exact.encoder.max_length)

    def logits(network: Network) -> list[np.ndarray]:
        model = NetworkModel(Packer(network, Ranks(device), len(probe.tokens)))
        return model.shared_logits([probe] * len(heads), heads)

    try:
        rounded = logits(half)
    except RuntimeError:  # not every model of `transformers` runs in fp16
        return False
    return all(
        np.abs(near - right).max() <= _TOLERANCE * max(np.abs(right).max(), 1)
        for near, right in zip(rounded, logits(exact), strict=True)
    )
