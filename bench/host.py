"""What the host needs to issue a step, at ModernBERT's depth and so small a width that nothing else counts.

    deepspeed --num_gpus 1 --module bench.host
    deepspeed --num_gpus 2 --module bench.host

A GPU idles for as long as its host takes beyond the step's computing. This runs on a CPU, at one thread a
rank. The engine takes the paths of a GPU, but without graphs, under the automatic recipe. Stock
`transformers` takes one pass over as many rows, with a fused AdamW and clipping.
"""

import argparse
import random
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForSequenceClassification

from bench.harness import interleave, print_table, spread, use_our_malloc_settings, write_report
from wcacl_fast.config import Experiment
from wcacl_fast.fitting import make_plan, trainer_for
from wcacl_fast.ops import mode
from wcacl_fast.training.loop import Loop
from wcacl_fast.training.ranks import Ranks, join
from wcacl_fast.workflows.doctor.specimens import families, write_encoder

ROOT = Path(__file__).parents[1]
STOCK, PLAIN, ZERO = "transformers", "plain", "ZeRO-2"
ROWS_A_TASK, WORDS = 320, range(2, 9)


class Calls(TorchDispatchMode):
    """Counts the operator calls that would launch a kernel, and so no views and no empty tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.by_namespace: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, _: Any, arguments: tuple = (), options: dict | None = None) -> Any:
        if not (op.is_view or "empty" in op.name() or "_unsafe_view" in op.name()):
            self.by_namespace[op.namespace] += 1
        return op(*arguments, **options or {})


def experiment_in(folder: Path, layers: int, width: int) -> Experiment:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": width * 3 // 2}
    as_released = {"attention_dropout": 0.0, "mlp_dropout": 0.0, "classifier_pooling": "mean"}
    encoder = write_encoder(folder, "modernbert", families()["modernbert"] | sizes | as_released)
    encoder = encoder.rename(folder / "encoder")  # the ranks compare its name
    draw, tasks = random.Random(0), []
    for name in ("first", "second", "third"):
        texts = (" ".join(draw.choices("abcdefghijklmnop", k=draw.choice(WORDS))) for _ in range(ROWS_A_TASK))
        path = folder / f"{name}.csv"
        path.write_text("text,label\n" + "".join(f"{text},{draw.choice('xy')}\n" for text in texts))
        tasks.append({"name": name, "train": str(path)})
    train = {"recipe": "auto", "steps": 100_000, "precision": "fp32", "cuda_graphs": False}
    return Experiment.model_validate({"model": {"encoder": str(encoder)}, "train": train, "task": tasks})


def loop_of(experiment: Experiment, ranks: Ranks, ds_config: Path | None) -> Loop:
    return trainer_for(make_plan(experiment, ranks, ds_config), ranks).loop


def stock_step(loop: Loop) -> Callable[[], None]:
    """Its batch is ready before the clock starts, while the engine draws and packs its own."""
    train, examples = loop.experiment.train, loop.tasks[0].train
    model = AutoModelForSequenceClassification.from_pretrained(
        loop.experiment.model.encoder, use_kernels=False
    )
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), train.lr, fused=True)
    lengths = torch.tensor(examples.lengths[: train.batch_size * train.accumulation])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    ids = torch.zeros(mask.shape, dtype=torch.long).masked_scatter(mask, torch.tensor(examples.tokens).long())

    def step() -> None:
        model(input_ids=ids, attention_mask=mask.long(), labels=lengths % 2).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def calls_of(loop: Loop) -> Counter[str]:
    for _ in range(3):
        loop.advance()
    with Calls() as calls:
        loop.advance()
    return calls.by_namespace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    use_our_malloc_settings()
    with join(deepspeed=True) as ranks, tempfile.TemporaryDirectory() as folder:
        experiment = experiment_in(Path(folder), options.layers, options.width)
        places = {PLAIN: (Ranks(ranks.device), None), ZERO: (ranks, ROOT / "ds.json")}
        calls = {name: calls_of(loop_of(experiment, *place)) for name, place in places.items()}
        with mode.using_kernels(mode.COMPILED):
            loops = {name: loop_of(experiment, *place) for name, place in places.items()}
            steps = {STOCK: stock_step(loops[PLAIN])} | {name: loop.advance for name, loop in loops.items()}
            seconds = interleave(steps, options.repeats)
        if ranks.leads:
            report(seconds, calls, ranks.size)


def report(seconds: dict[str, list[float]], calls: dict[str, Counter[str]], ranks: int) -> None:
    times = {
        name: {
            "ms": spread([1000 * each for each in turns]),
            "over_stock": statistics.median(a / b for a, b in zip(turns, seconds[STOCK], strict=True)),
        }
        for name, turns in seconds.items()
    }
    added = {
        "operator_calls": calls[ZERO].total() - calls[PLAIN].total(),
        "collectives": calls[ZERO]["c10d"] - calls[PLAIN]["c10d"],
    }
    print_table(
        ["", "ms", "over stock"], ([name, t["ms"]["median"], t["over_stock"]] for name, t in times.items())
    )
    print(f"On the CPU's kernels, ZeRO-2 adds {added} to the plain back end's {calls[PLAIN].total()} calls.")
    write_report(f"host-{ranks}-ranks", {"ranks": ranks, "times": times, "zero_adds": added})


if __name__ == "__main__":
    main()
