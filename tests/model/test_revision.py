"""`model.revision`, on a cache of the hub that holds two versions of one model."""

import json
import tomllib
from unittest.mock import patch

import pytest
import tomli_w
import torch
from huggingface_hub import constants
from toy_models import random_model, save
from toy_run import assert_same_run, planned, signal_after, train, wcacl, write_experiment

from wcacl_fast.model.loading import load_base
from wcacl_fast.plan import effort

NAME, OLD, NEW = "someone/encoder", "a" * 40, "b" * 40


@pytest.fixture
def main(tmp_path, monkeypatch):
    """Goes offline, and gives the file that says where the branch `main` points."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--someone--encoder"
    for commit, layers in ((OLD, 1), (NEW, 2)):
        save(random_model("bert", num_hidden_layers=layers), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text(OLD)
    (repository / "refs" / "main").write_text(OLD)
    return repository / "refs" / "main"


def revision_of(run):
    return tomllib.loads((run / "experiment.toml").read_text())["model"].get("revision")


def test_every_file_comes_from_the_revision(main):
    main.write_text(NEW)
    old = main.parents[1] / "snapshots" / OLD
    modules = [{"type": "x.Transformer", "path": ""}, {"type": "x.Pooling", "path": "pool"}]
    (old / "modules.json").write_text(json.dumps(modules))
    (old / "pool").mkdir()
    (old / "pool" / "config.json").write_text('{"pooling_mode": "mean"}')
    (old / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    tagged, latest = (load_base(NAME, revision=revision, pooling="auto") for revision in ("v1", None))
    assert (tagged.commit, len(tagged.encoder.layers), tagged.design.pooling) == (OLD, 1, "mean")
    assert (latest.commit, len(latest.encoder.layers), latest.design.pooling) == (NEW, 2, "first")
    assert (tagged.trained_length, latest.trained_length) == (20, None)


@pytest.mark.parametrize("revision", [None, "main"])
def test_a_resumed_run_keeps_its_commit_when_the_branch_has_moved(main, tmp_path, revision):
    toy = write_experiment(
        tmp_path, ("moods",), model={"encoder": NAME, "revision": revision}, train={"steps": 4}
    )
    train(toy, tmp_path / "whole")
    with signal_after(2):
        assert wcacl("train", toy, "--out", tmp_path / "cut") == 143
    main.write_text(NEW)
    train(toy, tmp_path / "cut", resume=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert revision_of(tmp_path / "cut") == OLD
    stored = tmp_path / "cut" / "experiment.toml"
    assert planned(stored).base.commit == OLD and planned(toy).base.commit == NEW
    assert planned(stored, f"model.encoder={tmp_path / 'encoder'}").settings.model.revision is None


def test_an_update_starts_again_from_the_commit_and_the_layers_of_the_first_run(main, tmp_path):
    main.write_text(NEW)
    write_experiment(tmp_path, ("colours",))
    tables = {"train": {"precision": "fp32"}, "task": [{"name": "colours", "train": "colours-train.csv"}]}
    for name, model in (("first", {"encoder": NAME, "layers": 1}), ("second", {"encoder": "first"})):
        (tmp_path / f"{name}.toml").write_text(tomli_w.dumps(tables | {"model": model}))
    with (
        patch.multiple(effort, FOLDS=2, _FOR_OTHERS=(1, 2)),
        patch("wcacl_fast.fitting.folds._harm", return_value=None),
    ):
        train(tmp_path / "first.toml", tmp_path / "first")
        first = planned(tmp_path / "first.toml")
        main.write_text(OLD)
        second = planned(tmp_path / "second.toml")
    assert second.settings.train.restart and second.settings.model.revision is None
    torch.testing.assert_close(second.base.encoder.state_dict(), first.base.encoder.state_dict())


@pytest.mark.parametrize(
    ("encoder", "message"),
    [(NAME, "at model.revision 'v9'"), ("encoder", "is a folder"), (None, "name that as `encoder`")],
)
def test_a_revision_that_cannot_be_had_is_refused(main, tmp_path, capsys, encoder, message):
    assert wcacl("check", write_experiment(tmp_path, model={"encoder": encoder, "revision": "v9"})) == 2
    assert message in capsys.readouterr().err
