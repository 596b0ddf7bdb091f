"""What DeepSpeed costs on one rank, what a second rank gains, and the memory of a rank at each ZeRO stage.

    python -m bench.scale data/glue

Every candidate is a job of its own under the `deepspeed` launcher, at one thread a rank, and takes the same
steps. A step trains one batch of each GLUE task, 64 examples, and scores one and a half times as many, as the
curriculum does on average.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import torch

from bench.harness import device_flag, print_table, without_folders, write_report
from wcacl_fast.config import Experiment
from wcacl_fast.fitting import make_plan, trainer_for
from wcacl_fast.training.ranks import join

ROOT = Path(__file__).parents[1]
PLAIN, ONE, TWO = "plain", "stage 2, one rank", "stage 2"
# name -> ranks, the configuration, and a stage to put in it
CANDIDATES = {
    PLAIN: (1, None, None),
    ONE: (1, "ds.json", 2),
    TWO: (2, "ds.json", 2),
    "stage 0": (2, "ds.json", 0),
    "stage 1": (2, "ds.json", 1),
    "stage 3": (2, "configs/ds-stage3.json", 3),
}
TRAINED, SCORED = 8, 12  # batches a step


def measure(options: argparse.Namespace) -> None:
    """One rank of one candidate."""
    model, glue = {"encoder": options.encoder}, {"path": str(options.glue)}
    tables = {"model": model, "train": {"recipe": "paper"}, "glue": glue}
    with join(deepspeed=options.ds_config is not None) as ranks:
        plan = make_plan(Experiment.model_validate(tables), ranks, options.ds_config)
        loop = trainer_for(plan, ranks).loop
        feeder, ids, on_gpu = loop.feeder, count(), ranks.device.type == "cuda"

        def now() -> float:
            if on_gpu:
                torch.cuda.synchronize()
            ranks.everyones(None)  # a step lasts until its slowest rank is done
            return time.perf_counter()

        steps = []
        for step in range(1 + options.steps):
            if step == 1 and on_gpu:  # loading and the first step do not count
                torch.cuda.reset_peak_memory_stats()
            elif step == 1:
                Path("/proc/self/clear_refs").write_text("5")
            scored, trained = ([loop._items(next(ids)) for _ in range(n)] for n in (SCORED, TRAINED))
            started = now()
            feeder.fetch([feeder.score(scored)])
            between = now()
            losses = feeder.learn(trained, 0, step)
            loop.backend.step(plan.settings.train.lr)
            feeder.fetch([losses])
            tokens = sum(item.length for items in trained for item in items)
            steps.append({"tokens": tokens, "scoring": between - started, "training": now() - between})
        resident = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
        peaks = ranks.everyones(torch.cuda.max_memory_allocated() if on_gpu else resident)
        if ranks.leads:
            facts = {
                "ranks": ranks.size,
                "precision": plan.settings.train.precision,
                "peak_bytes": max(peaks),
            }
            options.report.write_text(json.dumps(facts | {"steps": steps[1:]}))


def launch(name: str, options: argparse.Namespace, folder: Path) -> dict:
    ranks, file, stage = CANDIDATES[name]
    report, flags = folder / "report.json", []
    if file:
        config = json.loads((ROOT / file).read_text())
        config["zero_optimization"]["stage"] = stage
        (folder / "ds.json").write_text(json.dumps(config))
        flags = ["--ds_config", folder / "ds.json"]
    steps = options.steps if name in (PLAIN, ONE, TWO) else 1
    launcher = [
        sys.executable,
        "-m",
        "deepspeed.launcher.runner",
        device_flag(ranks, torch.cuda.is_available()),
        "--module",
        "bench.scale",
    ]
    flags += [options.glue.resolve(), "--encoder", options.encoder, f"--steps={steps}", "--report", report]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([*launcher, *flags], cwd=ROOT, env=one_thread, stdout=subprocess.DEVNULL, check=True)
    return json.loads(report.read_text())


def seconds(result: dict, parts: tuple[str, ...] = ("scoring", "training")) -> list[float]:
    return [sum(step[part] for part in parts) for step in result["steps"]]


def ratio(first: dict, second: dict, *parts: tuple[str, ...]) -> float:
    """Step by step, since steps differ in size."""
    return statistics.median(
        a / b for a, b in zip(seconds(first, *parts), seconds(second, *parts), strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("glue", type=Path, help="the folder that holds CoLA, SST-2 and the rest")
    parser.add_argument("--encoder", default="google-bert/bert-base-uncased")
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    for internal in ("--report", "--ds_config", "--local_rank"):
        parser.add_argument(internal, type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.report:
        return measure(options)

    with tempfile.TemporaryDirectory() as folder:
        results = {name: launch(name, options, Path(folder)) for name in CANDIDATES}
    ratios = {
        "cost_of_deepspeed": ratio(results[ONE], results[PLAIN]) - 1,
        "cost_of_deepspeed_without_scoring": ratio(results[ONE], results[PLAIN], ("training",)) - 1,
        "two_ranks_over_one": ratio(results[ONE], results[TWO]),
        "two_ranks_over_plain": ratio(results[PLAIN], results[TWO]),
    }
    rows = [
        (
            name,
            each["ranks"],
            sum(s["tokens"] for s in each["steps"]) / sum(seconds(each)),
            each["peak_bytes"] / 1e9,
        )
        for name, each in results.items()
    ]
    print_table(("back end", "ranks", "tokens/s", "peak GB a rank"), rows)
    print_table(("ratio", "median"), ratios.items())
    write_report(
        "scale",
        {"encoder": without_folders(options.encoder), "threads_per_rank": 1, **ratios, "candidates": results},
    )


if __name__ == "__main__":
    main()
