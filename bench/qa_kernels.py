"""The span, blend and Reptile kernels beside eager PyTorch and torch.compile: python -m bench.qa_kernels"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.harness import interleave, print_table, spread, use_our_malloc_settings, write_report
from wcacl_fast.ops import best_spans, blend_logits, blend_spans, native, reptile

EXPERTS, WINDOWS, LENGTH, MAX_LENGTH = 3, 256, 384, 30
LOGIT_BYTES = [72 * 2**20, 288 * 2**20]  # the allocator reuses the first output, and maps the second afresh
PARAMETERS = 66_000_000  # DistilBERT
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# A name, our kernel, the same in eager PyTorch, their arguments, the bytes that must be read or written if
# memory is the limit, and how many calls in a row make one timing.
Case = tuple[str, Callable, Callable, tuple, int | None, int]


# The references spend time on NaN and on idle experts. These peers do not.
def eager_blend(gate: Tensor, logits: Tensor) -> Tensor:
    return (gate.softmax(1).T.unsqueeze(2) * logits).sum(0)


def eager_spans(start: Tensor, end: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    start, end = start.where(mask, -torch.inf), end.where(mask, -torch.inf)
    ends = F.pad(end, (0, MAX_LENGTH - 1), value=-torch.inf).unfold(1, MAX_LENGTH, 1)
    score, index = (start.unsqueeze(2) + ends).flatten(1).max(1)
    first = index // MAX_LENGTH
    return first, first + index % MAX_LENGTH, score


def eager_blend_spans(
    gate: Tensor, start: Tensor, end: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return eager_spans(eager_blend(gate, start), eager_blend(gate, end), mask)


def span_cases() -> Iterator[Case]:
    gate, (start, end) = torch.randn(WINDOWS, EXPERTS), torch.randn(2, EXPERTS, WINDOWS, LENGTH)
    mask = torch.arange(LENGTH) >= torch.randint(8, 64, (WINDOWS, 1))  # the question comes first
    torch.testing.assert_close(blend_spans(gate, start, end, mask), eager_blend_spans(gate, start, end, mask))
    yield "blend_spans", blend_spans, eager_blend_spans, (gate, start, end, mask), None, 20
    yield "blend_spans, one call", blend_spans, eager_blend_spans, (gate, start, end, mask), None, 1
    yield "best_spans", best_spans, eager_spans, (start[0], end[0], mask), None, 20


def blend_cases() -> Iterator[Case]:
    for size in LOGIT_BYTES:
        for name, dtype in DTYPES.items():
            rows = size // (EXPERTS * LENGTH * dtype.itemsize)
            gate = torch.randn(rows, EXPERTS, dtype=dtype)
            logits = torch.randn(EXPERTS, WINDOWS, LENGTH, dtype=dtype).repeat(1, rows // WINDOWS, 1)
            traffic = logits.nbytes + logits[0].nbytes
            title = f"blend_logits, {size >> 20} MiB {name}"
            yield title, blend_logits, eager_blend, (gate, logits), traffic, 1
            if size == max(LOGIT_BYTES):
                reusing = partial(blend_logits, out=torch.zeros_like(logits[0]))
                yield f"{title}, with out", reusing, eager_blend, (gate, logits), traffic, 1


def reptile_cases() -> Iterator[Case]:
    buffers = tuple(torch.rand(PARAMETERS) for _ in range(3))
    for name, ours, streams in [
        ("snapshot", reptile.snapshot, 3),
        ("accumulate_and_restore", reptile.accumulate_and_restore, 5),
        ("outer_update", partial(reptile.outer_update, rate=0.5), 3),
    ]:
        eager = partial(reptile.reptile_reference, name, rate=0.5)
        yield name, ours, eager, buffers, streams * buffers[0].nbytes, 1


def repeat(call: Callable[[], object], calls: int) -> None:
    for _ in range(calls):
        call()


def measure(case: Case, compiling: bool, repeats: int) -> dict:
    _, ours, eager, arguments, traffic, calls = case
    functions = {"ours": ours, "eager": eager}
    if compiling:
        torch.compiler.reset()  # or the later cases would reach the limit on recompiling
        functions["compiled"] = torch.compile(eager, dynamic=False)
    candidates = {who: partial(function, *arguments) for who, function in functions.items()}
    if traffic:  # a copy that moves as many bytes, between buffers that already exist
        candidates["copy"] = partial(torch.ones(traffic // 8).copy_, torch.ones(traffic // 8))
    times = interleave({who: partial(repeat, call, calls) for who, call in candidates.items()}, repeats)
    return {"bytes": traffic, "seconds": {who: spread([t / calls for t in times[who]]) for who in times}}


def table_row(name: str, result: dict, peers: list[str]) -> list[object]:
    median = {who: seconds["median"] for who, seconds in result["seconds"].items()}
    ours, traffic = median["ours"], result["bytes"]
    bandwidth = [traffic / ours / 1e9, f"{median['copy'] / ours:.0%}"] if traffic else ["", ""]
    return [name, 1e3 * ours, *(median[peer] / ours for peer in peers), *bandwidth]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    torch.manual_seed(0)
    use_our_malloc_settings()  # as in training; the peers, which allocate more, gain the most
    if torch.cuda.is_available():
        torch.set_default_device("cuda")

    results = {}
    for cases in (span_cases, blend_cases, reptile_cases):
        for case in cases():
            results[case[0]] = measure(case, not options.no_compile, options.repeats)

    peers = ["eager"] if options.no_compile else ["eager", "compiled"]
    header = ["kernel", "ours, ms", *(f"{peer} / ours" for peer in peers), "GB/s", "of copy"]
    print_table(header, [table_row(name, result, peers) for name, result in results.items()])
    write_report("qa_kernels", {"instruction_set": native.instruction_set(), "kernels": results})


if __name__ == "__main__":
    main()
