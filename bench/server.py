"""Requests a second from `wcacl serve`, beside a `transformers` pipeline: python -m bench.server FOLDER"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import psutil
import uvloop

from bench.harness import print_table, spread, without_folders, write_report
from bench.problems import records
from wcacl_fast import api
from wcacl_fast.data.examples import fixed_order
from wcacl_fast.plan.encoders import SMALL_ENGLISH

TASK, BASELINE, BATCHED = "label", "pipeline", "pipeline, batched"


def contenders(train: Path, encoder: str, folder: Path) -> dict[str, list[object]]:
    """Gives the arguments with which Python starts each. How long the model trains changes no speed."""
    experiment = api.Experiment(
        model=api.ModelConfig(encoder=encoder),
        train=api.TrainConfig(steps=1, folds=0),
        task=[api.TaskConfig(name=TASK, train=str(train))],
    )
    run = api.train(experiment, folder / "run")
    run.export(folder / "fp32.onnx", format="onnx")
    run.export(folder / "int8.onnx", format="onnx", quantize="int8", max_loss=float("inf"))
    ours = ["-m", "wcacl_fast", "serve", "--port", 0, "--json"]
    theirs = ["-m", "bench.served_pipeline", encoder, len({row["label"] for row in records(train)})]
    return {
        BASELINE: theirs,
        BATCHED: [*theirs, "--batched"],
        "run": [*ours, run.path],
        "fp32 export": [*ours, folder / "fp32.onnx"],
        "int8 export": [*ours, folder / "int8.onnx"],
    }


@contextmanager
def started(arguments: Sequence[object], cores: Sequence[int]) -> Iterator[tuple[psutil.Popen, str]]:
    """Yields a server and the URL that it reports."""
    with psutil.Popen(
        ["taskset", "-c", ",".join(map(str, cores)), sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        env=os.environ | {"OMP_NUM_THREADS": str(len(cores))},
    ) as process:
        try:
            yield process, json.loads(process.stdout.readline())["url"]
        finally:
            process.kill()


async def ask(url: str, requests: Iterator[bytes], until: float) -> list[float]:
    """One client, which sends its next request when it has an answer. Gives the seconds of each."""
    reader, writer = await asyncio.open_connection(urlsplit(url).hostname, urlsplit(url).port)
    waits = []
    while (sent := time.perf_counter()) < until:
        writer.write(next(requests))
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(body)
        waits.append(time.perf_counter() - sent)
    writer.close()
    return waits


def measure(process: psutil.Popen, url: str, texts: list[str], clients: int, seconds: float) -> dict:
    bodies = (json.dumps({"task": TASK, "rows": [text]}).encode() for text in texts)
    head = b"POST /predict HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
    requests = cycle([head % len(body) + body for body in bodies])

    async def all_clients() -> list[list[float]]:
        return await asyncio.gather(*(ask(url, requests, start + seconds) for _ in range(clients)))

    start, busy = time.perf_counter(), sum(process.cpu_times()[:2])
    waits = [wait for client in uvloop.run(all_clients()) for wait in client]
    return {
        "requests_per_second": len(waits) / (time.perf_counter() - start),
        "milliseconds": 1e3 * median(waits),
        "cpu_milliseconds": 1e3 * (sum(process.cpu_times()[:2]) - busy) / len(waits),
    }


def summary(rounds: list[dict[str, dict]]) -> dict[str, dict]:
    """Each ratio is of figures from one round."""

    def over(other: str, name: str) -> dict[str, float]:
        key = "requests_per_second"
        return spread([each[name][key] / each[other][key] for each in rounds])

    return {
        name: {key: spread([each[name][key] for each in rounds]) for key in figures}
        | {"over_pipeline": over(BASELINE, name), "over_batched_pipeline": over(BATCHED, name)}
        for name, figures in rounds[0].items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with train.jsonl and test.jsonl, of `text` and `label`")
    parser.add_argument("--encoder", default=SMALL_ENGLISH)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=3, help="of each server in a round (default: 3)")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    texts = [row["text"] for row in records(arguments.folder / "test.jsonl")]
    texts = [texts[place] for place in fixed_order(len(texts))]  # a faster server gets no other kind of text
    *cores, last = sorted(os.sched_getaffinity(0))  # the clients take the last, unless it is the only one
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        each = contenders(arguments.folder / "train.jsonl", arguments.encoder, Path(folder))
        servers = {name: stack.enter_context(started(how, cores or [last])) for name, how in each.items()}
        os.sched_setaffinity(0, {last})
        _, *rounds = [
            {name: measure(*server, texts, arguments.clients, seconds) for name, server in servers.items()}
            for seconds in [arguments.seconds / 5, *[arguments.seconds] * arguments.rounds]
        ]
    results = summary(rounds)
    print_table(
        ["", "requests/s", "ms to wait", "ms of CPU", "over pipeline", "over batched"],
        [[name, *(figure["median"] for figure in figures.values())] for name, figures in results.items()],
    )
    conditions = {"encoder": without_folders(arguments.encoder), "server_cores": len(cores) or 1}
    write_report("server", conditions | {"clients": arguments.clients, "servers": results})


if __name__ == "__main__":
    main()
