"""ONNX exports beside their run, a bare session and a pipeline: python -m bench.serving RUN TASK=FILE..."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np
import onnx_ir
import onnxruntime
from tokenizers import Tokenizer

from bench.harness import print_table, spread, write_report
from wcacl_fast import api, serving
from wcacl_fast.data.formats.questions import read_passages
from wcacl_fast.inference.onnx import MARGINS, outputs_of
from wcacl_fast.kinds import TaskSpec
from wcacl_fast.kinds.new_rows import unlabelled_source
from wcacl_fast.workflows.export.int8 import quantise

SHORT_TEXT, CALLS, BATCH, TURNS = "I was charged twice for my order.", 40, 48, 3
NEAR = 0.01  # of the range of a regression's answers: two numbers so near are the same answer
COLD = {
    "serving": "from wcacl_fast import serving; serving.load({export!r}).predict([{text!r}], {task!r})",
    "pipeline": "from transformers import pipeline; pipeline('text-classification', {model!r})({text!r})",
}

Answerer = Callable[[list[str]], object]
Clock = Callable[[], float]
CLOCKS: dict[str, Clock] = {
    "wall": time.perf_counter,
    "cpu": lambda: time.process_time() + sum(os.times()[2:4]),  # for a machine that others use too
}


def rows_of(task: TaskSpec, file: str, most: int) -> list:
    source = unlabelled_source(task.config, file)
    if task.kind.name == "qa":
        rows = ((one.text, passage.context) for passage in read_passages(source) for one in passage.questions)
    else:
        rows = (tuple(row.cells) for row in source.rows(labelled=False, lists=True))
    return [row if len(row) > 1 else row[0] for row in islice(rows, most)]


def share_equal(ours: Sequence[dict], expected: Sequence[dict]) -> float:
    """An answer is a whole row's prediction, with its `sure` and without its scores."""

    def decided(answer: dict) -> tuple:
        found = answer["prediction"]
        if isinstance(found, list):
            found = [one | {"score": None} if isinstance(one, dict) else one for one in found]
        return found, answer.get("sure")

    if isinstance(expected[0]["prediction"], float):
        values, wanted = (np.array([row["prediction"] for row in rows]) for rows in (ours, expected))
        return float(np.mean(np.abs(values - wanted) <= NEAR * np.ptp(wanted)))
    return float(np.mean([decided(one) == decided(other) for one, other in zip(ours, expected, strict=True)]))


def batch_gap(export: serving.Export, name: str, rows: list) -> float:
    """Gives the most by which a logit differs between a row alone and among others.

    It is measured twice: on the bare graph in one batch of unlike lengths, and as `serving` computes it.
    """
    task, model = export.task(name), export.model
    examples = next(task.stream(unlabelled_source(task.config, rows), export.sequencer))
    output = outputs_of(task)[:1]
    [together] = model.run(output, examples, range(len(examples)))
    alone = (model.run(output, examples, [number])[0][0] for number in range(len(examples)))
    gaps = [one - row[: len(one)] for one, row in zip(alone, together, strict=True)]
    served = np.concatenate([model.logits(row, task) for row in examples.parts(1)])
    return max(float(np.abs(gap).max()) for gap in [*gaps, served - model.logits(examples, task)])


def without_close_calls(path: Path) -> serving.Export:
    """The same graph, whose precise branch is never asked."""
    model = onnx_ir.load(path)
    model.metadata_props.pop(MARGINS, None)
    onnx_ir.save(model, rough := path.with_stem(f"{path.stem}-rough"))
    return serving.load(rough)


def agreement(run: api.Run, exports: dict[str, serving.Export], task: str, rows: list, clock: Clock) -> dict:
    """The contenders take turns, and a speed is the median of one's turns."""
    answers, speeds = {}, defaultdict(list)
    for name, answerer in [*({"run": run} | exports).items()] * TURNS:
        list(answerer.predict(rows[:1], task))
        started = clock()
        answers[name] = list(answerer.predict(rows, task))
        speeds[name].append(len(rows) / (clock() - started))
    return {
        "rows": len(rows),
        "equal": {name: share_equal(answers[name], answers["run"]) for name in exports},
        "batch_gap": batch_gap(exports["int8"], task, rows[:BATCH]),
        "rows_per_second": {name: median(each) for name, each in speeds.items()},
    }


