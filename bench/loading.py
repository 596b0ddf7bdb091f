"""How loading and a training step grow with a task's rows: python -m bench.loading"""

import argparse
import csv
import os
import string
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from transformers import BertConfig, BertTokenizer

from bench.harness import interleave, print_table, spread, write_report
from bench.workload import MAX_LENGTH, Workload
from wcacl_fast import hardware
from wcacl_fast.config import TaskConfig
from wcacl_fast.tasks import Task, load_tasks
from wcacl_fast.training.multitask import MultiTaskLoop

WORDS_PER_ROW, STEPS = 30, 20
LETTERS = string.ascii_lowercase
WORDS = [a + b + c for a in LETTERS for b in LETTERS for c in "aeiou"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
TOKENIZER = BertTokenizer(vocab={word: number for number, word in enumerate(VOCABULARY)})
# So small that any cost of the rows would show in its step.
MODEL = BertConfig(
    vocab_size=len(VOCABULARY),
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=1,
    intermediate_size=256,
)


def write_task(folder: Path, rows: int) -> TaskConfig:
    words, path = np.random.default_rng(0).choice(WORDS, (rows, WORDS_PER_ROW)), folder / f"{rows}.csv"
    with path.open("w", newline="") as file:
        lines = ([" ".join(row), number % 3] for number, row in enumerate(words.tolist()))
        csv.writer(file).writerows([["text", "label"], *lines])
    return TaskConfig(name="task", train=str(path))


def load(config: TaskConfig, cache: Path | None = None) -> Task:
    """With no `cache`, into an empty one."""
    os.environ["WCACL_CACHE"] = str(cache or tempfile.mkdtemp(dir=Path(config.train).parent))
    return load_tasks([config.replace(max_length=MAX_LENGTH)], TOKENIZER, {})[0]


def take_steps(loop: MultiTaskLoop) -> None:
    for _ in range(STEPS):
        loop.advance()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000, help="of the smaller task")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    sizes, results = (arguments.rows, 10 * arguments.rows), {}
    precision = hardware.Machine.of(hardware.default_device()).best_precision
    with tempfile.TemporaryDirectory() as name:
        configs = [write_task(Path(name), rows) for rows in sizes]
        cached = [partial(load, config, Path(name)) for config in configs]
        loops = [Workload([task()], MODEL, None, precision).loop(10**6, "fresh") for task in cached]
        cases = {
            "first load": [partial(load, config) for config in configs],
            "from the cache": cached,
            f"{STEPS} steps": [partial(take_steps, loop) for loop in loops],
        }
        for case, calls in cases.items():
            seconds = interleave(dict(zip(map(str, sizes), calls, strict=True)), arguments.repeats)
            small, large = map(np.array, seconds.values())
            results[case] = {"seconds": {rows: spread(each) for rows, each in seconds.items()}}
            results[case]["ratio"] = spread(large / small)
    print_table(
        ["", *(f"{rows:,} rows, ms" for rows in sizes), "ratio", "least", "most"],
        (
            [case, *(1e3 * each["median"] for each in result["seconds"].values()), *result["ratio"].values()]
            for case, result in results.items()
        ),
    )
    print(write_report("loading", results))


if __name__ == "__main__":
    main()
