"""The rule, the encoder and the head that docs/architecture.md shows need no more than it says."""

import json
import re
from pathlib import Path

import onnxruntime
import pytest
from toy_models import random_items, random_model, save
from toy_run import assert_same_run, planned, signal_after, train, wcacl, weights, write_experiment

from tests.model.test_encoders import assert_equals_stock
from wcacl_fast import api
from wcacl_fast.batching.packing import pack
from wcacl_fast.model.encoders import PACKED
from wcacl_fast.model.heads import HEAD_TYPES
from wcacl_fast.model.loading import load_base
from wcacl_fast.plan.recipe import TRAINING


@pytest.fixture(autouse=True)
def with_the_examples(monkeypatch):
    page, names = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(), {}
    monkeypatch.setattr(TRAINING, "rules", dict(TRAINING.rules))
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    monkeypatch.setitem(PACKED, "ernie", names["Ernie"])
    monkeypatch.setitem(HEAD_TYPES, "two-layers", names["TwoLayers"])


def test_the_rule_is_logged_stored_and_kept_and_yields_to_the_user(tmp_path, capsys):
    toy, run = write_experiment(tmp_path, ("moods",), train={"recipe": "auto", "steps": 2}), tmp_path / "run"
    assert planned(toy, "train.weight_decay=0.01").settings.train.weight_decay == 0.01
    with signal_after(1):
        assert wcacl("train", toy, "--out", run) == 143
    assert "train.weight_decay = 0.1: 27 rows are easily learnt by heart" in capsys.readouterr().err
    TRAINING.rules["train.weight_decay"] = lambda _: pytest.fail("a resumed run asks no rule")
    train(toy, run, resume=True)
    assert api.load_experiment(run / "experiment.toml").train.weight_decay == 0.1
    assert "by heart" in json.loads((run / "run.json").read_text())["reasons"]["train.weight_decay"]


@pytest.mark.parametrize("use_task_id", [False, True])
def test_the_encoder_equals_transformers(tmp_path, use_task_id):
    model = random_model("ernie", use_task_id=use_task_id)
    encoder = load_base(save(model, tmp_path)).encoder
    assert encoder.packed != use_task_id
    assert_equals_stock(encoder, model, pack(random_items([4, 9])), first_only=False)


def test_the_head_learns_resumes_and_exports_beside_linear_ones(tmp_path):
    toy = write_experiment(tmp_path, ("colours", "moods", "tones"), "ernie", train={"steps": 100})
    settings = [f"task.{name}.head_type=two-layers" for name in ("colours", "moods")]
    settings += ["sampler.strategy=uniform", "train.optimizer=adamw"]
    results = train(toy, tmp_path / "run", *settings)
    assert results["worst"] > 90 and results["train"]["packed"]
    assert {name.split(".")[1] for name in weights(tmp_path / "run") if name.endswith(".hidden")} == {
        "colours",
        "moods",
    }

    with signal_after(5):
        assert wcacl("train", toy, "--out", tmp_path / "stopped", *(f"--set={one}" for one in settings))
    train(toy, tmp_path / "stopped", *settings, resume=True)
    assert_same_run(tmp_path / "run", tmp_path / "stopped")

    run = api.load_run(tmp_path / "run")  # an export is compared with its run before it is kept
    run.export(tmp_path / "all.onnx", format="onnx")
    assert len(onnxruntime.InferenceSession(tmp_path / "all.onnx").get_outputs()) == 3
    run.export(tmp_path / "linear", "tones")
    with pytest.raises(api.InputError, match="--format onnx"):
        run.export(tmp_path / "other", "moods")
