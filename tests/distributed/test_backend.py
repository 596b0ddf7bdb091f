"""The DeepSpeed back end against the plain one, step by step, on batches of every kind at once."""

import json
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import toy_models
from reptile_reference import distance
from torch.multiprocessing.reductions import StorageWeakRef

from tests.distributed.runs import allowing_fp16
from wcacl_fast.batching.packing import pack
from wcacl_fast.config import Experiment
from wcacl_fast.errors import InputError
from wcacl_fast.model.parameters import freeze, lowest_parameters
from wcacl_fast.ops.mode import using_kernels
from wcacl_fast.training.backends.base import WEIGHTS
from wcacl_fast.training.backends.deepspeed.backend import zero_backend
from wcacl_fast.training.backends.deepspeed.settings import read_ds_config
from wcacl_fast.training.feeder import Feeder

STAGES = range(4)
SGD = {"optimizer": "sgd", "weight_decay": 0.1, "max_grad_norm": 2.0}
LR = 0.01


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    return {
        family: toy_models.save(toy_models.random_model(family), tmp_path_factory.mktemp(family))
        for family in ("bert", "camembert", "electra", "mpnet", "deberta-v2", "modernbert")
    }


def make_backend(ranks, encoder, config, dropout=0.0, build=toy_models.network, frozen_layers=0, **train):
    experiment = Experiment.model_validate({"glue": {}, "train": {"precision": "fp32"} | train})
    experiment, settings = read_ds_config(config, experiment, ranks)
    network = build(encoder, dropout)
    freeze(network, experiment.train, *lowest_parameters(network.encoder, frozen_layers))
    if experiment.train.activation_checkpointing:
        network.encoder.recompute_activations()
    return zero_backend(network, experiment.train, ranks, settings)


def take_steps(backend, steps):
    """Passes vary in number and kind, scoring comes between them, and step 2 has a single example."""
    feeder, losses = Feeder(backend, max_tokens=70), []
    for step in steps:
        batches = toy_models.random_batches(step, spans=step % 2 == 1)
        batches = [batches[0][:1]] if step == 2 else batches
        losses += feeder.fetch([feeder.score(batches), feeder.learn(batches, 0, step)]).tolist()
        backend.step(LR)
    return losses


def snapshot(backend):
    tensors = {
        which: {name: value.clone() for name, value in backend.gather(which).items()}
        for which in (WEIGHTS, *backend.moments)
    }
    return SimpleNamespace(tensors=tensors, weights=tensors[WEIGHTS], state=backend.state_dict())


def restore(backend, saved):
    for which, tensors in saved.tensors.items():
        backend.scatter(tensors.__getitem__, which)
    backend.load_state_dict(json.loads(json.dumps(saved.state)))


def trajectory(backend, steps=range(4), saved=None):
    if saved:
        restore(backend, saved)
    start = snapshot(backend)
    losses = take_steps(backend, steps)
    return SimpleNamespace(**vars(snapshot(backend)), start=start.weights, losses=losses)


@allowing_fp16
def zero_trajectory(ranks, encoder, config, steps=range(4), saved=None, **train):
    return trajectory(make_backend(ranks, encoder, config, **train), steps, saved)


@cache
def plain_trajectory(encoder):
    return trajectory(toy_models.backend(encoder, **SGD))


def assert_close(actual, expected, tolerance=1e-3):
    assert actual.state["steps"] == expected.state["steps"]
    assert distance(actual.weights, expected.weights) < tolerance * distance(expected.start, expected.weights)
    assert actual.losses == pytest.approx(
        expected.losses[-len(actual.losses) :], rel=tolerance, abs=tolerance
    )


def assert_identical(actual, expected):
    torch.testing.assert_close(actual.tensors, expected.tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stage", "family", "recompute"),
    [
        *((stage, "bert", True) for stage in STAGES),
        (2, "camembert", False),
        *((3, family, family != "electra") for family in ("electra", "mpnet", "deberta-v2", "modernbert")),
    ],
)
def test_each_stage_equals_the_plain_back_end(on_ranks, ds_config, encoders, stage, family, recompute):
    actual = on_ranks(
        zero_trajectory, encoders[family], ds_config(stage), activation_checkpointing=recompute, **SGD
    )
    assert_close(actual, plain_trajectory(encoders[family]))


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_three_ranks_equal_the_plain_back_end(launch, ds_config, encoders, stage):
    actual = launch(3)(zero_trajectory, encoders["bert"], ds_config(stage), **SGD)
    assert_close(actual, plain_trajectory(encoders["bert"]))


