"""Every way to start ranks ends in the same run."""

import json
import os
import shutil
import socket
from subprocess import PIPE
from types import SimpleNamespace

import pytest
import toy_run

from tests.distributed.forked import Job, as_torchrun
from tests.distributed.launched import PATIENCE, ROOT, environment, free_port, launcher, process_tree
from tests.distributed.runs import ALONE, assert_same_run, run


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    train = {"steps": 4, "optimizer": "sgd", "lr": 0.1, "log_every": 1}
    experiment = toy_run.write_experiment(folder, model={"dropout": 0.0}, train=train)
    start = run(ALONE, experiment, folder / "start", overrides=["train.steps=0"])
    return SimpleNamespace(file=experiment, start=start, end=run(ALONE, experiment, folder / "end"))


def arguments(plain, out):
    return ["train", plain.file, "--out", out, "--ds_config", ROOT / "ds.json", "--json"]


def call(*command):
    with process_tree(command, env=environment(), cwd=ROOT, stdout=PIPE, stderr=PIPE, text=True) as process:
        stdout, stderr = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, stderr
    return SimpleNamespace(stdout=stdout, stderr=stderr)


def test_the_deepspeed_launcher_runs_the_script(plain, tmp_path):
    finished = call(*launcher(2), "wcacl_fast/train.py", *arguments(plain, tmp_path)[1:])
    assert_same_run(tmp_path, plain.end, plain.start)
    assert finished.stderr.count("2 rank(s)") == finished.stdout.count('"average"') == 1


def test_torchrun_prints_results_alone(plain, tmp_path):
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-port", free_port()]
    finished = call(*torchrun, "-m", "wcacl_fast", *arguments(plain, tmp_path))
    assert_same_run(tmp_path, plain.end, plain.start)
    assert json.loads(finished.stdout) == toy_run.results(tmp_path)
    assert "2 rank(s)" in finished.stderr
    warnings = [line for line in finished.stderr.splitlines() if "warning" in line.lower()]
    tasks = toy_run.results(tmp_path)["tasks"].values()
    assert warnings == [f"warning: {of_score}" for task in tasks for of_score in task.get("warnings", ())]


def test_srun_on_two_nodes(plain, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(
        '#!/bin/sh\n[ "$*" = "show hostnames n[1-2]" ] && printf "127.0.0.1\\nlocalhost\\n"\n'
    )
    scontrol.chmod(0o755)
    step = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "MASTER_PORT": free_port(),
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "n[1-2]",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_LOCALID": "0",
    }
    with Job(
        tmp_path, arguments(plain, tmp_path / "run"), [step | {"SLURM_PROCID": task} for task in "01"]
    ) as job:
        assert job.statuses() == [0, 0], job.outputs()
    assert "2 rank(s)" in job.outputs()[0]
    assert_same_run(tmp_path / "run", plain.end, plain.start)


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_open_mpi(plain, tmp_path):
    mpirun = ["mpirun", "-np", "2", "--oversubscribe", "--bind-to", "none", "--allow-run-as-root"]
    on_loopback = ["--mca", "oob_tcp_if_include", "lo", "-x", f"MASTER_PORT={free_port()}"]
    finished = call(*mpirun, *on_loopback, "python", "-m", "wcacl_fast", *arguments(plain, tmp_path))
    assert_same_run(tmp_path, plain.end, plain.start)
    assert finished.stderr.count("2 rank(s)") == 1


@pytest.mark.parametrize(
    "variables", [{}, {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}], ids=["shell", "sbatch"]
)
def test_no_launcher_is_one_rank(plain, tmp_path, variables):
    with Job(tmp_path, arguments(plain, tmp_path / "run"), [variables]) as job:
        assert job.statuses() == [0], job.outputs()
    assert "1 rank(s)" in job.outputs()[0]
    assert_same_run(tmp_path / "run", plain.end, plain.start)


def test_a_port_in_use_is_named(plain, tmp_path):
    first, _ = as_torchrun(2)
    with (
        socket.create_server(("127.0.0.1", int(first["MASTER_PORT"]))),
        Job(tmp_path, arguments(plain, tmp_path / "run"), [first]) as job,
    ):
        assert job.statuses() == [2], job.outputs()
    assert f"cannot meet at 127.0.0.1:{first['MASTER_PORT']}" in job.outputs()[0]


def test_several_ranks_need_a_ds_config(plain, tmp_path):
    with Job(tmp_path, ["train", plain.file, "--out", tmp_path / "run"], as_torchrun(2)) as job:
        assert job.statuses() == [2, 2]
    assert "--ds_config" in job.outputs()[0]
    assert not (tmp_path / "run").exists()
