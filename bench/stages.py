"""Runs Python modules side by side, each with a log, and ends those that outlast their time."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

PASSED, FAILED, OUT_OF_TIME = "passed", "failed", "out of time"
_ROOT = Path(__file__).parents[1]


class Stage(NamedTuple):
    name: str  # also that of its log
    command: Sequence[object]  # what follows `python -m`
    variables: Mapping[str, str] = {}
    output: Path | None = None  # for its standard output, which otherwise goes to the log


def run_side_by_side(stages: Sequence[Stage], deadline: float, logs: Path) -> dict[str, dict]:
    """Each stage's status and seconds. `deadline` is a reading of `time.monotonic`."""
    started, outcomes = time.monotonic(), {}
    with ExitStack() as cleanup:
        running = {stage.name: _start(stage, logs, cleanup) for stage in stages}
        while running:
            time.sleep(0.1)
            for name, process in list(running.items()):
                status = {None: OUT_OF_TIME, 0: PASSED}.get(process.poll(), FAILED)
                if status != OUT_OF_TIME or time.monotonic() > deadline:
                    outcomes[name] = {"status": status, "seconds": round(time.monotonic() - started)}
                    del running[name]
    return {stage.name: outcomes[stage.name] for stage in stages}


def _start(stage: Stage, logs: Path, cleanup: ExitStack) -> subprocess.Popen:
    log = cleanup.enter_context((logs / f"{stage.name}.log").open("w"))
    process = subprocess.Popen(
        [sys.executable, "-um", *map(str, stage.command)],
        cwd=_ROOT,
        env=os.environ | stage.variables,
        stdin=subprocess.DEVNULL,
        stdout=cleanup.enter_context(stage.output.open("w")) if stage.output else log,
        stderr=log,
    )
    cleanup.callback(_end, process)
    return process


def _end(process: subprocess.Popen) -> None:
    """With its ranks and compilers, which would go on using the card. Ranks have groups of their own."""
    if process.poll() is None:
        parent = psutil.Process(process.pid)
        for each in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
