"""End-to-end training beside stock `transformers`: python -m bench.training data/glue

Each contender has a process of its own, and so its own peak memory. They take turns, a step at a time on a
CPU, so that drift in the machine's speed hits them all alike.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import torch

from bench import workload as workloads
from bench.harness import print_table, spread, use_our_malloc_settings, write_report
from bench.peers import StepDone, paper_recipe, tuned_trainer
from bench.workload import STEPS_PER_ROUND, Workload
from wcacl_fast.engine import hardware
from wcacl_fast.ops.linear import product, weight_gradient

Contender = Callable[[Workload, int, StepDone], None]
PAPER, TRAINER, PRODUCTS = "paper's recipe", "tuned Trainer", "matrix products"


class Plan(NamedTuple):
    steps_per_turn: int
    warm_up_turns: int
    turns_per_repeat: int  # a repeat is a whole number of rounds


CPU_PLAN = Plan(1, 1, STEPS_PER_ROUND)
GPU_PLAN = Plan(25 * STEPS_PER_ROUND, 3, 1)  # long turns let the host run ahead of the device


def ours(workload: Workload, steps: int, step_done: StepDone, scoring: str, graphs: bool = False) -> None:
    loop = workload.loop(steps, scoring, graphs)
    for _ in range(steps):
        before = loop.total("tokens")
        loop.advance()
        step_done(loop.total("tokens") - before)


def matrix_products(workload: Workload, steps: int, step_done: StepDone) -> None:
    """The machine's matrix rate: a layer's twelve products and nothing else. Its work is in FLOPs."""
    use_our_malloc_settings()
    device, dtype = hardware.default_device(), hardware.DTYPES[workload.precision]
    hidden, wide = workload.config.hidden_size, workload.config.intermediate_size
    tokens, layers = (8192, 1) if device.type == "cuda" else (1216, workload.config.num_hidden_layers)
    operands = [
        [torch.randn(shape, device=device, dtype=dtype) for shape in ((tokens, k), (n, k), (tokens, n))]
        for n, k in ((3 * hidden, hidden), (hidden, hidden), (wide, hidden), (hidden, wide))
    ]
    for _ in range(steps):
        for x, weight, grad in operands * layers:
            product(x, weight), product(grad, weight.T), weight_gradient(grad, x, weight)
        step_done(layers * sum(6 * tokens * weight.numel() for _, weight, _ in operands))


def _take_turns(contender: Contender, workload: Workload, plan: Plan, turns: int, pipe: Connection) -> None:
    """Sends (work, seconds, peak bytes) after each turn, and waits to be given the next."""
    pipe.recv()
    work, started = [], time.perf_counter()

    def step_done(amount: int) -> None:
        nonlocal started
        work.append(amount)
        if len(work) == plan.steps_per_turn:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            pipe.send((sum(work), time.perf_counter() - started, _peak_bytes()))
            pipe.recv()
            work.clear()
            started = time.perf_counter()

    contender(workload, turns * plan.steps_per_turn, step_done)


def _peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def race(
    contenders: dict[str, Contender], workload: Workload, plan: Plan, turns: int
) -> dict[str, np.ndarray]:
    """[turns, 3] for each contender: work, seconds and peak bytes."""
    context, pipes = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload(["bench.peers"])
    for name, contender in contenders.items():
        pipes[name], theirs = context.Pipe()
        context.Process(
            target=_take_turns, args=(contender, workload, plan, turns, theirs), daemon=True
        ).start()
        theirs.close()  # so that a contender's crash ends the wait for it
    records = {name: [] for name in pipes}
    for turn in range(turns):
        for name, pipe in pipes.items():
            pipe.send("go")
            try:
                work, seconds, peak = pipe.recv()
            except EOFError:
                sys.exit(f"{name} died. Out of memory? With BERT-base, all contenders together need 18 GB.")
            records[name].append((work, seconds, peak))
            print(f"turn {turn + 1} of {turns}, {name}: {work:,} in {seconds:.2f} s", file=sys.stderr)
    for pipe in pipes.values():
        pipe.send("finish")
    for process in context.active_children():
        process.join()
    return {name: np.array(rows) for name, rows in records.items()}


def summarise(records: dict[str, np.ndarray], workload: Workload, plan: Plan, repeats: int) -> dict:
    def per_repeat(values: np.ndarray) -> np.ndarray:
        return values[len(values) * plan.warm_up_turns // turns :].reshape(repeats, -1).sum(axis=1)

    turns = len(records[PAPER])
    seconds = {name: per_repeat(rows[:, 1]) for name, rows in records.items()}
    rates = {name: per_repeat(rows[:, 0]) / seconds[name] for name, rows in records.items()}
    flops = [list(map(workload.forward_flops, step)) for step in workload.steps(turns * plan.steps_per_turn)]
    scoring, training = map(per_repeat, np.array(flops).T * [[1], [3]])
    matrix_rate, results = rates.pop(PRODUCTS), {}
    for name, rate in rates.items():
        useful = training + scoring * (name.startswith((PAPER, "fresh")))
        useful = useful * rate / per_repeat(records[PAPER][:, 0])  # per second; Trainer has other batches
        results[name] = {
            "tokens_per_second": spread(rate),
            "against_paper": spread(rate / rates[PAPER]),
            "against_trainer": spread(rate / rates[TRAINER]),
            "matrix_share": spread(useful / matrix_rate),
            "peak_bytes": int(records[name][-1, 2]),
        }
    return {"matrix_flops_per_second": spread(matrix_rate), "contenders": results}


def _print(summary: dict) -> None:
    def cell(values: dict[str, float], style: str) -> str:
        return "{:{style}} ({:{style}}-{:{style}})".format(*values.values(), style=style)

    styles = {
        "tokens_per_second": ",.0f",
        "against_paper": ".2f",
        "against_trainer": ".2f",
        "matrix_share": ".0%",
    }
    print_table(
        ["median (range)", "tokens/s", "× paper", "× Trainer", "of matrix rate", "peak GB"],
        (
            [name, *(cell(result[key], style) for key, style in styles.items()), result["peak_bytes"] / 1e9]
            for name, result in summary["contenders"].items()
        ),
    )
    giga = {key: value / 1e9 for key, value in summary["matrix_flops_per_second"].items()}
    print(f"Matrix rate: {cell(giga, ',.0f')} GFLOP/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    workloads.add_arguments(parser)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--name", default="training", help="of the report")
    arguments = parser.parse_args()
    workload, on_gpu = workloads.from_arguments(arguments), torch.cuda.is_available()

    contenders: dict[str, Contender] = {
        "fresh": partial(ours, scoring="fresh"),
        PRODUCTS: matrix_products,
        "reuse": partial(ours, scoring="reuse"),
        TRAINER: tuned_trainer,
        PAPER: paper_recipe,
    }
    if workload.precision == "bf16":
        contenders[f"{PAPER}, bf16"] = partial(paper_recipe, bf16=True)
    if on_gpu:
        # Trainer would spread its batches over every GPU that it sees.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        contenders |= {
            f"{name}, graphs": partial(contenders[name], graphs=True) for name in ("fresh", "reuse")
        }
    plan = GPU_PLAN if on_gpu else CPU_PLAN
    records = race(contenders, workload, plan, plan.warm_up_turns + arguments.repeats * plan.turns_per_repeat)
    summary = summarise(records, workload, plan, arguments.repeats)
    _print(summary)
    settings = {"encoder": workload.encoder, "precision": workload.precision, "repeats": arguments.repeats}
    print(write_report(arguments.name, settings | summary))


if __name__ == "__main__":
    main()
