"""Passes fit the card, and one that does not is split."""

import random
from itertools import count
from unittest import mock

import pytest
import torch
import toy_run
from toy_models import random_model, save

from tests.distributed.runs import ALONE
from tests.rehearsal import pretend
from tests.rehearsal.pretend import kernels, runs
from tests.rehearsal.pretend.cards import GIB
from wcacl_fast import api

MIB = 2**20
FOR_PART_OF_A_STEP = 3 * MIB // 2


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    train, sampler = {"steps": 3, "accumulation": 24}, {"strategy": "uniform"}
    return runs.write_toy(tmp_path_factory.mktemp("toy"), train=train, sampler=sampler)


@pytest.fixture(scope="module")
def on_the_cpu(toy):
    return runs.train(ALONE, toy, toy.parent / "cpu")


def assert_split_without_harm(outcome, expected, device):
    shortages = [text for text in outcome.warnings if "ran out of memory" in text]
    assert shortages and all(text.startswith(device) for text in shortages)
    assert not outcome.fallbacks
    assert outcome.error_from(expected) < runs.TOLERANCES["fp32"]
    losses = [[line["loss"] for line in toy_run.lines(run.path)] for run in (outcome, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize(("stage", "short", "graphs"), [(None, 0, False), (None, 0, True), (2, 1, True)])
def test_a_pass_that_does_not_fit_is_split(on_cards, toy, on_the_cpu, tmp_path, stage, short, graphs):
    free, zero = {short: FOR_PART_OF_A_STEP}, {"reduce_bucket_size": 20_000}
    outcome = runs.on(on_cards, stage, toy, tmp_path / "run", zero=zero, free=free, cuda_graphs=graphs)
    assert_split_without_harm(outcome, on_the_cpu, f"cuda:{short}")
    assert bool(outcome.replays) == graphs


def short_once(*arguments, capturing, at, **options):
    """In that backward pass through an activation, counted within captures or outside them."""
    run, numbers = kernels.run, count(1)

    def failing(op, *rest):
        is_counted = "gelu_backward" in op.name() and torch.cuda.is_current_stream_capturing() == capturing
        if is_counted and next(numbers) == at:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return run(op, *rest)

    with mock.patch.object(kernels, "run", failing):
        return runs.train(*arguments, **options)


@pytest.mark.parametrize(("capturing", "at"), [(False, 8), (True, 2)])
def test_what_the_step_had_added_is_not_counted_twice(on_cards, toy, on_the_cpu, tmp_path, capturing, at):
    options = {"capturing": capturing, "at": at, "cuda_graphs": capturing, "max_tokens": 500}
    outcome = runs.on(on_cards, None, toy, tmp_path / "run", short_once, **options)
    assert_split_without_harm(outcome, on_the_cpu, "cuda:0")


def test_a_sequence_that_fits_only_without_graphs_is_trained_without(on_cards, tmp_path):
    toy = runs.write_toy(tmp_path, train={"steps": 2, "batch_size": 2, "accumulation": 1, "max_tokens": 1})
    outcome = runs.on(on_cards, None, toy, tmp_path / "run", short_once, capturing=True, at=1)
    [warning] = outcome.fallbacks
    assert "goes on without graphs" in warning
    assert outcome.error_from(runs.train(ALONE, toy, tmp_path / "cpu")) < runs.TOLERANCES["fp32"]


def complaint(*arguments, **options):
    with pytest.raises(api.TrainingError) as caught:
        runs.train(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("stage", "key"), [(None, "train.activation_checkpointing"), (3, "train.max_tokens")]
)
def test_a_run_that_cannot_be_helped_names_the_key_to_set(on_cards, toy, tmp_path, stage, key):
    free = dict.fromkeys([0, 1], 2**14 if stage is None else MIB)
    message = runs.on(on_cards, stage, toy, tmp_path / "run", complaint, free=free)
    assert "ran out of memory" in message and key in message


def on_a_nearly_full_card(*arguments, **options):
    """The recipe sets aside a GiB for libraries, so the steps get only the other."""
    with pretend.only_free(2 * GIB + 64 * MIB):
        return runs.train(*arguments, free={0: GIB}, **options)


def test_a_card_without_bf16_gets_fp16_and_passes_that_fit(on_cards, tmp_path):
    """Without flash attention, these 32 rows of 512 tokens would keep over a GiB of scores."""
    model = random_model("bert", width=32, heads=4, num_hidden_layers=4, max_position_embeddings=512)
    rng, encoder = random.Random(0), save(model, tmp_path / "encoder")
    rows = (f"{' '.join(rng.choices('abcdefgh', k=510))},{rng.choice('xy')}\n" for _ in range(50))
    (tmp_path / "long.csv").write_text("text,label\n" + "".join(rows))
    (tmp_path / "long.toml").write_text(
        f'model.encoder = "{encoder}"\n[[task]]\nname = "long"\ntrain = "long.csv"'
    )
    settings = {"recipe": "auto", "steps": 1, "epochs": 1, "eval_rows": 1, "calibrate": False}
    outcome = runs.on(
        on_cards,
        None,
        tmp_path / "long.toml",
        tmp_path / "run",
        on_a_nearly_full_card,
        pretend.T4,
        **settings,
    )
    assert api.load_experiment(outcome.path / "experiment.toml").train.precision == "fp16"
    assert outcome.steps[0].launches["copy to the device"] > 1
    assert not [text for text in outcome.warnings if "memory" in text] + outcome.fallbacks
