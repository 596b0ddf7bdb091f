// One head of one sequence: the unit of attention's work.
#pragma once

#include "ops/cpu/kernels.h"
#include "ops/cpu/matmul.h"

namespace wcacl::cpu::WCACL_ISA {

constexpr int64_t kQueryBlock = 64;

// Some neighbouring queries, and the keys that they may see. Their scores are held as [keys, queries].
struct Block {
  int64_t first_query, queries, first_key, keys;
};

// Where the head lies in the packed arrays, and how its rows are copied to fp32 and back.
struct Head {
  int64_t sequence, index, heads, size, width;
  int64_t first_token, keys, queries, window;
  int64_t q_stride, kv_stride;
  int64_t column, q_at, k_at, v_at, out_at;
  float scale;

  Head(const Packing& p, const Positions& positions, int64_t of_sequence, int64_t number)
      : sequence(of_sequence), index(number), heads(p.heads) {
    size = p.head_size;
    width = heads * size;
    first_token = p.offsets[sequence];
    keys = p.offsets[sequence + 1] - first_token;
    queries = p.first_only ? 1 : keys;
    window = min(positions.window, keys - 1);
    q_stride = p.first_only ? width : 3 * width;
    kv_stride = p.first_only ? 2 * width : 3 * width;
    column = index * size;
    const int64_t first_query = p.first_only ? sequence : first_token;
    q_at = first_query * q_stride + column;
    v_at = (first_token + 1) * kv_stride - width + column;
    k_at = v_at - width;
    out_at = first_query * width + column;
    scale = 1.0f / __builtin_sqrtf(float(size * positions.scale_factor));
  }

  Block block(int64_t first_query) const {
    const int64_t count = min(kQueryBlock, queries - first_query);
    const int64_t first_key = first_query - min(window, first_query);
    return {first_query, count, first_key, min(keys, first_query + count + window) - first_key};
  }

  // Of an array [3H] that may be null, this head's columns for q (part 0), k (1) or v (2).
  template <class T>
  T* columns(T* array, int part) const {
    return array ? array + part * width + column : nullptr;
  }

  // `bias` may be null.
  template <class T>
  void read(int64_t rows, const T* from, int64_t stride, const T* bias, Matrix to) const {
    for (int64_t row = 0; row < rows; ++row) {
      each_vector(size, [=](int64_t i, int n) {
        store(to[row] + i, load(from + row * stride + i, n) + load_or_zero(bias, i, n));
      });
    }
  }

  // Adds the columns' totals to `sums`, unless it is null.
  template <class T>
  void write(int64_t rows, Matrix from, T* to, int64_t stride, float* sums) const {
    for (int64_t row = 0; row < rows; ++row) {
      each_vector(size, [=](int64_t i, int n) { store(to + row * stride + i, load(from[row] + i), n); });
    }
    if (!sums) return;
    each_vector(size, [=](int64_t i, int n) {
      Vec total{};
      for (int64_t row = 0; row < rows; ++row) total += load(from[row] + i);
      store(sums + i, load(sums + i, n) + total, n);
    });
  }
};

}  // namespace wcacl::cpu::WCACL_ISA
