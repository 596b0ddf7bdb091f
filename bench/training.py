"""End-to-end training beside stock `transformers`: python -m bench.training data/glue

Each contender has a process of its own, and so its own peak memory. They take turns, a step at a time on a
CPU, so that drift in the machine's speed hits them all alike. On documents they run one after another,
since together they might not fit in memory.
"""

import argparse
import multiprocessing
import os
import re
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import torch

from bench import cases
from bench.harness import print_table, spread, use_our_malloc_settings, without_folders, write_report
from bench.peers import StepDone, grouped_batches, long_run, padding, paper_recipe, tuned_trainer
from bench.workload import DOCUMENTS, Workload
from wcacl_fast import hardware
from wcacl_fast.ops.product import product, weight_gradient

Contender = Callable[[Workload, int, StepDone], None]
PAPER, TRAINER, PRODUCTS = "paper's recipe", "tuned Trainer", "matrix products"
CONTENDERS = ["fresh", "products", "reuse", "trainer", "paper"]
IN_INTEGERS = ["fresh-int8", "reuse-int8", "fresh-int16", "reuse-int16"]
SAMPLED = "-sampled"
ON_REQUEST = [*IN_INTEGERS, *(f"reuse{precision}{SAMPLED}" for precision in ("", "-int8", "-int16"))]


