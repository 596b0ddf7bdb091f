"""The GPU's torch.compile path, traced on the CPU. Inductor's code generation alone is left out."""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import config as inductor_config
from toy_models import assert_same, backend, gradients, random_batches, random_model, save

from wcacl_fast.model.encoders import compiled_layer
from wcacl_fast.ops import compiled, dropout, gelu, layer_norm, native, pre_norm
from wcacl_fast.ops.attention import Rotary, attention
from wcacl_fast.ops.compiled import Compiled
from wcacl_fast.ops.geglu import geglu
from wcacl_fast.ops.mode import using_kernels
from wcacl_fast.training.feeder import Feeder


@pytest.fixture
def builds(monkeypatch):
    """For each kernel that gets built, whether a check was running."""
    seen, checks = [], []

    def build(graph, inputs):
        kernel = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        seen.append(bool(checks))
        return kernel

    def trusted(*arguments, real=compiled.trusted):
        checks.append(None)
        return (real(*arguments), checks.pop())[0]

    monkeypatch.setattr(compiled, "inductor", build)
    monkeypatch.setattr(compiled, "trusted", trusted)
    monkeypatch.setattr(compiled, "takes_gpu_paths", lambda device: True)
    yield seen
    torch.compiler.reset()


@pytest.mark.filterwarnings("error:The fast")
def test_training_runs_no_kernel_that_was_not_checked(builds, monkeypatch, tmp_path):
    def gradient():
        plain = backend(save(random_model("bert"), tmp_path), dropout=0.2)
        plain.network.encoder.recompute_activations()
        feeder = Feeder(plain, max_tokens=100)
        feeder.score(random_batches())
        feeder.learn(random_batches(), seed=0, step=0)
        return gradients(plain.network)

    monkeypatch.setattr(compiled_layer, "compiles_on", lambda device: False)  # each op by itself, as in int8
    expected = gradient()
    own_attention = SimpleNamespace(has_cpu_kernel=native.has_cpu_kernel)  # a GPU's draws other dropout masks
    monkeypatch.setattr(sys.modules[attention.__module__], "native", own_attention)
    monkeypatch.setattr(native, "has_cpu_kernel", lambda x: False)
    for module in (dropout, gelu, layer_norm):
        monkeypatch.setattr(module, "_GPU", Compiled(module._GPU.name, module._GPU.reference))
    assert_same(gradient(), expected)
    assert builds == [True] * 5  # each op for training, and two of them for scoring


@pytest.mark.filterwarnings("error:The fast")
@pytest.mark.parametrize("is_frozen_below", [False, True])
def test_a_pre_norm_layer_compiles_once_for_all_lengths(builds, monkeypatch, cpu, is_frozen_below):
    def layer(x, weight):
        offsets = torch.tensor([0, 3, len(x)], dtype=torch.int32)
        stream, x = pre_norm.add_layer_norm(x, None, x * 2, weight, None, 1e-5, None)
        rotary = Rotary.at(torch.arange(len(x)), 4, 100.0)
        x = geglu(attention(x, None, offsets, 2, len(x), None, 2, rotary))
        return x, pre_norm.layer_norm(stream, weight, None, 1e-5)

    def compiled_layer(*arguments):
        with using_kernels("compiled"):
            return layer(*arguments)

    for path in compiled.REGISTERED.values():
        monkeypatch.setattr(path, "_trusted", {})
    for rows in (7, 31):
        x = cpu.random(rows, 24).requires_grad_(not is_frozen_below)
        cpu.assert_same(compiled_layer, layer, x, cpu.random(24))
    assert builds == [True] * 4


def test_a_rate_is_a_constant_of_the_kernel_and_not_an_input_on_the_host(builds):
    dtypes, path = [], Compiled("dropout", dropout.dropout_reference)

    def note(graph, inputs):
        dtypes.extend(x.dtype for x in inputs if isinstance(x, torch.Tensor))
        return graph

    path.fast = torch.compile(path.reference, dynamic=True, backend=note)
    for rows in (5, 7):
        path(torch.ones(rows, 4), dropout.Dropout(0.1, torch.tensor(1), 2))
    assert sorted(dtypes, key=str) == [torch.float32, torch.int64]  # the rows and the key


@pytest.mark.filterwarnings("error:The fast")
def test_threads_that_meet_new_kernels_together_build_and_check_each_once(builds):
    path, together = Compiled("bias and GELU", gelu.bias_gelu_reference), Barrier(4)

    def work(width):
        together.wait()
        x, bias = torch.ones(5, width), torch.nn.Parameter(torch.ones(width), requires_grad=False)
        return all(path(x, bias).allclose(path.reference(x, bias)) for _ in range(20))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, [8, 8, 16, 16]))
    assert list(path._trusted.values()) == [True, True]
    assert builds == [True, True]


def test_each_width_has_its_own_check(builds):
    path = Compiled("product", torch.mul)
    path.fast = lambda x, weight: x * weight + (len(weight) == 5)
    assert path(torch.ones(2, 4), torch.ones(4)).eq(1).all()
    with pytest.warns(RuntimeWarning, match="The fast product failed its check") as caught:
        assert all(path(torch.ones(rows, 5), torch.ones(5)).eq(1).all() for rows in (2, 3))
    assert len(caught) == 1


@pytest.mark.parametrize(("offset", "calls"), [(1, 0), (4, 2)])
def test_a_misaligned_parameter_reaches_no_kernel(builds, offset, calls):
    path, seen = Compiled("product", torch.mul), []
    path.fast = lambda x, weight: seen.append(weight) or x * weight
    path(torch.ones(2, 4), torch.nn.Parameter(torch.ones(8)[offset : offset + 4]))
    assert len(seen) == calls


@pytest.mark.parametrize("fault", [None, "wrong", "crash"])
def test_a_kernel_that_is_built_later_is_checked_too(builds, monkeypatch, recwarn, fault):
    def scaled(x, factor):  # Dynamo guards on the size, as some of Inductor's fusions do
        return x * factor if len(x) < 100 else factor * x

    def build(graph, inputs):
        builds.append([x.dtype for x in inputs if isinstance(x, torch.Tensor)])
        if fault == "crash" and len(builds) > 1:
            raise OSError("no compiler")
        wrong_by = fault == "wrong" and len(builds) > 1
        return lambda *arguments: [out + wrong_by for out in graph(*arguments)]

    monkeypatch.setattr(compiled, "inductor", build)
    path = Compiled("scaling", scaled)
    assert all(path(torch.ones(rows, 4), 2.0).eq(2).all() for rows in (5, 200, 300, 6))
    assert builds == [[torch.float32]] * 2  # the factor is never an input
    assert sum("The fast scaling failed" in str(each.message) for each in recwarn) == bool(fault)


def test_inductor_is_told_to_leave_out_the_fusion_that_compiles_in_mid_run(monkeypatch):
    def backend(graph, inputs, config_patches):
        with inductor_config.patch(config_patches):
            return inductor_config.triton.mix_order_reduction

    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda name: backend)
    with inductor_config.patch({"triton.mix_order_reduction": True}):
        assert compiled.inductor(None, []) is False
