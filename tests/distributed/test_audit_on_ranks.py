"""`wcacl audit` under a launcher lists what one process lists."""

import json

import pytest
from toy_run import wcacl, write_encoder
from workflows.test_audit import SPOILT, written

from tests.distributed.forked import Job, as_torchrun


def test_two_ranks_equal_one_process_with_solved_heads_and_with_steps(tmp_path, ds_config):
    encoder = write_encoder(tmp_path / "encoder", num_hidden_layers=1)
    experiment = written(tmp_path, encoder, names=["colour", "count"], steps=4, folds=2)
    pair = (
        "--set",
        'task.count.text=["text", "id"]',
        "--set",
        "task.count.head_type=linear",
    )  # it has to train
    command = [
        "audit",
        experiment,
        *pair,
        "--set",
        "model.dropout=0.0",
        "--copy",
        "id",
        "--all-rows",
        "--out",
    ]
    with Job(
        tmp_path, [*command, tmp_path / "two.jsonl", "--ds_config", ds_config(2)], as_torchrun(2)
    ) as job:
        assert wcacl(*command, tmp_path / "one.jsonl") == 0
        assert job.statuses() == [0, 0], job.outputs()
    assert ["240 row(s)" in output for output in job.outputs()] == [True, False]
    one, two = (
        {(row["task"], row["id"]): row["doubt"] for row in map(json.loads, path.read_text().splitlines())}
        for path in (tmp_path / "one.jsonl", tmp_path / "two.jsonl")
    )
    assert two == pytest.approx(one, abs=0.1)
    assert {*[row for task, row in two if task == "colour"][: len(SPOILT)]} == {*SPOILT}
