"""Each undocumented member of DeepSpeed that we use still is what we take it for."""

import ast
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import toy_models

from tests.distributed.runs import allowing_fp16
from tests.distributed.test_backend import STAGES, make_backend, snapshot, take_steps
from wcacl_fast.training.backends.deepspeed import internals

SOURCE = Path(internals.__file__)

# By what holds them and at which stages. Setting an attribute that is gone would raise nothing.
MEMBERS = {
    ("engine", 0): "optimizer zero_optimization_stage fp16_enabled dynamic_loss_scale",
    ("zero", 0): "fp16_groups optimizer overflow",
    ("zero", 2): "bit16_groups single_partition_of_fp32_groups update_lp_params loss_scaler",
    ("zero", 3): "fp16_groups fp32_partitioned_groups_flat fp16_partitioned_groups_flat "
    "empty_partition_cache invalidate_secondary_tensor",
    ("parameter", 3): "partition_numel ds_numel",
    (
        "scaler",
        2,
    ): "cur_scale cur_iter cur_hysteresis last_overflow_iter delayed_shift raise_error_at_min_scale",
}
DOCUMENTED = {"backward", "step", "was_step_applied", "destroy"}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return toy_models.save(toy_models.random_model("bert"), tmp_path_factory.mktemp("bert"))


def members_used(path, holders):
    return {
        node.attr
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and re.search(rf"\b({holders})$", ast.unparse(node.value))
    }


def test_the_table_lists_every_member_and_no_other_file_uses_one():
    listed = set(" ".join(MEMBERS.values()).split())
    assert members_used(SOURCE, "engine|zero|scaler") - listed == set()
    others = [path for path in SOURCE.parents[3].rglob("*.py") if path != SOURCE]
    assert set().union(*(members_used(path, "engine") for path in others)) == DOCUMENTED


@allowing_fp16
def absent_members(ranks, encoder, config, holder, names):
    precision = "fp16" if holder == "scaler" else "bf16"
    with mock.patch.object(internals, "keep_going_at_the_least_loss_scale"):  # it sets one of them
        engine = make_backend(ranks, encoder, config, precision=precision).zero.engine
    holders = {
        "engine": engine,
        "zero": engine.optimizer,
        "parameter": next(engine.parameters()),
        "scaler": getattr(engine.optimizer, "loss_scaler", None),
    }
    return [name for name in names if not hasattr(holders[holder], name)]


@pytest.mark.parametrize(("holder", "stage"), MEMBERS)
def test_each_member_exists(launch, ds_config, encoder, holder, stage):
    names = MEMBERS[holder, stage].split()
    assert launch(2)(absent_members, encoder, ds_config(stage), holder, names) == []


def places_and_publishing(ranks, encoder, config):
    """Numbers every weight through its place, and reads what the network then computes with."""
    backend = make_backend(ranks, encoder, config)
    covered = sum(len(shard.weights) for shard in backend.shards)
    for shard in backend.shards:
        shard.weights.copy_(torch.arange(len(shard.weights)) + shard.offset)
    internals.publish(backend.zero.engine)
    network = backend.network
    with internals.import_deepspeed().zero.GatheredParameters(list(network.parameters())):
        weights = {name: p for name, p in network.named_parameters() if name in backend.shapes}
        for module in network.modules():
            for flat, layout in getattr(module, "layouts", {}).items():
                weights |= layout.views(flat)
        right = all(
            weights[name].flatten().equal(torch.arange(float(shape.numel())))
            for name, shape in backend.shapes.items()
        )
    return right, sum(ranks.everyones(covered)) / sum(shape.numel() for shape in backend.shapes.values())


@pytest.mark.parametrize("stage", STAGES)
def test_places_cover_each_weight_once_and_publish_reaches_the_network(launch, ds_config, encoder, stage):
    assert launch(2)(places_and_publishing, encoder, ds_config(stage)) == (True, 1 if stage else 2)


def states_at_each_wait(ranks, encoder, config):
    backend = make_backend(ranks, encoder, config, precision="bf16")
    parts, seen = backend.zero.engine.optimizer.fp16_partitioned_groups_flat[0], []
    for shard in backend.shards:
        shard.weights.fill_(7)
    accelerator = internals.import_deepspeed().get_accelerator()
    with mock.patch.object(accelerator, "synchronize", lambda: seen.append(bool(parts[0] == 7))):
        backend.publish()
    return seen


def test_stage_3_waits_for_all_streams_before_and_after_it_writes_weights(launch, ds_config, encoder):
    seen = launch(2)(states_at_each_wait, encoder, ds_config(3))
    assert (seen[0], seen[-1]) == (False, True)


@allowing_fp16
def scales(ranks, encoder, config):
    backend = make_backend(ranks, encoder, config, precision="fp16")
    backend.load_state_dict(backend.state_dict() | {"loss_scale": 4.0, "since_overflow": 8})
    seen = []
    for step in range(3):
        take_steps(backend, [step])
        seen.append(snapshot(backend).state["loss_scale"])
    return seen


def test_a_loaded_loss_scale_doubles_in_the_step_after_its_window_is_full(launch, ds_config, encoder):
    assert launch(2)(scales, encoder, ds_config(2, fp16={"loss_scale_window": 10})) == [4, 4, 8]


def what_the_import_left(ranks):
    from deepspeed.comm import comm

    return "WarmupDecayLR" in internals.schedulers(), comm.cdb.shm_comm_op


def test_the_schedulers_are_found_and_no_shared_memory_op_is_built(launch, ds_config, encoder):
    launch(2)(places_and_publishing, encoder, ds_config(0))
    assert launch(2)(what_the_import_left) == (True, None)
