"""One trial of the recipe's search: python -m bench.recipe data glue --set train.steps=800

It trains a suite with `recipe = "auto"` and the given keys, and scores it on rows that are held out of the
training files. The dev files are never read, so they stay fit for reporting. In place of a suite, it takes a
problem of `bench.field`, such as field/slots.
"""

import argparse
import random
import tempfile
from pathlib import Path

from bench.field import task_of
from bench.harness import add_to_log, use_our_malloc_settings, without_folders
from bench.problems import Problem
from bench.suites import Suite
from wcacl_fast import api
from wcacl_fast.config.file import overridden

_OF_TASKS = {"class_weights", "head_type", "standardise", "weight"}


def trial(tasks: list[api.TaskConfig], overrides: list[str], out: Path) -> dict[str, object]:
    """With every setting that was given or decided, since the recipe itself changes over a search."""
    experiment = api.Experiment(train=api.TrainConfig(recipe="auto"), task=tasks)
    results = api.train(overridden(experiment, overrides), out).results
    decided = api.load_experiment(out / "experiment.toml").model_dump(exclude_defaults=True)
    decided["model"]["encoder"] = without_folders(decided["model"]["encoder"])
    decided["task"] = {
        task["name"]: own
        for task in decided["task"]
        if (own := {key: task[key] for key in sorted(task.keys() & _OF_TASKS)})
    }
    return {
        "settings": decided,
        "seconds": round(results["train"]["seconds"], 1),
        "scores": {name: round(task["score"], 2) for name, task in results["tasks"].items()},
        "average": round(results["average"], 2),
    }


def write_problem(folder: Path, out: Path) -> list[api.TaskConfig]:
    """Holds out a random 30% of its training file, always the same."""
    lines = (folder / "train.jsonl").read_bytes().splitlines()
    random.Random(0).shuffle(lines)
    held_out = len(lines) * 3 // 10
    (train := out / "train.jsonl").write_bytes(b"\n".join(lines[held_out:]))
    (dev := out / "dev.jsonl").write_bytes(b"\n".join(lines[:held_out]))
    return [task_of(folder, Problem.read(folder)[0].kind).replace(train=str(train), dev=str(dev))]


def suite_or_problem(name: str) -> Suite | Path:
    return Path(name) if name.startswith("field/") else Suite.named(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder that holds glue/ and transfer/")
    parser.add_argument(
        "suite", type=suite_or_problem, help="glue, transfer or both, and the rows: both-100. Or field/NAME"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="as for `wcacl train`")
    arguments = parser.parse_args()
    use_our_malloc_settings()
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(arguments.suite, Path):
            tasks = write_problem(arguments.data / arguments.suite, Path(folder))
        else:
            tasks = arguments.suite.write(arguments.data, Path(folder), arguments.seed, for_tuning=True)
        results = trial(tasks, [f"seed={arguments.seed}", *arguments.set], Path(folder, "run"))
    add_to_log("recipe", {"suite": str(arguments.suite), **results})
    print(results["average"], results["scores"], f"{results['seconds']} s")


if __name__ == "__main__":
    main()
