// Products of fp32 matrices that one thread has to itself.
#pragma once

#include "ops/cpu/simd.h"

namespace wcacl::cpu::WCACL_ISA {

// Its rows are padded to whole vectors.
struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column) const { return {(*this)[row] + column, stride}; }
};

// Hands out matrices, one after another. Without memory, it only counts the floats that they need.
struct Arena {
  float* memory;
  int64_t used = 0;

  Matrix take(int64_t rows, int64_t columns) {
    const Matrix taken{memory ? memory + used : nullptr, columns};
    used += rows * columns;
    return taken;
  }
};

inline void clear(int64_t rows, int64_t columns, Matrix m) {
  for (int64_t row = 0; row < rows; ++row) std::memset(m[row], 0, padded(columns) * sizeof(float));
}

// A left factor is read one element at a time, so transposing it is free.
struct Strided {
  const float* data;
  int64_t row_stride, column_stride;

  Strided from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

inline Strided plain(Matrix m) { return {m.data, m.stride, 1}; }
inline Strided transposed(Matrix m) { return {m.data, 1, m.stride}; }

// A tile of the result stays in registers: 24 of AVX-512's 32, or 12 of AVX2's 16.
constexpr int kTileRows = 6, kTileVectors = kLanes == 16 ? 4 : 2;

template <int Rows = kTileRows, int Vectors = kTileVectors>
void multiply_tile(int64_t rows, int64_t vectors, int64_t depth, Strided a, Matrix b, Matrix c, bool add) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return multiply_tile<Rows - 1, Vectors>(rows, vectors, depth, a, b, c, add);
  }
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return multiply_tile<Rows, Vectors - 1>(rows, vectors, depth, a, b, c, add);
  }
  Vec tile[Rows * Vectors];
#pragma GCC unroll 24
  for (int t = 0; t < Rows * Vectors; ++t)
    tile[t] = add ? load(c[t / Vectors] + t % Vectors * kLanes) : Vec{};
  for (int64_t k = 0; k < depth; ++k) {
#pragma GCC unroll 24
    for (int t = 0; t < Rows * Vectors; ++t) {
      tile[t] += a.data[t / Vectors * a.row_stride + k * a.column_stride] * load(b[k] + t % Vectors * kLanes);
    }
  }
#pragma GCC unroll 24
  for (int t = 0; t < Rows * Vectors; ++t) store(c[t / Vectors] + t % Vectors * kLanes, tile[t]);
}

// c [rows, columns] = a [rows, depth] b [depth, columns], plus c itself if `add`. It works on pieces that fit
// the first cache. Each sum still runs in the order of the depth, so their size changes no result.
inline void multiply(int64_t rows, int64_t depth, int64_t columns, Strided a, Matrix b, Matrix c,
                     bool add = false) {
  constexpr int64_t kPieceRows = 11 * kTileRows, kPieceDepth = 64;
  for (int64_t top = 0; top < rows; top += kPieceRows) {
    const int64_t bottom = min(top + kPieceRows, rows);
    for (int64_t k = 0; k < depth; k += kPieceDepth) {
      for (int64_t column = 0; column < columns; column += kTileVectors * kLanes) {
        for (int64_t row = top; row < bottom; row += kTileRows) {
          multiply_tile(bottom - row, ceil_div(columns - column, kLanes), min(kPieceDepth, depth - k),
                        a.from(row, k), b.from(k, column), c.from(row, column), add || k > 0);
        }
      }
    }
  }
}

// Pads the rows of `from` [rows, columns] with zeros to whole vectors of `to` [columns, rows].
inline void transpose(int64_t rows, int64_t columns, Matrix from, Matrix to) {
  std::memset(from[rows], 0, (padded(rows) - rows) * from.stride * sizeof(float));
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      transpose_square(from[row] + column, from.stride, to[column] + row, to.stride);
    }
  }
}

}  // namespace wcacl::cpu::WCACL_ISA
