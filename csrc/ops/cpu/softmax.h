// The softmax over a block's keys. Each query has a lane to itself, so nothing is summed across lanes, and
// whatever the lanes past the last query hold is never read.
#pragma once

#include "ops/cpu/dropout.h"
#include "ops/cpu/head.h"

namespace wcacl::cpu::WCACL_ISA {

// One value for each query of a block.
template <class Vector>
struct PerQuery {
  Vector vectors[kQueryBlock / kLanes];

  Vector& operator[](int64_t query) { return vectors[query / kLanes]; }
};

// Calls body(key, query, state) for each key, in order, and each vector of queries. `state` is that vector's
// entry of `states`. A strip of keys stays in cache until every vector has had its turn.
template <class Body>
__attribute__((flatten)) inline void each_score(Block block, PerQuery<Vec>& states, Body body) {
  constexpr int64_t kStrip = 32;
  for (int64_t first = 0; first < block.keys; first += kStrip) {
    const int64_t end = min(first + kStrip, block.keys);
    for (int64_t query = 0; query < block.queries; query += kLanes) {
      Vec state = states[query];
      for (int64_t key = first; key < end; ++key) body(key, query, state);
      states[query] = state;
    }
  }
}

// Turns unscaled scores into weights, in place, and writes those that dropout leaves to `kept`, which may be
// `weights` itself.
inline void softmax(const Head& h, Block block, Mask mask, Matrix weights, Matrix kept) {
  PerQuery<Vec> highest{}, totals{}, inverses{};
  PerQuery<Words> words{};
  for (int64_t query = 0; query < block.queries; query += kLanes) highest[query] = load(weights[0] + query);
  each_score(block, highest,
             [=](int64_t key, int64_t query, Vec& most) { most = max(most, load(weights[key] + query)); });
  each_score(block, totals, [=, &highest, slope = h.scale * kLog2E](int64_t key, int64_t query, Vec& total) {
    const Vec power = exp2((load(weights[key] + query) - highest[query]) * slope);
    store(weights[key] + query, power);
    total += power;
  });
  for (int64_t query = 0; query < block.queries; query += kLanes) {
    const Words tokens = count_from(h.first_token + block.first_query + query);
    words[query] = row_word(mask, tokens * uint32_t(h.heads) + uint32_t(h.index));
    inverses[query] = 1.0f / totals[query];
  }
  each_score(block, inverses, [=, &words](int64_t key, int64_t query, Vec inverse) {
    const Vec weight = load(weights[key] + query) * inverse;
    store(weights[key] + query, weight);
    store(kept[key] + query, weight * dropout_factor(mask, words[query], uint32_t(block.first_key + key)));
  });
}

// Turns `grad`, in place, from the gradient of the kept weights into that of the unscaled scores.
inline void softmax_backward(Block block, float scale, Matrix weights, Matrix kept, Matrix grad) {
  PerQuery<Vec> means{};
  each_score(block, means, [=](int64_t key, int64_t query, Vec& mean) {
    mean += load(grad[key] + query) * load(kept[key] + query);
  });
  each_score(block, means, [=](int64_t key, int64_t query, Vec mean) {
    float* at = grad[key] + query;
    store(at, (load(at) * load(kept[key] + query) - mean * load(weights[key] + query)) * scale);
  });
}

}  // namespace wcacl::cpu::WCACL_ISA
