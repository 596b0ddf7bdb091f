"""Steps in fp32 with this CPU's matrix products, beside PyTorch's: python -m bench.products data/glue"""

import argparse
import time
from unittest.mock import patch

import torch

from bench import cases
from bench.adapters import stepper
from bench.harness import print_table, spread, use_our_malloc_settings, write_report
from bench.workload import Workload
from wcacl_fast.config import ModelConfig
from wcacl_fast.ops import product

CLOCKS = {"wall time": time.perf_counter, "CPU time": time.process_time}


def speeds(workload: Workload, library: str, repeats: int) -> dict[str, list[float]]:
    """Returns PyTorch's time over the library's in each pair of steps. They take turns to go first."""
    step = stepper(workload, ModelConfig())

    def timed(choice: str) -> list[float]:
        with patch.object(product, "_fastest_in_fp32", return_value=choice):
            starts = [clock() for clock in CLOCKS.values()]
            step()
            return [clock() - start for clock, start in zip(CLOCKS.values(), starts, strict=True)]

    pairs = []
    for repeat in range(1 + repeats):  # the first warms up
        order = 1 if repeat % 2 else -1
        pairs.append([timed(choice) for choice in ("torch", library)[::order]][::order])
    return {
        name: [theirs[place] / ours[place] for theirs, ours in pairs[1:]] for place, name in enumerate(CLOCKS)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases.add_arguments(parser)
    parser.add_argument("--repeats", type=int, default=10)
    parser.set_defaults(precision="fp32")
    arguments, library = parser.parse_args(), product.library_for(torch.empty(0))
    use_our_malloc_settings()
    for case in arguments.cases:
        ratios = speeds(cases.workload_of(case, arguments), library, arguments.repeats)
        results = {clock: spread(values) for clock, values in ratios.items()}
        rows = [[clock, *figures.values()] for clock, figures in results.items()]
        print_table([f"{case}, {library}", "× PyTorch", "least", "most"], rows)
        report = {"library": library, "speed": results, "by_repeat": ratios}
        write_report(cases.report_name("products", case, arguments), report)


if __name__ == "__main__":
    main()
