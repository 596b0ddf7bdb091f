// Attention over packed sequences. A thread takes one head of one sequence, and copies it to fp32.
// Scores are held for a block of queries at a time, and the backward pass computes them again.
#pragma once

#include "ops/cpu/positions.h"
#include "ops/cpu/softmax.h"

namespace wcacl::cpu::WCACL_ISA {

// One thread's matrices.
struct Workspace {
  Matrix k, v, grad_k, grad_v;      // [keys, head size]
  Matrix q, grad_out, result;       // [queries, head size]
  Matrix flipped;                   // [head size, queries]
  Matrix weights, kept, grad_kept;  // [the block's keys, queries]
  Disentangled disentangled;

  Workspace(const Packing& p, const Positions& positions, Arena& arena) : disentangled(p, positions, arena) {
    const int64_t size = padded(p.head_size);
    k = arena.take(p.max_length, size), v = arena.take(p.max_length, size);
    grad_k = arena.take(p.max_length, size), grad_v = arena.take(p.max_length, size);
    q = arena.take(kQueryBlock, size), grad_out = arena.take(kQueryBlock, size);
    result = arena.take(kQueryBlock, size), flipped = arena.take(size, kQueryBlock);
    weights = arena.take(p.max_length, kQueryBlock), kept = arena.take(p.max_length, kQueryBlock);
    grad_kept = arena.take(p.max_length, kQueryBlock);
  }
};

// The inputs, and the steps that both passes share.
template <class T>
struct Attention {
  Packing packing;
  Positions positions;
  Mask mask;
  const T *q, *kv, *bias;

  int64_t floats_per_thread() const {
    Arena counter{};
    Workspace(packing, positions, counter);
    return counter.used;
  }

  // Sequence s belongs to group s % groups. A task is one head of one group, whose sequences it takes in
  // order. Lengths differ, so threads take turns.
  template <class Body>
  void each_head(int64_t groups, float* memory, Body body) const {
    const int64_t stride = floats_per_thread();
    const int turn = packing.max_length > 256 ? 1 : 2;
#pragma omp parallel
    {
      Arena arena{memory + omp_get_thread_num() * stride};
      Workspace w(packing, positions, arena);
#pragma omp for schedule(dynamic, turn) nowait
      for (int64_t task = 0; task < groups * packing.heads; ++task) {
        for (int64_t sequence = task / packing.heads; sequence < packing.sequences; sequence += groups) {
          body(Head(packing, positions, sequence, task % packing.heads), w);
        }
      }
    }
  }

  void read_keys(const Head& h, Workspace& w) const {
    h.read(h.keys, kv + h.k_at, h.kv_stride, h.columns(bias, 1), w.k);
    h.read(h.keys, kv + h.v_at, h.kv_stride, h.columns(bias, 2), w.v);
    rotate(h, positions, Turn::forth, 0, h.keys, w.k);
    w.disentangled.read<T>(h, w.k);
  }

  // Fills w.q, and the softmax before and after dropout. `kept` may be w.weights itself.
  void weigh(const Head& h, Block b, const Workspace& w, Matrix kept) const {
    h.read(b.queries, q + h.q_at + b.first_query * h.q_stride, h.q_stride, h.columns(bias, 0), w.q);
    rotate(h, positions, Turn::forth, b.first_query, b.queries, w.q);
    transpose(b.queries, h.size, w.q, w.flipped);
    multiply(b.keys, h.size, b.queries, plain(w.k.from(b.first_key, 0)), w.flipped, w.weights);
    add_distance_bias(h, positions, b, w.weights);
    w.disentangled.add_to_scores(h, b, w.flipped, w.weights);
    hide_beyond_window(h, b, w.weights);
    softmax(h, b, mask, w.weights, kept);
  }
};

// The gradients that many sequences share, summed by groups of sequences so that no two threads meet.
struct SharedGradients {
  int64_t groups;
  Matrix bias;                             // [sequences, 3H]
  Matrix distance_bias;                    // [groups, heads x distances]
  Matrix relative_keys, relative_queries;  // [groups x heads x relative rows, head size]

  SharedGradients(const Packing& p, const Positions& positions, bool has_bias, Arena& arena) {
    constexpr int64_t kGroups = 4;  // each has its own copy of a table, which may be larger than the input
    groups = positions.distances ? min(kGroups, p.sequences) : p.sequences;
    bias = arena.take(has_bias ? p.sequences : 0, padded(3 * p.heads * p.head_size));
    distance_bias = arena.take(groups, padded(p.heads * positions.distances));
    relative_keys = arena.take(groups * p.heads * positions.relative_rows, padded(p.head_size));
    relative_queries = arena.take(groups * p.heads * positions.relative_rows, padded(p.head_size));
  }

