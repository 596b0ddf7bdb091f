import pytest
import torch
from torch.utils._pytree import tree_map_only

from wcacl_fast import _kernels
from wcacl_fast.errors import InputError
from wcacl_fast.ops import best_spans, blend_logits, blend_spans, native
from wcacl_fast.ops.attention import attention
from wcacl_fast.ops.dropout import Dropout, dropout
from wcacl_fast.ops.geglu import geglu
from wcacl_fast.ops.gelu import bias_gelu
from wcacl_fast.ops.layer_norm import residual_layer_norm
from wcacl_fast.ops.optimizer import Rule, Segments, optimizer_step, squared_norm
from wcacl_fast.ops.pre_norm import add_layer_norm, layer_norm
from wcacl_fast.ops.reptile import snapshot

MASK = (0.1, torch.tensor(3), 1)
OFFSETS = torch.tensor([0, 2, 5], dtype=torch.int32)
CONTROLS = torch.tensor([0.1, 1, 1])
INDEX = torch.arange(5, dtype=torch.int32) % 3

# A tuple stands for a random tensor of that shape.
ATTENTION = [  # the output, the inputs and the window
    ((5, 4), [OFFSETS, (5, 12), None, (12,), None, None, None, None, None, None], None),
    ((2, 4), [OFFSETS, (5, 8), (2, 4), None, None, None, None, None, (5, 1), (5, 1)], 1),
    ((5, 4), [OFFSETS, (5, 12), None, (12,), (2, 5), None, None, None, None, None], None),
    ((5, 4), [OFFSETS, (5, 12), None, (12,), None, (3, 4), (3, 4), INDEX, None, None], None),
]
EVEN = Segments({0: (1.0, 0.0)}, torch.device("cpu"))
TABLES = EVEN.starts, EVEN.factors
CALLS = [
    ("dropout", [(5, 6), *MASK]),
    ("bias_gelu", [(5, 6), (6,)]),
    ("bias_gelu_backward", [(5, 6), (5, 6), (6,)]),
    ("residual_layer_norm", [(5, 6), True, (6,), (5, 6), (6,), (6,), 1e-5, *MASK]),
    ("residual_layer_norm", [(5, 6), False, (6,), (5, 6), (6,), (6,), 1e-5, 0.0, None, 0]),
    ("residual_layer_norm_backward", [(5, 6), (5, 6), (5,), (6,), *MASK]),
    ("geglu", [(5, 6)]),
    ("geglu_backward", [(5, 3), (5, 6)]),
    ("stream_layer_norm", [(5, 6), (6,), (5, 6), True, (6,), (6,), 1e-5, *MASK]),
    ("stream_layer_norm", [(5, 6), (6,), None, False, None, None, 1e-5, 0.0, None, 0]),
    ("stream_layer_norm_backward", [(5, 6), True, (5, 6), (5, 6), (5,), (6,), *MASK]),
    ("stream_layer_norm_backward", [(5, 6), False, None, (5, 6), (5,), (6,), 0.0, None, 0]),
    *[("attention", [inputs, 2, window, 1, *MASK]) for _, inputs, window in ATTENTION],
    *[("attention_backward", [out, inputs, 2, window, 1, *MASK]) for out, inputs, window in ATTENTION],
    (
        "optimizer_step",
        [(5,), (5,), [torch.ones(5), torch.ones(5)], None, CONTROLS, *TABLES, "adamw", 0.9, 0.9, 1e-8, True],
    ),
    ("squared_norm", [(5,)]),
    ("blend_logits", [(2, 3), (3, 2, 5), False]),
    ("blend_spans", [(2, 3), (3, 2, 5), (3, 2, 5), torch.ones(2, 5).bool(), True, 3]),
    ("blend_spans", [None, (2, 5), (2, 5), torch.ones(2, 5).bool(), False, 3]),
    ("reptile", ["accumulate_and_restore", (5,), (5,), (5,), 0.0]),
]


