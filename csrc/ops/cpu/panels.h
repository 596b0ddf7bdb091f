// The factors of a large product, copied into panels that a tile of the result reads in order.
#pragma once

#include "ops/cpu/matmul.h"

namespace wcacl::cpu::WCACL_ISA {

constexpr int64_t kTileColumns = kTileVectors * kLanes;
constexpr int kTile = kTileRows * kTileVectors;

// Each panel of `to` [depth, Width] = the transpose of Width rows of `from` [count, depth], filled up with
// zeros. Nothing beyond the last panel is written.
template <int64_t Width>
void copy_to_panels(int64_t count, int64_t depth, Strided from, float* to) {
  int64_t done_rows = 0, done_depth = 0;
  if (from.row_stride == 1) {
    done_rows = count / Width * Width, done_depth = depth;
    for (int64_t top = 0; top < depth; top += 8) {  // a few rows at once suit the prefetcher and the cache
      for (int64_t i = 0; i < done_rows; i += Width) {
        for (int64_t k = top; k < min(top + 8, depth); ++k) {
          std::memcpy(to + i * depth + k * Width, from.from(i, k).data, Width * sizeof(float));
        }
      }
    }
  } else if (from.column_stride == 1 && (Width % kLanes == 0 || Width < kLanes)) {
    // A square that is wider than its panel spills into what is written next.
    done_depth = depth / kLanes * kLanes;
    for (; done_rows + padded(Width) <= count; done_rows += Width) {
      for (int64_t k = 0; k < done_depth; k += kLanes) {
        for (int64_t i = 0; i < Width; i += kLanes) {
          transpose_square(from.from(done_rows + i, k).data, from.row_stride,
                           to + done_rows * depth + k * Width + i, Width);
        }
      }
    }
  }
  for (int64_t top = 0; top < count; top += Width) {
    for (int64_t k = top < done_rows ? done_depth : 0; k < depth; ++k) {
#pragma GCC unroll 6
      for (int64_t i = 0; i < Width; ++i) {
        to[top * depth + k * Width + i] = top + i < count ? *from.from(top + i, k).data : 0.0f;
      }
    }
  }
}

// Where a tile of the result goes: the part of it that lies within c [rows, columns].
struct TileOf {
  Matrix c;
  int64_t rows, columns;
  bool add;

  __attribute__((always_inline)) void prefetch() const {
    for (int64_t row = 0; row < min(rows, kTileRows); ++row) {
      __builtin_prefetch(c[row]);
      __builtin_prefetch(c[row] + min(columns, kTileColumns) - 1);
    }
  }

  __attribute__((always_inline)) void write(int t, Vec value) const {
    const int64_t row = t / kTileVectors, column = t % kTileVectors * kLanes;
    if (row >= rows || column >= columns) return;
    float* to = c[row] + column;
    if (column + kLanes <= columns) {
      store(to, add ? load(to) + value : value);
    } else {
      const int n = int((columns - column) % kLanes);
      store(to, add ? load(to, n) + value : value, n);
    }
  }
};

}  // namespace wcacl::cpu::WCACL_ISA
