"""`python -m bench.gpu`, on toys and without a GPU."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from bench import gpu, throughput
from bench.sampled_tests import outcomes_in
from bench.stages import Stage, run_side_by_side

ROOT = Path(__file__).parents[1]
HANGS_WITH_A_CHILD = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
print(child.pid)
time.sleep(600)
"""
THREE_TESTS = """
import os, pytest

@pytest.mark.parametrize("case", range(20))
def test_many(case): assert case < 20

@pytest.mark.parametrize("case", range(2))
def test_wrong(case): assert case == 7

def test_single(): assert os.getpid()
"""


def test_the_whole_command_writes_every_figure(tmp_path):
    command = [sys.executable, "-m", "bench.gpu", "--tiny", "--all", "--out", tmp_path]
    variables = os.environ | {"WCACL_KERNELS": "reference"}  # which spares the doctor most of its work
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, [done.stdout, done.stderr, *map(Path.read_text, tmp_path.glob("*.log"))]
    text = (tmp_path / "gpu.json").read_text()
    results = json.loads(text)["results"]
    assert {check["name"] for check in results["doctor"]} >= {"kernels", "graphs", "zero"}
    assert results["tests"]["passed"]
    found = results["throughput"]["modernbert"]
    assert found["recipe"]["batch_size"] * found["recipe"]["accumulation"] == 32
    assert found["contenders"]["ours"]["under_zero"] and found["against_trainer"] > 0
    assert all(0 < figures["busy_share"] <= 1 for figures in found["contenders"].values())
    assert "modernbert, compiled-trainer" in done.stdout and str(tmp_path.parent) not in text


def test_a_stage_that_fails_or_hangs_stops_no_other_and_leaves_no_process(tmp_path):
    (tmp_path / "hangs.py").write_text(HANGS_WITH_A_CHILD)
    phases = [
        gpu.Phase(5, [Stage("hangs", ["hangs"], {"PYTHONPATH": str(tmp_path)})]),
        gpu.Phase(100, [Stage("fails", ["no_such_module"])]),
        gpu.Phase(100, [Stage("later", ["this"])]),
    ]
    outcomes = gpu.run(phases, 205, tmp_path)
    statuses = {name: outcome["status"] for name, outcome in outcomes.items()}
    assert statuses == {"hangs": "out of time", "fails": "failed", "later": "passed"}
    child = int((tmp_path / "hangs.log").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_shares_of_the_tests_begin_with_one_case_of_each_and_leave_out_none(tmp_path):
    (tmp_path / "test_three.py").write_text(THREE_TESTS)
    plugin = ["pytest", "-p", "bench.sampled_tests", tmp_path / "test_three.py"]
    stages = [Stage(str(k), [*plugin, f"--share={k}/2", f"--record={tmp_path}/{k}.jsonl"]) for k in range(2)]
    run_side_by_side(stages, time.monotonic() + 120, tmp_path)
    even, odd = (list(outcomes_in(tmp_path / f"{k}.jsonl").items()) for k in range(2))
    assert len({test.partition("[")[0] for test, _ in (even[0], odd[0], even[1])}) == 3
    assert sorted(dict(even + odd).values()) == ["failed"] * 2 + ["passed"] * 21


@pytest.mark.parametrize(
    ("recorded", "status"),
    [
        ({"a": "passed", "b": "cut short"}, "passed"),
        ({"a": "passed", "b": "failed"}, "failed"),
        ({"a": "skipped", "b": "cut short"}, "out of time"),
    ],
)
def test_a_sample_that_is_cut_off_passes_only_by_its_tests(tmp_path, recorded, status):
    (tmp_path / "tests.jsonl").write_text(json.dumps(recorded) + '\n{"c": "pas')
    results = gpu.results_of({"tests": {"status": "out of time", "seconds": 9}}, [], tmp_path)
    assert results["stages"]["tests"]["status"] == status and list(results["tests_to_look_at"]) == ["b"]


@pytest.mark.parametrize(("rates", "ratio"), [((12, 3, 4), 3), ((12, 6, 4), 2), ((12, 3), None)])
def test_the_ratio_is_to_the_faster_trainer_and_a_fallback_fails(tmp_path, rates, ratio):
    for name, rate in zip(("ours", "trainer", "compiled-trainer"), rates, strict=False):
        figures = {"tokens_per_second": {"median": rate}, "fast_paths_that_failed": {"attention": "why"}}
        (tmp_path / f"bert-{name}.json").write_text(json.dumps(figures))
    results = gpu.results_of({"bert-ours": {"status": "passed", "seconds": 9}}, ["bert"], tmp_path)
    assert results["throughput"]["bert"]["against_trainer"] == ratio
    assert results["stages"]["bert-ours"]["status"] == "failed"


def test_kernels_that_overlap_count_once():
    assert throughput.covered([(20, 25), (0, 10), (2, 3), (8, 12)]) == 17