def bare(path: Path, task: str) -> Answerer:
    """It finds the likeliest output, and does no other decoding."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    tokenizer = Tokenizer.from_str(metadata["tokenizer"])
    outputs = [json.loads(metadata["tasks"])[task]["output"]]
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    fields = {given.name: fields[given.name] for given in session.get_inputs()}

    def answer(texts: list[str]) -> object:
        row = tokenizer.encode(texts[0])
        feed = {name: np.array([getattr(row, field)]) for name, field in fields.items()}
        return session.run(outputs, feed)[0].argmax()

    return answer


def one_by_one(answer: Answerer, texts: Sequence[str]) -> Callable[[], object]:
    remaining = cycle(texts)
    return lambda: answer([next(remaining)])


def compared(ours: Callable, theirs: Callable, calls: int, turns: int, clock: Clock) -> dict:
    """They take turns of so many calls, after one to warm up. Each ratio is of two turns' medians."""

    def seconds(call: Callable) -> float:
        started = clock()
        call()
        return clock() - started

    times = [
        [median(seconds(call) for _ in range(calls)) for call in (ours, theirs)] for _ in range(1 + turns)
    ]
    first, second = np.transpose(times[1:])
    return {"ratio": spread((first / second).tolist()), "seconds": [median(first), median(second)]}


def timings(
    run: api.Run, exports: dict[str, serving.Export], task: str, rows: list, repeats: int, clock: Clock
) -> dict:
    """The pipeline has the run's encoder under a new head, which takes as long as a trained one."""
    names = {"export": str(exports["int8"].path), "model": str(run.path / "model"), "task": task}
    commands = ([sys.executable, "-c", code.format(text=SHORT_TEXT, **names)] for code in COLD.values())
    starts = (partial(subprocess.run, command, check=True, capture_output=True) for command in commands)
    found = {"cold start, int8": compared(*starts, 1, repeats, clock)}
    own_texts = [row if isinstance(row, str) else " ".join(row) for row in rows]
    for name, export in exports.items():
        sides = partial(export.predict, task=task), bare(export.path, task)
        for measure, texts in {"one short text": [SHORT_TEXT], "one row of the file": own_texts}.items():
            ours, theirs = (one_by_one(side, texts) for side in sides)
            found[f"{measure}, {name}"] = compared(ours, theirs, CALLS, 3 * repeats, clock)
    return found


def exported(run: api.Run, tasks: list[str], folder: Path) -> dict[str, serving.Export]:
    whole, small = (folder / f"{len(tasks)}-{name}.onnx" for name in ("fp32", "int8"))
    run.export(whole, tasks, format="onnx")
    quantise(whole, small)
    return {"fp32": serving.load(whole), "int8": serving.load(small)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run")
    parser.add_argument("files", nargs="+", metavar="TASK=FILE", help="the first, of single texts, is timed")
    parser.add_argument("--rows", type=int, default=500, help="of each file (default: 500)")
    parser.add_argument("--repeats", type=int, default=3, help="of the timings; 0 leaves them out")
    parser.add_argument("--clock", choices=list(CLOCKS), default="wall")
    parser.add_argument("--name", default="serving", help="of the report")
    arguments = parser.parse_args()
    run, files = api.load_run(arguments.run), dict(each.split("=", 1) for each in arguments.files)
    clock, tasks, times = CLOCKS[arguments.clock], {}, {}
    with tempfile.TemporaryDirectory() as folder:
        exports = exported(run, list(files), Path(folder))
        contenders = exports | {"int8, one pass": without_close_calls(exports["int8"].path)}
        sizes = {name: export.path.stat().st_size for name, export in exports.items()}
        for task, file in files.items():
            rows = rows_of(exports["fp32"].task(task), file, arguments.rows)
            tasks[task] = agreement(run, contenders, task, rows, clock)
        if arguments.repeats:
            first, *others = files
            exports = exported(run, [first], Path(folder)) if others else exports
            rows = rows_of(exports["fp32"].task(first), files[first], CALLS)
            times = timings(run, exports, first, rows, arguments.repeats, clock)
    print_table(
        ["task", "equal, fp32", "int8", "one pass", "batch gap", "rows/s, run", "fp32", "int8", "one pass"],
        [
            [task, *(f"{x:.1%}" for x in each["equal"].values()), f"{each['batch_gap']:.1e}"]
            + [round(speed) for speed in each["rows_per_second"].values()]
            for task, each in tasks.items()
        ],
    )
    print_table(
        ["", "ms", "ms of the other", "ratio"],
        [
            [name, *(1e3 * x for x in each["seconds"]), f"{each['ratio']['median']:.3f}"]
            for name, each in times.items()
        ],
    )
    write_report(arguments.name, {"clock": arguments.clock, "bytes": sizes, "tasks": tasks, "timings": times})


if __name__ == "__main__":
    main()
