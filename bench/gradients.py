"""How far fewer bits move the gradient: python -m bench.gradients data/glue --cases modernbert

A pass has one row of every task, and no dropout. Each precision computes as it does in training. Around the
integers' products that is fp32, as on the CPUs for which the recipe chooses them. A CPU without bf16
leaves that out, since emulating it takes a minute a pass.
"""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor

from bench import cases
from bench.harness import print_table, spread, write_report
from bench.workload import Workload
from wcacl_fast.batching.packing import Batch, Item, pack
from wcacl_fast.config import TrainConfig
from wcacl_fast.hardware import Machine
from wcacl_fast.model.network import Network
from wcacl_fast.model.precision import INTEGER_PRODUCTS, train_in
from wcacl_fast.training.backends.plain import PlainBackend
from wcacl_fast.training.ranks import Ranks

_CPU = torch.device("cpu")


def _network(workload: Workload, precision: str) -> Network:
    torch.manual_seed(0)  # for the new heads
    network = workload.pretrained().network([task.head for task in workload.tasks])
    train_in(precision, network.encoder)
    floats = TrainConfig(precision="bf16" if precision == "bf16" else "fp32", optimizer="sgd")
    return PlainBackend(network, floats, Ranks(_CPU)).network


def _gradient(network: Network, batch: Batch) -> Tensor:
    [losses] = network(batch)
    gradients = torch.autograd.grad(losses.sum(), list(network.encoder.parameters()), materialize_grads=True)
    return torch.cat([each.flatten().float() for each in gradients])


def _length(x: Tensor) -> float:
    return float(x.square().sum().sqrt())


def errors(workload: Workload, passes: int, precisions: Sequence[str]) -> dict[str, list[float]]:
    """For each pass, the length of the difference from fp32's gradient, over that gradient's length."""
    in_fp32, networks = _network(workload, "fp32"), {name: _network(workload, name) for name in precisions}
    tasks, found = workload.tasks, {name: [] for name in precisions}
    for row in range(passes):
        batch = pack([Item(t.train, row, int(t.train.lengths[row]), n, 1.0) for n, t in enumerate(tasks)])
        exact = _gradient(in_fp32, batch)
        for name, network in networks.items():
            found[name].append(_length(_gradient(network, batch) - exact) / _length(exact))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cases.add_arguments(parser)
    parser.add_argument("--passes", type=int, default=7, help="default: 7")
    arguments = parser.parse_args()
    precisions = ["bf16"] * (not Machine.of(_CPU).emulates("bf16")) + list(INTEGER_PRODUCTS)
    found = {
        case: errors(cases.workload_of(case, arguments), arguments.passes, precisions)
        for case in arguments.cases
    }
    cell = "{median:.2%} ({max:.1%})".format_map
    print_table(
        ["median error (largest)", *precisions],
        ([case, *(cell(spread(values)) for values in own.values())] for case, own in found.items()),
    )
    print(write_report(arguments.name or "gradients", {"relative_errors": found}))


if __name__ == "__main__":
    main()
