// Large fp32 matrix products, shared among the threads. Both factors are copied into panels, which a tile of
// the result reads in order. A panel of b stays in the first cache, and a block of a's panels in the second.
#pragma once

#include "ops/cpu/matmul.h"
#include "ops/cpu/parallel.h"

namespace wcacl::cpu::WCACL_ISA {

constexpr int64_t kTileColumns = kTileVectors * kLanes;
constexpr int64_t kPanelDepth = 384, kBlockRows = 20 * kTileRows, kTasksPerThread = 8;

// to [depth, Width] = the transpose of from [count, depth], filled up with zeros.
template <int64_t Width>
void pack_panel(int64_t count, int64_t depth, Strided from, float* to) {
  int64_t k = 0;
  if (count >= Width && from.row_stride == 1) {
    for (; k < depth; ++k) std::memcpy(to + k * Width, from.from(0, k).data, Width * sizeof(float));
  } else if (count >= Width && from.column_stride == 1 && Width % kLanes == 0) {
    for (; k + kLanes <= depth; k += kLanes) {
      for (int64_t i = 0; i < Width; i += kLanes) {
        transpose_square(from.from(i, k).data, from.row_stride, to + k * Width + i, Width);
      }
    }
  } else if (count >= Width && from.column_stride == 1) {
    for (; k < depth; ++k) {
#pragma GCC unroll 6
      for (int64_t i = 0; i < Width; ++i) to[k * Width + i] = from.data[i * from.row_stride + k];
    }
  }
  for (; k < depth; ++k) {
    for (int64_t i = 0; i < Width; ++i) to[k * Width + i] = i < count ? *from.from(i, k).data : 0.0f;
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
  const int64_t strips = min(ceil_div(kTasksPerThread * threads, ceil_div(rows, kBlockRows)), panels);
  const int64_t step = ceil_div(ceil_div(depth, ceil_div(depth, kPanelDepth)), 16) * 16;  // even parts
  float* packed_b = scratch((panels * kTileColumns + threads * kBlockRows) * kPanelDepth);
#pragma omp parallel if (rows * columns >= kParallelSize)
  for (int64_t k = 0; k < depth; k += step) {
    const int64_t part = min(step, depth - k);
    float* packed_a = packed_b + (panels * kTileColumns + omp_get_thread_num() * kBlockRows) * kPanelDepth;
#pragma omp for schedule(static)
    for (int64_t column = 0; column < columns; column += kTileColumns) {
      pack_panel<kTileColumns>(columns - column, part, b.from(column, k), packed_b + column * part);
    }
#pragma omp for schedule(dynamic) collapse(2)  // cores that are shared with other work differ in speed
    for (int64_t top = 0; top < rows; top += kBlockRows) {
      for (int64_t strip = 0; strip < strips; ++strip) {
        const int64_t height = min(kBlockRows, rows - top);
        for (int64_t row = 0; row < height; row += kTileRows) {
          pack_panel<kTileRows>(height - row, part, a.from(top + row, k), packed_a + row * part);
        }
        for (int64_t panel = strip * panels / strips; panel < (strip + 1) * panels / strips; ++panel) {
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
}

}  // namespace wcacl::cpu::WCACL_ISA
