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

Outcome = tuple[dict[str, float], float]  # the scores by task, and any seconds that do not count

PARTS_OF_THE_STEPS = (1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)


def ours(experiment: api.Experiment) -> Outcome:
    use_our_malloc_settings()
    with tempfile.TemporaryDirectory() as folder:
        results = api.train(experiment, Path(folder, "run")).results
    return {name: task["score"] for name, task in results["tasks"].items()}, 0


def theirs(experiment: api.Experiment, rate: float) -> Outcome:
    from bench.multitask_peer import scores  # which our processes should not have to import

    return scores(experiment, rate)


def timed(contender: Callable[..., Outcome], experiment: api.Experiment, *more: Any) -> dict[str, Any]:
    started = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        scores, excused = process.submit(contender, experiment, *more).result()
    seconds, average = time.perf_counter() - started - excused, fmean(scores.values())
    return {"steps": experiment.train.steps, "seconds": seconds, "average": average, "scores": scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiment", type=Path, help="of classes and numbers, with an encoder and steps")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument(
        "--trainer-rates", type=float, nargs="+", default=[1e-4, 2e-4], help="the best counts"
    )
    arguments = parser.parse_args()
    experiment = api.load_experiment(arguments.experiment, arguments.set)
    make_plan(experiment, single())  # so that neither waits for a download or for the token cache
    tried = {rate: timed(theirs, experiment, rate) for rate in arguments.trainer_rates}
    trainer, runs = max(tried.values(), key=lambda run: run["average"]), []
    for part in PARTS_OF_THE_STEPS:
        train = experiment.train.replace(steps=round(part * trainer["steps"]))
        runs.append(run := timed(ours, experiment.replace(train=train)))
        run["of_trainers_time"] = run["seconds"] / trainer["seconds"]
        run["arrived"] = run["average"] >= trainer["average"]
        if run["arrived"]:
            break
    keys = "steps", "seconds", "average", "of_trainers_time", "arrived"
    named = [
        *((f"Trainer at {rate:g}", run) for rate, run in tried.items()),
        *(("wcacl-fast", run) for run in runs),
    ]
    print_table(["", *keys], ([name, *(run.get(key, "") for key in keys)] for name, run in named))
    print(write_report("arrival", {"trainer_by_rate": tried, "ours": runs}))


if __name__ == "__main__":
    main()
