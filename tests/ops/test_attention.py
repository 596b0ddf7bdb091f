from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from wcacl_fast.ops import mode
from wcacl_fast.ops.attention import (
    Disentangled,
    DistanceBias,
    Rotary,
    attention,
    attention_reference,
    first_token_attention,
    first_token_attention_reference,
    gpu,
    pads,
)
from wcacl_fast.ops.attention.gpu import _library_attention, _library_first_token_attention
from wcacl_fast.ops.dispatch import FastPath

# Lengths, heads and head size, on both sides of every vector, tile and block.
CASES = [([1], 1, 1), ([3, 1, 17, 16], 3, 5), ([64, 65, 7], 2, 32), ([150, 33], 2, 64), ([20, 50], 1, 88)]

EVEN_CASES = [([1], 1, 2), ([3, 1, 17, 16, 2, 9], 3, 6), ([201, 64, 65], 2, 64), ([20, 135], 1, 88)]
KINDS = ["none", "rotary", "bias", "keys", "queries", "disentangled"]
FUNCTIONS = {
    "every": (attention, attention_reference),
    "first": (first_token_attention, first_token_attention_reference),
}

pytestmark = pytest.mark.filterwarnings("error:The fast")


def packing(target, lengths, heads, p):
    if p and target.device.type == "cuda":
        pytest.skip("on a GPU, attention's mask comes from torch's generator")
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=target.device)
    return offsets, heads, max(lengths) + 2, target.dropout(p)


def arguments(target, lengths, heads, size, p=0):
    width = 3 * heads * size
    return (
        target.random(sum(lengths), width),
        target.random(width, scale=0.3),
        *packing(target, lengths, heads, p),
    )


def first_token_arguments(target, lengths, heads, size, p=0):
    _, *others = arguments(target, lengths, heads, size, p)
    return target.random(len(lengths), heads * size), target.random(sum(lengths), 2 * heads * size), *others


