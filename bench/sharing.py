"""The demo on a machine where another process is busy: python -m bench.sharing"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from bench.harness import print_table, spread, write_report

SETTINGS = {
    "ours": {},
    "OpenMP's own spinning": {"GOMP_SPINCOUNT": "300000"},
    "one thread": {"OMP_NUM_THREADS": "1"},
}


def tokens_per_second(variables: dict[str, str], busy: bool, steps: int) -> float:
    keys = [f"train.steps={steps}", "train.eval_every=0", "train.checkpoint_every=0", "train.eval_rows=2"]
    with ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory())
        if busy:
            stack.callback(
                stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill
            )
        command = [
            sys.executable,
            "-m",
            "wcacl_fast",
            "train",
            "--json",
            "--set=train.recipe=paper",
            "--out",
            out,
            *(f"--set={key}" for key in keys),
        ]
        printed = subprocess.run(command, env=os.environ | variables, capture_output=True, check=True).stdout
    train = json.loads(printed)["train"]
    return train["tokens"] / train["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    results = {
        name: {
            machine: spread(
                [
                    tokens_per_second(variables, machine == "shared", arguments.steps)
                    for _ in range(arguments.repeats)
                ]
            )
            for machine in ("quiet", "shared")
        }
        for name, variables in SETTINGS.items()
    }
    rows = [[name, *(each["median"] for each in own.values())] for name, own in results.items()]
    print_table(["tokens/s", "quiet", "shared"], rows)
    write_report("sharing", results)


if __name__ == "__main__":
    main()
