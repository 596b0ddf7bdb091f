"""Real ranks under ZeRO take the GPU's branches, and end where one plain process does."""

import warnings
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import pytest
import toy_models
from reptile_reference import distance

from tests.distributed.runs import ALONE
from tests.distributed.test_backend import LR, SGD, STAGES, make_backend, snapshot
from tests.model.test_san import SEP, TYPES
from wcacl_fast.config import TrainConfig
from wcacl_fast.errors import TrainingError
from wcacl_fast.model.encoders import compiled_layer
from wcacl_fast.ops import compiled, mode
from wcacl_fast.training.backends.deepspeed import flat_layers
from wcacl_fast.training.backends.deepspeed.order import FixedOrder, OrderGuard
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.feeder import Feeder

# On two ranks and on three, these steps leave some rank with no sequence, with one, and with many.
STEPS = [[9, 4, 7, 12, 5, 8, 3], [6], [11, 3, 4], [14, 5, 6, 4], [8, 7], [1, 9, 2, 3, 5, 1]]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """Its widths keep every vector aligned in ZeRO's buffers. Otherwise no compiled kernel would run."""
    model = toy_models.random_model("bert", width=48, intermediate_size=64)
    return toy_models.save(model, tmp_path_factory.mktemp("bert"))


def items_of(lengths, step):
    """With a separator in the middle and at the end, for the heads on pairs."""
    items = toy_models.random_items(lengths, head=step % 4, seed=step)
    for item in items:
        places = [(item.length - 1) // 2, item.length - 1]
        item.examples.tokens[item.examples.offsets[item.number] + places] = SEP
    return items


def trained(backend):
    feeder, start = Feeder(backend, max_tokens=1000), snapshot(backend).weights
    for step, lengths in enumerate(STEPS):
        feeder.learn([items_of(lengths, step)], 0, step)
        backend.step(LR)
    return SimpleNamespace(start=start, weights=snapshot(backend).weights)


@cache
def alone(encoder, build):
    with mode.using_kernels(mode.REFERENCE):
        return trained(PlainBackend(build(encoder, 0.0), TrainConfig(precision="fp32", **SGD), ALONE))


def error_of(actual, encoder, build=toy_models.network):
    """As a share of the distance that one plain process moved: of all weights, or of the worst parameter."""
    expected = alone(encoder, build)
    moved = distance(expected.start, expected.weights)
    errors = [
        (actual.weights[name] - weights).norm() / max((expected.start[name] - weights).norm(), moved / 100)
        for name, weights in expected.weights.items()
    ]
    return max(distance(actual.weights, expected.weights) / moved, *errors)


@contextmanager
def compiled_kernels(broken, whole_layers):
    """Yields a list that grows with each call of a compiled kernel, those of its check aside.

    Inductor takes long over whole layers, so most tests have each op compiled by itself, as int8 does.
    """
    calls = []

    def watched(path, fast):
        def call(*arguments):
            calls.extend(path.name for trusted in path._trusted.values() if trusted)
            return fast(*arguments) * (2 if broken else 1)

        return call

    with ExitStack() as stack, mode.using_kernels(mode.COMPILED), warnings.catch_warnings():
        warnings.filterwarnings("ignore" if broken else "error", "The fast .* failed its check")
        for path in compiled.REGISTERED.values():
            stack.enter_context(mock.patch.object(path, "fast", watched(path, path.fast)))
            stack.enter_context(mock.patch.object(path, "_trusted", {}))
        if not whole_layers:
            stack.enter_context(mock.patch.object(compiled_layer, "compiles_on", lambda _: False))
        yield calls


def rehearse(ranks, encoder, config, broken_rank=None, without=(), whole_layers=False, **train):
    patches = {
        "order": mock.patch.object(FixedOrder, "_hold", lambda *_: None),
        "guard": mock.patch.object(OrderGuard, "_require", lambda *_, **__: None),
    }
    with ExitStack() as stack, compiled_kernels(ranks.rank == broken_rank, whole_layers) as calls:
        for name in without:
            stack.enter_context(patches[name])
        if "order" in without:
            stack.enter_context(mock.patch.object(FixedOrder, "imposed_on", lambda _, loss: loss))
            # A flat layer has one gradient. The other modules have several, as each layer has here.
            stack.enter_context(mock.patch.object(flat_layers, "PackedLayer", ()))
        result = trained(make_backend(ranks, encoder, config, **SGD | train))
    result.compiled = ranks.everyones("layer" in calls if whole_layers else bool(calls))
    return result


@pytest.mark.parametrize("broken_rank", [None, 1])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("size", [2, 3])
def test_uneven_ranks_equal_one_process(launch, ds_config, encoder, size, stage, broken_rank):
    actual = launch(size)(rehearse, encoder, ds_config(stage), broken_rank)
    assert actual.compiled == [rank != broken_rank for rank in range(size)]
    assert error_of(actual, encoder) < 1e-3


@pytest.mark.parametrize(
    ("stage", "broken_rank", "recompute"),
    [(2, None, False), (3, None, False), (3, 1, False), (3, None, True)],
)
def test_also_with_whole_layers_compiled(launch, ds_config, encoder, stage, broken_rank, recompute):
    frugal = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
    options = {"whole_layers": True, "activation_checkpointing": recompute}
    actual = launch(2)(rehearse, encoder, ds_config(stage, zero=frugal), broken_rank, **options)
    assert actual.compiled == [True, broken_rank is None]
    assert error_of(actual, encoder) < 1e-3


@pytest.mark.parametrize("stage", [2, 3])
def test_also_with_recomputed_activations(launch, ds_config, encoder, stage):
    actual = launch(2)(rehearse, encoder, ds_config(stage), 1, activation_checkpointing=True)
    assert error_of(actual, encoder) < 1e-3


@pytest.mark.parametrize(("stage", "broken_rank"), [(2, 1), (3, None)])
@pytest.mark.parametrize("family", ["modernbert", "deberta-v2", "mpnet", "electra"])
def test_also_the_newer_families(launch, ds_config, tmp_path, family, stage, broken_rank):
    sizes = {"width": 48, "intermediate_size": 64} | ({"embedding_size": 16} if family == "electra" else {})
    encoder = toy_models.save(toy_models.random_model(family, **sizes), tmp_path / family)
    actual = launch(2)(rehearse, encoder, ds_config(stage), broken_rank)
    assert actual.compiled == [True, broken_rank is None]
    assert error_of(actual, encoder) < 1e-3


def with_pair_heads(adapter, encoder, dropout):
    return toy_models.adapted(encoder, adapter, dropout=dropout, types=TYPES | {"stars": "aligned"})


@pytest.mark.parametrize(("stage", "broken_rank"), [(0, None), (1, 1), (2, None), (3, 1)])
@pytest.mark.parametrize("adapter", ["lora", "pals"])
def test_also_adapters_and_heads_on_pairs(launch, ds_config, encoder, adapter, stage, broken_rank):
    build = partial(with_pair_heads, adapter)
    actual = launch(2)(rehearse, encoder, ds_config(stage), broken_rank, build=build)
    assert actual.compiled == [True, broken_rank is None]
    assert error_of(actual, encoder, build) < 1e-3


def test_without_the_fixed_order_and_its_guard_the_weights_are_silently_wrong(launch, ds_config, encoder):
    one_bucket = ds_config(2, True, {"reduce_bucket_size": 100_000})  # as by default: else the ranks crash
    assert error_of(launch(2)(rehearse, encoder, one_bucket, without=["order", "guard"]), encoder) > 0.01


def complaints(ranks, encoder, config):
    with pytest.raises(TrainingError) as caught:
        rehearse(ranks, encoder, config, without=["order"])
    return ranks.everyones(str(caught.value))


def test_without_the_fixed_order_the_guard_stops_the_run(launch, ds_config, encoder):
    messages = launch(2)(complaints, encoder, ds_config(2, True, {"reduce_bucket_size": 2000}))
    assert all(
        "arrive in another order" in message and "encoder.layers.1." in message for message in messages
    )
