"""What attention hands to flash attention, seen on the `meta` device, which has shapes but no values."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from wcacl_fast.ops import attention, dispatch
from wcacl_fast.ops.dropout import Dropout

FORWARD = torch.ops.aten._flash_attention_forward.default
BACKWARD = torch.ops.aten._flash_attention_backward.default
TOKENS, SEQUENCES, LONGEST, HEADS = 50, 4, 21, 3


class FlashCalls(TorchDispatchMode):
    """Notes the arguments of each call, by name."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (FORWARD, BACKWARD):
            names = [argument.name for argument in op._schema.arguments]
            self.calls[op] = dict(zip(names, args, strict=False)) | kwargs
        return op(*args, **kwargs)


@pytest.fixture
def attend(monkeypatch):
    """Runs attention forward and backward as on a card of that capability. Returns the calls of flash."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda x: x.is_meta), raising=False)
    monkeypatch.setattr(dispatch.FastPath, "pick", lambda path, like: path.fast)  # a check needs values

    def run(first_only, dtype=torch.bfloat16, head_size=64, capability=(8, 0), p=0.0, window=None):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        width, rows = HEADS * head_size, SEQUENCES if first_only else TOKENS
        shapes = [(SEQUENCES, width), (TOKENS, 2 * width)] if first_only else [(TOKENS, 3 * width)]
        with torch.device("meta"):
            inputs = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in [*shapes, 3 * width]]
            offsets = torch.empty(SEQUENCES + 1, dtype=torch.int32)
            dropout = Dropout(p, torch.tensor(0), 0) if p else None
        op = attention.first_token_attention if first_only else attention.attention
        with FlashCalls() as flash:
            out = op(*inputs, offsets, HEADS, LONGEST, dropout, window)
            torch.autograd.grad(out, inputs, torch.empty_like(out))
        assert (out.shape, out.dtype) == ((rows, width), dtype)
        return flash.calls

    return run


both_ops = pytest.mark.parametrize("first_only", [False, True], ids=["every token", "first token"])


@both_ops
@pytest.mark.parametrize(
    ("dtype", "head_size", "filled", "p"),
    [
        (torch.bfloat16, 64, 64, 0.1),
        (torch.bfloat16, 17, 24, 0.1),
        (torch.float16, 8, 8, 0),
        (torch.float16, 128, 128, 0.1),
    ],
)
def test_flash_gets_what_its_kernel_demands(attend, first_only, dtype, head_size, filled, p):
    calls = attend(first_only, dtype, head_size, p=p)
    queries, longest_query = (SEQUENCES, 1) if first_only else (TOKENS, LONGEST)
    for call in (calls[FORWARD], calls[BACKWARD]):
        for name, rows in (("query", queries), ("key", TOKENS), ("value", TOKENS)):
            x = call[name]
            assert (x.shape, x.dtype, x.stride(2)) == ((rows, HEADS, filled), dtype, 1), name
            assert all(step % 8 == 0 for step in (x.storage_offset(), *x.stride()[:2])), "it loads 16 bytes"
        for offsets in (call["cum_seq_q"], call["cum_seq_k"]):
            assert (offsets.shape, offsets.dtype, offsets.stride()) == ((SEQUENCES + 1,), torch.int32, (1,))
        assert (call["max_q"], call["max_k"]) == (longest_query, LONGEST)
        assert (call["dropout_p"], call["is_causal"]) == (p, False)
        assert call["scale"] == head_size**-0.5


def test_a_window_reaches_both_passes(attend):
    calls = attend(first_only=False, window=5)
    for call in (calls[FORWARD], calls[BACKWARD]):
        assert (call["window_size_left"], call["window_size_right"]) == (5, 5)


@both_ops
@pytest.mark.parametrize(
    "unfit",
    [
        {"dtype": torch.float32},
        {"dtype": torch.float16, "capability": (7, 5)},
        {"head_size": 264},
    ],
    ids=str,
)
def test_flash_is_not_given_what_it_would_refuse(attend, first_only, unfit):
    assert attend(first_only, **unfit) == {}
