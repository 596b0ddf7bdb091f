"""How far each precision's gradient is from fp32's: python -m bench.gradients data/glue --cases modernbert

It is that of one pass over a few rows of every task, from the same weights and with the same dropout masks.
"""

import argparse
from dataclasses import replace

import torch
from torch import Tensor

from bench import cases
from bench.harness import print_table, write_report
from bench.workload import Workload
from wcacl_fast.batching.packing import Item, pack

PRECISIONS = ("bf16", "int16", "int8")


def gradient(workload: Workload, rows: int) -> Tensor:
    torch.manual_seed(0)  # for the new heads
    backend = workload.loop(1, "reuse").backend
    items = [
        Item(task.train, row, int(task.train.lengths[row]), head, 1.0)
        for head, task in enumerate(workload.tasks)
        for row in range(rows)
    ]
    backend.learn(pack(items), key=0)
    return torch.cat([p.grad.flatten().float() for p in backend.network.parameters() if p.grad is not None])


def _length(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float64))


def errors(workload: Workload, rows: int) -> dict[str, float]:
    """The length of the difference, over that of fp32's gradient."""
    exact = gradient(replace(workload, precision="fp32"), rows)
    return {
        precision: _length(gradient(replace(workload, precision=precision), rows) - exact) / _length(exact)
        for precision in PRECISIONS
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cases.add_arguments(parser)
    parser.add_argument("--rows", type=int, default=2, help="of each task (default: 2)")
    arguments = parser.parse_args()
    found = {case: errors(cases.workload_of(case, arguments), arguments.rows) for case in arguments.cases}
    print_table(
        ["relative error", *PRECISIONS],
        ([case, *(f"{error:.2%}" for error in own.values())] for case, own in found.items()),
    )
    print(write_report(arguments.name or "gradients", {"relative_errors": found}))


if __name__ == "__main__":
    main()
