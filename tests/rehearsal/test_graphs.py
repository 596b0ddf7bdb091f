"""Passes replayed from graphs change no result, and a pass that cannot be replayed is computed instead."""

import tomllib
from unittest import mock

import pytest
import tomli_w
import torch
import torch.nn.functional as F
import toy_run

from tests.distributed.runs import ALONE
from tests.rehearsal.pretend import graphs, runs
from wcacl_fast.training.backends.graphs import Graphs

REPTILE = {"steps": 2, "tasks_per_step": 2, "inner_steps": 2}
WITH_DROPOUT = {
    "bf16": (None, {"train": {"precision": "bf16"}}),
    "several passes a step": (
        None,
        {"train": {"max_tokens": 150}},
    ),
    "fp16": (None, {"train": {"precision": "fp16"}}),
    "int8": (None, {"train": {"precision": "int8"}}),
    "lora": (None, {"model": {"adapter": "lora", "frozen": True}}),
    "pals": (
        None,
        {"model": {"adapter": "pals", "pal_width": 10, "pal_heads": 2}, "train": {"precision": "bf16"}},
    ),
    "spans": (None, {"tasks": ("early", "late"), "train": {"accumulation": 1}}),
    "reptile": (1, {"meta": REPTILE, "train": {"steps": None, "precision": "bf16"}}),
    "uneven ranks": (2, {"train": {"batch_size": 3, "accumulation": 1, "precision": "fp16"}}),
    "an idle rank": (0, {"train": {"batch_size": 1, "accumulation": 1}}),
}


def never_replaying(*arguments, **options):
    """With the shapes that graphs have, since PyTorch's dropout masks depend on them."""
    with mock.patch.object(Graphs, "of", return_value=None):
        return runs.train(*arguments, **options)


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_replays_give_the_very_same_weights(on_cards, tmp_path, name):
    stage, tables = WITH_DROPOUT[name]
    model = {"dropout": 0.1} | tables.get("model", {})
    experiment = runs.write_toy(tmp_path, **tables | {"model": model})
    replayed = runs.on(on_cards, stage, experiment, tmp_path / "replayed")
    computed = runs.on(on_cards, stage, experiment, tmp_path / "computed", never_replaying)
    assert replayed.replays > 2 and not computed.replays and not replayed.fallbacks
    assert computed.moved
    toy_run.assert_same_run(replayed.path, computed.path)


def test_windows_are_pooled_in_replays_on_two_cards_as_on_the_cpu(on_cards, tmp_path):
    toy = runs.write_toy(tmp_path, ("colours",), model={"max_length": 8}, train={"steps": 6})
    experiment = tomllib.loads(toy.read_text())
    experiment["task"][0]["windows"] = 2
    toy.write_text(tomli_w.dumps(experiment))
    outcome = runs.on(on_cards, 2, toy, tmp_path / "cards")
    assert outcome.replays > 2 and not outcome.fallbacks
    assert outcome.error_from(runs.train(ALONE, toy, tmp_path / "cpu")) < runs.TOLERANCES["fp32"]


@pytest.mark.parametrize(("stage", "precision"), [(None, "fp32"), (None, "int8"), (2, "fp16")])
def test_a_sampled_backward_pass_runs_without_graphs(on_cards, tmp_path, stage, precision):
    """Other ranks or roundings make other draws. Such a run still ends nearer the exact one than it began."""
    toy = runs.write_toy(tmp_path, sampler={"strategy": "uniform"})
    outcome = runs.on(on_cards, stage, toy, tmp_path / "cards", backward="sampled", precision=precision)
    assert not (outcome.replays or outcome.fallbacks)
    assert 0.01 < outcome.error_from(runs.train(ALONE, toy, tmp_path / "exact")) < 1
    if precision == "fp32":
        on_the_cpu = runs.train(ALONE, toy, tmp_path / "cpu", backward="sampled")
        assert outcome.error_from(on_the_cpu) < runs.TOLERANCES["fp32"]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return runs.write_toy(tmp_path_factory.mktemp("toy"), sampler={"strategy": "uniform"})


@pytest.fixture(scope="module")
def on_the_cpu(toy):
    return runs.train(ALONE, toy, toy.parent / "cpu")


def losing_kernels(ranks, *arguments, lost, **options):
    """The last rank's graphs lack so many of their last kernels."""
    end = graphs.CUDAGraph.capture_end

    def end_early(graph):
        end(graph)
        if ranks.rank == ranks.size - 1:
            del graph.calls[-lost:]

    with mock.patch.object(graphs.CUDAGraph, "capture_end", end_early):
        return runs.train(ranks, *arguments, **options)


@pytest.mark.parametrize(("stage", "lost", "wrong"), [(None, 20, "gradients"), (2, 10_000, "losses")])
def test_a_wrong_replay_is_found_and_leaves_no_trace(on_cards, toy, on_the_cpu, tmp_path, stage, lost, wrong):
    outcome = runs.on(on_cards, stage, toy, tmp_path / "run", losing_kernels, lost=lost)
    [warning] = outcome.fallbacks
    assert f"replay's {wrong} are off" in warning
    assert (outcome.replays > 1) == (stage is not None), "rank 0 goes on replaying, unless its check failed"
    assert outcome.error_from(on_the_cpu) < runs.TOLERANCES["fp32"]


def checked_loss(logits, classes):
    assert logits.isfinite().all()
    return F.cross_entropy(logits, classes, reduction="none")


def spoiling_loss(logits, classes):
    """Only a capture notices this kind of wait."""
    if torch.cuda.is_current_stream_capturing():
        graphs.GENERATOR.is_stuck = True
    torch.cuda.synchronize()
    return F.cross_entropy(logits, classes, reduction="none")


@pytest.mark.parametrize(
    ("loss", "why"), [(checked_loss, "synchronizing"), (spoiling_loss, "during capture")]
)
def test_a_loss_that_waits_for_the_device_is_not_captured(on_cards, toy, on_the_cpu, tmp_path, loss, why):
    outcome = runs.on(on_cards, None, toy, tmp_path / "run", losses={"colours": loss}, cuda_graphs=True)
    [warning] = outcome.fallbacks
    assert why in warning and not outcome.replays
    assert outcome.error_from(on_the_cpu) < runs.TOLERANCES["fp32"]


class Annealed:
    """So slowly that two calls in a row agree. A graph would keep the factor that it was captured with."""

    def __init__(self):
        self.calls = 0

    def __call__(self, logits, classes):
        self.calls += 1
        return 0.99**self.calls * F.cross_entropy(logits, classes, reduction="none")


def test_by_default_a_user_s_loss_is_called_for_every_pass(on_cards, toy, tmp_path):
    losses = {"colours": Annealed()}
    default = runs.on(on_cards, None, toy, tmp_path / "default", losses=losses)
    computed = runs.on(on_cards, None, toy, tmp_path / "computed", losses=losses, cuda_graphs=False)
    assert default.error_from(computed) < 1e-4