@pytest.mark.parametrize(("name", "arguments"), CALLS, ids=[name for name, _ in CALLS])
def test_ops_are_registered_correctly(name, arguments):
    arguments = tuple(tree_map_only(tuple, torch.rand, arguments, is_leaf=lambda x: isinstance(x, tuple)))
    torch.library.opcheck(getattr(torch.ops.wcacl, name).default, arguments)


@pytest.mark.skipif(not native.has_cuda(), reason="needs a build with CUDA")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: optimizer_step(Rule("adamw"), x, x, [x, x], CONTROLS, EVEN),
        lambda x: snapshot(x, x, x),
        lambda x: blend_logits(x.view(0, 3), x.view(3, 0, 5)),
        lambda x: best_spans(x.view(0, 5), x.view(0, 5), x.view(0, 5).bool()),
    ],
    ids=["optimiser", "reptile", "blend", "spans"],
)
def test_the_cuda_bindings_take_the_arguments_that_the_ops_give(monkeypatch, call):
    # With nothing to do, a CUDA kernel returns before it touches a device.
    results = []

    def run(name, like, *arguments):
        results.append(getattr(_kernels, f"cuda_{name}")(0, 0, 0, *arguments))

    monkeypatch.setattr(native, "run", run)
    call(torch.empty(0))
    assert results == [None]


def test_no_result_depends_on_the_number_of_threads(cpu):
    def layer(qkv, bias, vector):
        mask = cpu.dropout(0.1)
        x = attention(qkv, bias, torch.arange(0, 301, 20, dtype=torch.int32), 4, 20, mask)
        stream, x = add_layer_norm(geglu(x.repeat(1, 2)), vector, x, vector, vector, 1e-5, mask)
        x = x + layer_norm(stream, vector, vector, 1e-5)
        return residual_layer_norm(bias_gelu(x, vector), vector, dropout(x, mask), vector, vector, 1e-5, mask)

    arguments = cpu.random(300, 300), cpu.random(300), cpu.random(100)
    logits, allowed = cpu.random(3, 300, 100), torch.rand(300, 100) > 0.5
    gate = cpu.random(300, 3)
    before, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            runs.append([*cpu.results(layer, *arguments), squared_norm(arguments[0].flatten())])
            runs[-1] += [blend_logits(gate, logits), *blend_spans(gate, logits, logits.flip(2), allowed)]
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(runs[1:], runs[:1] * 2, rtol=0, atol=0)


def test_fp16_on_the_cpu_falls_back_to_the_references():
    x, bias = torch.randn(4, 6).half(), torch.randn(6).half()
    torch.testing.assert_close(bias_gelu(x, bias), bias_gelu(x.float(), bias.float()).half())
    weights, copy = torch.zeros(6), torch.zeros(6).half()
    optimizer_step(Rule("sgd"), weights, bias, [], CONTROLS, EVEN, copy)
    torch.testing.assert_close(copy, -0.1 * bias)


def test_strided_activations_and_gradients_are_accepted(cpu):
    x, bias = cpu.random(6, 5), cpu.random(6)
    (actual,) = torch.autograd.grad(bias_gelu(x.T, bias).sum(), x)
    torch.testing.assert_close(actual, *torch.autograd.grad(torch.nn.functional.gelu(x.T + bias).sum(), x))


@pytest.mark.parametrize("bias", [torch.ones(5), torch.ones(6).bfloat16(), torch.ones(12)[::2]])
def test_a_kernel_never_sees_a_tensor_that_it_would_misread(bias):
    with pytest.raises(ValueError, match=r"bias must be contiguous torch.float32 \[6\]"):
        bias_gelu(torch.ones(2, 6), bias)


def test_other_misuse_is_refused():
    with pytest.raises(ValueError, match="below 1"):
        dropout(torch.ones(2, 2), Dropout(1.0, torch.tensor(0), 0))
    with pytest.raises(ValueError, match="grad must be"):
        optimizer_step(Rule("sgd"), torch.ones(4), torch.ones(3), [], CONTROLS, EVEN)
    with pytest.raises(InputError, match=r"WCACL_ISA to one of: .*portable"):
        native.set_instruction_set("avx3")