class Plan(NamedTuple):
    steps_per_turn: int
    warm_up_turns: int
    turns_per_repeat: int
    repeats: int

    @property
    def turns(self) -> int:
        return self.warm_up_turns + self.repeats * self.turns_per_repeat

    @property
    def periods(self) -> list[int]:
        """The steps of the warm-up, and those of each repeat."""
        turns = [self.warm_up_turns, *[self.turns_per_repeat] * self.repeats]
        return [each * self.steps_per_turn for each in turns]

    def per_repeat(self, values: np.ndarray) -> np.ndarray:
        """Sums of `values`, which has one for each turn, or for each step."""
        return values[len(values) * self.warm_up_turns // self.turns :].reshape(self.repeats, -1).sum(axis=1)


def ours(workload: Workload, steps: int, step_done: StepDone, choice: str, graphs: bool = False) -> None:
    backward = "sampled" if choice.endswith(SAMPLED) else "exact"
    scoring, _, precision = choice.removesuffix(SAMPLED).partition("-")
    loop = replace(workload, precision=precision or workload.precision).loop(steps, scoring, graphs, backward)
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
    widened = workload.widened_size
    operands = [
        [torch.randn(shape, device=device, dtype=dtype) for shape in ((tokens, k), (n, k), (tokens, n))]
        for n, k in ((3 * hidden, hidden), (hidden, hidden), (widened, hidden), (hidden, wide))
    ]
    for _ in range(steps):
        for x, weight, grad in operands * layers:
            product(x, weight), product(grad, weight.T), weight_gradient(grad, x, weight)
        step_done(layers * sum(6 * tokens * weight.numel() for _, weight, _ in operands))


def _take_turns(contender: Contender, workload: Workload, plan: Plan, pipe: Connection) -> None:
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

    contender(workload, sum(plan.periods), step_done)


def _peak_bytes() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def race(contenders: dict[str, Contender], workload: Workload, plan: Plan) -> dict[str, np.ndarray]:
    """[turns, 3] for each contender: work, seconds and peak bytes."""
    context, pipes, processes = multiprocessing.get_context("forkserver"), {}, []
    context.set_forkserver_preload(["bench.peers"])
    for name, contender in contenders.items():
        pipes[name], theirs = context.Pipe()
        processes.append(
            context.Process(target=_take_turns, args=(contender, workload, plan, theirs), daemon=True)
        )
        processes[-1].start()
        theirs.close()  # so that a contender's crash ends the wait for it
    records = {name: [] for name in pipes}
    for turn in range(plan.turns):
        for name, pipe in pipes.items():
            pipe.send("go")
            try:
                work, seconds, peak = pipe.recv()
            except EOFError:
                sys.exit(f"{name} died. Out of memory? Choose fewer --contenders: all need 18 GB for BERT.")
            records[name].append((work, seconds, peak))
            print(f"turn {turn + 1} of {plan.turns}, {name}: {work:,} in {seconds:.2f} s", file=sys.stderr)
    for pipe in pipes.values():
        pipe.send("finish")
    for process in processes:
        process.join()
    return {name: np.array(rows) for name, rows in records.items()}


def summarise(records: dict[str, np.ndarray], workload: Workload, plan: Plan) -> dict:
    """A ratio is left out if its contender did not run, and the share if the work has no count of FLOPs."""
    rates = {
        name: plan.per_repeat(rows[:, 0]) / plan.per_repeat(rows[:, 1]) for name, rows in records.items()
    }
    steps = list(workload.steps(sum(plan.periods)))
    tokens = plan.per_repeat(np.array([workload.tokens(trained) for _, trained in steps]))
    flops = np.array([list(map(workload.forward_flops, step)) for step in steps])
    scoring, training = (plan.per_repeat(each) / tokens for each in flops.T * [[1], [3]])
    matrix_rate, results = rates.pop(PRODUCTS, None), {}
    for name, rate in rates.items():
        figures = {"tokens_per_second": rate}
        in_floats = re.sub(r"-int\d+", "", name) if "-int" in name else None
        for key, peer in (
            ("against_paper", PAPER),
            ("against_trainer", TRAINER),
            ("against_floats", in_floats),
        ):
            if peer in rates:
                figures[key] = rate / rates[peer]
        if matrix_rate is not None and not name.endswith(SAMPLED) and np.isfinite(flops).all():
            figures["matrix_share"] = (
                (training + scoring * name.startswith((PAPER, "fresh"))) * rate / matrix_rate
            )
        results[name] = {key: spread(values) for key, values in figures.items()} | {
            "tokens_by_repeat": plan.per_repeat(records[name][:, 0]).astype(int).tolist(),
            "peak_bytes_after_first_turn": int(records[name][0, 2]),  # which loading cannot have exceeded
            "peak_bytes": int(records[name][-1, 2]),
        }
    machine = {} if matrix_rate is None else {"matrix_flops_per_second": spread(matrix_rate)}
    return machine | {"contenders": results}


def _print(summary: dict) -> None:
    def cell(values: dict[str, float] | None, style: str) -> str:
        return "{:{style}} ({:{style}}-{:{style}})".format(*values.values(), style=style) if values else ""

    styles = {
        "tokens_per_second": ",.0f",
        "against_paper": ".2f",
        "against_trainer": ".2f",
        "against_floats": ".2f",
        "matrix_share": ".0%",
    }
    print_table(
        ["median (range)", "tokens/s", "× paper", "× Trainer", "× our floats", "of matrix rate", "peak GB"],
        (
            [name, *(cell(row.get(key), style) for key, style in styles.items()), row["peak_bytes"] / 1e9]
            for name, row in summary["contenders"].items()
        ),
    )
    if matrix_rate := summary.get("matrix_flops_per_second"):
        giga = {key: value / 1e9 for key, value in matrix_rate.items()}
        print(f"Matrix rate: {cell(giga, ',.0f')} GFLOP/s")


def _plan(workload: Workload, arguments: argparse.Namespace) -> Plan:
    round_ = workload.steps_per_round
    if torch.cuda.is_available():
        return Plan(25 * round_, 3, 1, arguments.repeats or 3)  # long turns let the host run ahead
    if workload.script == DOCUMENTS:
        return Plan(1, 1, round_, arguments.repeats or 1)
    steps = arguments.steps or round_
    if steps % round_ and any(each.startswith(("fresh", "paper")) for each in arguments.contenders):
        sys.exit(f"`fresh` and `paper` score once in {round_} steps, so --steps must be a multiple of that.")
    return Plan(1, 1, steps, arguments.repeats or 3)


def _contenders(chosen: list[str], workload: Workload, plan: Plan) -> dict[str, Contender]:
    contenders: dict[str, Contender] = {}
    for choice in chosen:
        if choice == "products":
            contenders[PRODUCTS] = matrix_products
        elif choice == "trainer":
            contenders[TRAINER] = partial(tuned_trainer, batches=grouped_batches(workload, plan.periods))
        elif choice == "paper":
            contenders[PAPER] = paper_recipe
            if workload.precision == "bf16":
                contenders[f"{PAPER}, bf16"] = partial(paper_recipe, bf16=True)
        else:
            contenders[choice] = partial(ours, choice=choice)
            if torch.cuda.is_available() and not choice.endswith(SAMPLED):
                contenders[f"{choice}, graphs"] = partial(ours, choice=choice, graphs=True)
    return contenders


def _describe(workload: Workload, plan: Plan) -> dict[str, object]:
    timed = grouped_batches(workload, plan.periods)[plan.periods[0] :]
    settings = {
        "encoder": workload.encoder and without_folders(workload.encoder),
        "model_type": workload.config.model_type,
        "precision": workload.precision,
        "repeats": plan.repeats,
        "steps_per_repeat": plan.periods[-1],
        "trainer_padding": padding(workload, timed),
    }
    if workload.script == DOCUMENTS:
        return settings | {"lengths": [task.train.lengths.tolist() for task in workload.tasks]}
    return settings | {"trainer_padding_in_a_long_run": padding(workload, long_run(workload))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cases.add_arguments(parser)
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS + ON_REQUEST,
        default=CONTENDERS,
        help="default: all but those in integers, and those with a sampled backward pass",
    )
    parser.add_argument("--repeats", type=int, help="default: 3, but 1 for documents on a CPU")
    parser.add_argument(
        "--steps", type=int, help="in a repeat of the GLUE mix on a CPU (default: a round, 4)"
    )
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        # Trainer would spread its batches over every GPU that it sees.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    for case in arguments.cases:
        workload = cases.workload_of(case, arguments)
        plan = _plan(workload, arguments)
        contenders = _contenders(arguments.contenders, workload, plan)
        heats = (
            [dict([each]) for each in contenders.items()] if workload.script == DOCUMENTS else [contenders]
        )
        records = {name: rows for heat in heats for name, rows in race(heat, workload, plan).items()}
        summary = summarise(records, workload, plan)
        _print(summary)
        print(
            write_report(cases.report_name("training", case, arguments), _describe(workload, plan) | summary)
        )


if __name__ == "__main__":
    main()
