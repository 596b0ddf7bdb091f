// The ways in which positions enter attention. Each does nothing where `Positions` does not ask for it.
#pragma once

#include "ops/cpu/head.h"
#include "ops/cpu/parallel.h"

namespace wcacl::cpu::WCACL_ISA {

// Turning back is the backward pass of turning.
enum class Turn { forth = 1, back = -1 };

// Turns `rows` rows of q or k, the first of which is at `position`.
inline void rotate(const Head& h, const Positions& p, Turn turn, int64_t position, int64_t rows, Matrix x) {
  if (!p.cos) return;
  const int64_t half = h.size / 2;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t at = (h.first_token + position + row) * half;
    each_vector(half, [=, cosines = p.cos + at, sines = p.sin + at](int64_t i, int n) {
      const Vec cos = load(cosines + i, n), sin = load(sines + i, n) * float(int(turn));
      const Vec low = load(x[row] + i, n), high = load(x[row] + half + i, n);
      store(x[row] + i, low * cos - high * sin, n);
      store(x[row] + half + i, high * cos + low * sin, n);
    });
  }
}

inline void hide_beyond_window(const Head& h, Block block, Matrix scores) {
  if (h.window == h.keys - 1) return;
  const auto span = uint32_t(2 * h.window);
  for (int64_t key = 0; key < block.keys; ++key) {
    const auto last_query = uint32_t(block.first_key + key + h.window);
    for (int64_t query = 0; query < block.queries; query += kLanes) {
      const Words behind = last_query - count_from(block.first_query + query);  // wraps if it is negative
      store(scores[key] + query, behind <= span ? load(scores[key] + query) : Vec{} - __builtin_inff());
    }
  }
}

// Calls body(key, query, distance) for each score of a block. Key and query count from the block's first.
template <class Body>
inline void each_pair(Block block, Body body) {
  for (int64_t key = 0; key < block.keys; ++key) {
    const int64_t distance = block.first_key + key - block.first_query;
    for (int64_t query = 0; query < block.queries; ++query) body(key, query, distance - query);
  }
}

// Of a table [heads, distances], this head's entry for distance 0.
template <class Float>
Float* at_no_distance(const Head& h, const Positions& p, Float* table) {
  return table + h.index * p.distances + p.distances / 2;
}

// The softmax scales the scores, so the bias is divided by that scale first.
inline void add_distance_bias(const Head& h, const Positions& p, Block block, Matrix scores) {
  if (!p.distance_bias) return;
  const float *bias = at_no_distance(h, p, p.distance_bias), factor = 1.0f / h.scale;
  each_pair(block, [=](int64_t key, int64_t query, int64_t distance) {
    scores[key][query] += bias[distance] * factor;
  });
}

// Adds to `sums` [heads, distances].
inline void distance_bias_backward(const Head& h, const Positions& p, Block block, Matrix grad, float* sums) {
  if (!p.distance_bias) return;
  float *total = at_no_distance(h, p, sums), factor = 1.0f / h.scale;
  each_pair(block, [=](int64_t key, int64_t query, int64_t distance) {
    total[distance] += grad[key][query] * factor;
  });
}

// DeBERTa's terms. Queries and keys are multiplied with every row of the relative embeddings that their
// sequence reaches, and each score then picks its own two products.
class Disentangled {
 public:
  Disentangled(const Packing& packing, const Positions& p, Arena& arena)
      : keys_from(p.relative_keys), queries_from(p.relative_queries) {
    if (!p.index) return;
    index = p.index + p.distances / 2;
    const int64_t size = padded(packing.head_size), most = padded(p.relative_rows);
    keys = arena.take(most, size), queries = arena.take(most, size), flipped = arena.take(size, most);
    by_query = arena.take(most, kQueryBlock);
    by_key = arena.take(packing.max_length, most), grad_by_key = arena.take(packing.max_length, most);
  }

  // Begins a head whose keys are `k`.
  template <class T>
  void read(const Head& h, Matrix k) {
    if (!index) return;
    int64_t last = first = index[0];
    for (int64_t distance = 1 - h.queries; distance < h.keys; ++distance) {
      first = min(first, index[distance]);
      last = last < index[distance] ? index[distance] : last;
    }
    rows = last + 1 - first;
    const int64_t at = first * h.width + h.column;
    if (keys_from) h.read<T>(rows, static_cast<const T*>(keys_from) + at, h.width, nullptr, keys);
    if (!queries_from) return;
    h.read<T>(rows, static_cast<const T*>(queries_from) + at, h.width, nullptr, queries);
    transpose(rows, h.size, queries, flipped);
    multiply(h.keys, h.size, rows, plain(k), flipped, by_key);
  }

  // `flipped_q` is the block's queries, as [head size, queries].
  void add_to_scores(const Head& h, Block block, Matrix flipped_q, Matrix scores) const {
    if (keys_from) {
      multiply(rows, h.size, block.queries, plain(keys), flipped_q, by_query);
      each_pair(block, [&](int64_t key, int64_t query, int64_t distance) {
        scores[key][query] += by_query[index[distance] - first][query];
      });
    }
    if (queries_from) {
      each_pair(block, [&](int64_t key, int64_t query, int64_t distance) {
        scores[key][query] += by_key[block.first_key + key][index[distance] - first];
      });
    }
  }

  // The backward pass takes three steps. They add to `grad_q` and `grad_k`, and to this head's gradients of
  // the relative keys and queries, [relative rows, head size] each.

  void begin_backward(const Head& h) const {
    if (queries_from) clear(h.keys, rows, grad_by_key);
  }

  void backward(const Head& h, Block block, Matrix grad, Matrix q, Matrix grad_q, Matrix grad_keys) const {
    if (keys_from) {
      const Matrix grad_by_query = by_query;
      clear(rows, block.queries, grad_by_query);
      each_pair(block, [&](int64_t key, int64_t query, int64_t distance) {
        grad_by_query[index[distance] - first][query] += grad[key][query];
      });
      multiply(block.queries, rows, h.size, transposed(grad_by_query), keys, grad_q, true);
      multiply(rows, block.queries, h.size, plain(grad_by_query), q, grad_keys.from(first, 0), true);
    }
    if (queries_from) {
      each_pair(block, [&](int64_t key, int64_t query, int64_t distance) {
        grad_by_key[block.first_key + key][index[distance] - first] += grad[key][query];
      });
    }
  }

  void end_backward(const Head& h, Matrix k, Matrix grad_k, Matrix grad_queries) const {
    if (!queries_from) return;
    multiply(h.keys, rows, h.size, plain(grad_by_key), queries, grad_k, true);
    multiply(rows, h.keys, h.size, transposed(grad_by_key), k, grad_queries.from(first, 0), true);
  }

 private:
  const void *keys_from, *queries_from;
  const int32_t* index = nullptr;  // at distance 0
  int64_t first = 0, rows = 0;     // the rows that the sequence reaches
  Matrix keys{}, queries{};        // [rows, head size]
  Matrix flipped{};                // [head size, rows]
  Matrix by_query{};               // [rows, the block's queries]
  Matrix by_key{}, grad_by_key{};  // [the sequence's keys, rows]
};

}  // namespace wcacl::cpu::WCACL_ISA
