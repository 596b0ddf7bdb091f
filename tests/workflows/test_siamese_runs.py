"""Runs whose heads read the texts of a pair apart, and when the recipe chooses them."""

import numpy as np
import onnxruntime
import pytest
import tomli_w
from toy_run import PAIR, assert_same_run, signal_after, train, wcacl, write_pairs

from wcacl_fast import api
from wcacl_fast.config.file import overridden
from wcacl_fast.engine import recipe
from wcacl_fast.engine.preparation import prepare
from wcacl_fast.engine.ranks import single
from wcacl_fast.workflows.export.probe import Probe
from wcacl_fast.workflows.export.quantised import quantise
from wcacl_fast.workflows.trained_model import TrainedModel

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ROWS = [("a b c", "c a b"), ("a b c", "x y z y"), ("x z", "b a a"), ("y", "")]


@pytest.fixture
def toy(tmp_path):
    return write_pairs(tmp_path)


@pytest.mark.parametrize("key", ["train.share_rows=true", "model.adapter=lora", "train.fit_heads=true"])
def test_it_learns_resumes_answers_and_exports(toy, tmp_path, key):
    assert train(toy, tmp_path / "whole", key)["worst"] > 90
    with signal_after(7):
        assert wcacl("train", toy, "--out", tmp_path / "stopped", "--set", key)
    train(toy, tmp_path / "stopped", key, resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")

    run, names = api.load_run(tmp_path / "whole"), ["joint", "alike", "late"]
    together = list(run.predict(ROWS, names))
    assert [row["alike"]["prediction"] for row in together[:3]] == ["True", "False", "False"]
    assert [row["late"]["prediction"] for row in together[:3]] == ["False", "True", "False"]
    for name in names:
        alone = [next(iter(run.predict([row], name)))["probabilities"] for row in ROWS]
        assert [pytest.approx(row[name]["probabilities"], abs=1e-5) for row in together] == alone

    exported = names if "share_rows" in key else ["alike"]  # each adapter would be traced by itself
    run.export(tmp_path / "all.onnx", exported, format="onnx")  # which compares its logits with the run's
    quantise(tmp_path / "all.onnx", tmp_path / "int8.onnx")
    inputs = {name: rows.numpy() for name, rows in Probe(TrainedModel(tmp_path / "whole")).inputs.items()}
    whole, small = (
        np.array(onnxruntime.InferenceSession(tmp_path / name).run(None, inputs))
        for name in ("all.onnx", "int8.onnx")
    )
    assert whole.shape == (len(exported), 3, 2) and abs(small - whole).mean() < 0.05 * abs(whole).mean()


def test_what_cannot_work_is_refused(toy, tmp_path, capsys):
    assert wcacl("check", toy, "--set", "task.alike.text=one") == 2
    assert "compares two texts" in capsys.readouterr().err
    train(toy, tmp_path / "run", "train.steps=1", "model.pooling=first")
    with pytest.raises(api.InputError, match="--format onnx"):
        api.load_run(tmp_path / "run").export(tmp_path / "stock", "alike")


def test_the_recipe_takes_it_for_few_pairs_on_a_sentence_encoder(toy, monkeypatch):
    tasks = [
        PAIR | {"name": "few", "label": "alike"},
        PAIR | {"name": "told", "label": "alike", "head_type": "linear"},
        PAIR | {"name": "single", "label": "late", "text": "two"},
    ]
    toy.write_text(tomli_w.dumps({"model": {"encoder": MINILM}, "train": {"recipe": "auto"}, "task": tasks}))

    def chosen(*keys):
        prepared = prepare(overridden(api.load_experiment(toy), keys), single())
        assert [task.config for task in prepared.tasks] == prepared.experiment.task
        own, types = prepared.experiment.train, [task.head_type for task in prepared.experiment.task]
        assert own.fit_heads == ("siamese" in types)
        return [*types, own.lr, own.head_lr_factor]

    assert chosen() == ["siamese", "linear", None, 2e-4, 10]
    assert chosen("task.told.head_type=siamese") == ["siamese", "siamese", None, 5e-5, 40]
    assert chosen(f"model.encoder={toy.parent / 'encoder'}")[0] is None
    assert chosen("model.pretrained=false")[0] is None
    monkeypatch.setattr(recipe, "_ROWS_TO_READ_PAIRS_JOINTLY", 200)
    assert chosen()[0] is None
