"""Commands start quickly because they do not import what they do not need."""

import subprocess
from pathlib import Path

import pytest
from served import FOR_TRAINING, command

from wcacl_fast.config.file import load_experiment

DEMO = Path(__file__).parents[2] / "wcacl_fast" / "demo"
SLOW = ["torch", "transformers", "scipy", "sklearn", "pandas"]


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_needs_no_library_that_trains(arguments):
    assert b"usage: wcacl" in subprocess.check_output(command(*arguments, without=FOR_TRAINING))


def test_init_needs_no_library_that_is_slow_to_import(tmp_path):
    (tmp_path / "names.conll").write_text("Ada B-PER\nwrites O\n\nAsk O\nBob B-PER\n\n" * 5)
    files = [DEMO / "tickets.csv", DEMO / "urgency.csv", tmp_path / "names.conll"]
    subprocess.run(command("init", *files, "--out", tmp_path / "new.toml", without=SLOW), check=True)
    kinds = [task.kind for task in load_experiment(tmp_path / "new.toml").tasks]
    assert kinds == ["classification", "regression", "tagging"]


def test_commands_that_load_no_model_import_none_of_the_models_of_transformers():
    prelude = "import wcacl_fast.workflows.report, wcacl_fast.workflows.train"
    without = ["transformers.modeling_utils", "transformers.activations", "torch._dynamo"]
    assert b"kernels" in subprocess.check_output(command("info", without=without, prelude=prelude))
