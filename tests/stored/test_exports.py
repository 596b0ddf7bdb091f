"""An ONNX export of any release still answers. Each was written by its release, from a run of its sample."""

import json
from pathlib import Path

import pytest
from stored import sample
from toy_kinds import nearly

from wcacl_fast import api, serving
from wcacl_fast.kinds.new_rows import unlabelled_source

HERE = Path(__file__).parent


@pytest.mark.parametrize("path", sorted(HERE.glob("exports/*.onnx")), ids=lambda path: path.stem)
def test_it_gives_the_answers_that_its_run_gave(path, tmp_path, caplog):
    release, run = path.stem.split("-")
    sample.unpack(HERE / f"{release}.zip", tmp_path)
    expected, export = json.loads((tmp_path / "expected.json").read_text())[run], serving.load(path)
    assert "does not say which tasks read two texts" in caplog.text
    for task in api.load_experiment(tmp_path / run / "experiment.toml").tasks:
        if task.kind == "qa":
            rows = task.train
        else:
            cells = (row.cells for row in unlabelled_source(task, task.train).rows(False, lists=True))
            rows = [tuple(row) if len(row) > 1 else row[0] for row in cells]
        assert export.predict(rows, task.name)[:3] == nearly(expected[task.name])


def test_a_task_that_names_no_columns_reads_a_pair_as_one():
    export = serving.load(HERE / "exports" / "0.1.0-finished.onnx")
    [pair], [other], [alone] = (export.predict([row], "ranking") for row in (("a", "x"), ("a", "y"), "a"))
    assert pair != other and pair != alone
