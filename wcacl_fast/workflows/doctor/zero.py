"""A few steps under ZeRO, with uneven ranks, against one plain process."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

from torch import Tensor

from wcacl_fast.batching.packing import Item, Wanted, pack
from wcacl_fast.training.backends.base import Backend
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.workflows.doctor.check import Finding
from wcacl_fast.workflows.doctor.site import Site
from wcacl_fast.workflows.doctor.specimens import (
    families,
    network_from,
    random_items,
    write_encoder,
)
from wcacl_fast.workflows.doctor.steps import RATE, comparable, distance, without_skipped_steps

_SHARES = ((), (23,), (40, 7, 1, 16, 9, 31))  # lengths of sequences. Each rank gets each share in turn
_STEPS = list(product((False, True), range(len(_SHARES))))  # whether every token is read, and the turn
_TOLERANCES = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.1}  # of the distance that the weights move
# So that even this small encoder fills several buckets, and stage 3 has to gather its matrices.
_SMALL_PIECES = {"reduce_bucket_size": 60_000, "stage3_param_persistence_threshold": 1_000}


def zero(site: Site) -> str:
    if faults := [fault for fault in site.ranks.everyones(site.deepspeed_fault) if fault]:
        raise Finding(
            f"DeepSpeed cannot be imported ({faults[0]}). Install it again: pip install --force-reinstall "
            "--no-deps 'deepspeed<0.21'. One device trains without it."
        )
    if site.deepspeed is None:
        return "ZeRO was not checked, since DeepSpeed is not installed. One device needs none."
    encoder = write_encoder(site.folder, "bert", families()["bert"])
    users = site.deepspeed.table

    def under(precision: str) -> Site:
        sums = {"data_types": users.get("data_types", {})} if precision == site.train.precision else {}
        config = {"zero_optimization": users["zero_optimization"] | _SMALL_PIECES} | sums
        return site.under(config, comparable(precision))

    precisions = dict.fromkeys(("fp32", site.train.precision))
    errors = {precision: _error(under(precision), encoder) for precision in precisions}
    measured = ", ".join(f"{error:.1g} in {precision}" for precision, error in errors.items())
    detail = (
        f"{len(_STEPS)} steps at stage {site.deepspeed.stage}, in which each rank had no, one and many "
        f"sequences, differ from one plain process by a relative error of {measured}."
    )
    if not all(error <= _TOLERANCES[precision] for precision, error in errors.items()):
        raise Finding(
            f"{detail} That would train a wrong model. Try WCACL_KERNELS=reference, then another stage in "
            "ds.json, and report this with the whole of this output."
        )
    return detail


def _error(site: Site, encoder: Path) -> float:
    ranks = site.ranks
    plain = PlainBackend(network_from(encoder, dropout=0.0), site.train, Ranks(ranks.device))
    start = {name: weights.clone() for name, weights in plain.gather().items()}
    expected = _trained(plain, range(ranks.size), ranks.size)
    actual = _trained(site.backend(network_from(encoder, dropout=0.0)), [ranks.rank], ranks.size)
    return distance(actual, expected) / distance(start, expected)


def _trained(backend: Backend, ranks: Sequence[int], size: int) -> dict[str, Tensor]:
    """The weights, after the back end has done the work of `ranks` out of `size`."""
    without_skipped_steps(backend)
    for step, (every_token, turn) in enumerate(_STEPS):
        items: list[Item] = []
        for rank in ranks:
            lengths = _SHARES[(rank + turn) % len(_SHARES)]
            items += random_items(lengths, every_token, seed=step * size + rank, weight=1 / (2 * size))
        backend.learn(pack(items, wanted=Wanted(every_token)), step)
        backend.step(RATE)
    return backend.gather()
