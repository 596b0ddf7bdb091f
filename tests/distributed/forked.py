"""Ranks that a test may kill or starve. They fork from a server that has done the slow imports."""

import multiprocessing
import os
import sys
import time
from contextlib import ExitStack, contextmanager
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from tests.distributed.launched import PATIENCE, ROOT, Launched, environment, free_port, serve


def start_server():
    """DeepSpeed chooses its device when it is imported, and these ranks stay on the CPU."""
    forkserver.set_forkserver_preload(["tests.distributed.preloaded"])
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    with mock.patch.dict(os.environ, environment(), PYTHONPATH=path):
        forkserver.ensure_running()


@contextmanager
def forked(target, *arguments):
    start_server()
    process = multiprocessing.get_context("forkserver").Process(target=target, args=arguments, daemon=True)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def as_torchrun(size):
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]


class Forked(Launched):
    """The same without the launcher, each of whose ranks takes seconds to start."""

    def _serving(self, address):
        ranks = ExitStack()
        for variables in as_torchrun(self.size):
            ranks.enter_context(forked(_serve, variables, address))
        return ranks


class Job(ExitStack):
    """`wcacl ARGUMENTS` in one process for each of `variables`. Each first calls `prepare(rank)`."""

    def __init__(self, folder, arguments, variables=({},), prepare=None):
        super().__init__()
        self.logs, self.processes = [Path(folder, f"rank-{rank}.log") for rank in range(len(variables))], []
        for rank, (own, log) in enumerate(zip(variables, self.logs, strict=True)):
            log.write_text("")
            self.processes.append(self.enter_context(forked(_command, rank, own, log, arguments, prepare)))

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert all(process.is_alive() for process in self.processes), self.outputs()
            assert time.monotonic() < deadline, "the ranks hang"
            time.sleep(0.01)

    def signal(self, number, ranks=None):
        for rank in range(len(self.processes)) if ranks is None else ranks:
            os.kill(self.processes[rank].pid, number)

    def statuses(self):
        """None for a rank that is still running."""
        for process in self.processes:
            process.join(PATIENCE)
        return [process.exitcode for process in self.processes]

    def outputs(self):
        return [log.read_text() for log in self.logs]


def _serve(variables, address):
    os.environ.update(variables)
    serve(address)


def _command(rank, variables, log, arguments, prepare):
    from wcacl_fast.cli import main

    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.environ.update(variables)
    if prepare:
        prepare(rank)
    sys.exit(main([str(argument) for argument in arguments]))
