// Products through a narrow waist, in which every sequence has weights of its own choice.
#pragma once

#include "ops/cpu/matmul.h"
#include "ops/cpu/parallel.h"

namespace wcacl::cpu::WCACL_ISA {

constexpr int64_t kLowRankRows = 2 * kTileRows, kLowRankStrip = 256;

template <class T>
void to_floats(int64_t rows, int64_t width, const T* from, int64_t stride, Matrix to) {
  for (int64_t row = 0; row < rows; ++row) {
    each_vector(width, [=](int64_t i, int n) { store(to[row] + i, load(from + row * stride + i, n)); });
  }
}

// Calls body(first row, rows) for a few of the sequence's rows at a time.
template <class Body>
void each_piece(const Routes& routes, int64_t sequence, int64_t most, Body body) {
  const int64_t end = routes.offsets[sequence + 1];
  for (int64_t top = routes.offsets[sequence]; top < end; top += most) body(top, min(most, end - top));
}

template <class T>
void low_rank(Routes routes, int64_t inputs, int64_t outputs, const T* x, float* down, float* up, float* waist,
              T* y) {
  const int64_t rank = routes.rank, narrow = padded(rank);
  const int64_t stride = (padded(inputs > outputs ? inputs : outputs) + 16) * kLowRankRows;
  float* memory = scratch(omp_get_max_threads() * stride);
#pragma omp parallel for schedule(dynamic)
  for (int64_t sequence = 0; sequence < routes.sequences; ++sequence) {
    const int64_t slot = routes.slots[sequence];
    if (slot < 0) continue;
    const Matrix buffer{memory + omp_get_thread_num() * stride, stride / kLowRankRows};
    each_piece(routes, sequence, kLowRankRows, [&](int64_t top, int64_t rows) {
      const Matrix own{waist + top * narrow, narrow};
      to_floats(rows, inputs, x + top * inputs, inputs, buffer);
      multiply(rows, inputs, rank, plain(buffer), {down + slot * inputs * narrow, narrow}, own);
      multiply(rows, rank, outputs, plain(own), {up + slot * rank * padded(outputs), padded(outputs)}, buffer);
      for (int64_t row = 0; row < rows; ++row) {
        T* to = y + (top + row) * outputs;
        each_vector(outputs, [=](int64_t i, int n) { store(to + i, load(to + i, n) + load(buffer[row] + i), n); });
      }
    });
  }
}

template <class T>
void low_rank_gradient(Routes routes, int64_t n_slots, int64_t width, float* waist, const T* x, float* out) {
  constexpr int64_t kRows = 24, kMemory = kRows * kLowRankStrip;
  const int64_t rank = routes.rank, narrow = padded(rank), strips = ceil_div(width, kLowRankStrip);
  float* memory = scratch(omp_get_max_threads() * kMemory);
#pragma omp parallel for schedule(dynamic)
  for (int64_t task = 0; task < n_slots * strips; ++task) {
    const int64_t slot = task / strips, left = task % strips * kLowRankStrip;
    const int64_t columns = min(kLowRankStrip, width - left);
    const Matrix buffer{memory + omp_get_thread_num() * kMemory, kLowRankStrip};
    const Matrix sums{out + slot * rank * padded(width) + left, padded(width)};
    clear(rank, columns, sums);
    for (int64_t sequence = 0; sequence < routes.sequences; ++sequence) {
      if (routes.slots[sequence] != slot) continue;
      each_piece(routes, sequence, kRows, [&](int64_t top, int64_t rows) {
        to_floats(rows, columns, x + top * width + left, width, buffer);
        multiply(rank, rows, columns, transposed({waist + top * narrow, narrow}), buffer, sums, true);
      });
    }
  }
}

}  // namespace wcacl::cpu::WCACL_ISA