def positions(target, kind, lengths, heads, size):
    distances, rows = 2 * max(lengths) + 7, 37
    if kind == "none":
        return None
    if kind == "rotary":  # from 3, so that the first token is turned too
        return Rotary.at(torch.cat([torch.arange(n, device=target.device) + 3 for n in lengths]), size, 100.0)
    if kind == "bias":
        return DistanceBias(torch.randn(heads, distances, device=target.device).requires_grad_())
    keys = None if kind == "queries" else target.random(rows, heads * size)
    queries = None if kind == "keys" else target.random(rows, heads * size)
    index = (20 - (torch.arange(distances) - distances // 2) * 0.7).clamp(0, rows - 1)
    return Disentangled(keys, queries, index.to(target.device, torch.int32), 2 + (kind == "disentangled"))


def on_meta(inputs):
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().to("meta").requires_grad_(x.requires_grad), inputs
    )


def with_options(target, tokens, case, p, window, kind):
    """Without a bias where the positions are rotary and there is no dropout, as in ModernBERT."""
    *rows, bias, offsets, heads, max_length, dropout = (
        arguments if tokens == "every" else first_token_arguments
    )(target, *case, p)
    bias = None if kind == "rotary" and not p else bias
    return *rows, bias, offsets, heads, max_length, dropout, window, positions(target, kind, *case)


@pytest.mark.parametrize("p", [0, 0.2])
@pytest.mark.parametrize("case", CASES)
def test_attention(target, case, p):
    target.assert_same(attention, attention_reference, *arguments(target, *case, p))


@pytest.mark.parametrize("p", [0, 0.2])
@pytest.mark.parametrize("case", CASES)
def test_first_token_attention(target, case, p):
    inputs = first_token_arguments(target, *case, p)
    target.assert_same(first_token_attention, first_token_attention_reference, *inputs)


@pytest.mark.parametrize(("p", "window"), [(0, None), (0.2, 9)])
@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("tokens", FUNCTIONS)
def test_positions(target, tokens, kind, p, window):
    for case in EVEN_CASES:
        target.assert_same(*FUNCTIONS[tokens], *with_options(target, tokens, case, p, window, kind))


@pytest.mark.parametrize("window", [0, 1, 15, 64, 199, 200, 2**40])
@pytest.mark.parametrize("tokens", FUNCTIONS)
def test_windows(target, tokens, window):
    inputs = with_options(target, tokens, ([201, 2, 66], 2, 10), 0, window, "rotary")
    target.assert_same(*FUNCTIONS[tokens], *inputs)


@pytest.mark.parametrize("window", [None, 0, 9, 70])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", FUNCTIONS)
def test_the_gpu_paths_agree_with_the_cpu_kernel(cpu, monkeypatch, tokens, kind, window):
    def as_on_a_gpu(*inputs):
        with mode.using_kernels(mode.COMPILED):
            return attend(*inputs)

    monkeypatch.setattr(gpu, "TURN", gpu.turn_reference)  # compiling takes seconds
    attend, _ = FUNCTIONS[tokens]
    cpu.assert_same(as_on_a_gpu, attend, *with_options(cpu, tokens, ([3, 101, 1, 40], 2, 6), 0, window, kind))


@pytest.mark.parametrize("window", [None, 9, 70])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", FUNCTIONS)
def test_the_gpu_paths_never_read_a_value_on_the_host(cpu, monkeypatch, tokens, kind, window):
    inputs = on_meta(with_options(cpu, tokens, ([3, 101], 2, 6), 0.1, window, kind))
    monkeypatch.setattr(FastPath, "pick", lambda path, like: path.fast)
    out = FUNCTIONS[tokens][0](*inputs)
    out.sum().backward()
    assert out.shape == (len(inputs[0]), 12)


def test_flash_attention_gets_the_window_in_both_passes_but_never_for_a_lone_query(cpu, monkeypatch):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, named):
            if "flash" in op.name():
                windows.append((named.get("window_size_left"), named.get("window_size_right")))
            return op(*arguments, **named)

    windows = []
    monkeypatch.setattr(gpu, "_fits_flash", lambda q: True)
    monkeypatch.setattr(FastPath, "pick", lambda path, like: path.fast)
    for tokens, (attend, _) in FUNCTIONS.items():
        inputs = on_meta(with_options(cpu, tokens, ([3, 101], 2, 8), 0.1, 9, "rotary"))
        with Spy():
            attend(*inputs).sum().backward()
    assert windows == [(9, 9)] * 2


