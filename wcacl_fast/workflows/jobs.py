"""Independent jobs, spread over the cores or the GPUs of one machine."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, ProcessPoolExecutor, wait
from multiprocessing.queues import SimpleQueue
from typing import Any

import torch

from wcacl_fast.errors import Interrupted, TrainingError
from wcacl_fast.process import own_the_process
from wcacl_fast.run.signals import deferred_signals
from wcacl_fast.training.ranks import Ranks, join

log = logging.getLogger(__name__)

Job = Callable[[Ranks], Any]  # it has to pickle, and so has its result


def run_jobs(jobs: Mapping[str, Job], at_once: int, ranks: Ranks, deepspeed: bool) -> list[Any]:
    """Returns their results in order. If one fails, the others are asked to save and stop."""
    if at_once == 1:
        return [job(ranks) for job in jobs.values()]
    workers, context = min(at_once, len(jobs)), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "wcacl_fast.fitting"])  # imported once, not by each worker
    slots, others = context.SimpleQueue(), set(multiprocessing.active_children())
    for slot in range(workers):
        slots.put(slot)
    setup = slots, dict(os.environ), max(torch.get_num_threads() // workers, 1)
    with deferred_signals(ranks) as poll, ProcessPoolExecutor(workers, context, _set_up, setup) as pool:
        names = {pool.submit(_work, job, deepspeed): name for name, job in jobs.items()}
        waiting = set(names)
        try:
            while waiting:
                done, waiting = wait(waiting, timeout=0.5, return_when=FIRST_COMPLETED)
                poll()
                for future in done:
                    future.result()
                    log.info("Finished %s (%d of %d)", names[future], len(jobs) - len(waiting), len(jobs))
        except BrokenExecutor:
            raise TrainingError(
                "One of the runs was ended from outside. If memory ran out, lower --jobs. Finished runs are "
                "kept: continue with --resume."
            ) from None
        finally:
            for worker in set(multiprocessing.active_children()) - others if waiting else ():
                worker.terminate()
    return [future.result() for future in names]


def _set_up(slots: "SimpleQueue[int]", environment: dict[str, str], threads: int) -> None:
    """The fork server's own environment is that of its first use."""
    os.environ.clear()
    os.environ.update(environment, OMP_NUM_THREADS=str(threads))
    os.environ.pop("RANK", None)  # each worker is a world of its own
    if count := torch.cuda.device_count():
        visible = environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[slots.get() % count]
    torch.set_num_threads(threads)
    own_the_process()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and stops its workers
    sys.stdout = sys.stderr
    logging.disable(logging.WARNING)  # the parent has read the same data, and given the same warnings


def _work(job: Job, deepspeed: bool) -> Any:
    try:
        with join(deepspeed) as ranks:
            return job(ranks)
    except Interrupted as stop:  # its run is saved, and the pool would hand it the next job
        os._exit(128 + stop.signal)
