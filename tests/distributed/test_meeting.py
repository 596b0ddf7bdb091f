"""How ranks learn their places and find each other, and what they say when they cannot."""

import os
import time
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import toy_run

from tests.distributed.forked import Job, as_torchrun, forked
from tests.distributed.launched import PATIENCE, ROOT
from wcacl_fast.errors import InputError
from wcacl_fast.training.backends.deepspeed.internals import import_deepspeed
from wcacl_fast.training.ranks import Ranks, interfaces, join, launchers, meeting
from wcacl_fast.training.wheel import require_fitting_wheel

NCCL_ERROR = """NCCL error in: NCCLUtils.cpp:94, unhandled system error, NCCL version 2.27.5
ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.
Last error:
socketStartConnect: Connect to node2<40001> failed : No route to host
Exception raised from create at NCCLUtils.cpp:94 (most recent call first):
frame #0: c10::Error::Error + 0x80 (libc10.so)
"""
SLURM_HELPER = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0", "SLURM_JOB_ID": "7"}
MPIS = {
    "Open MPI": "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK "
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MVAPICH": "MV2_COMM_WORLD_RANK MV2_COMM_WORLD_SIZE MV2_COMM_WORLD_LOCAL_RANK MV2_COMM_WORLD_LOCAL_SIZE",
    "MPICH": "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
}
every_mpi = pytest.mark.parametrize("mpi", MPIS)


def told_by(mpi, *numbers):
    return dict(zip(MPIS[mpi].split(), map(str, numbers), strict=True))


def only(variables):
    return mock.patch.dict(os.environ, variables, clear=True)


def adopted(variables):
    with only(variables):
        launchers.adopt_variables()
        return [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")]


@every_mpi
def test_mpirun_on_one_node_needs_no_address(mpi):
    assert adopted(told_by(mpi, 3, 4, 3, 4)) == ["3", "4", "3", "127.0.0.1"]


@every_mpi
def test_mpirun_inside_a_slurm_job_is_believed(mpi):
    variables = SLURM_HELPER | told_by(mpi, 5, 8, 1, 4) | {"MASTER_ADDR": "localhost"}
    assert adopted(variables) == ["5", "8", "1", "localhost"]


@every_mpi
def test_mpirun_on_several_nodes_asks_for_the_master(mpi):
    with pytest.raises(InputError, match="-x MASTER_ADDR=NODE"):
        adopted(told_by(mpi, 5, 8, 1, 4))


@every_mpi
def test_mpirun_without_a_ds_config_does_not_train_copies(mpi):
    refusal = pytest.raises(InputError, match=r"8 ranks were started.*--ds_config")
    with only(told_by(mpi, 5, 8, 1, 4)), refusal, join(deepspeed=False):
        pass


def test_srun_with_pmi_is_still_srun():
    variables = SLURM_HELPER | {"PMI_RANK": "1", "PMI_SIZE": "2", "MASTER_ADDR": "localhost"}
    assert adopted(variables) == ["1", "2", "0", "localhost"]


def test_a_launcher_that_tells_too_little_is_refused():
    with pytest.raises(InputError, match="PMI_SIZE is 2, but"):
        adopted({"PMI_RANK": "1", "PMI_SIZE": "2"})


def test_open_mpi_is_told_the_number_of_the_device():
    with only(told_by("Open MPI", 3, 4, 3, 4)):
        launchers.set_local_rank(0)  # each rank sees one GPU
        assert os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] == os.environ["LOCAL_RANK"] == "0"


def test_ranks_on_one_node_stay_on_loopback():
    with only({}):
        interfaces.choose_interface("127.0.0.1", ["127.0.0.1", "127.0.0.1"])
        assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"


def test_an_interface_that_does_not_exist_is_named():
    with only({"GLOO_SOCKET_IFNAME": "lo,nowhere7"}), pytest.raises(InputError, match="names 'nowhere7'"):
        interfaces.choose_interface("127.0.0.1", ["127.0.0.1"])


def meet_and_dawdle(variables, folder):
    os.environ.update(variables)
    (folder / variables["RANK"]).touch()
    while len(list(folder.iterdir())) < 2:
        time.sleep(0.01)
    ranks = meeting.meet(wait=timedelta(seconds=5))
    for add_up in (lambda x: ranks.total(x), lambda x: dist.all_reduce(torch.from_numpy(x))):
        time.sleep(6 * ranks.rank)
        add_up(ones := np.ones(1))
        assert ones[0] == 2
    ranks.everyones(None)


