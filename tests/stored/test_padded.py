"""What the first release stored of the families that it ran padded keeps its tanh pooler, and its results."""

import json
from pathlib import Path

import pytest
import torch
from stored import sample
from stored.padded_sample import FAMILIES
from toy_kinds import nearly
from toy_run import results, signal_after, train, weights

from wcacl_fast import api

pytestmark = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    sample.unpack(Path(__file__).with_name("padded") / "0.1.0.zip", folder)
    return folder


def test_a_model_gives_its_answers_also_when_it_is_built_on(stored, tmp_path, family):
    expected, run = (
        nearly(json.loads((stored / "expected.json").read_text())[family]),
        stored / family / "finished",
    )
    assert sample.answers(run) == expected
    assert train(stored / f"{family}.toml", tmp_path, f"model.encoder={run}", "train.steps=0")["train"][
        "packed"
    ]
    assert sample.answers(tmp_path) == expected


def test_a_checkpoint_ends_where_its_run_did(stored, family):
    stopped = stored / family / "stopped"
    with signal_after(-1) as taken:
        train(stored / f"{family}.toml", stopped, resume=True)
    assert taken == [3, 4] and not results(stopped)["train"]["packed"]
    torch.testing.assert_close(weights(stopped), weights(stored / family / "finished"), rtol=0, atol=2e-3)


def test_an_export_answers_as_the_run_does_or_is_refused(stored, tmp_path, family):
    run = api.load_run(stored / family / "finished")
    if family in ("electra", "modernbert"):
        with pytest.raises(api.InputError, match="--format onnx"):
            run.export(tmp_path / "out", "classification")
    else:  # an export is compared with its run before it is kept
        run.export(tmp_path / "out", "classification")
        assert (tmp_path / "out" / "model.safetensors").is_file()
