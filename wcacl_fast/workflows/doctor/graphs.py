"""Steps that are replayed from CUDA graphs, against the same steps computed."""

from pathlib import Path

from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.feeder import Feeder
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.workflows.doctor.check import Finding
from wcacl_fast.workflows.doctor.site import Site
from wcacl_fast.workflows.doctor.specimens import (
    LENGTHS,
    families,
    network_from,
    random_items,
    write_encoder,
)
from wcacl_fast.workflows.doctor.steps import RATE, comparable, distance, without_skipped_steps

_FAMILIES = ("bert", "modernbert")
_STEPS = 5  # the first meets the shape, and the second captures it
# Of the distance that the weights move. The kernels are the same, but add in no fixed order.
_TOLERANCE = 0.05


def graphs(site: Site) -> str:
    if site.ranks.device.type != "cuda":
        return "CUDA graphs need a GPU."
    encoders = [write_encoder(site.folder, family, families()[family]) for family in _FAMILIES]
    errors = [_error(site, encoder) for encoder in encoders]
    if None in errors:
        return "No pass is replayed from a CUDA graph."
    measured = ", ".join(f"{error:.1g} for {family}" for family, error in zip(_FAMILIES, errors, strict=True))
    detail = f"{_STEPS} steps from CUDA graphs differ from those without by a relative error of {measured}."
    if not all(error is not None and error <= _TOLERANCE for error in errors):
        raise Finding(
            f"{detail} Set train.cuda_graphs = false, and report this with the whole of this output."
        )
    return detail


def _error(site: Site, encoder: Path) -> float | None:
    """None without graphs. Each step has other tokens, offsets and masks, which a replay must follow."""
    train = comparable(site.train.precision)
    replayed, computed = (
        PlainBackend(network_from(encoder), settings, Ranks(site.ranks.device))
        for settings in (train, train.replace(cuda_graphs=False))
    )
    computed.rounding = replayed.rounding  # PyTorch's dropout masks depend on the shapes
    start = {name: weights.clone() for name, weights in computed.gather().items()}
    for backend in (replayed, computed):
        feeder = Feeder(without_skipped_steps(backend), max_tokens=2 * sum(LENGTHS))
        for step in range(_STEPS):
            lengths = LENGTHS[step:] + LENGTHS[:step]
            feeder.learn([random_items(lengths, every_token=True, seed=step, weight=1.0)], seed=0, step=step)
            backend.step(RATE)
    if not (replayed.graphs and len(replayed.graphs)):
        return None
    expected = computed.gather()
    return distance(replayed.gather(), expected) / distance(start, expected)
