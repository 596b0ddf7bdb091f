"""Tokens per second, in whole training steps as a run would take them here."""

import time
from typing import Any, NamedTuple

import numpy as np
import torch

from wcacl_fast.hardware import TOKENS_A_PASS
from wcacl_fast.training.feeder import Feeder
from wcacl_fast.workflows.doctor.check import WAY_OUT, Finding
from wcacl_fast.workflows.doctor.site import Site
from wcacl_fast.workflows.doctor.specimens import network_from, random_items, write_encoder


class _Workload(NamedTuple):
    name: str
    settings: dict[str, Any]  # where it differs from BERT-base
    steps: int


_TINY = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 512}
_WORKLOADS = {"cuda": _Workload("BERT-base", {}, 20), "cpu": _Workload("BERT-tiny", _TINY, 5)}
_LENGTHS = [16, 48, 80, 112]
_WARM_UP_STEPS = 3  # a graph is captured in the second
_RATE = 1e-5


def speed(site: Site) -> str:
    ranks, workload = site.ranks, _WORKLOADS[site.ranks.device.type]
    torch.compiler.reset()  # Dynamo keeps only so many kernels of a function, and earlier checks made several
    backend = site.backend(network_from(write_encoder(site.folder, "bert", workload.settings)))
    tokens = site.train.max_tokens or TOKENS_A_PASS[ranks.device.type]
    feeder = Feeder(backend, tokens)
    lengths = _LENGTHS * (tokens // sum(_LENGTHS) * ranks.size)
    batches = [random_items(lengths, every_token=False, seed=0, weight=1.0)]

    def train(steps: int) -> np.ndarray:
        losses = []
        for step in range(steps):
            losses.append(feeder.learn(batches, seed=0, step=step))
            backend.step(_RATE)
        return feeder.fetch(losses)  # which waits for every rank's device

    train(_WARM_UP_STEPS)
    started = time.perf_counter()
    losses = train(workload.steps)
    rate = workload.steps * sum(lengths) / (time.perf_counter() - started)
    engine = (
        f"at ZeRO stage {site.deepspeed.stage}"
        if site.deepspeed and site.trains_under_zero
        else "without ZeRO"
    )
    setting = f"{workload.name} in {site.train.precision}, on {ranks.size} rank(s) {engine}"
    if not np.isfinite(losses).all():
        raise Finding(f"The loss is not finite for {setting}. {WAY_OUT}")
    return f"{rate:,.0f} tokens/s: {setting}, with {tokens:,} tokens a rank and step."
