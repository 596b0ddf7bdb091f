"""The engine and the loader for other trainers drive a strategy alike."""

from collections import defaultdict

import pytest
import torch
from toy_run import loop_of, planned, train, weights, write_experiment

from wcacl_fast.training.loop import Loop


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_experiment(tmp_path_factory.mktemp("toy"), train={"steps": 40, "checkpoint_every": 0})


def test_under_reuse_no_batch_is_skipped(toy, monkeypatch):
    loop, numbers = (
        loop_of(planned(toy, "sampler.scoring=reuse")),
        defaultdict(list),
    )

    def note(_, ids, lr):
        for task, number in map(loop.driver.locate, ids):
            numbers[task].append(number)

    monkeypatch.setattr(Loop, "_train", note)
    while loop.step < loop.steps:
        loop.advance()
    assert len(numbers) == 3 and all(own == list(range(len(own))) for own in numbers.values())


@pytest.mark.parametrize("setting", ["sampler.strategy=robust", "sampler.scoring=reuse"])
def test_the_choices_do_not_depend_on_when_losses_are_read(toy, tmp_path, setting):
    for every in (1, 1000):
        train(toy, tmp_path / str(every), setting, f"train.log_every={every}")
    torch.testing.assert_close(weights(tmp_path / "1"), weights(tmp_path / "1000"), rtol=0, atol=0)
