// Large products of fp32 matrices, shared among the threads. `Panels` says what the factors are copied into
// and multiplied as. A panel of b stays in the first cache, and a block of a's panels in the second.
#pragma once

#include "ops/cpu/int16_panels.h"
#include "ops/cpu/parallel.h"

namespace wcacl::cpu::WCACL_ISA {

constexpr int64_t kBlockRows = 16 * kTileRows, kPackedColumns = 8 * kTileColumns;
constexpr int64_t kTasksPerThread = 6;

template <class Panels>
void product(DType, int64_t rows, int64_t depth, int64_t columns, Factor left, Factor right, float* out,
             bool add) {
  constexpr int64_t kWords = Panels::words(Panels::kDepth);
  constexpr int64_t kBuffer = (kBlockRows + kPackedColumns) * Panels::kBufferWords;  // enough for either
  const Strided a{left.data, left.row_stride, left.column_stride};
  const Strided b{right.data, right.column_stride, right.row_stride};  // transposed
  const int64_t threads = omp_get_max_threads(), panels = ceil_div(columns, kTileColumns);
  const int64_t blocks = ceil_div(rows, kBlockRows);
  const int64_t step = ceil_div(ceil_div(depth, ceil_div(depth, Panels::kDepth)), 16) * 16;  // even parts
  // The last blocks are cut into strips, so that the threads end together.
  const int64_t whole = blocks > kTasksPerThread * threads / 2 ? blocks - threads : 0;
  const int64_t strips = min(ceil_div(kTasksPerThread * threads, blocks - whole), panels);
  const int64_t shared = panels * kTileColumns * kWords, own = kBlockRows * kWords + kBuffer;
  float* packed_b = scratch(shared + threads * own);
#pragma omp parallel if (rows * columns >= kParallelSize)
  for (int64_t k = 0; k < depth; k += step) {
    const int64_t part = min(step, depth - k), words = Panels::words(part);
    float *packed_a = packed_b + shared + omp_get_thread_num() * own, *buffer = packed_a + kBlockRows * kWords;
    int64_t packed_block = -1;
#pragma omp for schedule(dynamic)
    for (int64_t column = 0; column < columns; column += kPackedColumns) {
      Panels::template pack<kTileColumns>(min(kPackedColumns, columns - column), part, b.from(column, k),
                                          packed_b + column * words, buffer);
    }
#pragma omp for schedule(dynamic)  // cores that are shared with other work differ in speed
    for (int64_t task = 0; task < whole + (blocks - whole) * strips; ++task) {
      const int64_t parts = task < whole ? 1 : strips, strip = (task - whole) % parts;
      const int64_t block = whole + (task - whole) / parts, top = block * kBlockRows;
      const int64_t height = min(kBlockRows, rows - top);
      if (block != packed_block) Panels::template pack<kTileRows>(height, part, a.from(top, k), packed_a, buffer);
      packed_block = block;
      for (int64_t panel = strip * panels / parts; panel < (strip + 1) * panels / parts; ++panel) {
        const int64_t column = panel * kTileColumns;
        for (int64_t row = 0; row < height; row += kTileRows) {
          const TileOf tile{Matrix{out, columns}.from(top + row, column), height - row, columns - column, add || k > 0};
          Panels::multiply(part, packed_a + row * words, packed_b + column * words, tile);
        }
      }
    }
  }
}

}  // namespace wcacl::cpu::WCACL_ISA
