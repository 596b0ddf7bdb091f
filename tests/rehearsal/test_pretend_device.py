"""The pretend device itself: each of its refusals and counts fires, and its graphs fail as real ones do."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.rehearsal import pretend
from wcacl_fast.ops.attention.reference import attention_reference

MIB = 2**20


@pytest.fixture
def x():
    with pretend.device():
        yield torch.arange(4.0, device="cuda")


def test_a_tensor_stays_on_the_device_through_views_copies_and_gradients(x):
    weight, layer = torch.ones(4, requires_grad=True), torch.nn.Linear(4, 2).to("cuda")
    layer(x * weight.cuda())[1:].sum().backward()
    on_device = x[1:], x.new_zeros(2), x.new_tensor([1]), x.double(), copy.deepcopy(x), layer.weight.grad
    on_host = weight.grad, x.cpu(), torch.zeros_like(x, device="cpu"), torch.zeros(2), torch.tensor([1])
    assert {str(each.device) for each in on_device} == {"cuda:0"}
    assert {str(each.device) for each in on_host} == {"cpu"}


REFUSED = {
    "mixed": (lambda x: x + torch.ones(4), "same device"),
    "into the host": (lambda x: torch.tensor(1.0).add_(x[0]), "same device"),
    "indices on the device": (lambda x: torch.ones(4)[x.long()], "same device"),
    "numpy": (lambda x: x.numpy(), "to numpy"),
    "another card": (lambda x: x.to("cuda:1"), "asked for cuda:1"),
    "the host's generator": (lambda x: x.normal_(generator=torch.Generator()), "for generator"),
    "mixed product": (lambda x: x[None].half() @ x[:, None], "one dtype"),
    "mixed norm": (lambda x: F.layer_norm(x.bfloat16(), [4], x, x), "scalar type"),
    "small int8 product": (lambda x: torch._int_mm(x[None].char(), x[:, None].char()), "over 16 rows"),
    "a kernel of the CPU's": (lambda x: torch.ops.wcacl.dropout(x[None], 0.1, x[0].long(), 0), "'CUDA'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses(x, name):
    action, message = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        action(x)


WAITS = {
    "item": lambda x: x[0].item(),
    "truth": lambda x: bool(x[0]),
    "list": lambda x: x.tolist(),
    "to the host": lambda x: x.cpu(),
    "to the device": lambda x: torch.ones(1).to(x.device),
    "from numbers": lambda x: torch.tensor([1], device=x.device),
    "a number into an element": lambda x: x.__setitem__(0, 1.0),
    "mask": lambda x: x[x > 1],
    "indices on the host": lambda x: x[[0, 2]],
    "nonzero": lambda x: x.nonzero(),
    "repeats": lambda x: x.repeat_interleave(x.long()),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_counted_at_its_line_and_can_be_forbidden(x, name, inference):
    with pretend.counting() as counts, torch.inference_mode(inference):
        WAITS[name](x)
    assert counts.waits == {f"rehearsal/test_pretend_device.py:{inspect.getsourcelines(WAITS[name])[1]}": 1}
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        WAITS[name](x)


def test_launches_are_the_operators_that_compute_on_the_device(x):
    x.requires_grad_()
    with pretend.counting() as counts:
        torch.ones(2, pin_memory=True).add(1).to("cuda", non_blocking=True)
        torch.empty_like(x).view(2, 2).t()
        torch.autograd.grad(x[1:].sum() * torch.tensor(2.0), x)
    expected = "copy to the device", "sum", "mul", "ones_like", "mul", "slice_backward"
    assert sorted(counts.launches.elements()) == sorted(expected)
    assert not counts.waits


def test_a_copy_that_does_not_block_is_unfinished_until_a_wait(x):
    arriving = x.to("cpu", non_blocking=True)
    assert arriving.isnan().all()
    torch.cuda.synchronize()
    assert arriving.tolist() == [0, 1, 2, 3]
    x.copy_(arriving, non_blocking=True)
    arriving += 1
    with pytest.raises(AssertionError, match="might not have sent yet"):
        torch.cuda.synchronize()


def test_memory_is_accounted_and_runs_out(x):
    with pretend.only_free(3 * MIB):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        view = torch.zeros(2 * MIB, dtype=torch.uint8, device="cuda")[:1]
        assert torch.cuda.memory_allocated() - before == 2 * MIB
        with pytest.raises(torch.OutOfMemoryError):
            view.repeat(2 * MIB)
        del view
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (
            before,
            before + 2 * MIB,
        )
        assert torch.cuda.mem_get_info() == (MIB, pretend.H100.memory)
        torch.cuda.empty_cache()
        assert torch.cuda.mem_get_info()[0] == 3 * MIB


def flash(q, k, v, offsets, longest=5, **options):
    arguments = q, k, v, offsets, offsets, longest, longest, 0.0, False, False
    return torch.ops.aten._flash_attention_forward(*arguments, **options)[0]


def flash_inputs(dtype=torch.float16, size=8):
    qkv = torch.randn(9, 3, 2, size, generator=torch.Generator().manual_seed(0)).to("cuda", dtype)
    return qkv.requires_grad_(), torch.tensor([0, 5, 6, 9], dtype=torch.int32, device="cuda")


@pytest.mark.parametrize("window", [None, 1])
def test_flash_attention_equals_the_reference(x, window):
    qkv, offsets = flash_inputs()
    actual = flash(*qkv.unbind(1), offsets, window_size_left=window, window_size_right=window).flatten(1)
    expected = attention_reference(qkv.flatten(1), None, offsets, 2, 5, None, window)
    both = [(out, *torch.autograd.grad(out.square().sum(), qkv)) for out in (actual, expected)]
    torch.testing.assert_close(*both, rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("card", "inputs", "longest", "message"),
    [
        (pretend.T4, {}, 5, "Ampere"),
        (pretend.H100, {"dtype": torch.float32}, 5, "fp16 or bf16"),
        (pretend.H100, {"size": 12}, 5, "head size"),
        (pretend.H100, {}, 4, "true bound"),
    ],
)
def test_flash_attention_refuses(card, inputs, longest, message):
    with pretend.device(card), pytest.raises(RuntimeError, match=message):
        qkv, offsets = flash_inputs(**inputs)
        flash(*qkv.unbind(1), offsets, longest)


def captured(function, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        return graph, function()


def test_a_capture_changes_nothing_and_a_replay_repeats_only_the_device_s_work(x):
    weight, factor = torch.ones(4, device="cuda", requires_grad=True), torch.tensor(2.0)
    weight.grad = torch.zeros_like(weight)

    def learn():
        loss = (weight * x)[torch.arange(1, 4, device="cuda")].sum() * factor
        loss.backward()
        return loss.detach()

    graph, loss = captured(learn)
    assert weight.grad.tolist() == [0, 0, 0, 0]
    assert loss.isnan()
    factor += 100
    x += 1
    with pretend.counting() as counts:
        graph.replay()
        graph.replay()
    assert (loss.item(), weight.grad.tolist()) == (18, [0, 8, 12, 16])
    assert (counts.launches, counts.waits) == ({"replay": 2}, {})


def test_a_replay_draws_from_the_device_s_generator_as_it_then_is(x):
    torch.manual_seed(1)
    graph, drawn = captured(lambda: torch.rand_like(x))
    expected = [torch.rand_like(x).tolist() for _ in range(2)]
    torch.manual_seed(1)
    torch.rand(1)
    for each in expected:
        graph.replay()
        assert drawn.tolist() == each


@pytest.mark.parametrize("action", [WAITS["item"], lambda x: x.copy_(torch.ones(4), non_blocking=True)])
def test_the_host_spoils_a_capture(x, action):
    with pytest.raises(RuntimeError, match="previous error during capture") as caught:
        captured(lambda: action(x))
    assert "not permitted when stream is capturing" in str(caught.value.__context__)


def test_a_graph_does_not_keep_its_inputs_alive(x):
    inputs = [x + 1]
    graph, _ = captured(lambda: inputs[0] * 2)
    inputs.clear()
    with pytest.raises(AssertionError, match="freed since the capture"):
        graph.replay()


def test_graphs_that_share_a_pool_share_its_memory(x):
    before, pool = torch.cuda.memory_allocated(), torch.cuda.graph_pool_handle()
    (first, _), (second, total) = (captured(lambda: x.repeat(MIB // 16).sum(), pool) for _ in range(2))
    assert torch.cuda.memory_allocated() - before == 2 * 512
    assert torch.cuda.memory_reserved() - before == MIB + 2 * 512
    second.replay()
    assert total == 6 * MIB // 16
    first.replay()
    assert total.isnan()


def talk(ranks):
    total = torch.ones(1, device=ranks.device)
    with pretend.counting() as counts:
        dist.all_reduce(total)
        dist.all_reduce(total)
        dist.all_reduce(torch.ones(1), group=ranks.hosts)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    return ranks.everyones(str(total.device)), total.item(), counts.totals()


def test_collectives_of_devices_and_of_hosts_are_counted_apart(on_cards):
    counts = {"launches": 2, "waits": 0, "device_collectives": 2, "host_collectives": 1}
    assert on_cards(2)(talk) == (["cuda:0", "cuda:1"], 4, counts)
