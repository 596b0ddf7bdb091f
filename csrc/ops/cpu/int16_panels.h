// Panels of 16-bit integers, two to a word, of which one instruction multiplies twice as many as of floats.
// Each line of a panel is scaled to a Euclidean length of kLength, and ends with its scale. So no element
// passes 16 bits and, by the Cauchy-Schwarz inequality, no sum of products passes 32.
#pragma once

#include "ops/cpu/panels.h"

namespace wcacl::cpu::WCACL_ISA {

struct Int16Panels {
  static constexpr int64_t kDepth = 768;  // so that a panel fits the first cache
  static constexpr int64_t kBufferWords = kDepth / 2 + kLanes;

  static constexpr int64_t words(int64_t depth) { return pairs(depth) + 1; }

  template <int64_t Width>
  static void pack(int64_t count, int64_t depth, Strided from, float* to, float* buffer) {
    const Strided rounded = from.column_stride == 1 ? round_rows(count, depth, {from.data, from.row_stride}, buffer)
                                                    : round_columns(count, depth, {from.data, from.column_stride}, buffer);
    copy_to_panels<Width>(count, words(depth), rounded, to);
  }

  __attribute__((noinline)) static void multiply(int64_t depth, const float* a, const float* b, TileOf out) {
    out.prefetch();
    Ints tile[kTile]{};
#pragma GCC unroll 1  // unrolled, it runs out of registers
    for (const float* end = a + pairs(depth) * kTileRows; a < end; a += kTileRows, b += kTileColumns) {
#pragma GCC unroll 24
      for (int t = 0; t < kTile; ++t) {
        const Ints row = Ints{} + read_lanes<int32_t>(a + t / kTileVectors, 1);
        tile[t] += dot_of_pairs(row, load_words(b + t % kTileVectors * kLanes));
        keep_in_register(tile[t]);
      }
    }
#pragma GCC unroll 24
    for (int t = 0; t < kTile; ++t) {
      const Vec scales = a[t / kTileVectors] * load(b + t % kTileVectors * kLanes);
      out.write(t, __builtin_convertvector(tile[t], Vec) * scales);
    }
  }

 private:
  struct Rows {
    const float* data;
    int64_t stride;
    const float* operator[](int64_t row) const { return data + row * stride; }
  };

  static constexpr float kLength = 32760;       // a little is left for the rounding of the length itself
  static constexpr float kLeastSquare = 1e-30f;  // covers the squares that underflow, and a line of zeros

  // Each 2 * kLanes of the depth make kLanes words, of which word j holds elements j and j + kLanes.
  static constexpr int64_t pairs(int64_t depth) { return ceil_div(depth, 2 * kLanes) * kLanes; }

  // If the line is not finite, neither is its scale, nor then the result.
  static Vec scale_for(Vec squares) { return sqrt(squares + kLeastSquare) / kLength; }

  static Vec pair_of(Vec low, Vec high) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the lowest bits
    return Vec((Words(low + kRounder) & 0xFFFFu) | Words(high + kRounder) << 16);
  }

  // x is [count, depth]. Returns the words [count, words(depth)], as does the next.
  static Strided round_rows(int64_t count, int64_t depth, Rows x, float* buffer) {
    for (int64_t line = 0; line < count; ++line) {
      Vec squares[4]{};  // one sum would wait for itself
      for (int64_t k = 0; k < depth; k += 4 * kLanes) {
#pragma GCC unroll 4
        for (int v = 0; v < 4; ++v) {
          const Vec values = load_within(x[line], k + v * kLanes, depth);
          squares[v] += values * values;
        }
      }
      const Vec scale = scale_for(Vec{} + sum(squares[0] + squares[1] + squares[2] + squares[3]));
      const Vec units = 1.0f / scale;
      float* to = buffer + line * kBufferWords;
      for (int64_t k = 0; k < depth; k += 2 * kLanes, to += kLanes) {
        store(to, pair_of(load_within(x[line], k, depth) * units, load_within(x[line], k + kLanes, depth) * units));
      }
      *to = scale[0];
    }
    return {buffer, kBufferWords, 1};
  }

  // x is [depth, count].
  static Strided round_columns(int64_t count, int64_t depth, Rows x, float* buffer) {
    const Matrix to{buffer, padded(count)};
    float *scales = to[pairs(depth)], *units = to[pairs(depth) + 1];
    std::memset(scales, 0, padded(count) * sizeof(float));
    for (int64_t k = 0; k < depth; ++k) {
      each_vector(count, [=](int64_t i, int n) { add_to(scales + i, load(x[k] + i, n) * load(x[k] + i, n)); });
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      store(scales + i, scale_for(load(scales + i)));
      store(units + i, 1.0f / load(scales + i));
    }
    for (int64_t word = 0; word < pairs(depth); ++word) {
      const int64_t k = word / kLanes * 2 * kLanes + word % kLanes;
      each_vector(count, [=](int64_t i, int n) {
        const auto scaled = [=](int64_t row) { return row < depth ? load(x[row] + i, n) * load(units + i) : Vec{}; };
        store(to[word] + i, pair_of(scaled(k), scaled(k + kLanes)));
      });
    }
    return {buffer, 1, padded(count)};
  }
};

}  // namespace wcacl::cpu::WCACL_ISA
