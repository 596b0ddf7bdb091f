"""A linear layer's three fp32 matrix products on this CPU, beside PyTorch's: python -m bench.products"""

import argparse

import torch

from bench.harness import interleave, print_table, spread, use_our_malloc_settings, write_report
from wcacl_fast.ops.product import library_for, product, weight_gradient

SHAPES = [(1216, 768, 2304), (1216, 768, 768), (1216, 3072, 768), (2048, 1152, 768)]


def measure(tokens: int, inputs: int, outputs: int, repeats: int) -> dict[str, dict[str, float]]:
    """GFLOP/s."""
    x, weight, grad = torch.randn(tokens, inputs), torch.randn(outputs, inputs), torch.randn(tokens, outputs)
    candidates = {
        "ours": lambda: (product(x, weight), product(grad, weight.T), weight_gradient(grad, x, weight)),
        "torch": lambda: (x @ weight.T, grad @ weight, grad.T @ x),
    }
    work = 6e-9 * tokens * inputs * outputs
    return {
        name: spread([work / t for t in times]) for name, times in interleave(candidates, repeats).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=25)
    repeats = parser.parse_args().repeats
    use_our_malloc_settings()
    rates = {" × ".join(map(str, shape)): measure(*shape, repeats) for shape in SHAPES}
    medians = {name: [each["median"] for each in row.values()] for name, row in rates.items()}
    print_table(
        ["tokens × inputs × outputs", "ours, GFLOP/s", "PyTorch", "ratio"],
        [[name, ours, theirs, ours / theirs] for name, (ours, theirs) in medians.items()],
    )
    write_report("products", {"library": library_for(torch.empty(0)), "gigaflops_per_second": rates})


if __name__ == "__main__":
    main()
