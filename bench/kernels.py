"""Each kernel beside eager PyTorch and torch.compile, at base encoders' shapes: python -m bench.kernels"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from bench.harness import interleave, print_table, spread, use_our_malloc_settings, write_report
from wcacl_fast.ops import native
from wcacl_fast.ops.attention import Disentangled, DistanceBias, Rotary, attention, first_token_attention
from wcacl_fast.ops.dropout import Dropout, dropout
from wcacl_fast.ops.geglu import geglu
from wcacl_fast.ops.gelu import bias_gelu
from wcacl_fast.ops.layer_norm import residual_layer_norm
from wcacl_fast.ops.optimizer import Rule, Segments, optimizer_step, optimizer_step_reference, squared_norm
from wcacl_fast.ops.pre_norm import add_layer_norm

WIDTH, HEADS, P = 768, 12, 0.1
LENGTHS = [10, 12, 14, 16, 18, 20, 24, 28, 30, 32, 36, 40, 44, 52, 74, 150] * 2  # a step of 1,200 tokens
LONG_LENGTHS = [384] * 4  # QA windows, where the peers lose nothing to padding
DOCUMENT, WINDOW, GATED_WIDTH = 2048, 64, 1152  # for ModernBERT
PARAMETERS = 110_000_000
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

Candidates = dict[str, Callable[[], object]]


def forward_and_backward(function: Callable, inputs: list[Tensor]) -> Callable[[], object]:
    upstream = tree_map(torch.randn_like, function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), inputs, upstream)


def padded_attention(q: Tensor, kv: Tensor, bias: Tensor, real: Tensor | None) -> Tensor:
    """q [S, Q, H], kv [S, L, 2H], real [S, L]. The stock model is padded throughout, so it never unpacks."""
    parts = q + bias[:WIDTH], *(kv + bias[WIDTH:]).chunk(2, -1)
    q, k, v = (x.unflatten(2, (HEADS, -1)).transpose(1, 2) for x in parts)
    mask = None if real is None else real[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, mask, P).transpose(1, 2).flatten(2)


def with_peers(
    dtype: torch.dtype,
    compiling: bool,
    ours: Callable,
    shapes: list,
    stock: Callable,
    stock_shapes: list | None = None,
) -> Candidates:
    inputs, stock_inputs = (
        [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in group]
        for group in (shapes, stock_shapes or shapes)
    )
    candidates = {
        "ours": forward_and_backward(ours, inputs),
        "eager": forward_and_backward(stock, stock_inputs),
    }
    if compiling:
        candidates["compiled"] = forward_and_backward(torch.compile(stock, dynamic=False), stock_inputs)
    return candidates


def offsets_of(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


def bert_cases(dtype: torch.dtype, compiling: bool) -> Iterator[tuple[str, Candidates]]:
    compare = partial(with_peers, dtype, compiling)

    def attention_case(lengths: list[int], first_only: bool) -> Candidates:
        sequences, tokens, longest = len(lengths), sum(lengths), max(lengths)
        options = offsets_of(lengths), HEADS, longest, mask
        real = torch.arange(longest) < torch.tensor(lengths)[:, None] if min(lengths) < longest else None
        padded = [
            (sequences, 1 if first_only else longest, WIDTH),
            (sequences, longest, 2 * WIDTH),
            3 * WIDTH,
        ]
        ours: Callable = first_token_attention if first_only else attention
        shapes = [(sequences, WIDTH), (tokens, 2 * WIDTH)] if first_only else [(tokens, 3 * WIDTH)]
        return compare(
            lambda *x: ours(*x, *options), [*shapes, 3 * WIDTH], lambda *x: padded_attention(*x, real), padded
        )

    def stock_layer_norm(x: Tensor, bias: Tensor, residual: Tensor, weight: Tensor, shift: Tensor) -> Tensor:
        return F.layer_norm(F.dropout(x + bias, P) + residual, (WIDTH,), weight, shift, 1e-12)

    mask, rows = Dropout(P, torch.tensor(0), 0), (sum(LENGTHS), WIDTH)
    yield "dropout", compare(lambda x: dropout(x, mask), [rows], lambda x: F.dropout(x, P))
    shapes = [rows, WIDTH, rows, WIDTH, WIDTH]
    yield "LayerNorm", compare(lambda *x: residual_layer_norm(*x, 1e-12, mask), shapes, stock_layer_norm)
    yield "GELU", compare(bias_gelu, [(sum(LENGTHS), 4 * WIDTH), 4 * WIDTH], lambda x, bias: F.gelu(x + bias))
    yield "attention", attention_case(LENGTHS, first_only=False)
    yield "attention, long", attention_case(LONG_LENGTHS, first_only=False)
    yield "attention, first", attention_case(LENGTHS, first_only=True)


def split_heads(qkv: Tensor) -> tuple[Tensor, ...]:
    """[S, L, 3H] -> q, k and v, [S, heads, L, head size] each."""
    return qkv.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind()


def modernbert_cases(dtype: torch.dtype, compiling: bool) -> Iterator[tuple[str, Candidates]]:
    """On one document, so the peers lose nothing to padding."""
    compare, steps = partial(with_peers, dtype, compiling), torch.arange(DOCUMENT)
    rotary, rows = Rotary.at(steps, WIDTH // HEADS, 1e4), (DOCUMENT, WIDTH)
    cos, sin = (x.repeat(1, 2).to(dtype) for x in rotary)

    def attention_case(window: int | None) -> Candidates:
        near = None if window is None else (steps - steps[:, None]).abs() <= window
        options = None, offsets_of([DOCUMENT]), HEADS, DOCUMENT, None, window, rotary

        def stock(qkv: Tensor) -> Tensor:
            q, k, v = split_heads(qkv[None])
            q, k = (x * cos + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin for x in (q, k))
            return F.scaled_dot_product_attention(q, k, v, near).transpose(1, 2).flatten(2)

        return compare(lambda qkv: attention(qkv, *options), [(DOCUMENT, 3 * WIDTH)], stock)

    def ours(x: Tensor, stream: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return add_layer_norm(x, None, stream, weight, None, 1e-5, None)

    def stock_norm(x: Tensor, stream: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + stream.float()
        return total, F.layer_norm(total, (WIDTH,), weight.float(), None, 1e-5).to(dtype)

    def stock_geglu(x: Tensor) -> Tensor:
        inputs, gate = x.chunk(2, 1)
        return F.gelu(inputs) * gate

    yield "sum and LayerNorm", compare(ours, [rows, rows, WIDTH], stock_norm)
    yield "GeGLU", compare(geglu, [(DOCUMENT, 2 * GATED_WIDTH)], stock_geglu)
    yield "rotary attention, global", attention_case(None)
    yield "rotary attention, local", attention_case(WINDOW)


def relative_cases(dtype: torch.dtype, compiling: bool) -> Iterator[tuple[str, Candidates]]:
    """MPNet and DeBERTa. The peers pad, but they too get only the rows of a table that the lengths reach."""
    longest, distances = max(LENGTHS), 2 * max(LENGTHS) - 1
    steps, index = torch.arange(longest), torch.arange(distances, dtype=torch.int32)
    real = steps < torch.tensor(LENGTHS)[:, None]
    options = None, offsets_of(LENGTHS), HEADS, longest, Dropout(P, torch.tensor(0), 0), None

    def case(positions: Callable, scale_factor: int, *shapes: tuple) -> Candidates:
        def ours(qkv: Tensor, *tables: Tensor) -> Tensor:
            return attention(qkv, *options, positions(*tables))

        def stock(qkv: Tensor, *tables: Tensor) -> Tensor:
            q, k, v = split_heads(qkv)
            terms = positions(*tables).terms(q, k, (steps - steps[:, None])[None])
            mask, scale = terms.where(real[:, None, None], -torch.inf), (scale_factor * q.shape[3]) ** -0.5
            return F.scaled_dot_product_attention(q, k, v, mask, P, scale=scale).transpose(1, 2).flatten(2)

        packed, padded = (sum(LENGTHS), 3 * WIDTH), (len(LENGTHS), longest, 3 * WIDTH)
        return with_peers(dtype, compiling, ours, [packed, *shapes], stock, [padded, *shapes])

    yield "attention, distance bias", case(DistanceBias, 1, (HEADS, distances))
    table = distances, WIDTH
    yield "attention, disentangled", case(lambda *x: Disentangled(*x, index, 3), 3, table, table)


def optimizer_case(rule: Rule, compiling: bool) -> Candidates:
    """Clipping and one step, in fp32. All candidates work on the same weights, to save memory."""
    weights, grad, controls = torch.rand(PARAMETERS), torch.rand(PARAMETERS), torch.tensor([5e-5, 1, 1])
    moments = [torch.zeros_like(weights) for _ in rule.moments]
    params = list(weights.split(WIDTH * WIDTH))
    for param, part in zip(params, grad.split(WIDTH * WIDTH), strict=True):
        param.grad = part
    stock = (
        torch.optim.Adamax(params, 5e-5)
        if rule.name == "adamax"
        else torch.optim.AdamW(params, 5e-5, fused=True)
    )
    with torch.device("cpu"):  # Adamax makes its step counts on the default device, and reads each every step
        stock.step()

    segments = Segments({0: (1.0, 0.0)}, weights.device)

    def ours() -> None:
        controls[2] = squared_norm(grad).rsqrt().clamp(max=1)
        optimizer_step(rule, weights, grad, moments, controls, segments)

    def eager() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        stock.step()

    candidates: Candidates = {"ours": ours, "eager": eager}
    if compiling:
        flat_step = torch.compile(optimizer_step_reference)

        def compiled() -> None:
            controls[2] = torch.dot(grad, grad).rsqrt().clamp(max=1)
            flat_step(rule, weights, grad, moments, controls, segments)

        candidates["compiled"] = compiled
    return candidates


def cases(dtypes: list[str], compiling: bool) -> Iterator[tuple[str, Candidates]]:
    for dtype in dtypes:
        torch.compiler.reset()  # or the later cases would reach the limit on recompiling
        for family in (bert_cases, modernbert_cases, relative_cases):
            for name, candidates in family(DTYPES[dtype], compiling):
                yield f"{name}, {dtype}", candidates
    for rule in (Rule("adamax"), Rule("adamw")):
        yield f"clip + {rule.name}, fp32", optimizer_case(rule, compiling)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes minutes"
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    use_our_malloc_settings()  # as in training; the peers, which allocate more, gain the most
    if torch.cuda.is_available():
        torch.set_default_device("cuda")

    seconds = {}
    for name, candidates in cases(options.dtypes, not options.no_compile):
        seconds[name] = {who: spread(times) for who, times in interleave(candidates, options.repeats).items()}
        candidates.clear()  # frees the tensors before the next case makes its own

    peers = ["eager"] if options.no_compile else ["eager", "compiled"]
    print_table(
        ["forward + backward", "ours, ms", *(f"{peer} / ours" for peer in peers)],
        [
            [
                name,
                1e3 * row["ours"]["median"],
                *(row[peer]["median"] / row["ours"]["median"] for peer in peers),
            ]
            for name, row in seconds.items()
        ],
    )
    write_report("kernels", {"instruction_set": native.instruction_set(), "seconds": seconds})


if __name__ == "__main__":
    main()
