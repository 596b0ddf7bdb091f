"""The .cu files, built for the host under sanitizers, stay in bounds and give the right values."""

import os
import re
import shutil
import subprocess
from copy import deepcopy
from pathlib import Path

import pytest
import torch

from wcacl_fast.ops import optimizer, reptile
from wcacl_fast.ops.blend import MODES, blend_logits_reference
from wcacl_fast.ops.native import DTYPE_CODES
from wcacl_fast.ops.spans import best_spans_reference, blend_spans_reference

HOST = Path(__file__).with_name("host_cuda")
CSRC = Path(__file__).parents[2] / "csrc"
COMPILER = os.environ.get("CXX", "c++")
# The two pieces of CUDA's syntax that no header can turn into C++.
SYNTAX = {
    r"(\w+)<<<(.*)>>>(\(.*\));": r"host::launch(\2, [&] { \1\3; });",
    r"extern __shared__ (\w+) (\w+)\[\];": r"auto* \2 = static_cast<\1*>(host::dynamic_shared);",
}
SIZES = (0, 1, 255, 256, 777)  # a block has 256 threads
MORE_THAN_THE_GRID = 4096 * 256 + 3
SHAPES = [(2, 0, 5), (2, 3, 0), (1, 1, 1), (3, 4, 127), (2, 2, 128), (19, 3, 385)]  # experts, rows, length

every_dtype = pytest.mark.parametrize("dtype", DTYPE_CODES, ids=str)


class Kernels:
    """`fault` is a piece of the source, and what to put in its place."""

    def __init__(self, folder, fault=("", "")):
        self.folder, copies = folder, folder / "ops" / "cuda"
        for path in shutil.copytree(CSRC / "ops" / "cuda", copies).iterdir():
            source = path.read_text().replace(*fault)
            for cuda, cpp in SYNTAX.items():
                source = re.sub(cuda, cpp, source)
            path.write_text(source)
        flags = ["-std=c++20", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        flags += [f"-I{include}" for include in (HOST, folder, CSRC)]
        flags += [f"--include={path}" for path in copies.glob("*.cu")]
        subprocess.run([COMPILER, *flags, HOST / "main.cpp", "-o", folder / "main"], check=True)

    def run(self, name, dtype, *fields):
        """Tensors among the fields are changed in place."""
        words, buffers = [], {}
        for number, field in enumerate((DTYPE_CODES[dtype], *fields)):
            if isinstance(field, torch.Tensor):
                words.append(self.folder / f"buffer{number}")
                buffers[words[-1]] = field.view(-1).view(torch.uint8).numpy()
                buffers[words[-1]].tofile(words[-1])
            else:
                words.append("null" if field is None else repr(float(field)))
        done = subprocess.run([self.folder / "main", name, *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        for path, buffer in buffers.items():
            buffer.data[:] = path.read_bytes()


@pytest.fixture(scope="module", autouse=True)
def compiler(require):
    require(shutil.which(COMPILER), "a C++ compiler")


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return Kernels(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_every_kernel_is_run():
    declared = re.findall(r"^void (\w+)\(", (CSRC / "ops/cuda/kernels.h").read_text(), re.MULTILINE)
    assert {f"test_{name}" for name in declared} - globals().keys() == set()


@every_dtype
@pytest.mark.parametrize("name", optimizer._RULE_CODES)
def test_optimizer_step(kernels, name, dtype):
    rule = optimizer.Rule(name, (0.8, 0.99), 1e-6)
    by_start = {0: (1, 0.1), 3: (0.5, 0), 4: (2, 0.3), 256: (0, 0), 299: (1, 0), 10**9: (7, 7)}
    segments = optimizer.Segments(by_start, torch.device("cpu"))
    tables = len(by_start), segments.starts, segments.factors
    for size, scale in [*((size, 0.3) for size in SIZES), (300, torch.inf)]:
        weights, grad = torch.randn(size), torch.randn(size, dtype=dtype)
        moments = [torch.rand(size) + 0.1 for _ in rule.moments]
        copy = None if dtype == torch.float32 else torch.randn(size, dtype=dtype)
        controls, clear = torch.tensor([0.05, 7, scale]), size % 2 == 0
        expected = deepcopy(actual := [weights, grad, moments, controls, copy])
        optimizer.optimizer_step_reference(rule, *expected[:4], segments, expected[4], clear)
        buffers = weights, grad, *(moments or [None, None]), copy, DTYPE_CODES[dtype], controls
        options = optimizer._RULE_CODES[name], *rule.betas, rule.eps, clear
        kernels.run("optimizer_step", dtype, size, *buffers, *tables, *options)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "sizes"), [*((name, SIZES) for name in reptile._PASS_CODES), ("snapshot", [MORE_THAN_THE_GRID])]
)
def test_reptile(kernels, name, sizes):
    for size in sizes:
        actual = [torch.randn(size) for _ in range(3)]
        reptile.reptile_reference(name, *(expected := deepcopy(actual)), 0.3)
        kernels.run("reptile", torch.float32, reptile._PASS_CODES[name], size, *actual, 0.3)
        torch.testing.assert_close(actual, expected)


@every_dtype
@pytest.mark.parametrize("mode", MODES)
def test_blend_logits(kernels, mode, dtype):
    for shape in SHAPES:
        gate, logits = torch.randn(shape[1], shape[0]), torch.randn(shape, dtype=dtype)
        out = torch.full(shape[1:], torch.nan, dtype=dtype)
        kernels.run("blend_logits", dtype, *shape, gate, mode == "hard", logits, out)
        torch.testing.assert_close(out, blend_logits_reference(gate, logits, mode))


@every_dtype
@pytest.mark.parametrize("mode", [*MODES, "one model"])
def test_blend_spans(kernels, mode, dtype):
    for experts, rows, length in SHAPES:
        gate, shape = torch.randn(rows, experts), (experts, rows, length)
        start, end = torch.randn(shape, dtype=dtype), torch.randn(shape, dtype=dtype)
        mask, longest = torch.randn(rows, length) > -1, max(min(7, length), 1)
        mask[3:] = False
        if mode == "one model":
            gate, shape, start, end = None, (1, rows, length), start[0].round(), end[0].round()  # many ties
            expected = best_spans_reference(start, end, mask, longest)
        else:
            expected = blend_spans_reference(gate, start, end, mask, mode, longest)
        spans = tuple(torch.full_like(part, 999) for part in expected)
        kernels.run("blend_spans", dtype, *shape, gate, mode == "hard", start, end, mask, longest, *spans)
        torch.testing.assert_close(spans, expected)


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (("length + i;", "length + i + 1;"), "AddressSanitizer: heap-buffer-overflow"),
        (("__syncthreads();", ""), "not close"),
    ],
    ids=["an index too far", "no barrier"],
)
def test_a_planted_fault_is_caught(tmp_path, fault, symptom):
    with pytest.raises(AssertionError, match=symptom):
        test_blend_logits(Kernels(tmp_path, fault), "soft", torch.float32)
