"""What each launcher tells a process, put in the words of `deepspeed` and `torchrun`."""

import os
import subprocess
from typing import NamedTuple

from wcacl_fast.errors import InputError

_DEFAULT_PORT = "29500"


class _Launcher(NamedTuple):
    """The names of its variables."""

    rank: str
    size: str
    local_rank: str
    local_size: str = ""


def _mpi(prefix: str) -> _Launcher:
    return _Launcher(*(f"{prefix}_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))


_OPEN_MPI = _mpi("OMPI_COMM_WORLD")
_SLURM = _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
_LAUNCHERS = (
    _OPEN_MPI,
    _mpi("MV2_COMM_WORLD"),  # MVAPICH
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
    _SLURM,  # after those: in a job, mpirun's ranks inherit these from the helper that it started with srun
    _mpi("PMI"),  # Cray's; srun sets some of these too
)


def world_size() -> int:
    launcher = _launcher()
    return int(os.environ.get(launcher.size if launcher else "WORLD_SIZE", 1))


def adopt_variables() -> None:
    """Sets RANK, WORLD_SIZE, MASTER_ADDR and their like, if the launcher has other names for them."""
    env = os.environ
    if launcher := _launcher():
        if launcher.local_size in env:
            env["LOCAL_SIZE"] = env[launcher.local_size]
        env.update(
            RANK=env[launcher.rank], WORLD_SIZE=env[launcher.size], LOCAL_RANK=env[launcher.local_rank]
        )
        in_slurm = launcher is _SLURM
        if not env.get("MASTER_ADDR"):
            env["MASTER_ADDR"] = _first_slurm_node() if in_slurm else _only_node()
        if not env.get("MASTER_PORT"):
            env["MASTER_PORT"] = (
                str(20_000 + int(env["SLURM_JOB_ID"]) % 10_000) if in_slurm else _DEFAULT_PORT
            )
    env.setdefault("LOCAL_RANK", "0")


def set_local_rank(number: int) -> None:
    """DeepSpeed takes it for the device's number, and insists that Open MPI says the same."""
    os.environ["LOCAL_RANK"] = str(number)
    if _OPEN_MPI.local_rank in os.environ:
        os.environ[_OPEN_MPI.local_rank] = str(number)


def ranks_on_this_node() -> int | None:
    """As `deepspeed` and mpirun tell it. None under `torchrun` and `srun`."""
    return int(os.environ["LOCAL_SIZE"]) if "LOCAL_SIZE" in os.environ else None


def _launcher() -> _Launcher | None:
    """None if RANK is set already, or if this process is the only one."""
    env = os.environ
    if "RANK" in env:
        return None
    started = [each for each in _LAUNCHERS if int(env.get(each.size, 1)) > 1]
    known = next((each for each in started if each.rank in env and each.local_rank in env), None)
    if started and not known:
        size = started[0].size
        raise InputError(
            f"{size} is {env[size]}, but this launcher does not tell a process its place. Set RANK, "
            "LOCAL_RANK and WORLD_SIZE for each."
        )
    return known


def _first_slurm_node() -> str:
    listing = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    return subprocess.check_output(listing, text=True).split()[0]


def _only_node() -> str:
    if ranks_on_this_node() != world_size():
        raise InputError(
            "mpirun started ranks on several nodes, and does not tell them where rank 0 is. Name that node: "
            "`-x MASTER_ADDR=NODE` for Open MPI, `-genv MASTER_ADDR NODE` for MPICH and Intel MPI."
        )
    return "127.0.0.1"