@pytest.mark.parametrize(
    ("stage", "zero"),
    [
        (3, {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}),
        (3, {"stage3_max_live_parameters": 0, "stage3_max_reuse_distance": 0}),
        (2, {"overlap_comm": True, "round_robin_gradients": True, "parameter_alignment": True}),
        (2, {"contiguous_gradients": False, "reduce_scatter": False}),
        (2, {"reduce_scatter": True}),
        (2, {"reduce_scatter": True, "use_multi_rank_bucket_allreduce": False}),
        (2, {"cpu_offload": True}),
        (1, {"offload_optimizer": {"device": "cpu"}, "overlap_comm": True}),
    ],
    ids=str,
)
def test_zero_options_change_no_result(on_ranks, ds_config, encoders, stage, zero):
    actual = on_ranks(zero_trajectory, encoders["bert"], ds_config(stage, zero=zero), **SGD)
    assert_close(actual, plain_trajectory(encoders["bert"]))


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (1, False), (2, True), (3, False)])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.05), ("fp16", 0.01)])
def test_16_bits_keep_exact_masters(on_ranks, ds_config, encoders, stage, offload, precision, tolerance):
    config = ds_config(stage, offload, fp16={"initial_scale_power": 8})
    actual = on_ranks(zero_trajectory, encoders["bert"], config, precision=precision, **SGD)
    expected = plain_trajectory(encoders["bert"])
    assert distance(actual.start, expected.start) == 0
    assert_close(actual, expected, tolerance)


@pytest.mark.parametrize(
    ("stage", "name", "params"),
    [
        (0, "SGD", {"momentum": 0.9, "nesterov": True}),
        (1, "Adam", {"amsgrad": True, "eps": 1e-3}),
        *((stage, "Adagrad", {"eps": 1e-3, "lr_decay": 0.5}) for stage in (0, 1)),
        (2, "Adadelta", {"eps": 1e-3}),
        (3, "RAdam", {"eps": 1e-3}),
        (2, "RMSprop", {"eps": 1e-3, "centered": True}),
    ],
)
def test_other_optimizers_equal_pytorchs_and_resume(on_ranks, ds_config, encoders, stage, name, params):
    reference = toy_models.backend(encoders["bert"], optimizer="sgd")
    optimizer = getattr(torch.optim, name)(reference.network.parameters(), LR, **params)

    def step(_):
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        reference.controls.steps += 1

    reference.step = step
    block = {"type": name, "params": params | {"weight_decay": 0}}
    first, second = (ds_config(each, optimizer=block, gradient_clipping=0) for each in (stage, 3 - stage))
    half = on_ranks(zero_trajectory, encoders["bert"], first, range(2))
    assert_close(
        on_ranks(zero_trajectory, encoders["bert"], second, range(2, 4), half), trajectory(reference)
    )


@allowing_fp16
def poisoned_step(ranks, encoder, config, precision):
    backend = make_backend(ranks, encoder, config, precision=precision)
    take_steps(backend, [0])
    before = snapshot(backend)
    with backend.network.heads.types.linear.bias.register_hook(
        lambda grad: grad + (torch.inf if ranks.rank == ranks.size - 1 else 0)
    ):
        take_steps(backend, [1])
    skipped = snapshot(backend)
    take_steps(backend, [3])
    after = snapshot(backend)
    return before, skipped, after, trajectory(backend, [3], saved=skipped)


@pytest.mark.parametrize(("stage", "offload"), [(0, False), (2, False), (2, True), (3, False)])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_one_ranks_infinite_gradient_skips_the_step(on_ranks, ds_config, encoders, stage, offload, precision):
    config = ds_config(stage, offload, fp16={"initial_scale_power": 8})
    before, skipped, after, resumed = on_ranks(poisoned_step, encoders["bert"], config, precision)
    assert_identical(skipped, before)
    counts = [(each.state["steps"], each.state["skipped"]) for each in (before, skipped, after)]
    assert counts == [(1, 0), (1, 1), (2, 0)]
    assert (after.state["loss_scale"], after.state["since_overflow"]) == (
        (128, 1) if precision == "fp16" else (1, 0)
    )
    assert after.state == resumed.state
    assert distance(after.weights, resumed.weights) < 1e-3 * distance(after.weights, before.weights)


