"""WCACL_KERNELS decides which implementation runs, and changes no result."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.profiler import profile
from toy_models import assert_same, backend, random_batches, random_model, save

from wcacl_fast.ops import best_spans, blend_logits, compiled, reptile
from wcacl_fast.ops.mode import using_kernels
from wcacl_fast.training.feeder import Feeder


def work(folder):
    """The weights after a step, and the names of all operators that ran."""
    plain = backend(folder, optimizer="sgd")
    with profile() as profiler:
        Feeder(plain, max_tokens=1000).learn(random_batches(), seed=0, step=0)
        plain.step(lr=0.1)
        reptile.snapshot(*torch.ones(3, 4))
        blend_logits(torch.ones(1, 2), torch.ones(2, 1, 4))
        best_spans(*torch.ones(2, 1, 4), torch.ones(1, 4, dtype=torch.bool), max_length=2)
    return plain.gather(), " ".join({event.name for event in profiler.events()})


@pytest.mark.filterwarnings("error:The fast")
def test_each_mode_runs_its_own_kernels_to_the_same_weights(tmp_path, monkeypatch):
    folder, weights, names = save(random_model("bert", width=48), tmp_path), {}, {}
    monkeypatch.setattr(compiled, "inductor", torch._dynamo.lookup_backend("aot_eager"))
    for path in compiled.REGISTERED.values():
        monkeypatch.setattr(path, "_trusted", {})
    for name in ("native", "compiled", "reference"):
        with using_kernels(name):
            weights[name], names[name] = work(folder)
        assert_same(weights[name], weights["native"])
    torch.compiler.reset()
    signs = ("wcacl::attention", "wcacl::optimizer_step", "CompiledFunction", "scaled_dot_product", "wcacl::")
    assert {name: [sign in ran for sign in signs] for name, ran in names.items()} == {
        "native": [True, True, False, False, True],
        "compiled": [False, True, True, True, True],
        "reference": [False] * 5,
    }


def info(kernels):
    command = [sys.executable, "-m", "wcacl_fast", "info", "--json"]
    return subprocess.run(
        command, env=os.environ | {"WCACL_KERNELS": kernels}, capture_output=True, text=True
    )


def test_the_variable_is_read_and_a_misspelt_one_is_one_line():
    assert json.loads(info("reference").stdout)["kernels"] == "reference"
    refused = info("refrence")
    assert refused.returncode == 2
    assert refused.stderr.count("\n") == 1 and "Did you mean 'reference'?" in refused.stderr
