"""Independent jobs, spread over the cores or the GPUs of one machine."""

import logging
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from wcacl_fast.errors import Failure, Interrupted, TrainingError
from wcacl_fast.hardware.process import own_the_process
from wcacl_fast.run.signals import deferred_signals
from wcacl_fast.training.ranks import Ranks, join

log = logging.getLogger(__name__)

Job = Callable[[Ranks], Any]  # it has to pickle, and so has its result


def run_jobs(jobs: dict[str, Job], at_once: int, ranks: Ranks, deepspeed: bool) -> dict[str, Any]:
    """Their results, by name. If one fails, the others are asked to save and stop."""
    if at_once == 1:
        return {name: job(ranks) for name, job in jobs.items()}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "wcacl_fast.engine.preparation"])  # imported once, not per job
    waiting, free, results = deque(jobs), list(range(at_once)), {}
    running: dict[Any, tuple[str, int, Any]] = {}  # the end of a pipe -> its job's name, slot and process
    threads = max(torch.get_num_threads() // min(at_once, len(jobs)), 1)
    with deferred_signals(ranks) as poll:
        try:
            while waiting or running:
                while waiting and free:
                    name, slot, (ours, theirs) = waiting.popleft(), free.pop(), context.Pipe(duplex=False)
                    arguments = jobs[name], _environment(slot, threads), deepspeed, theirs
                    running[ours] = name, slot, context.Process(target=_work, args=arguments)
                    running[ours][2].start()
                    theirs.close()
                ready = wait(list(running), timeout=0.5)
                poll()
                for pipe in ready:
                    name, slot, process = running.pop(pipe)
                    results[name] = _outcome(name, pipe, process)
                    free.append(slot)
                    log.info("Finished %s (%d of %d)", name, len(results), len(jobs))
        finally:
            _stop([process for _, _, process in running.values()])
    return {name: results[name] for name in jobs}


def _environment(slot: int, threads: int) -> dict[str, str]:
    environment = dict(os.environ) | {"OMP_NUM_THREADS": str(threads)}
    environment.pop("RANK", None)  # each job is a world of its own
    if count := torch.cuda.device_count():
        visible = environment.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        environment["CUDA_VISIBLE_DEVICES"] = visible[slot % count]
    return environment


def _work(job: Job, environment: dict[str, str], deepspeed: bool, pipe: Connection) -> None:
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    own_the_process()
    sys.stdout = sys.stderr
    logging.disable(logging.WARNING)  # the parent has read the same data, and given the same warnings
    with suppress(KeyboardInterrupt):
        try:
            with join(deepspeed) as ranks:
                outcome = job(ranks)
        except (Failure, Interrupted) as error:
            outcome = error
        pipe.send(outcome)


def _outcome(name: str, pipe: Any, process: Any) -> Any:
    try:
        outcome = pipe.recv()
    except EOFError:
        process.join()
        raise TrainingError(
            f"{name} ended with status {process.exitcode}. If memory ran out, lower --jobs. Finished runs "
            "are kept: continue with --resume."
        ) from None
    process.join()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _stop(processes: Sequence[Any]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        process.join()
