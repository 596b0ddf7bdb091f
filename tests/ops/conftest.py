from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_leaves

from wcacl_fast.ops import native
from wcacl_fast.ops.dropout import Dropout

# The largest error allowed, as a share of the largest expected value. bf16 alone rounds by up to 2^-8.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


@dataclass
class Target:
    """Where, and in which dtype, a kernel is under test."""

    device: torch.device
    dtype: torch.dtype

    def random(self, *shape, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, self.dtype).requires_grad_()

    def dropout(self, p):
        return Dropout(p, torch.tensor(-(7**22), device=self.device), 5) if p else None

    def results(self, function, *arguments):
        """The outputs, then the gradient of each argument that has one."""
        outputs, generator = tree_leaves(function(*arguments)), torch.Generator().manual_seed(1)
        upstream = [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
        leaves = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
        return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]

    def assert_same(self, function, reference, *arguments):
        pairs = zip(self.results(function, *arguments), self.results(reference, *arguments), strict=True)
        for actual, expected in pairs:
            largest = max(expected.abs().max().item(), 1.0)
            torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCES[self.dtype] * largest)


def targets(on_cpu, on_cuda):
    """A fixture that runs a test on every instruction set and on the GPU, in the dtypes given for each."""
    params = [
        pytest.param((place, dtype), id=f"{place}-{str(dtype).removeprefix('torch.')}", marks=marks)
        for places, dtypes, marks in [
            (native.instruction_sets(), on_cpu, ()),
            (["cuda"], on_cuda, pytest.mark.gpu),
        ]
        for place in places
        for dtype in dtypes
    ]

    @pytest.fixture(params=params)
    def fixture(request):
        place, dtype = request.param
        before = native.instruction_set()
        if place == "cuda":
            torch.compiler.reset()  # so many shapes and dtypes would reach the limit on recompiling
        else:
            native.set_instruction_set(place)
        yield Target(torch.device("cuda", 0) if place == "cuda" else torch.device("cpu"), dtype)
        native.set_instruction_set(before)

    return fixture


target = targets([torch.float32, torch.bfloat16], TOLERANCES)  # the encoder's CPU kernels have no fp16
any_target = targets(TOLERANCES, TOLERANCES)
fp32_target = targets([torch.float32], [torch.float32])


@pytest.fixture
def cpu():
    return Target(torch.device("cpu"), torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
