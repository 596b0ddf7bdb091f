"""Answers from Python, beside ONNX Runtime on the run's own export: python -m bench.answers RUN FILE"""

import argparse
import json
import tempfile
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from scipy.special import logit
from tokenizers import Tokenizer

from bench.harness import interleave, print_table, spread, use_our_malloc_settings, write_report
from wcacl_fast import api, hardware
from wcacl_fast.inference.unlabelled import unlabelled_source
from wcacl_fast.workflows.export.quantised import quantise
from wcacl_fast.workflows.finished_run import FinishedRun

Texts = Sequence[str | tuple[str, ...]]
Answerer = Callable[[Texts], list[str]]  # to their labels

SHORT_TEXT, CALLS, BATCH = "I was charged twice for my order.", 20, 32
ORT, IN_BLOCKS = "ONNX Runtime", "int8 in blocks"


def ours(run: Path, task: str, precision: str) -> Answerer:
    loaded = api.load_run(run, [f"predict.precision={precision}"])
    return lambda texts: [row["prediction"] for row in loaded.predict(texts, task)]


def onnx_runtime(path: Path, task: str) -> Answerer:
    """In batches of like lengths. Its threads do not spin, or they would slow whoever comes next."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    described, tokenizer = json.loads(metadata["tasks"])[task], Tokenizer.from_str(metadata["tokenizer"])
    tokenizer.enable_truncation(described["max_length"])
    padding = tokenizer.padding
    tokenizer.no_padding()
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    names = [each.name for each in session.get_inputs()]
    # A calibrated task of two classes has a threshold for one, which its logit has to clear.
    bars = logit([described.get("thresholds", {}).get(label, 0.5) for label in described["labels"]])

    def answer(texts: Texts) -> list[str]:
        encoded, labels = tokenizer.encode_batch_fast(texts), [""] * len(texts)
        order = sorted(range(len(texts)), key=lambda row: len(encoded[row]))
        for rows in (order[first : first + BATCH] for first in range(0, len(order), BATCH)):
            for row in rows:
                encoded[row].pad(len(encoded[rows[-1]]), pad_id=padding["pad_id"])
            inputs = {name: np.array([getattr(encoded[row], fields[name]) for row in rows]) for name in names}
            for row, best in zip(
                rows, (session.run([described["output"]], inputs)[0] - bars).argmax(1), strict=True
            ):
                labels[row] = described["labels"][best]
        return labels

    return answer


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
    with tempfile.TemporaryDirectory() as folder:
        graphs = {
            f"{ORT}, {precision}": Path(folder, f"{precision}.onnx")
            for precision in ("fp32", "int8", IN_BLOCKS)
        }
        api.load_run(arguments.run).export(graphs[f"{ORT}, fp32"], task.name, format="onnx")
        for precision in ("int8", IN_BLOCKS):
            quantise(graphs[f"{ORT}, fp32"], graphs[f"{ORT}, {precision}"], precision == IN_BLOCKS)
        answerers = {precision: ours(arguments.run, task.name, precision) for precision in precisions}
        results = measure(
            answerers | {name: onnx_runtime(path, task.name) for name, path in graphs.items()},
            texts,
            arguments.repeats,
        )
        for name, path in graphs.items():
            results[name]["megabytes"] = path.stat().st_size / 1e6
    print_table(
        ["", "rows/s", "ms for one", "labels as fp32's", "MB"],
        [
            [
                name,
                own["rows_per_second"]["median"],
                own["milliseconds_for_one"]["median"],
                f"{own['labels_equal_to_fp32']:.1%}",
                own.get("megabytes", ""),
            ]
            for name, own in results.items()
        ],
    )
    write_report(arguments.name, {"rows": len(texts), "contenders": results})


if __name__ == "__main__":
    main()
