"""The rules that follow the machine, on cards that are described by hand."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from toy_models import HEADS, losses, network, random_items, random_model, save
from toy_run import planned, signal_after, wcacl, write_experiment

from wcacl_fast import hardware
from wcacl_fast.config import TrainConfig
from wcacl_fast.config.file import load_experiment
from wcacl_fast.hardware import GIB, Machine, speeds
from wcacl_fast.model.base import Base
from wcacl_fast.model.encoders.modernbert import ModernBert
from wcacl_fast.model.heads.pooling import PoolerDesign
from wcacl_fast.ops import mode, native
from wcacl_fast.ops.compiled import uncompiled
from wcacl_fast.ops.int8 import int8_linear
from wcacl_fast.plan import card
from wcacl_fast.training.ranks import Ranks, single

T4 = Machine(on_gpu=True, precisions=("fp32", "fp16"), memory=14 * GIB, speed=2e13)
H100 = Machine(on_gpu=True, precisions=("fp32", "fp16", "bf16"), memory=78 * GIB, speed=5e14)
NODE = replace(H100, devices=8)
GLUE = card.Workload(rows=950_000, length=35, tasks=8, flops_per_token=3 * 24 * 22 * 768**2)


@pytest.mark.parametrize(
    ("capability", "precision"), [((6, 1), "fp32"), ((7, 0), "fp16"), ((7, 5), "fp16"), ((8, 0), "bf16")]
)
def test_a_card_is_described_by_what_it_reports(capability, precision):
    reports = {
        "get_device_capability": lambda _: capability,
        "mem_get_info": lambda _: (int(9.7 * GIB), 16 * GIB),
        "memory_reserved": lambda _: 5 * GIB,  # an earlier run's, of which PyTorch can hand out 4 again
        "memory_allocated": lambda _: GIB,
    }
    with (
        mock.patch.multiple(torch.cuda, **reports),
        mock.patch.object(hardware, "measured_speed", return_value=4.1e13) as measure,
    ):
        machine = Machine.of(torch.device("cuda"))
    assert (card.precision(machine).value, machine.memory, machine.speed) == (precision, 13 * GIB, 2e13)
    assert measure.call_args.args[1] == precision


def test_speed_is_operations_over_time(monkeypatch):
    ticks = iter(range(100))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(hardware, "perf_counter", lambda: next(ticks))
    with FlopCounterMode(display=False) as counter:
        speed = hardware.measured_speed.__wrapped__(torch.device("cpu"), "fp32")
    assert speed == counter.get_total_flops() / (next(ticks) / 2)


def test_the_weakest_card_decides():
    assert Machine.joining([H100, T4, H100]) == replace(T4, devices=3)
    assert single().machine() == Machine.of(single().device)


@pytest.mark.parametrize(
    ("machine", "workload", "batch"),
    [
        (Machine(devices=4), GLUE, (8, 4)),
        (T4, GLUE, (8, 4)),
        (H100, GLUE, (32, 8)),
        (NODE, GLUE, (64, 8)),
        (H100, GLUE._replace(tasks=1), (64, 4)),
        (H100, GLUE._replace(tasks=100), (16, 16)),
        (H100, GLUE._replace(length=400), (8, 4)),
        (NODE, GLUE._replace(rows=5000), (8, 4)),
    ],
)
def test_a_step_grows_with_the_cards_as_far_as_the_data_allows(machine, workload, batch):
    assert card.batch(machine, workload).value == batch


@pytest.mark.parametrize("rows", [100, 3000, 12_000, 40_000, 100_000, 10**6])
def test_a_larger_step_still_leaves_a_thousand(rows):
    workload = GLUE._replace(rows=rows)
    size, batches = card.batch(NODE, workload).value
    assert size * batches == 32 or card.steps(NODE, workload, size * batches).value >= 1000


def test_the_rate_follows_the_rows_on_a_gpu_alone():
    assert [card.rate_factor(H100, rows).value for rows in (8, 32, 128, 4096)] == [1, 1, 2, 8**0.5]
    assert card.rate_factor(Machine(), 128).value == 1


def test_an_hour_holds_as_many_steps_as_the_cards_can_take():
    endless = GLUE._replace(rows=1e9, length=400)
    slow, fast, many = (card.steps(machine, endless, 512).value for machine in (T4, H100, NODE))
    assert (fast / slow, many / fast) == pytest.approx((25, 8), rel=0.01)
    assert card.steps(NODE, endless._replace(length=10), 8).value == 360_000  # the host sets that pace
    assert card.steps(Machine(devices=2), GLUE, 32) == card.steps(Machine(), GLUE, 32)


def kept_by_a_pass(model, lengths):
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        losses(model, random_items(lengths), torch.tensor(1))
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for place, storage in storages.items() if place not in weights) / sum(lengths)


@pytest.mark.parametrize("family", ["bert", "modernbert", "deberta-v2", "albert"])
def test_the_estimate_is_a_little_more_than_a_pass_keeps(tmp_path, family):
    folder = save(random_model(family, width=64, heads=4, num_hidden_layers=4), tmp_path)
    model, lengths = network(folder, dropout=0.1), [64] * 8
    with mode.using_kernels(mode.COMPILED), uncompiled():  # attention then runs in tiles, as on a T4
        assert 1 <= card.kept_bytes(model.encoder, 4, keys=64) / kept_by_a_pass(model, lengths) < 1.3
    if model.encoder.packed:
        assert 1 <= card.kept_bytes(model.encoder, 4, keys=0) / kept_by_a_pass(model, lengths) < 1.3
        one_layer = card.kept_bytes(model.encoder, 4, keys=0) / 4
        model.encoder.recompute_activations()
        kept = kept_by_a_pass(model, lengths) + one_layer
        assert 1 <= card.kept_bytes(model.encoder, 4, keys=0, recomputes=True) / kept < 1.5


@pytest.fixture(scope="module")
def base():
    """ModernBERT-base, without values."""
    config = transformers.ModernBertConfig()
    with torch.device("meta"):
        encoder = ModernBert(config, transformers.AutoModel.from_config(config).state_dict())
    return Base(None, encoder, PoolerDesign()).network(HEADS)


def test_a_pass_fits_the_card_twice_beside_the_optimiser(base):
    def tokens(machine, longest=512, **train):
        train = TrainConfig(**{"precision": machine.best_precision} | train)
        return card.max_tokens(machine, base, train, longest).value

    assert (tokens(T4), tokens(H100), tokens(Machine())) == (2048, 32_768, 2048)
    assert 2 * 2048 * card.kept_bytes(base.encoder, 2, 512) + card.state_bytes(base, 2, 1) < T4.memory
    assert tokens(T4, longest=8192) < tokens(T4) < tokens(T4, longest=32)
    assert tokens(T4, activation_checkpointing=True) > tokens(T4)
    assert tokens(H100, precision="fp32") < tokens(H100, longest=8192) == tokens(H100)
    assert tokens(replace(H100, memory=10 * GIB)) == 4096 and tokens(T4, max_tokens=77) == 77


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    left_open = dict.fromkeys(("batch_size", "accumulation", "lr", "max_tokens"))
    return write_experiment(tmp_path_factory.mktemp("toy"), train=left_open | {"recipe": "auto"})


@pytest.fixture
def fast_card(monkeypatch):
    """On which even the toy's few rows make large steps."""
    monkeypatch.setattr(Ranks, "machine", lambda _: H100)
    monkeypatch.setattr(card, "_AMPLE_STEPS", 1)


