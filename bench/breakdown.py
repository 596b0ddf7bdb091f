"""Where a step's time goes, by PyTorch's profiler: python -m bench.breakdown data/glue"""

import argparse
import time
from collections import Counter
from dataclasses import replace

import torch

from bench import cases
from bench.harness import print_table, spread, write_report
from bench.workload import Workload

# By words in an operator's name; the first part that matches takes it.
PARTS = {
    "matrix products": ("::mm", "::addmm", "mkldnn", "Int8Linear", "LinearBy", "_int_mm"),
    "attention": ("attention",),
    "bias and GELU": ("gelu", "geglu"),
    "dropout, residual and LayerNorm": ("layer_norm", "dropout"),
    "optimiser and clipping": ("optimizer", "squared_norm"),
    "other operators": ("aten::",),
}


def profile_steps(workload: Workload, scoring: str, rounds: int) -> dict[str, dict[str, float]]:
    steps = rounds * workload.steps_per_round
    loop = workload.loop(2 * steps, scoring)
    for _ in range(steps):
        loop.advance()
    by_round = []  # milliseconds a step
    with torch.profiler.profile() as profile:
        for _ in range(rounds):
            started = time.perf_counter()
            for _ in range(workload.steps_per_round):
                loop.advance()
            loop.settle()
            by_round.append((time.perf_counter() - started) * 1e3 / workload.steps_per_round)
    total = sum(by_round) / rounds

    milliseconds = Counter(dict.fromkeys(PARTS, 0.0))
    for event in profile.key_averages():
        part = next((part for part, words in PARTS.items() if any(word in event.key for word in words)), None)
        if part and event.device_type == torch.autograd.DeviceType.CPU:
            own = event.self_device_time_total if torch.cuda.is_available() else event.self_cpu_time_total
            milliseconds[part] += own / 1e3 / steps
    milliseconds["Python, packing and waiting"] = total - milliseconds.total()
    rows = [[part, value, f"{value / total:.1%}"] for part, value in milliseconds.items()]
    print_table(["", "ms per step", "share"], [*rows, ["step", total, ""]])
    return {"milliseconds_per_step": milliseconds, "whole_step_by_round": spread(by_round)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases.add_arguments(parser)
    parser.add_argument("--scoring", choices=["fresh", "reuse"], default="fresh")
    parser.add_argument("--int8", action="store_true", help="the products then include their quantising")
    parser.add_argument("--rounds", type=int, default=2, help="to warm up with, and again to profile")
    arguments = parser.parse_args()
    for case in arguments.cases:
        workload = cases.workload_of(case, arguments)
        workload = replace(workload, precision="int8") if arguments.int8 else workload
        settings = {"precision": workload.precision, "scoring": arguments.scoring, "rounds": arguments.rounds}
        results = {"settings": settings} | profile_steps(workload, arguments.scoring, arguments.rounds)
        print(write_report(cases.report_name("breakdown", case, arguments), results))


if __name__ == "__main__":
    main()
