"""What n-grams and windows add to the time of an answer: python -m bench.latency RUN FILE"""

import argparse
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness import (
    add_to_log,
    interleave,
    print_table,
    spread,
    use_our_malloc_settings,
    without_folders,
)
from bench.problems import records
from wcacl_fast.workflows.finished_run import FinishedRun


def encoder_alone(path: Path) -> FinishedRun:
    """Opens the run without its n-grams, and so that it reads only the first window of a text."""
    run = FinishedRun(path, [f"task.{FinishedRun(path).task(None).name}.windows=1"])
    run.model.network.ngrams.clear()
    return run


def measure(whole: FinishedRun, alone: FinishedRun, rows: list[dict], repeats: int) -> dict[str, dict]:
    """Each ratio is of two calls that follow each other."""

    def answer(run: FinishedRun) -> None:
        list(run.predict(None, rows))

    times = interleave({"whole": partial(answer, whole), "alone": partial(answer, alone)}, repeats)
    ratios = [ours / other for ours, other in zip(times["whole"], times["alone"], strict=True)]
    milliseconds = {name: 1e3 * median(seconds) for name, seconds in times.items()}
    return {"milliseconds": milliseconds, "ratio": spread(ratios)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run of one task")
    parser.add_argument("file", type=Path, help="rows for it, as JSON Lines")
    parser.add_argument("--rows", type=int, default=32, help="of the batch (default: 32)")
    parser.add_argument("--repeats", type=int, default=10, help="of the batch; one row gets 20 times as many")
    arguments = parser.parse_args()
    use_our_malloc_settings()
    whole, alone = FinishedRun(arguments.run), encoder_alone(arguments.run)
    batch = records(arguments.file)[: arguments.rows]
    results = {
        "shortest": measure(
            whole, alone, [min(batch, key=lambda row: len(str(row)))], 20 * arguments.repeats
        ),
        "batch": measure(whole, alone, batch, arguments.repeats),
    }
    print_table(
        ["", "ms", "ms of the encoder alone", "ratio"],
        [[name, *each["milliseconds"].values(), each["ratio"]["median"]] for name, each in results.items()],
    )
    conditions = {
        "problem": arguments.file.resolve().parent.name,
        "encoder": without_folders(whole.experiment.model.encoder),
        "ngrams": any(whole.model.network.ngrams.values()),
        "rows": len(batch),
    }
    add_to_log("latency", conditions | results)


if __name__ == "__main__":
    main()
