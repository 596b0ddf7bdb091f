"""An encoder that `transformers` would compute otherwise than it was trained starts no new run."""

import json
from unittest import mock

import pytest
from toy_run import signal_after, train, wcacl, write_encoder, write_experiment

from wcacl_fast.model.base import Base
from wcacl_fast.model.loading import load_base


def with_positions(folder, written):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"position_embedding_type": written}))
    return str(folder)


@pytest.mark.parametrize(
    ("model_type", "written", "command"),
    [
        ("bert", "relative_key", ["train"]),
        ("roberta", "relative_key_query", ["check"]),
        ("electra", "relative_key", ["compare", "--strategies", "uniform"]),
        ("albert", "relative_key", ["experts"]),
    ],
)
def test_ignored_positions_are_refused_by_name(tmp_path, capsys, model_type, written, command):
    toy = write_experiment(tmp_path, ("early", "late"), model_type)
    with_positions(tmp_path / "encoder", written)
    out = [] if command == ["check"] else ["--out", tmp_path / "run"]
    assert wcacl(command[0], toy, *command[1:], *out) == 2
    assert f"position_embedding_type to {written!r}" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_an_architecture_that_computes_the_setting_is_accepted(tmp_path):
    folder = write_encoder(tmp_path, "esm", position_embedding_type="rotary", pad_token_id=0)
    pretrained = load_base(str(folder))
    pretrained.require_faithful()
    assert pretrained.encoder.config.position_embedding_type == "rotary"


def test_a_leftover_that_no_release_computed_is_accepted(tmp_path):
    load_base(
        with_positions(write_encoder(tmp_path, "modernbert", pad_token_id=0), "sans_pos")
    ).require_faithful()


def test_a_run_that_was_begun_before_resumes_and_can_be_built_on(tmp_path):
    toy = write_experiment(tmp_path, ("moods",), train={"steps": 3})
    with_positions(tmp_path / "encoder", "relative_key")
    with mock.patch.object(Base, "require_faithful"), signal_after(1):
        assert wcacl("train", toy, "--out", tmp_path / "old") == 143
    assert train(toy, tmp_path / "old", resume=True)["train"]["steps"] == 3
    assert train(toy, tmp_path / "next", f"model.encoder={tmp_path / 'old'}")["train"]["steps"] == 3
