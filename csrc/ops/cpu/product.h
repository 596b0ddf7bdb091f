// Large fp32 matrix products, shared among the threads. Both factors are copied into panels, which a tile of
// the result reads in order. A panel of b stays in the first cache, and a block of a's panels in the second.
#pragma once

#include "ops/cpu/matmul.h"
#include "ops/cpu/parallel.h"

namespace wcacl::cpu::WCACL_ISA {

constexpr int64_t kTileColumns = kTileVectors * kLanes;
constexpr int64_t kPanelDepth = 384, kBlockRows = 16 * kTileRows, kPackedColumns = 8 * kTileColumns;
constexpr int64_t kTasksPerThread = 6;

// Each panel of `to` [depth, Width] = the transpose of Width rows of `from` [count, depth], filled up with
// zeros. Nothing beyond the last panel is written.
template <int64_t Width>
void pack(int64_t count, int64_t depth, Strided from, float* to) {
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

// The part of a tile that lies within c [rows, columns], from a panel of each factor. Inlined, it would lose
// registers to the loops around it.
__attribute__((noinline)) inline void multiply_panels(int64_t rows, int64_t columns, int64_t depth,
                                                      const float* a, const float* b, Matrix c, bool add) {
  for (int64_t row = 0; row < min(rows, kTileRows); ++row) {
    __builtin_prefetch(c[row]);
    __builtin_prefetch(c[row] + min(columns, kTileColumns) - 1);
  }
  Vec tile[kTileRows * kTileVectors]{};
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k, a += kTileRows, b += kTileColumns) {
#pragma GCC unroll 24
    for (int t = 0; t < kTileRows * kTileVectors; ++t) {
      tile[t] += a[t / kTileVectors] * load(b + t % kTileVectors * kLanes);
    }
  }
#pragma GCC unroll 24
  for (int t = 0; t < kTileRows * kTileVectors; ++t) {
    const int64_t row = t / kTileVectors, column = t % kTileVectors * kLanes;
    if (row >= rows || column >= columns) continue;
    float* to = c[row] + column;
    if (column + kLanes <= columns) {
      store(to, add ? load(to) + tile[t] : tile[t]);
    } else {
      const int n = int((columns - column) % kLanes);
      store(to, add ? load(to, n) + tile[t] : tile[t], n);
    }
  }
}

inline void product(DType, int64_t rows, int64_t depth, int64_t columns, Factor left, Factor right,
                    float* out, bool add) {
  const Strided a{left.data, left.row_stride, left.column_stride};
  const Strided b{right.data, right.column_stride, right.row_stride};  // transposed
  const int64_t threads = omp_get_max_threads(), panels = ceil_div(columns, kTileColumns);
  const int64_t blocks = ceil_div(rows, kBlockRows);
  const int64_t step = ceil_div(ceil_div(depth, ceil_div(depth, kPanelDepth)), 16) * 16;  // even parts
  // The last blocks are cut into strips, so that the threads end together.
  const int64_t whole = blocks > kTasksPerThread * threads / 2 ? blocks - threads : 0;
  const int64_t strips = min(ceil_div(kTasksPerThread * threads, blocks - whole), panels);
  float* packed_b = scratch((panels * kTileColumns + threads * kBlockRows) * kPanelDepth);
#pragma omp parallel if (rows * columns >= kParallelSize)
  for (int64_t k = 0; k < depth; k += step) {
    const int64_t part = min(step, depth - k);
    float* packed_a = packed_b + (panels * kTileColumns + omp_get_thread_num() * kBlockRows) * kPanelDepth;
    int64_t packed_block = -1;
#pragma omp for schedule(dynamic)
    for (int64_t column = 0; column < columns; column += kPackedColumns) {
      pack<kTileColumns>(min(kPackedColumns, columns - column), part, b.from(column, k),
                         packed_b + column * part);
    }
#pragma omp for schedule(dynamic)  // cores that are shared with other work differ in speed
    for (int64_t task = 0; task < whole + (blocks - whole) * strips; ++task) {
      const int64_t parts = task < whole ? 1 : strips, strip = (task - whole) % parts;
      const int64_t block = whole + (task - whole) / parts, top = block * kBlockRows;
      const int64_t height = min(kBlockRows, rows - top);
      if (block != packed_block) pack<kTileRows>(height, part, a.from(top, k), packed_a);
      packed_block = block;
      for (int64_t panel = strip * panels / parts; panel < (strip + 1) * panels / parts; ++panel) {
        const int64_t column = panel * kTileColumns;
        for (int64_t row = 0; row < height; row += kTileRows) {
          multiply_panels(height - row, columns - column, part, packed_a + row * part,
                          packed_b + column * part, Matrix{out, columns}.from(top + row, column),
                          add || k > 0);
        }
      }
    }
  }
}

}  // namespace wcacl::cpu::WCACL_ISA
