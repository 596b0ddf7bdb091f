#pragma once

#include "ops/cpu/dropout.h"

namespace wcacl::cpu::WCACL_ISA {

template <class T, class Residual>
void layer_norm(int64_t rows, int64_t width, Mask mask, float eps, const T* x, const Residual* residual,
                const T* bias, const T* weight, const T* shift, T* out, T* normed, float* inverse_std,
                Residual* total) {
  const int64_t stride = padded(width) + 16;  // the gap keeps threads off each other's cache lines
  float* buffers = scratch(omp_get_max_threads() * stride);
  each_row(rows, width, [=](int64_t row) {
    const int64_t at = row * width;
    const uint32_t word = row_word(mask, uint32_t(row));
    float* buffer = buffers + omp_get_thread_num() * stride;

    Vec sums{}, squares{};
    each_vector(width, [=, &sums](int64_t i, int n) {
      const Vec factor = dropout_factor(mask, word, count_from(i));
      const Vec branch = load_or_zero(x, at + i, n) + load_or_zero(bias, i, n);
      const Vec z = branch * factor + load(residual + at + i, n);
      store(buffer + i, z);
      if (total) store(total + at + i, z, n);
      sums += z;
    });
    const float mean = sum(sums) / float(width);
    each_vector(width, [=, &squares](int64_t i, int n) {
      const Vec centred = first_lanes(load(buffer + i) - mean, n);
      squares += centred * centred;
    });
    const float scale = 1.0f / __builtin_sqrtf(sum(squares) / float(width) + eps);

    if (inverse_std) inverse_std[row] = scale;
    each_vector(width, [=](int64_t i, int n) {
      const Vec z = (load(buffer + i) - mean) * scale, offset = load_or_zero(shift, i, n);
      if (normed) store(normed + at + i, z, n);
      store(out + at + i, z * load(weight + i, n) + offset, n);
    });
  });
}

template <class T, class Residual>
void layer_norm_backward(int64_t rows, int64_t width, Mask mask, const T* grad, const T* normed,
                         const float* inverse_std, const T* weight, T* grad_x, Residual* grad_residual,
                         T* grad_vectors, const Residual* grad_total) {
  sum_over_rows(rows, width, 3, grad_vectors, [=](int64_t row, float* grad_bias) {
    float *grad_weight = grad_bias + padded(width), *grad_shift = grad_weight + padded(width);
    const int64_t at = row * width;
    if (is_zero(grad + at, width) && (!grad_total || is_zero(grad_total + at, width))) {
      if (grad_x) set_to_zero(grad_x + at, width);
      return set_to_zero(grad_residual + at, width);
    }
    const uint32_t word = row_word(mask, uint32_t(row));

    Vec sums{}, products{};
    each_vector(width, [=, &sums, &products](int64_t i, int n) {
      const Vec g = load(grad + at + i, n), z = load(normed + at + i, n), grad_z = g * load(weight + i, n);
      add_to(grad_weight + i, g * z);
      add_to(grad_shift + i, g);
      sums += grad_z;
      products += grad_z * z;
    });
    const float mean = sum(sums) / float(width), slope = sum(products) / float(width),
                scale = inverse_std[row];

    each_vector(width, [=](int64_t i, int n) {
      const Vec grad_z = load(grad + at + i, n) * load(weight + i, n);
      Vec grad_sum = (grad_z - mean - load(normed + at + i, n) * slope) * scale;
      if (grad_total) grad_sum += load(grad_total + at + i, n);
      store(grad_residual + at + i, grad_sum, n);
      if (!grad_x) return;
      const Vec dropped = grad_sum * dropout_factor(mask, word, count_from(i));
      store(grad_x + at + i, dropped, n);
      add_to(grad_bias + i, dropped);
    });
  });
}

}  // namespace wcacl::cpu::WCACL_ISA
