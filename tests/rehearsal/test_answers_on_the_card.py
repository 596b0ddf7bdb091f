"""Scores and answers on a GPU: in fp16 where that agrees, with few waits and nothing compiled."""

from unittest import mock

import numpy as np
import pytest
import torch
import toy_run
from toy_data import LETTERS
from toy_models import HEADS, network, random_items, random_model, save

from tests.rehearsal import pretend
from tests.rehearsal.pretend import runs
from wcacl_fast import api
from wcacl_fast.hardware.ranks import single
from wcacl_fast.inference import network as inference
from wcacl_fast.inference.precision import answering
from wcacl_fast.ops import compiled


def flash_launches(counts):
    return sum(count for name, count in counts.launches.items() if name == "_flash_attention_forward")


def auto_and_exact(_, folder):
    """Each one's logits and counts, for rows that take several passes."""
    examples, found = random_items([40, 9, 25] * 10)[0].examples, []
    for precision in ("auto", "fp32"):
        model = answering(network(folder), LETTERS, precision, single(), max_tokens=100)
        assert {parameter.dtype for parameter in model.network.parameters()} == {torch.float32}
        model.head_logits(examples, HEADS[0])  # a kernel's first use checks it
        with pretend.counting() as counts:
            found.append((np.concatenate(model.shared_logits([examples] * 2, HEADS[:2]), axis=1), counts))
    return found


def encoder(folder, change=lambda _: None):
    model = random_model("bert", width=32, heads=2)
    with torch.no_grad():
        change(model)
    return save(model, folder)


def test_fp16_runs_unpadded_and_the_host_waits_once(on_cards, tmp_path):
    (fast, counts), (exact, exact_counts) = on_cards()(auto_and_exact, encoder(tmp_path))
    assert 0 < np.abs(fast - exact).max() < 0.005
    assert flash_launches(counts) > 10 and not flash_launches(exact_counts)
    assert counts.waits.total() == exact_counts.waits.total() == 1


@pytest.mark.parametrize("size", [3e3, 1e5], ids=["rounded away", "overflowing"])
def test_a_model_that_fp16_would_change_stays_in_fp32(on_cards, tmp_path, size):
    """LayerNorm takes the common offset out again, which in fp16 has cost the digits."""
    folder = encoder(tmp_path, lambda model: model.encoder.layer[0].output.dense.bias.add_(size))
    (auto, counts), (exact, _) = on_cards()(auto_and_exact, folder)
    assert np.array_equal(auto, exact) and not flash_launches(counts)


def overflowing_after_the_check(_, folder):
    examples = random_items([40, 9])[0].examples
    fast, exact = (answering(network(folder), LETTERS, name, single()) for name in ("auto", "fp32"))
    assert fast.packer.network is not fast.network
    fast.packer.network.encoder.layers[0].up_weight.data.mul_(1e7)
    return [model.head_logits(examples, HEADS[0]) for model in (fast, exact)]


def test_rows_that_overflow_are_computed_again(on_cards, tmp_path):
    assert np.array_equal(*on_cards()(overflowing_after_the_check, encoder(tmp_path)))


def compiles(_, folder, worthwhile):
    model, seen = answering(network(folder), LETTERS, "fp32", single()), []
    model.network.register_forward_pre_hook(lambda *_: seen.append(compiled._compiles.get()))
    with mock.patch.object(inference, "_TOKENS_WORTH_COMPILING", worthwhile):
        for _ in range(3):
            model.head_logits(random_items([40])[0].examples, HEADS[0])
    return seen


def test_only_a_large_job_compiles(on_cards, tmp_path):
    assert on_cards()(compiles, encoder(tmp_path), 100) == [False, False, True]


def error_of_the_answers(_, path, dev):
    rows = [line.split(",") for line in dev.read_text().splitlines()[1:]]
    answers = api.load_run(path).predict([text for text, _ in rows])
    return np.mean(
        [abs(row["prediction"] - float(truth)) for row, (_, truth) in zip(answers, rows, strict=True)]
    )


def test_the_printed_score_is_that_of_the_answers(on_cards, tmp_path):
    """An error in the labels' unit shows even the rounding."""
    toy = runs.write_toy(tmp_path, ("shares",), train={"eval_rows": None})
    toy.write_text(toy.read_text().replace('kind = "regression"', 'kind = "regression", metric = "mae"'))
    path, dev = runs.on(on_cards, None, toy, tmp_path / "run").path, tmp_path / "shares-dev.csv"
    printed = toy_run.results(path)["tasks"]["shares"]["metrics"]["mae"]
    assert on_cards()(error_of_the_answers, path, dev) == pytest.approx(printed, abs=1e-7)
    assert error_of_the_answers(None, path, dev) != pytest.approx(printed, abs=1e-7)