@pytest.mark.parametrize(
    ("given", "batch"),
    [((), (128, 4)), (("train.batch_size=5",), (5, 4)), (("train.accumulation=4",), (8, 4))],
)
def test_either_key_of_a_batch_keeps_both(toy, fast_card, given, batch):
    train = planned(toy, *given).settings.train
    assert (train.batch_size, train.accumulation) == batch


def test_on_another_card_a_run_keeps_its_batch_and_sizes_its_passes_anew(
    toy, fast_card, tmp_path, monkeypatch, capsys
):
    command = "train", toy, "--out", tmp_path, "--set", "train.steps=3"
    with signal_after(1):
        assert wcacl(*command) == 143
    assert "train.max_tokens = 32768" in capsys.readouterr().err
    monkeypatch.setattr(Ranks, "machine", lambda _: replace(T4, memory=GIB, speed=1e6))
    assert wcacl(*command, "--resume") == 0
    assert "train.max_tokens = 256" in capsys.readouterr().err
    written = load_experiment(tmp_path / "experiment.toml").train
    assert (written.batch_size, written.max_tokens) == (128, None)


@pytest.mark.skipif(native.instruction_set() == "portable", reason="it has no fast integers")
@pytest.mark.parametrize(("seconds_in_int8", "chosen"), [(0.5, True), (0.95, False), (2.0, False)])
def test_a_cpu_takes_int8_if_that_measures_faster_and_is_measured_once(
    tmp_path, monkeypatch, seconds_in_int8, chosen
):
    def in_a_new_process(seconds):
        speeds._speeds.cache_clear()
        monkeypatch.setattr(speeds, "_seconds", lambda product, *_: seconds if product is int8_linear else 1)
        try:
            return Machine.of(torch.device("cpu"))
        finally:
            speeds._speeds.cache_clear()

    monkeypatch.setenv("WCACL_CACHE", str(tmp_path))
    first = in_a_new_process(seconds_in_int8)
    assert first.faster_integers == ("int8",) * (chosen and not first.emulates("int8"))
    assert in_a_new_process(1 / seconds_in_int8) == first
    for file in tmp_path.rglob("*.json"):
        file.write_text('{"int8')
    assert in_a_new_process(2.0).faster_integers == ()
