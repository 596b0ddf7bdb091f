"""What every benchmark shares: interleaved timing, and a report that names the machine."""

import json
import os
import platform
import re
import shlex
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from wcacl_fast import process

RESULTS = Path(os.environ.get("WCACL_RESULTS") or Path(__file__).parent / "results")


def use_our_malloc_settings() -> None:
    """As the command line makes them. Every contender gets them."""
    process.own_the_process()
    process.keep_freed_memory()


def _seconds(candidate: Callable[[], object]) -> float:
    start = time.perf_counter()
    candidate()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def interleave(candidates: dict[str, Callable[[], object]], repeats: int) -> dict[str, list[float]]:
    """Seconds per call, after one call to warm up. Candidates take turns, so drift hits them all alike."""
    rounds = [{name: _seconds(call) for name, call in candidates.items()} for _ in range(1 + repeats)]
    return {name: [times[name] for times in rounds[1:]] for name in candidates}


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def device_flag(ranks: int, gpu: bool) -> str:
    """For the `deepspeed` launcher, which under --num_gpus ignores CUDA_VISIBLE_DEVICES."""
    if gpu and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")):
        return "--include=localhost:" + ",".join(visible.split(",")[:ranks])
    return f"--num_gpus={ranks}"


def hardware() -> dict[str, object]:
    capabilities = torch.cpu.get_capabilities()
    return {
        "cpu": capabilities["cpu_name"],
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "native_bf16": any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "system": platform.platform(),
    }


def without_folders(argument: str) -> str:
    """Reports are published, so of a path outside the working folder only the last name is kept."""
    return re.sub(r"(^|=)(/|~|\.\./)(.*/)?(?=[^/])", r"\1", argument)


def _report(results: object) -> dict[str, object]:
    command = ["python", "-m", f"bench.{Path(sys.argv[0]).stem}", *map(without_folders, sys.argv[1:])]
    versions = {package: metadata.version(package) for package in ("numpy", "torch", "transformers")}
    versions["python"] = platform.python_version()
    return {
        "format": 1,
        "command": shlex.join(command),
        "hardware": hardware(),
        "versions": versions,
        "results": results,
    }


def write_report(name: str, results: object, folder: Path | None = None) -> Path:
    """Write NAME.json, by default in bench/results."""
    path = (folder or RESULTS) / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(_report(results), indent=2) + "\n")
    return path


def add_to_log(name: str, results: object) -> None:
    """Add a line to bench/results/NAME.jsonl, for a study that takes many commands."""
    RESULTS.mkdir(exist_ok=True)
    # One unbuffered write, so that the lines of two processes cannot mix.
    with (RESULTS / f"{name}.jsonl").open("ab", buffering=0) as log:
        log.write(f"{json.dumps(_report(results))}\n".encode())


def read_log(name: str) -> list[dict]:
    """Gives the results of each line, oldest first."""
    return [json.loads(line)["results"] for line in (RESULTS / f"{name}.jsonl").read_text().splitlines()]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*header, box=None)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*(f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    Console(markup=False).print(table)
