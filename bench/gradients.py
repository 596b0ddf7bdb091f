"""How far rounded products move the gradient: python -m bench.gradients data/glue --cases modernbert

A pass has one row of every task, and no dropout. Everything but the encoder's matrix products is in fp32.
"""

import argparse

import torch
from torch import Tensor

from bench import cases
from bench.harness import print_table, spread, write_report
from bench.workload import Workload
from wcacl_fast.batching.packing import Batch, Item, pack
from wcacl_fast.model.network import Network
from wcacl_fast.model.precision import INTEGER_PRODUCTS, require_integers
from wcacl_fast.ops.linear import Linear, linear


def _bf16_linear(x: Tensor, weight: Tensor) -> Tensor:
    """What a CPU with bf16 computes, at the speed of fp32 on any other."""
    return (x.bfloat16().float() @ weight.bfloat16().float().T).bfloat16().float()


PRODUCTS = {"bf16": _bf16_linear, **INTEGER_PRODUCTS}


def _gradient(network: Network, batch: Batch, product: Linear) -> Tensor:
    require_integers(network.encoder, "--precision", "int16").multiply_with(product)
    [losses] = network(batch)
    gradients = torch.autograd.grad(losses.sum(), list(network.encoder.parameters()), materialize_grads=True)
    return torch.cat([each.flatten() for each in gradients])


def _length(x: Tensor) -> float:
    return float(x.square().sum().sqrt())


def errors(workload: Workload, passes: int) -> dict[str, list[float]]:
    """For each pass, the length of the difference from fp32's gradient, over that gradient's length."""
    torch.manual_seed(0)  # for the new heads
    tasks = workload.tasks
    network, found = workload.pretrained().network([task.head for task in tasks]), {n: [] for n in PRODUCTS}
    for row in range(passes):
        batch = pack([Item(t.train, row, int(t.train.lengths[row]), n, 1.0) for n, t in enumerate(tasks)])
        exact = _gradient(network, batch, linear)
        for name, product in PRODUCTS.items():
            found[name].append(_length(_gradient(network, batch, product) - exact) / _length(exact))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cases.add_arguments(parser)
    parser.add_argument("--passes", type=int, default=7, help="default: 7")
    arguments = parser.parse_args()
    found = {case: errors(cases.workload_of(case, arguments), arguments.passes) for case in arguments.cases}
    cell = "{median:.2%} ({max:.1%})".format_map
    print_table(
        ["median error (largest)", *PRODUCTS],
        ([case, *(cell(spread(values)) for values in own.values())] for case, own in found.items()),
    )
    print(write_report(arguments.name or "gradients", {"relative_errors": found}))


if __name__ == "__main__":
    main()