@pytest.mark.parametrize("attend", [attention_reference, _library_attention])
def test_a_window_costs_in_proportion_to_the_tokens(cpu, attend):
    def costs(lengths):
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
        with hooks, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            attend(*arguments(cpu, lengths, 1, 8), 16)
        return sum(saved), counter.get_total_flops()

    assert costs([1000, 12, 12]) == pytest.approx([8 * x for x in costs([64, 64])], rel=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_the_number_of_threads_changes_no_bit(cpu, kind):
    inputs = with_options(cpu, "every", ([70, 3, 20, 9, 41] * 3, 3, 16), 0.1, 30, kind)
    before, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            runs.append(cpu.results(attention, *inputs))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_pads_follows_the_path_that_runs(monkeypatch):
    where = torch.device("cpu"), torch.float32, 64
    assert not pads(*where, relative=True, local=True)
    assert pads(torch.device("cpu"), torch.float16, 64)
    with mode.using_kernels(mode.COMPILED):
        assert pads(*where)
        monkeypatch.setattr(FastPath, "checked", lambda path, *_: path.fast)
        monkeypatch.setattr(gpu, "_fits_flash", lambda q: True)
        assert not pads(*where, local=True) and pads(*where, relative=True)
        monkeypatch.setattr(gpu.EVERY_TOKEN["local attention"], "pick", lambda like: attention_reference)
        assert pads(*where, local=True) and not pads(*where)
    with mode.using_kernels(mode.REFERENCE):
        assert pads(*where)


def test_a_long_sequence_with_sharp_scores(cpu):
    _, *others = arguments(cpu, [512, 2], 1, 64, 0.1)
    cpu.assert_same(attention, attention_reference, cpu.random(514, 192, scale=3), *others)


def test_reference_is_stock_attention_on_each_sequence(cpu):
    def stock(qkv, bias, offsets, heads, *_):
        sequences = (qkv + bias).unflatten(1, (3, heads, -1)).split(offsets.diff().tolist())
        outputs = [F.scaled_dot_product_attention(*x.permute(1, 2, 0, 3)) for x in sequences]
        return torch.cat(outputs, 1).transpose(0, 1).flatten(1)

    cpu.assert_same(attention_reference, stock, *arguments(cpu, *CASES[1]))


def test_first_tokens_get_the_same_mask_as_in_full_attention(cpu):
    qkv, bias, offsets, *others = arguments(cpu, [9, 30, 4], 2, 8, 0.5)
    first = first_token_attention(qkv[offsets[:-1], :16], qkv[:, 16:], bias, offsets, *others)
    torch.testing.assert_close(first, attention(qkv, bias, offsets, *others)[offsets[:-1]])


def test_dropout_is_applied_and_the_backward_pass_uses_the_same_mask(target):
    # With equal scores and v the identity, the output is the mask, and v's gradient is its column sums.
    qkv = F.pad(torch.eye(64), (128, 0)).to(target.device, target.dtype).requires_grad_()
    offsets, *_ = packing(target, [64], 1, 0)
    out = attention(qkv, qkv.new_zeros(192), offsets, 1, 64, target.dropout(0.5))
    out.sum().backward()
    assert out.unique().tolist() == [0, 2 / 64]
    assert (out == 0).float().mean().item() == pytest.approx(0.5, abs=0.04)
    torch.testing.assert_close(qkv.grad[:, 128], out.sum(0))


def test_a_nan_stays_in_its_own_sequence(cpu):
    qkv, *others = arguments(cpu, [40, 3, 5], 1, 6)
    qkv.data[:40] = torch.nan
    out, grad, _ = cpu.results(attention, qkv, *others)
    assert out[:40].isnan().all() and out[40:].isfinite().all() and grad[40:].isfinite().all()


def test_the_padded_path_for_gpus_without_flash_attention(cpu):
    cpu.assert_same(_library_attention, attention_reference, *arguments(cpu, *CASES[1]))
    inputs = first_token_arguments(cpu, *CASES[1])
    cpu.assert_same(_library_first_token_attention, first_token_attention_reference, *inputs)


@pytest.mark.parametrize("offsets", [[], [0, 4], [0, 6], [1, 5], [0, 0, 5], [0, 9, 5]])
def test_bad_offsets_are_refused(offsets):
    with pytest.raises(ValueError, match="offsets must"):
        attention(torch.ones(5, 12), torch.ones(12), torch.tensor(offsets, dtype=torch.int32), 2, 5, None)


ROWS, INDEX = torch.ones(3, 4), torch.zeros(9, dtype=torch.int32)


@pytest.mark.parametrize(
    ("max_length", "options", "message"),
    [
        (5, {"window": -1}, "window must be at least 0"),
        (5, {"positions": Rotary.at(torch.arange(4), 2, 10.0)}, r"cos and sin must be \[5, 1\]"),
        (5, {"positions": Rotary.at(torch.arange(5), 4, 10.0)}, r"cos and sin must be \[5, 1\]"),
        (5, {"positions": Rotary(*torch.ones(2, 5, 1, requires_grad=True))}, "need no gradient"),
        (5, {"positions": DistanceBias(torch.ones(2, 10))}, "odd number of entries"),
        (6, {"positions": DistanceBias(torch.ones(2, 9))}, "at least 11, not 9"),
        (4, {"positions": DistanceBias(torch.ones(2, 7))}, "at least 9, not 7"),
        (5, {"positions": DistanceBias(torch.ones(1, 9))}, "table must be"),
        (5, {"positions": Disentangled(ROWS, ROWS, INDEX + 3, 3)}, "index must name rows"),
        (5, {"positions": Disentangled(ROWS, None, INDEX - 1, 2)}, "index must name rows"),
        (5, {"positions": Disentangled(ROWS, ROWS[:2], INDEX, 3)}, "queries must be"),
    ],
)
def test_bad_options_are_refused(max_length, options, message):
    offsets = torch.tensor([0, 5], dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        attention(torch.ones(5, 12), None, offsets, 2, max_length, None, **options)
