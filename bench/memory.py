"""Peak memory of a command on a large table: python -m bench.memory COMMAND"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tomli_w
import torch
from transformers import BertConfig, BertModel

from bench.harness import print_table, write_report
from bench.loading import TOKENIZER, WORDS
from wcacl_fast.model.storage import save_stock

FEW_ROWS = 2000
MEDIAN_WORDS, MOST_WORDS = 20, 250  # equal lengths would hide what a library keeps for each shape
# So small that whatever grew with the rows or the steps would show.
MODEL = BertConfig(
    vocab_size=len(TOKENIZER),
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=1,
    intermediate_size=64,
)
# A process counts its parent's memory towards its own peak, so it is started by a small one.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss, usage.ru_utime + usage.ru_stime)
"""


def write_table(path: Path, rows: int, classes: int) -> Path:
    random, words = np.random.default_rng(0), np.array(WORDS)
    lengths = random.lognormal(np.log(MEDIAN_WORDS), 0.8, rows).clip(1, MOST_WORDS).astype(int)
    with path.open("w") as file:
        file.write("text,label\n")
        for number, length in enumerate(lengths):
            file.write(f"{' '.join(random.choice(words, length).tolist())},class {number % classes}\n")
    return path


def write_encoder(folder: Path) -> None:
    torch.manual_seed(0)
    save_stock(BertModel(MODEL), TOKENIZER, folder / "encoder")


def measure(*arguments: object) -> dict[str, float]:
    command = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "wcacl_fast", *map(str, arguments)]
    kibibytes, seconds = map(float, subprocess.check_output(command).split())
    return {"peak_mib": kibibytes / 1024, "cpu_seconds": seconds}


def write_experiment(table: Path) -> Path:
    experiment = {
        "model": {"encoder": "encoder"},
        "train": {"recipe": "paper", "epochs": 1, "eval_rows": 1000},
        "task": [{"name": "task", "train": table.name}],
    }
    table.with_suffix(".toml").write_text(tomli_w.dumps(experiment))
    return table.with_suffix(".toml")


def training(folder: Path, arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    experiment = write_experiment(write_table(folder / "table.csv", arguments.rows, arguments.classes))
    yield f"check, {arguments.rows:,} rows", measure("check", experiment)
    for steps in (arguments.steps // 10, arguments.steps):
        flags = "--out", folder / str(steps), f"--set=train.steps={steps}"
        yield f"train, {steps:,} steps", measure("train", experiment, *flags)


def answering(folder: Path, arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    run, out, classes = folder / "run", folder / "answers.jsonl", arguments.classes
    experiment = write_experiment(write_table(folder / "few.csv", 4 * classes + 100, classes))
    measure("train", experiment, "--out", run, "--set=train.steps=2")
    for rows in (FEW_ROWS, arguments.rows):
        table = write_table(folder / "table.csv", rows, classes)
        flags = ["--data", table] if arguments.command == "evaluate" else [table, "--out", out]
        flags += ["--rows", 100] * (arguments.command == "suggest")
        flags += [f"--set={key}" for key in arguments.set]
        yield f"{arguments.command}, {rows:,} rows", measure(arguments.command, run, *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("train", "predict", "evaluate", "suggest"))
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--classes", type=int, default=5)
    parser.add_argument("--steps", type=int, default=5000, help="of the longer run of `train`")
    parser.add_argument("--set", action="append", default=[], help="for all but `train`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["WCACL_CACHE"] = str(folder / "cache")
        write_encoder(folder)
        results = dict((training if arguments.command == "train" else answering)(folder, arguments))
    print_table(["", "peak MiB", "CPU seconds"], ([case, *row.values()] for case, row in results.items()))
    print(write_report(f"memory-{arguments.command}-{arguments.classes}-classes", results))


if __name__ == "__main__":
    main()
