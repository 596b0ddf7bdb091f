"""Answers from Python, in each precision: python -m bench.answers RUN FILE"""

import argparse
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from bench.harness import interleave, print_table, spread, use_our_malloc_settings, write_report
from wcacl_fast import api, hardware
from wcacl_fast.kinds.new_rows import unlabelled_source
from wcacl_fast.workflows.finished_run import FinishedRun

Texts = Sequence[str | tuple[str, ...]]
Answerer = Callable[[Texts], list[str]]  # to their labels

SHORT_TEXT, CALLS = "I was charged twice for my order.", 20


def ours(run: Path, task: str, precision: str) -> Answerer:
    loaded = api.load_run(run, [f"predict.precision={precision}"])
    return lambda texts: [row["prediction"] for row in loaded.predict(texts, task)]


def measure(answerers: dict[str, Answerer], texts: Texts, repeats: int) -> dict[str, dict]:
    short = [SHORT_TEXT if isinstance(texts[0], str) else (SHORT_TEXT, "Yes.")]
    labels: dict[str, list[str]] = {}
    bulk = interleave(
        {name: lambda name=name: labels.update({name: answerers[name](texts)}) for name in answerers}, repeats
    )
    single = interleave(
        {name: lambda own=own: [own(short) for _ in range(CALLS)] for name, own in answerers.items()},
        5 * repeats,
    )
    return {
        name: {
            "rows_per_second": spread([len(texts) / own for own in bulk[name]]),
            "milliseconds_for_one": spread([1e3 * own / CALLS for own in single[name]]),
            "labels_equal_to_fp32": float(np.mean(np.array(labels[name]) == np.array(labels["fp32"]))),
        }
        for name in answerers
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run")
    parser.add_argument("file", help="rows for a task of the kind classification")
    parser.add_argument("--task")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--name", default="answers", help="of the report")
    arguments = parser.parse_args()
    use_our_malloc_settings()
    task = FinishedRun(arguments.run).task(arguments.task)
    rows = islice(unlabelled_source(task.config, arguments.file).rows(labelled=False), arguments.rows)
    texts = [cells[0] if len(cells) == 1 else tuple(cells) for _, cells in rows]
    precisions = dict.fromkeys(
        ["fp32", hardware.Machine.of(hardware.default_device()).best_precision, "int8"]
    )
    answerers = {precision: ours(arguments.run, task.name, precision) for precision in precisions}
    results = measure(answerers, texts, arguments.repeats)
    print_table(
        ["", "rows/s", "ms for one", "labels as fp32's"],
        [
            [
                name,
                own["rows_per_second"]["median"],
                own["milliseconds_for_one"]["median"],
                f"{own['labels_equal_to_fp32']:.1%}",
            ]
            for name, own in results.items()
        ],
    )
    write_report(arguments.name, {"rows": len(texts), "contenders": results})


if __name__ == "__main__":
    main()