def test_the_wait_is_for_arriving_alone(tmp_path):
    first, second = (forked(meet_and_dawdle, variables, tmp_path) for variables in as_torchrun(2))
    with first as one, second as other:
        for process in (one, other):
            process.join(PATIENCE)
        assert (one.exitcode, other.exitcode) == (0, 0)


@pytest.fixture
def train(tmp_path):
    """train(each rank's variables, ...) ends, and gives rank 0's status and output."""
    experiment = toy_run.write_experiment(tmp_path, tasks=["moods"], train={"steps": 1})

    def train(own, *flags, prepare=None):
        arguments = ["train", experiment, "--out", tmp_path / "run", "--ds_config", ROOT / "ds.json", *flags]
        variables = [shared | extra for shared, extra in zip(as_torchrun(len(own)), own, strict=True)]
        with Job(tmp_path, arguments, variables, prepare) as job:
            status, output = job.statuses()[0], job.outputs()[0]
        assert "Traceback" not in output, output
        return status, output

    return train


def test_variables_that_differ_are_named(train):
    status, output = train([{"HF_HUB_OFFLINE": "1"}, {"HF_HUB_OFFLINE": ""}])
    assert status == 0
    assert "warning: HF_HUB_OFFLINE is '1' on rank 0, but not set on rank 1" in output
    assert ".deepspeed_env" in output


@pytest.mark.parametrize(("ranks_a_node", "hints"), [("1", True), ("2", False)])
def test_what_cannot_be_loaded_on_several_nodes_points_at_lost_variables(
    train, tmp_path, ranks_a_node, hints
):
    (tmp_path / "empty").mkdir()
    own = {"LOCAL_SIZE": ranks_a_node, "HF_HOME": "", "HF_HUB_OFFLINE": "1"}
    status, output = train([own, own], "--set", f"model.encoder={tmp_path / 'empty'}")
    error = output.splitlines()[-1]
    assert status == 2 and error.startswith("error: model.encoder: cannot load")
    assert ("Not set for this rank: HF_HOME" in error and ".deepspeed_env" in error) == hints


def break_the_network(place, _rank):
    def fail(*_, **__):
        raise dist.DistBackendError(NCCL_ERROR)

    def fail_in_disguise(*_, **__):
        try:
            fail()
        except RuntimeError as error:
            raise ValueError("could not broadcast the model") from error

    if place == "first contact":
        meeting.dist = mock.Mock(wraps=dist, all_reduce=fail, DistBackendError=dist.DistBackendError)
    else:
        import_deepspeed().initialize = fail if place == "initialize" else fail_in_disguise


@pytest.mark.parametrize("place", ["first contact", "initialize", "initialize, in another error"])
def test_a_fault_of_the_network_keeps_its_cause(train, place):
    status, output = train([{}], prepare=partial(break_the_network, place))
    error = output.splitlines()[-1]
    assert status == 1
    assert "Last error: socketStartConnect: Connect to node2<40001> failed : No route to host" in error
    assert "ds.json" not in error and "frame #" not in error


CU126 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
CU130 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.mark.parametrize(
    ("capability", "built_for", "remedy"),
    [
        ((7, 0), CU130, "cu126"),
        ((7, 0), CU126, None),
        ((8, 9), CU130, None),
        ((12, 0), CU126, "newer CUDA"),
        ((13, 0), CU130, None),
        ((8, 0), "sm_86 compute_86", "newer CUDA"),
        ((9, 0), "sm_90a", None),
        ((10, 3), "sm_100a compute_90a", "newer CUDA"),
    ],
)
def test_the_wheel_against_the_card(monkeypatch, capability, built_for, remedy):
    monkeypatch.setattr(torch, "version", SimpleNamespace(cuda="13.0"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", built_for.split)
    if remedy:
        with pytest.raises(InputError, match=f"sm_{capability[0]}{capability[1]}: .*{remedy}"):
            require_fitting_wheel(torch.device("cuda", 0))
    else:
        require_fitting_wheel(torch.device("cuda", 0))


def test_devices_that_stall_get_their_remedy_while_they_wait(monkeypatch, capsys):
    monkeypatch.setattr(meeting, "_SECONDS_TO_CONNECT", 0)
    monkeypatch.setattr(meeting.dist, "all_reduce", lambda _: time.sleep(0.5))
    meeting.connect_devices(Ranks(torch.device("cpu")))
    assert "NCCL_SOCKET_IFNAME" in capsys.readouterr().err