  // Sums `relative_keys` or `relative_queries` over the groups, into `out` [rows, H] unless it is null.
  template <class T>
  void sum_relative(const Packing& p, int64_t rows, Matrix parts, T* out) const {
    if (!out) return;
    each_row(rows * p.heads, p.head_size, [&](int64_t i) {
      const float* first = parts[i % p.heads * rows + i / p.heads];
      sum_partials(first, groups, p.heads * rows * parts.stride, p.head_size, out + i * p.head_size);
    });
  }
};

template <class T>
void attention(Packing packing, Mask mask, const T* q, const T* kv, const T* bias, T* out,
               Positions positions) {
  const Attention<T> a{packing, positions, mask, q, kv, bias};
  float* memory = scratch(omp_get_max_threads() * a.floats_per_thread());
  a.each_head(packing.sequences, memory, [&](const Head& h, Workspace& w) {
    a.read_keys(h, w);
    for (int64_t start = 0; start < h.queries; start += kQueryBlock) {
      const Block b = h.block(start);
      a.weigh(h, b, w, w.weights);
      multiply(b.queries, b.keys, h.size, transposed(w.weights), w.v.from(b.first_key, 0), w.result);
      h.write(b.queries, w.result, out + h.out_at + start * h.width, h.width, nullptr);
    }
  });
}

// If the head's gradient is zero, writes zeros to those of q, k and v, and returns true.
template <class T>
bool passes_zeros_back(const Head& h, const T* grad, T* grad_q, T* grad_kv) {
  for (int64_t query = 0; query < h.queries; ++query) {
    if (!is_zero(grad + h.out_at + query * h.width, h.size)) return false;
  }
  for (int64_t query = 0; query < h.queries; ++query) set_to_zero(grad_q + h.q_at + query * h.q_stride, h.size);
  for (int64_t key = 0; key < h.keys; ++key) {
    set_to_zero(grad_kv + h.k_at + key * h.kv_stride, h.size);
    set_to_zero(grad_kv + h.v_at + key * h.kv_stride, h.size);
  }
  return true;
}

template <class T>
void head_backward(const Attention<T>& a, const Head& h, const Workspace& w, const SharedGradients& shared,
                   const T* grad, T* grad_q, T* grad_kv) {
  const int64_t group = h.sequence % shared.groups;
  const int64_t table_at = (group * h.heads + h.index) * a.positions.relative_rows;
  float* grad_bias = a.bias ? shared.bias[h.sequence] : nullptr;
  const Matrix kept = a.mask.threshold ? w.kept : w.weights, grad_scores = w.grad_kept;
  clear(h.keys, h.size, w.grad_k);
  clear(h.keys, h.size, w.grad_v);
  w.disentangled.begin_backward(h);
  for (int64_t start = 0; start < h.queries; start += kQueryBlock) {
    const Block b = h.block(start);
    a.weigh(h, b, w, kept);
    h.read<T>(b.queries, grad + h.out_at + start * h.width, h.width, nullptr, w.grad_out);
    multiply(b.keys, b.queries, h.size, plain(kept), w.grad_out, w.grad_v.from(b.first_key, 0), true);

    transpose(b.queries, h.size, w.grad_out, w.flipped);
    multiply(b.keys, h.size, b.queries, plain(w.v.from(b.first_key, 0)), w.flipped, w.grad_kept);
    softmax_backward(b, h.scale, w.weights, kept, w.grad_kept);

    multiply(b.keys, b.queries, h.size, plain(grad_scores), w.q, w.grad_k.from(b.first_key, 0), true);
    multiply(b.queries, b.keys, h.size, transposed(grad_scores), w.k.from(b.first_key, 0), w.result);
    distance_bias_backward(h, a.positions, b, grad_scores, shared.distance_bias[group]);
    w.disentangled.backward(h, b, grad_scores, w.q, w.result, shared.relative_keys.from(table_at, 0));
    rotate(h, a.positions, Turn::back, start, b.queries, w.result);
    h.write(b.queries, w.result, grad_q + h.q_at + start * h.q_stride, h.q_stride, h.columns(grad_bias, 0));
  }
  w.disentangled.end_backward(h, w.k, w.grad_k, shared.relative_queries.from(table_at, 0));
  rotate(h, a.positions, Turn::back, 0, h.keys, w.grad_k);
  h.write(h.keys, w.grad_k, grad_kv + h.k_at, h.kv_stride, h.columns(grad_bias, 1));
  h.write(h.keys, w.grad_v, grad_kv + h.v_at, h.kv_stride, h.columns(grad_bias, 2));
}

template <class T>
void attention_backward(Packing packing, Mask mask, const T* grad, const T* q, const T* kv, const T* bias,
                        T* grad_q, T* grad_kv, T* grad_bias, Positions positions, float* grad_distance_bias,
                        T* grad_relative_keys, T* grad_relative_queries) {
  const Attention<T> a{packing, positions, mask, q, kv, bias};
  Arena counter{};
  SharedGradients(packing, positions, bias, counter);
  Arena arena{scratch(counter.used + omp_get_max_threads() * a.floats_per_thread())};
  const SharedGradients shared(packing, positions, bias, arena);
  std::memset(arena.memory, 0, arena.used * sizeof(float));

  a.each_head(shared.groups, arena.memory + arena.used, [&](const Head& h, Workspace& w) {
    if (passes_zeros_back(h, grad, grad_q, grad_kv)) return;
    a.read_keys(h, w);
    head_backward(a, h, w, shared, grad, grad_q, grad_kv);
  });

  if (bias) {
    const int64_t size = 3 * packing.heads * packing.head_size;
    sum_partials(shared.bias.data, packing.sequences, shared.bias.stride, size, grad_bias);
  }
  if (positions.distance_bias) {
    const Matrix parts = shared.distance_bias;
    sum_partials(parts.data, shared.groups, parts.stride, packing.heads * positions.distances,
                 grad_distance_bias);
  }
  shared.sum_relative(packing, positions.relative_rows, shared.relative_keys, grad_relative_keys);
  shared.sum_relative(packing, positions.relative_rows, shared.relative_queries, grad_relative_queries);
}

}  // namespace wcacl::cpu::WCACL_ISA
