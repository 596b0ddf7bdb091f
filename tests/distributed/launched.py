"""Ranks under the real `deepspeed` launcher, which stay up and run one test's function after another.

A fresh Python costs more than most tests. As a script, this file is one such rank.
"""

import gc
import os
import pickle
import random
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil

from bench.harness import device_flag

ROOT = Path(__file__).parents[2]
PATIENCE = 300  # seconds: only a hang takes this long


def free_port():
    """Below those that the system hands out, so that no connection takes it before the ranks listen on it."""
    while True:
        port = random.SystemRandom().randrange(20_000, 29_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return str(port)


def environment(gpu=False):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    hidden = {} if gpu else {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    return os.environ | hidden | {"PATH": path, "OMP_NUM_THREADS": "1"}


def launcher(ranks, gpu=False):
    return ["deepspeed", device_flag(ranks, gpu), "--master_port", free_port()]


@contextmanager
def process_tree(command, **options):
    """Ends a launcher's ranks with it. torchrun gives each a process group of its own."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                root = psutil.Process(process.pid)
                for member in [root, *root.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


class Launched:
    def __init__(self, size, gpu=False):
        self.size, self.gpu, self.running, self.pipes = size, gpu, ExitStack(), []

    def __call__(self, function, *arguments, **options):
        """What `function(ranks, ...)` returns on rank 0. An exception on any rank fails the test."""
        try:
            if not self.pipes:
                self._start()
            for pipe in self.pipes:
                pipe.send_bytes(pickle.dumps((function, arguments, options)))
            results, failures = {}, []
            while len(results) < self.size:
                ready = wait(self.pipes, 10 if failures else PATIENCE)
                assert ready, "".join(failures) or "the ranks hang"
                rank, failure, results[rank] = pickle.loads(ready[0].recv_bytes())
                failures += [f"rank {rank}: {failure}"] if failure else []
        except BaseException:
            self.stop()  # some rank is in the middle of a collective call
            raise
        assert not failures, failures[0]
        return results[0]

    def _start(self):
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
            address = str(Path(folder, "socket"))
            server.bind(address)
            server.listen()
            server.settimeout(PATIENCE)
            self.running.enter_context(self._serving(address))
            self.pipes = [Connection(server.accept()[0].detach()) for _ in range(self.size)]

    def _serving(self, address):
        paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
        command = [*launcher(self.size, self.gpu), __file__, address]
        return process_tree(command, env=environment(self.gpu) | paths)

    def stop(self):
        self.running.close()
        self.pipes = []


def serve(address):
    from multiprocessing.connection import Client

    from wcacl_fast.training.ranks import join

    with Client(address) as pipe, join(deepspeed=True) as ranks, suppress(EOFError):
        while True:
            request = pipe.recv_bytes()
            try:
                function, arguments, options = pickle.loads(request)
                reply = None, function(ranks, *arguments, **options)
            except BaseException:
                reply = traceback.format_exc(), None
            pipe.send_bytes(pickle.dumps((ranks.rank, *reply)))
            gc.freeze()  # DeepSpeed collects garbage often, and each time would walk all the imports


if __name__ == "__main__":
    serve(sys.argv[-1])