def start_again(ranks, encoder, config):
    backend = make_backend(ranks, encoder, config, dropout=0.1, precision="bf16")
    first = trajectory(backend, range(2))
    feeder = Feeder(backend, max_tokens=70)
    feeder.score(toy_models.random_batches())  # leaves weights gathered at stage 3
    backend.scatter(first.start.__getitem__)
    backend.reset_optimizer()
    return first, trajectory(backend, range(2))


@pytest.mark.parametrize(("stage", "offload"), [*((stage, False) for stage in STAGES), (2, True), (3, True)])
def test_written_shards_and_a_reset_start_afresh(on_ranks, ds_config, encoders, stage, offload):
    first, second = on_ranks(start_again, encoders["bert"], ds_config(stage, offload))
    if on_ranks.gpu:  # its sums come in no fixed order
        assert_close(second, first, tolerance=0.05)
    else:
        assert_identical(second, first)


def sums_in_fp32(ranks, encoder, config):
    backend = make_backend(ranks, encoder, config, precision="bf16", **SGD)
    return backend.passes_are_collective, trajectory(backend)


def test_gradients_that_are_to_be_summed_in_fp32_reach_zero_after_each_pass(on_ranks, ds_config, encoders):
    config = ds_config(2, data_types={"grad_accum_dtype": "fp32"})
    each_pass, actual = on_ranks(sums_in_fp32, encoders["bert"], config)
    assert each_pass
    assert_close(actual, plain_trajectory(encoders["bert"]), 0.05)


def layers_alive_after_the_forward_pass(ranks, encoder, config, saves_places):
    backend, storages, alive = make_backend(ranks, encoder, config), [], []
    for layer in backend.network.encoder.layers:
        layer._regathers &= saves_places
        layer.register_forward_pre_hook(
            lambda layer, _: storages.append(StorageWeakRef(layer.flat_0.untyped_storage()))
        )
    backend.network.register_forward_hook(lambda *_: alive.extend(not each.expired() for each in storages))
    backend.learn(pack(toy_models.random_items([9, 4])), key=0)
    return alive


def test_stage_3_frees_a_layers_weights_between_its_forward_and_backward_pass(launch, ds_config, encoders):
    frugal = ds_config(3, zero={"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0})
    assert launch(2)(layers_alive_after_the_forward_pass, encoders["bert"], frugal, True) == [False, False]
    assert launch(2)(layers_alive_after_the_forward_pass, encoders["bert"], frugal, False) == [True, True]


def refusal(ranks, encoder, config):
    with pytest.raises(InputError) as caught:
        make_backend(ranks, encoder, config)
    return str(caught.value)


def test_what_deepspeed_refuses_is_one_line(launch, ds_config, encoders):
    message = launch(2)(refusal, encoders["bert"], ds_config(2, zero={"overlap_com": True}))
    assert "ds-0.json" in message and "overlap_com" in message and "\n" not in message


def with_the_last_rank_on_references(ranks, encoder, config):
    with using_kernels("reference" if ranks.rank == ranks.size - 1 else "native"):
        return trajectory(make_backend(ranks, encoder, config, **SGD))


def test_a_rank_that_alone_pads_its_attention_makes_the_same_passes(on_ranks, ds_config, encoders):
    actual = on_ranks(with_the_last_rank_on_references, encoders["bert"], ds_config(2))
    assert_close(actual, plain_trajectory(encoders["bert"]))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("decay", "precision"), [(0.5, "fp32"), (0.0, "fp32"), (0.0, "bf16")])
def test_own_rates_and_frozen_layers_equal_the_plain_back_end(
    on_ranks, ds_config, encoders, stage, decay, precision
):
    settings = SGD | {"layer_decay": decay, "head_lr_factor": 3.0}
    actual = on_ranks(zero_trajectory, encoders["bert"], ds_config(stage), precision=precision, **settings)
    expected = trajectory(toy_models.backend(encoders["bert"], **settings))
    assert actual.weights.keys() == expected.weights.keys()
    assert_close(actual, expected, 1e-3 if precision == "fp32" else 0.05)


def with_a_frozen_layer(ranks, encoder, config):
    toy_models.assert_frozen_parts_are_free(make_backend(ranks, encoder, config, frozen_layers=1))


@pytest.mark.parametrize("stage", [2, 3])
def test_frozen_layers_cost_no_gradient_state_or_activation(on_ranks, ds_config, encoders, stage):
    on_ranks(with_a_frozen_layer, encoders["bert"], ds_config(stage))
