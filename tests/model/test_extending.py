"""The encoder and the head that docs/architecture.md shows need nothing but their line in a table."""

import re
from pathlib import Path

import onnxruntime
import pytest
from toy_models import random_items, random_model, save
from toy_run import assert_same_run, signal_after, train, wcacl, weights, write_experiment

from tests.model.test_encoders import assert_equals_stock
from wcacl_fast import api
from wcacl_fast.batching.packing import pack
from wcacl_fast.model.encoders import PACKED
from wcacl_fast.model.heads import HEAD_TYPES
from wcacl_fast.model.loading import load_base


@pytest.fixture(autouse=True)
def with_the_examples(monkeypatch):
    page, names = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(), {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    monkeypatch.setitem(PACKED, "ernie", names["Ernie"])
    monkeypatch.setitem(HEAD_TYPES, "two-layers", names["TwoLayers"])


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
