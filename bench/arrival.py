"""How soon we reach a tuned Trainer's final score: python -m bench.arrival configs/glue-auto.toml

Trainer takes the experiment's steps, on its encoder and rows. We then make whole runs of ever more steps,
until one scores as much. Each has a new process, and its time includes importing, loading and scoring.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

from bench.harness import print_table, use_our_malloc_settings, write_report
from wcacl_fast import api
from wcacl_fast.fitting.planning import make_plan
from wcacl_fast.training.ranks import single

PARTS_OF_THE_STEPS = (1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)


def ours(experiment: api.Experiment) -> dict[str, float]:
    use_our_malloc_settings()
    with tempfile.TemporaryDirectory() as folder:
        results = api.train(experiment, Path(folder, "run")).results
    return {name: task["score"] for name, task in results["tasks"].items()}


def theirs(experiment: api.Experiment, rate: float) -> dict[str, float]:
    from bench.multitask_peer import scores  # which our processes should not have to import

    return scores(experiment, rate)


def timed(
    contender: Callable[..., dict[str, float]], experiment: api.Experiment, *more: Any
) -> dict[str, Any]:
    started = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        scores = process.submit(contender, experiment, *more).result()
    seconds, average = time.perf_counter() - started, fmean(scores.values())
    return {"steps": experiment.train.steps, "seconds": seconds, "average": average, "scores": scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiment", type=Path, help="of classes and numbers, with an encoder and steps")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--trainer-rate", type=float, default=1e-4, help="its peak (default: 1e-4)")
    arguments = parser.parse_args()
    experiment = api.load_experiment(arguments.experiment, arguments.set)
    make_plan(experiment, single())  # so that neither waits for a download or for the token cache
    trainer, runs = timed(theirs, experiment, arguments.trainer_rate), []
    for part in PARTS_OF_THE_STEPS:
        train = experiment.train.replace(steps=round(part * trainer["steps"]))
        runs.append(run := timed(ours, experiment.replace(train=train)))
        run["of_trainers_time"] = run["seconds"] / trainer["seconds"]
        if run["average"] >= trainer["average"]:
            break
    keys = "steps", "seconds", "average", "of_trainers_time"
    named = [("Trainer", trainer), *(("wcacl-fast", run) for run in runs)]
    print_table(["", *keys], ([name, *(run.get(key, 1) for key in keys)] for name, run in named))
    print(write_report("arrival", {"trainer": trainer, "ours": runs}))


if __name__ == "__main__":
    main()
