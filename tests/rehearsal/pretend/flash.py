"""Flash attention on packed rows, with the demands of the real kernels, computed padded and in fp32."""

import torch

from tests.rehearsal.pretend import cards


def forward(q, k, v, q_offsets, k_offsets, max_q, max_k, p, is_causal, return_debug_mask, **options):
    seed = torch.randint(2**62, (2,)) if p else torch.zeros(2, dtype=torch.int64)
    call = _Call(q, k, v, q_offsets, k_offsets, max_q, max_k, p, is_causal, seed, **options)
    out = call.queries.packed((call.weights * call.kept) @ call.v, like=q)
    log_sums = torch.zeros(q.shape[1], len(q))  # only the backward kernel reads them
    return out, log_sums, seed, torch.zeros((), dtype=torch.int64), q.new_zeros(0)


def backward(grad, q, k, v, out, log_sums, q_offsets, k_offsets, max_q, max_k, p, causal, seed, _, **options):
    call = _Call(q, k, v, q_offsets, k_offsets, max_q, max_k, p, causal, seed, **options)
    grad = call.queries.padded(grad)
    # As the real kernel does, this reads the output: it shows if that has been overwritten since.
    mean = (grad * call.queries.padded(out)).sum(-1, keepdim=True)
    score_grad = call.weights * (grad @ call.v.mT * call.kept - mean) * call.scale
    return (
        call.queries.packed(score_grad @ call.k, like=q),
        call.keys.packed(score_grad.mT @ call.q, like=k),
        call.keys.packed((call.weights * call.kept).mT @ grad, like=v),
    )


class _Sequences:
    def __init__(self, offsets, longest):
        _demand(offsets.dtype == torch.int32 and offsets.is_contiguous(), "contiguous int32 offsets")
        self.lengths = offsets.diff()
        _demand(self.lengths.max() <= longest, "a true bound on the lengths")
        self.is_token = torch.arange(max(self.lengths.max(), 1)) < self.lengths[:, None]
        self.rows = slice(int(offsets[0]), int(offsets[-1]))

    def padded(self, x):
        """[rows, heads, size] -> [sequences, heads, length, size]."""
        padded = torch.zeros(*self.is_token.shape, *x.shape[1:])
        padded[self.is_token] = x[self.rows].float()
        return padded.transpose(1, 2)

    def packed(self, padded, like):
        """The kernels leave the rows of no sequence unwritten."""
        packed = like.new_full(like.shape, torch.nan)
        packed[self.rows] = padded.transpose(1, 2)[self.is_token].to(like.dtype)
        return packed


class _Call:
    """What both passes need."""

    def __init__(self, q, k, v, q_offsets, k_offsets, max_q, max_k, p, is_causal, seed, **options):
        _demand(cards.current.card.capability >= (8, 0), "an Ampere card or a newer one")
        _demand(q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16), "fp16 or bf16")
        _demand(q.shape[2] % 8 == 0 and q.shape[2] <= 256, "a head size of 8, 16, ... or 256")
        for x in q, k, v:
            steps = x.storage_offset(), *x.stride()[:2]
            _demand(x.stride(2) == 1 and all(step % 8 == 0 for step in steps), "heads aligned to 16 bytes")
        self.queries, self.keys = _Sequences(q_offsets, max_q), _Sequences(k_offsets, max_k)
        self.q, self.k, self.v = self.queries.padded(q), self.keys.padded(k), self.keys.padded(v)
        self.scale = options.get("scale") or q.shape[2] ** -0.5

        right = 0 if is_causal else options.get("window_size_right")
        visible = self._visible(options.get("window_size_left"), right)
        scores = (self.q @ self.k.mT * self.scale).masked_fill(~visible, -torch.inf)
        self.weights = scores.softmax(-1).masked_fill(~visible, 0)
        draws = torch.Generator().manual_seed(int(seed[0]))
        self.kept = (torch.rand(scores.shape, generator=draws) >= p) / (1 - p) if p else 1

    def _visible(self, left, right):
        """[sequences, 1, queries, keys]. A window lines the last query up with the last key."""
        surplus = (self.keys.lengths - self.queries.lengths)[:, None, None]
        ahead = torch.arange(self.k.shape[2]) - torch.arange(self.q.shape[2])[:, None] - surplus
        visible = self.keys.is_token[:, None] & self.queries.is_token[:, :, None]
        for reach, distance in (left, -ahead), (right, ahead):
            if reach is not None and reach >= 0:
                visible &= distance <= reach
        return visible[:, None]


def _demand(condition, what):
    if not condition:
        raise RuntimeError(f"FlashAttention needs {what}")
